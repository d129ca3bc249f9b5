//! Running a container with an external OCI runtime, through runc's command line.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, PidfdFlags};

use super::gvisor::ExecPid;
use super::oci;
use super::start::{Prepared, Running};
use crate::error::Context;
use crate::launch::{Handler, Launch, Mount, Process};
use crate::overlay::Stage;
use crate::sys::Child;
use crate::wire;
use crate::{overlay, process};

/// One worker's calls of the runtime, and the scratch files that they need.
pub struct Invocation<'a> {
    handler: &'a Handler,
    state: PathBuf,
    scratch: PathBuf,
}

impl<'a> Invocation<'a> {
    pub fn new(handler: &'a Handler, launch: &Launch, folder: &Path) -> io::Result<Self> {
        let scratch = folder.join(format!("call-{}", std::process::id()));
        fs::create_dir_all(&scratch)?;
        Ok(Self { handler, state: launch.state_folder(folder), scratch })
    }

    pub fn command(&self, verb: &str) -> Command {
        let mut command = self.handler.command(&self.state);
        command.arg("--log").arg(self.scratch.join("log")).arg(verb);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    pub fn run(&self, command: &mut Command) -> io::Result<()> {
        let status = command.status().context(|| format!("run {}", self.handler.path.display()))?;
        if status.success() {
            return Ok(());
        }
        let log = fs::read_to_string(self.scratch.join("log")).unwrap_or_default();
        Err(io::Error::other(format!("{} failed ({status}): {}", self.handler.path.display(), log.trim())))
    }

    /// Runs a command that leaves a process behind, which becomes this worker's child.
    pub fn spawn(&self, mut command: Command, id: &str, streams: Option<[OwnedFd; 3]>) -> io::Result<Running> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let console = streams.is_none().then(|| self.offer_console(&mut command)).transpose()?;
        if let Some([input, output, errors]) = streams {
            command.stdin(input).stdout(output).stderr(errors);
        }
        let pid_file = self.scratch.join("pid");
        self.run(command.arg("--pid-file").arg(&pid_file).arg(id))?;
        let pid =
            Pid::from_raw(process::load(&pid_file)?).ok_or_else(|| io::Error::other("the runtime named no process"))?;
        let child = Child { pid: pid.as_raw_pid(), handle: rustix::process::pidfd_open(pid, PidfdFlags::empty())? };
        Ok((child, console.map(Console::terminal).transpose()?.flatten()))
    }

    /// Has the command make a terminal, and send it to the returned socket.
    pub fn offer_console(&self, command: &mut Command) -> io::Result<Console> {
        // The scratch folder's own path is too long for a socket address.
        let folder = overlay::handle(&self.scratch)?;
        let address = format!("/proc/{}/fd/{}/console", std::process::id(), folder.as_raw_fd());
        command.arg("--console-socket").arg(&address);
        Ok(Console { listener: UnixListener::bind(address)?, _folder: folder })
    }
}

pub struct Console {
    listener: UnixListener,
    _folder: OwnedFd,
}

impl Console {
    /// The terminal that a command has sent before it exited.
    pub fn terminal(self) -> io::Result<Option<OwnedFd>> {
        self.listener.set_nonblocking(true)?;
        let (connection, _) = self.listener.accept().context(|| "receive the terminal")?;
        Ok(wire::receive_bytes(connection.as_fd())?.1.pop())
    }
}

impl Drop for Invocation<'_> {
    fn drop(&mut self) {
        // What stays goes with the container's folder.
        let _ = crate::error::remove_tree(&self.scratch);
    }
}

/// Gives each bind's tree a path on the stage, from which the runtime mounts it.
pub fn hold_binds(launch: &Launch, trees: &[OwnedFd], stage: &mut Stage) -> io::Result<Vec<Mount>> {
    launch.binds.iter().zip(trees).map(|(bind, tree)| Ok(bind.mount_from(&stage.hold(tree)?))).collect()
}

pub fn run(handler: &Handler, prepared: Prepared) -> io::Result<Running> {
    let Prepared { launch, folder, mut stage, root, trees, streams, pid_namespace_member, pause } = prepared;
    let binds = hold_binds(launch, &trees, &mut stage)?;
    // runc starts an exec in the root's folder, which must therefore exist outside this mount namespace too.
    let staged_root = overlay::private_tree(&root)?;
    let root = folder.join("rootfs");
    fs::create_dir_all(&root)?;
    overlay::attach(staged_root, overlay::handle(&root)?)?;
    // Our own /proc entry names the namespace without trusting another process's number.
    let pids = pid_namespace_member.map(|pid_namespace_member| -> io::Result<fs::File> {
        let own = fs::File::open("/proc/self/ns/pid")?;
        super::enter(pid_namespace_member, libc::CLONE_NEWPID).context(|| "enter the shared PID namespace")?;
        let shared = fs::File::open("/proc/self/ns/pid_for_children")?;
        super::enter(own, libc::CLONE_NEWPID)?;
        Ok(shared)
    });
    let pids = pids.transpose()?;
    let pids_path = pids.as_ref().map(|pids| format!("/proc/{}/fd/{}", std::process::id(), pids.as_raw_fd()));
    process::store(&folder.join("config.json"), &oci::config(launch, &root, binds, pids_path)?)?;

    let invocation = Invocation::new(handler, launch, folder)?;
    let mut create = invocation.command("create");
    create.arg("--bundle").arg(folder);
    let running = invocation.spawn(create, &launch.id, (!launch.terminal).then_some(streams))?;
    super::await_plugins(pause, running.0.pid)?;
    invocation.run(invocation.command("start").arg(launch.id.as_str()))?;
    Ok(running)
}

pub fn exec(
    handler: &Handler,
    launch: &Launch,
    folder: &Path,
    command: &Process,
    in_gvisor: Option<&ExecPid>,
    streams: Option<[OwnedFd; 3]>,
) -> io::Result<Running> {
    let invocation = Invocation::new(handler, launch, folder)?;
    let description = invocation.scratch.join("process.json");
    process::store(&description, &oci::process(command, streams.is_none()))?;
    let mut exec = invocation.command("exec");
    exec.arg("--detach").arg("--process").arg(description);
    match in_gvisor {
        Some(ExecPid(file)) => exec.arg("--internal-pid-file").arg(file),
        None => exec.args(streams.is_none().then_some("--tty")),
    };
    invocation.spawn(exec, &launch.id, streams)
}

pub fn release(handler: &Handler, launch: &Launch, folder: &Path) -> io::Result<()> {
    let notes = crate::folders::names(&launch.state_folder(folder));
    if !notes.iter().any(|name| name.starts_with(&*launch.id)) {
        return Ok(());
    }
    let invocation = Invocation::new(handler, launch, folder)?;
    invocation.run(invocation.command("delete").arg("--force").arg(launch.id.as_str()))
}
