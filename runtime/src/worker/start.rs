//! Starting a container.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use super::{
    binds, chown_pipes, enter, external, gvisor, init, lock_and_await_cgroup, missing_descriptor, set_oom_score,
};
use crate::cgroups::{Group, layout};
use crate::empty_namespace;
use crate::error::{Context, remove_tree};
use crate::folders::shared;
use crate::launch::{Access, Bind, Launch, Source};
use crate::overlay::{self, Layers, OwnMounts, Stage};
use crate::process::Started;
use crate::protocol::Reply;
use crate::sys::{self, Child};
use crate::wire;

/// A container whose files are ready, in the worker's own mount namespace.
pub struct Prepared<'a> {
    pub launch: &'a Launch,
    pub folder: &'a Path,
    pub stage: Stage,
    pub root: PathBuf,
    /// One detached mount for each of the launch's binds.
    pub trees: Vec<OwnedFd>,
    pub streams: [OwnedFd; 3],
    /// A process in the PID namespace to join.
    pub pid_namespace_member: Option<OwnedFd>,
    /// The daemon, if it wants to hear of the process before the command runs.
    pub pause: Option<&'a OwnedFd>,
}

/// A command that runs, with its terminal.
pub type Running = (Child, Option<OwnedFd>);

/// What a container takes along from the host's mounts.
struct HostMounts<'a> {
    cgroups: Vec<(PathBuf, OwnedFd)>,
    /// One for each bind, unless that is of an image.
    binds: Vec<Option<OwnedFd>>,
    layers: Layers<'a>,
}

impl<'a> HostMounts<'a> {
    fn take(launch: &'a Launch, ids: Option<BorrowedFd>) -> io::Result<Self> {
        Ok(Self {
            cgroups: if launch.handler.is_none() { cgroup_trees(launch)? } else { Vec::new() },
            binds: launch.binds.iter().map(|bind| binds::from_host(bind, ids)).collect::<io::Result<_>>()?,
            layers: Layers::take(&launch.layers, Some(&launch.data), ids)?,
        })
    }
}

pub fn start(daemon: &OwnedFd, run_root: &Path, folder: &Path, pause: bool, mut fds: Vec<OwnedFd>) -> io::Result<()> {
    let pid_namespace_member = (fds.len() > 4).then(|| fds.remove(4));
    let [empty_namespace, streams @ ..]: [OwnedFd; 4] = fds.try_into().map_err(missing_descriptor)?;
    let launch = Launch::load(folder)?;
    let _lock = lock_and_await_cgroup(daemon, folder)?;
    let oom_score_refused = !set_oom_score(overlay::handle("/proc")?, launch.process.oom_score_adj);
    chown_pipes(&streams, launch.process.host_uid)?;

    let ids = launch.pins.user.as_ref().map(File::open).transpose().context(|| "open the pod's user namespace")?;
    let ids = ids.as_ref().map(AsFd::as_fd);
    let host_mounts = File::open("/proc/self/ns/mnt")?;
    make_upper(&launch).context(|| format!("prepare {}", launch.data.display()))?;
    let (mut stage, HostMounts { cgroups, binds, layers }) =
        match stage_in_empty_namespace(&launch, empty_namespace, &host_mounts)? {
            Some(staged) => staged,
            None => {
                let own_mounts = OwnMounts::enter()?;
                let mounts = HostMounts::take(&launch, ids)?;
                (Stage::mount(own_mounts, &run_root.join(shared::STAGE))?, mounts)
            }
        };
    let trees = launch.binds.iter().zip(binds);
    let trees = trees.map(|(bind, host)| host.map_or_else(|| binds::from_image(bind, &mut stage, ids), Ok));
    let trees = trees.collect::<io::Result<_>>()?;
    let root = stage.overlay(layers)?;

    let at = sys::now();
    let pause = pause.then_some(daemon);
    let prepared = Prepared { launch: &launch, folder, stage, root, trees, streams, pid_namespace_member, pause };
    let (child, terminal) = match (&launch.handler, &launch.gvisor) {
        (None, _) => init::run(prepared, cgroups, host_mounts)?,
        (Some(handler), None) => external::run(handler, prepared)?,
        (Some(_), Some(sandbox)) => gvisor::run(sandbox, prepared, host_mounts)?,
    };
    let process = Started::announce(child.pid, at, run_root, folder)?;
    let fds: Vec<_> = [&child.handle].into_iter().chain(&terminal).map(AsFd::as_fd).collect();
    wire::send(daemon, &Reply::Started { process, oom_score_refused }, &fds)
}

