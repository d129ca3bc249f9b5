//! The built-in way to run a container: libcontainer's init process, ended by our own executor.
//!
//! libcontainer mounts the kernel's file systems, makes the devices, runs the hooks, changes the root and sets up
//! the terminal. The executor adds the volumes, masks paths, and confines and executes the command.

use std::collections::HashMap;
use std::convert::Infallible;
use std::error::Error;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use libcontainer::container::{Container, ContainerStatus, State};
use libcontainer::notify_socket::NotifyListener;
use libcontainer::oci_spec::runtime::{self as oci, LinuxDeviceType, LinuxNamespaceType, Spec};
use libcontainer::process::args::{ContainerArgs, ContainerType};
use libcontainer::process::channel;
use libcontainer::workload::{Executor, ExecutorError, ExecutorSetEnvsError, ExecutorValidationError};
use rustix::fs::OFlags;

use super::cgroup::CgroupFiles;
use super::confine::Confinement;
use super::masks::Masks;
use super::start::{Prepared, Running};
use super::{
    await_exec, await_plugins, become_namespace_root, binds, enter, enter_pins, exit_with_error, take_streams,
};
use crate::cgroups::layout;
use crate::error::{Context, unless_missing};
use crate::launch::{Bind, Launch, Mount};
use crate::overlay;
use crate::protocol::{Job, Reply};
use crate::sys::{self, MountChange};
use crate::wire;

/// libcontainer's errors keep their cause in their sources.
fn flatten(error: impl Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    let mut causes: Vec<_> = causes.map(ToString::to_string).collect();
    causes.dedup();
    io::Error::other(causes.join(": "))
}

struct FinalSetup {
    cgroups: Vec<(PathBuf, OwnedFd)>,
    volumes: Vec<(Bind, OwnedFd)>,
    /// The targets of the CDI mounts, which libcontainer has made before the hooks ran.
    device_mounts: Vec<PathBuf>,
    masks: Masks,
    cwd: PathBuf,
    read_only: bool,
    privileged: bool,
    confinement: Confinement,
    report: OwnedFd,
    /// Whether the worker's word is awaited before the command runs.
    pauses: bool,
}

impl FinalSetup {
    /// Parents come before children. A CDI mount that a volume has covered is attached again, on top.
    fn attach_volumes(&self, root: &OwnedFd) -> io::Result<()> {
        let open = |target: &Path| overlay::open_beneath(root, target, OFlags::PATH);
        let mut devices = Vec::new();
        for target in &self.device_mounts {
            let mount = open(target).context(|| format!("open {}", target.display()))?;
            devices.push((target, overlay::clone_tree(&mount, Path::new(""))?, binds::mount_id(&mount)?));
        }
        let volumes = self.volumes.iter().map(|(bind, tree)| (&bind.target, tree, None));
        let mut all: Vec<_> =
            volumes.chain(devices.iter().map(|(target, tree, id)| (*target, tree, Some(*id)))).collect();
        all.sort_by_key(|(target, ..)| target.components().count());
        for (target, tree, mounted_as) in all {
            let visible = |id| open(target).is_ok_and(|found| binds::mount_id(&found).is_ok_and(|found| found == id));
            if !mounted_as.is_some_and(visible) {
                binds::attach(root, tree, target)?;
            }
        }
        let mut unfinished = self.volumes.iter().filter(|(bind, _)| bind.takes_mount_points);
        unfinished.try_for_each(|(bind, tree)| binds::apply_access(bind, tree))
    }

    fn mount(&self) -> io::Result<()> {
        let root = overlay::handle("/")?;
        let null = overlay::handle("/dev/null")?;
        for (target, tree) in &self.cgroups {
            binds::attach(&root, tree, target)?;
            let name = target.file_name().unwrap_or_default().to_string_lossy();
            for alias in name.split(',').filter(|alias| *alias != name) {
                std::os::unix::fs::symlink(&*name, target.with_file_name(alias))?;
            }
        }
        if !self.cgroups.is_empty() && !self.privileged {
            MountChange::read_only().apply(overlay::handle(layout::ROOT)?, false)?;
        }
        self.attach_volumes(&root)?;
        self.masks.apply(&root, &null)?;
        binds::make(&root, &self.cwd, true).context(|| format!("make the working folder {}", self.cwd.display()))?;
        if self.read_only {
            MountChange::read_only().apply(root, false).context(|| "make the root read-only")?;
        }
        Ok(())
    }
}

#[derive(Clone)]
struct FinalExecutor(Rc<FinalSetup>);

