//! Running a container with an external OCI runtime, through runc's command line.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, PidfdFlags};

use super::oci;
use super::start::{Prepared, Running};
use crate::error::Context;
use crate::launch::{Access, Handler, Launch, Mount, Process, Propagation};
use crate::sys::Child;
use crate::wire;
use crate::{overlay, process};

/// One worker's calls of the runtime, and the scratch files that they need.
struct Invocation<'a> {
    handler: &'a Handler,
    folder: &'a Path,
    scratch: PathBuf,
}

impl<'a> Invocation<'a> {
    fn new(handler: &'a Handler, folder: &'a Path) -> io::Result<Self> {
        let scratch = folder.join(format!("call-{}", std::process::id()));
        fs::create_dir_all(&scratch)?;
        Ok(Self { handler, folder, scratch })
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(&self.handler.path);
        command.args(&self.handler.args);
        command.arg("--root").arg(self.folder.join("state")).arg("--log").arg(self.scratch.join("log")).arg(verb);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn run(&self, command: &mut Command) -> io::Result<()> {
        let status = command.status().context(|| format!("run {}", self.handler.path.display()))?;
        if status.success() {
            return Ok(());
        }
        let log = fs::read_to_string(self.scratch.join("log")).unwrap_or_default();
        Err(io::Error::other(format!("{} failed ({status}): {}", self.handler.path.display(), log.trim())))
    }

    /// Runs a command that leaves a process behind, which becomes this worker's child.
    fn spawn(&self, mut command: Command, id: &str, streams: Option<[OwnedFd; 3]>) -> io::Result<Running> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        // The scratch folder's own path is too long for a socket address.
        let scratch = overlay::handle(&self.scratch)?;
        let address = format!("/proc/{}/fd/{}/console", std::process::id(), scratch.as_raw_fd());
        let console = streams.is_none().then(|| UnixListener::bind(&address)).transpose()?;
        match streams {
            Some([input, output, errors]) => command.stdin(input).stdout(output).stderr(errors),
            None => command.arg("--console-socket").arg(address),
        };
        let pid_file = self.scratch.join("pid");
        self.run(command.arg("--pid-file").arg(&pid_file).arg(id))?;
        let pid =
            Pid::from_raw(process::load(&pid_file)?).ok_or_else(|| io::Error::other("the runtime named no process"))?;
        let child = Child { pid: pid.as_raw_pid(), handle: rustix::process::pidfd_open(pid, PidfdFlags::empty())? };
        let Some(console) = console else { return Ok((child, None)) };
        console.set_nonblocking(true)?;
        let (connection, _) = console.accept().context(|| "receive the terminal")?;
        Ok((child, wire::receive_bytes(connection.as_fd())?.1.pop()))
    }
}

impl Drop for Invocation<'_> {
    fn drop(&mut self) {
        // What stays goes with the container's folder.
        let _ = crate::error::remove_tree(&self.scratch);
    }
}

pub fn run(handler: &Handler, prepared: Prepared) -> io::Result<Running> {
    let Prepared { launch, folder, mut stage, root, trees, streams, pid_namespace_member } = prepared;
    let mut binds = Vec::new();
    for (bind, tree) in launch.binds.iter().zip(&trees) {
        let access = if bind.access == Access::Writable { "rw" } else { "ro" };
        let propagation = match bind.propagation {
            Propagation::Private => "rprivate",
            Propagation::FromHost => "rslave",
            Propagation::BothWays => "rshared",
        };
        binds.push(Mount {
            destination: bind.target.to_string_lossy().into(),
            kind: "bind".into(),
            source: stage.hold(tree)?.to_string_lossy().into(),
            options: ["rbind", access, propagation].map(String::from).into(),
        });
    }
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

    let invocation = Invocation::new(handler, folder)?;
    let mut create = invocation.command("create");
    create.arg("--bundle").arg(folder);
    let running = invocation.spawn(create, &launch.id, (!launch.terminal).then_some(streams))?;
    invocation.run(invocation.command("start").arg(launch.id.as_str()))?;
    Ok(running)
}

pub fn exec(
    handler: &Handler,
    launch: &Launch,
    folder: &Path,
    command: &Process,
    streams: Option<[OwnedFd; 3]>,
) -> io::Result<Running> {
    let invocation = Invocation::new(handler, folder)?;
    let description = invocation.scratch.join("process.json");
    process::store(&description, &oci::process(command, streams.is_none()))?;
    let mut exec = invocation.command("exec");
    exec.arg("--detach").arg("--process").arg(description).args(streams.is_none().then_some("--tty"));
    invocation.spawn(exec, &launch.id, streams)
}

pub fn release(handler: &Handler, launch: &Launch, folder: &Path) -> io::Result<()> {
    if !folder.join("state").join(&launch.id).exists() {
        return Ok(());
    }
    let invocation = Invocation::new(handler, folder)?;
    invocation.run(invocation.command("delete").arg("--force").arg(launch.id.as_str()))
}