/// Moves into a copy of the `empty_namespace` mount namespace, unless the container needs a copy of the host's.
fn stage_in_empty_namespace<'a>(
    launch: &'a Launch,
    empty_namespace: OwnedFd,
    host: &File,
) -> io::Result<Option<(Stage, HostMounts<'a>)>> {
    let sources = launch.binds.iter().map(|bind| match &bind.source {
        Source::Host(path) => Some(path),
        Source::Image { .. } => None,
    });
    // Hooks, device mounts and external runtimes name the host's files. A user namespace may mount /sys only where it sees one.
    let plain = launch.hooks.is_empty() && launch.device_mounts.is_empty();
    let plain = plain && launch.handler.is_none() && launch.pins.user.is_none();
    let Some(sources) = sources.collect::<Option<Vec<_>>>().filter(|_| plain) else { return Ok(None) };
    let mounts = HostMounts::take(launch, None)?;
    let trials = sources.into_iter().map(|path| overlay::private_tree(path)).collect::<io::Result<Vec<_>>>()?;
    enter(empty_namespace, libc::CLONE_NEWNS).context(|| "enter the empty mount namespace")?;
    let mut stage = Stage::mount(OwnMounts::enter()?, Path::new(empty_namespace::STAGE))?;
    match trials.iter().try_for_each(|tree| stage.hold(tree).map(drop)) {
        // A volume that holds a pinned mount namespace, such as snapd's, cannot be attached. A copy of the host's has no such pins.
        Err(error) if error.raw_os_error() == Some(libc::ELOOP) => enter(host, libc::CLONE_NEWNS).map(|()| None),
        held => held.map(|()| Some((stage, mounts))),
    }
}

/// The root folder shows the upper folder's owner and mode.
fn make_upper(launch: &Launch) -> io::Result<()> {
    let upper = launch.data.join("upper");
    let work = launch.data.join("work");
    // A start that the daemon's death cut short leaves a mark there that would fail the mount.
    remove_tree(&work)?;
    fs::create_dir(work)?;
    fs::create_dir_all(&upper)?;
    let (uid, gid) = launch.root_ids;
    let Some(top) = launch.layers.first().map(fs::metadata).transpose()? else {
        return chown(upper, Some(uid), Some(gid));
    };
    chown(&upper, Some(uid.saturating_add(top.uid())), Some(gid.saturating_add(top.gid())))?;
    fs::set_permissions(upper, top.permissions())
}

/// On v1, the container's own group in each hierarchy, which libcontainer would leave writable.
fn cgroup_trees(launch: &Launch) -> io::Result<Vec<(PathBuf, OwnedFd)>> {
    let access = if launch.privileged { Access::Writable } else { Access::ReadOnly };
    if launch.binds_host_cgroups() {
        return Ok(vec![(layout::ROOT.into(), overlay::private_tree(Path::new(layout::ROOT))?)]);
    }
    let mut trees = Vec::new();
    for (hierarchy, folder) in Group::new(&launch.cgroup)?.folders().filter(|_| !layout::get().is_v2()) {
        let tree = binds::from_host(&Bind::private(folder, &hierarchy.mount, access), None)?;
        trees.extend(tree.map(|tree| (hierarchy.mount.clone(), tree)));
    }
    Ok(trees)
}

pub fn release(folder: &Path) -> io::Result<()> {
    let launch = Launch::load(folder)?;
    match &launch.handler {
        None => init::release(&launch, folder),
        Some(handler) => external::release(handler, &launch, folder),
    }
}