impl Executor for FinalExecutor {
    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        self.0.mount().map_err(|cause| exit_with_error(&self.0.report, &cause))
    }

    /// The environment goes straight to `execve`.
    fn setup_envs(&self, _: HashMap<String, String>) -> Result<(), ExecutorSetEnvsError> {
        Ok(())
    }

    fn exec(&self, _: &Spec) -> Result<(), ExecutorError> {
        let confinement = &self.0.confinement;
        let chosen = overlay::handle("/proc").and_then(|processes| confinement.choose_profile(processes.as_fd()));
        let allowed = chosen.and_then(|()| await_plugins(self.0.pauses.then_some(&self.0.report), 0));
        let Err(cause) = allowed.and_then(|()| confinement.execute(self.0.report.as_fd()));
        exit_with_error(&self.0.report, &cause)
    }
}

fn hooks(launch: &Launch, stage: &str) -> Option<Vec<oci::Hook>> {
    let hooks = launch.hooks.iter().filter(|hook| hook.stage == stage).map(|given| {
        let mut hook = oci::Hook::default();
        hook.set_path(given.path.clone().into()).set_timeout(given.timeout);
        hook.set_args(Some(given.args.clone())).set_env(Some(given.env.clone()));
        hook
    });
    Some(hooks.collect())
}

fn run_hooks(launch: &Launch, stage: &str, folder: &Path, status: ContainerStatus, pid: Option<i32>) -> io::Result<()> {
    let state = State::new(&launch.id, status, pid, folder.into());
    libcontainer::hooks::run_hooks(hooks(launch, stage).as_ref(), Some(&state), None, None, None)
        .map_err(flatten)
        .context(|| format!("run the {stage} hooks"))
}

fn spec(launch: &Launch) -> Spec {
    let namespace = |kind, path: Option<&str>| {
        let mut namespace = oci::LinuxNamespace::default();
        namespace.set_typ(kind).set_path(path.map(PathBuf::from));
        namespace
    };
    // The staged mount namespace will do, unless a user namespace has to own it.
    let existing = launch.pins.user.is_none().then_some("/proc/self/ns/mnt");
    let mut namespaces = vec![namespace(LinuxNamespaceType::Mount, existing)];
    namespaces.extend(launch.own_cgroup_namespace().then(|| namespace(LinuxNamespaceType::Cgroup, None)));
    let devices = launch.nodes.iter().map(|node| {
        let mut device = oci::LinuxDevice::default();
        device.set_path(node.path.clone().into()).set_major(node.major.into()).set_minor(node.minor.into());
        device.set_typ(match node.kind {
            'b' => LinuxDeviceType::B,
            'p' => LinuxDeviceType::P,
            _ => LinuxDeviceType::C,
        });
        device.set_file_mode(Some(node.file_mode)).set_uid(Some(node.uid)).set_gid(Some(node.gid));
        device
    });
    let mut linux = oci::Linux::default();
    linux.set_namespaces(Some(namespaces)).set_devices(Some(devices.collect())).set_resources(None);
    linux.set_masked_paths(None).set_readonly_paths(None);

    let cgroups = match layout::get().is_v2() {
        _ if launch.binds_host_cgroups() => None,
        true => Some(Mount::kernel(layout::ROOT, "cgroup2", "nosuid,noexec,nodev,ro")),
        false => Some(Mount::kernel(layout::ROOT, "tmpfs", "nosuid,noexec,nodev,mode=755,size=64k")),
    };
    let mounts = launch.kernel_mounts().into_iter().chain(cgroups).chain(launch.device_mounts.clone()).map(|given| {
        let mut mount = oci::Mount::default();
        mount.set_destination(given.destination.into()).set_typ(Some(given.kind));
        mount.set_source(Some(given.source.into())).set_options(Some(given.options));
        mount
    });

    // The process stays root for the executor. Without HOME, libcontainer would load the image's NSS modules.
    let mut process = oci::Process::default();
    process.set_env(Some(vec!["HOME=/".into()])).set_capabilities(None).set_rlimits(None).set_no_new_privileges(None);
    let mut root = oci::Root::default();
    root.set_readonly(Some(false));
    let mut spec = Spec::default();
    spec.set_process(Some(process)).set_root(Some(root)).set_hostname(None);
    spec.set_linux(Some(linux)).set_mounts(Some(mounts.collect()));
    if !launch.hooks.is_empty() {
        let mut inner = oci::Hooks::default();
        inner
            .set_create_container(hooks(launch, "createContainer"))
            .set_start_container(hooks(launch, "startContainer"));
        spec.set_hooks(Some(inner));
    }
    spec
}

/// libcontainer waits for a start signal on this socket, so the signal is sent in advance.
fn start_signal(folder: &Path) -> io::Result<NotifyListener> {
    let path = folder.join("start.sock");
    unless_missing(std::fs::remove_file(&path))?;
    let listener = NotifyListener::new(&path).map_err(flatten)?;
    // The folder's own path may be too long for a socket address.
    let folder = overlay::handle(folder)?;
    UnixStream::connect(format!("{}/start.sock", sys::path_of(&folder)))?;
    Ok(listener)
}

pub fn run(prepared: Prepared, cgroups: Vec<(PathBuf, OwnedFd)>, host_mounts: File) -> io::Result<Running> {
    let Prepared { launch, folder, root, trees, streams, pid_namespace_member, pause, .. } = prepared;
    // The child takes the staged mount namespace over. In a user namespace, it makes a copy of its own instead.
    let staged = launch.pins.user.is_none().then(|| File::open("/proc/self/ns/mnt")).transpose()?;
    if staged.is_some() {
        enter(&host_mounts, libc::CLONE_NEWNS)?;
    }
    drop(host_mounts);
    let hooked = !launch.hooks.is_empty();
    if hooked {
        // Hooks find the root through the bundle.
        crate::process::store(&folder.join("config.json"), &super::oci::config(launch, &root, Vec::new(), None)?)?;
    }
    let confinement = Confinement::prepare(launch.process.clone())?;
    let cgroup = CgroupFiles::open(&launch.cgroup)?;
    let (report, reporter) = wire::pair()?;
    let (console, console_end) = wire::pair()?;
    let (mut to_worker, mut from_init) = channel::main_channel().map_err(flatten)?;
    let (mut to_init, mut from_worker) = channel::init_channel().map_err(flatten)?;
    let notify_listener = start_signal(folder)?;
    let container = hooked.then(|| Container::new(&launch.id, ContainerStatus::Creating, None, folder, folder));
    let container = container.transpose().map_err(flatten)?;
    if let Some(pid_namespace_member) = pid_namespace_member {
        enter(pid_namespace_member, libc::CLONE_NEWPID).context(|| "enter the shared PID namespace")?;
    }
    enter_pins(&launch.pins)?;

    let Some(child) = cgroup.fork(if launch.own_pids { libc::CLONE_NEWPID } else { 0 })? else {
        let volumes = launch.binds.iter().cloned().zip(trees).collect();
        let device_mounts = launch.device_mounts.iter().map(|mount| Path::new("/").join(&mount.destination)).collect();
        let cwd = launch.process.cwd.clone().into();
        let read_only = launch.read_only;
        let privileged = launch.privileged;
        let masks = Masks { hidden: launch.masked_paths.clone(), read_only: launch.read_only_paths.clone() };
        let setup = Rc::new(FinalSetup {
            cgroups,
            volumes,
            device_mounts,
            masks,
            cwd,
            read_only,
            privileged,
            confinement,
            report: reporter,
            pauses: pause.is_some(),
        });
        let arguments = ContainerArgs {
            container_type: ContainerType::InitContainer,
            syscall: Default::default(),
            spec: Rc::new(spec(launch)),
            rootfs: root,
            console_socket: launch.terminal.then(|| console_end.into_raw_fd()),
            notify_listener,
            preserve_fds: 0,
            container,
            user_ns_config: None,
            // The init process does not read it.
            cgroup_config: libcgroups::common::CgroupConfig {
                cgroup_path: launch.cgroup.clone().into(),
                systemd_cgroup: false,
                container_name: launch.id.to_string(),
            },
            detached: true,
            executor: Box::new(FinalExecutor(setup.clone())),
            no_pivot: false,
            stdin: None,
            stdout: None,
            stderr: None,
            as_sibling: false,
            pid_file: None,
        };
        let init = || -> io::Result<Infallible> {
            cgroup.join()?;
            take_streams(streams.each_ref().map(AsFd::as_fd))?;
            match &staged {
                Some(staged) => enter(staged, libc::CLONE_NEWNS)?,
                None => become_namespace_root()?,
            }
            let ended =
                libcontainer::process::init::container_init_process(&arguments, &mut to_worker, &mut from_worker);
            Err(ended.map_or_else(flatten, |()| io::Error::other("it returned"))).context(|| "set the container up")
        };
        let Err(cause) = init();
        exit_with_error(&setup.report, &cause)
    };

    drop((reporter, console_end, streams));
    to_worker.close().map_err(flatten)?;
    if hooked && from_init.wait_for_hook_request().is_ok() {
        for stage in ["prestart", "createRuntime"] {
            run_hooks(launch, stage, folder, ContainerStatus::Creating, Some(child.pid))?;
        }
        to_init.hook_done().map_err(flatten)?;
    }
    if pause.is_some() {
        if let (Reply::Failed(cause), _) = wire::receive(&report)? {
            return Err(io::Error::other(cause));
        }
        // The child has the worker's lock on the folder too, and would keep a new daemon waiting.
        await_plugins(pause, child.pid).inspect_err(|_| drop(sys::signal(&child.handle, libc::SIGKILL)))?;
        wire::send(&report, &Job::Proceed, &[])?;
    }
    await_exec(&report)?;
    let terminal = if launch.terminal { wire::receive_bytes(console.as_fd())?.1.pop() } else { None };
    run_hooks(launch, "poststart", folder, ContainerStatus::Running, Some(child.pid))?;
    Ok((child, terminal))
}

pub fn release(launch: &Launch, folder: &Path) -> io::Result<()> {
    run_hooks(launch, "poststop", folder, ContainerStatus::Stopped, None)
}
