//! Running a command in a container, with all of the container's confinement.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::process::{Pid, Signal};
use rustix::pty::OpenptFlags;

use super::cgroup::CgroupFiles;
use super::confine::Confinement;
use super::drain::drain;
use super::gvisor::ExecPid;
use super::host::Host;
use super::post_start::{HookFile, HookResult};
use super::start::Running;
use super::{
    await_exec, chown_pipes, enter, exit_with_error, external, missing_descriptor, set_oom_score, take_streams, wait,
};
use crate::error::Context;
use crate::folders::file;
use crate::launch::{Launch, Process};
use crate::overlay;
use crate::process::{self, Started};
use crate::protocol::{Exec, Job, OnDisconnect, Reply};
use crate::wire;

/// Runs one command after another, for as long as the daemon sends them.
pub fn serve(daemon: &OwnedFd, first: Exec, fds: Vec<OwnedFd>) -> io::Result<()> {
    rustix::thread::set_name(c"coracle-exec")?;
    let host = Host::open()?;
    let mut job = Some((first, fds));
    while let Some((request, mut fds)) = job {
        let mut outputs = fds.split_off(fds.len().min(4));
        let served = exec(daemon, &host, request, fds, &mut outputs);
        // This also takes a request to kill: a socket that is closed with a message unread would lose our answer.
        job = match served.and_then(|()| wire::receive(daemon)) {
            Ok((Job::Exec(next), fds)) => Some((next, fds)),
            Ok(_) => None,
            Err(error) => {
                // Nobody reads this if it is the daemon that has gone.
                let _ = wire::send(daemon, &Reply::Failed(error.to_string()), &[]);
                None
            }
        };
        drain(&mut outputs, None)?;
    }
    Ok(())
}

/// `outputs` are the reading ends that come with [`OnDisconnect::Continue`].
fn exec(daemon: &OwnedFd, host: &Host, request: Exec, fds: Vec<OwnedFd>, outputs: &mut Vec<OwnedFd>) -> io::Result<()> {
    let mut fds = fds.into_iter();
    let container = fds.next().ok_or(()).map_err(missing_descriptor)?;
    let streams = (!request.terminal).then(|| <[OwnedFd; 3]>::try_from(Vec::from_iter(fds)));
    let streams = streams.transpose().map_err(missing_descriptor)?;
    let hook = request.post_start.then(|| HookFile::lock(&request.folder, daemon)).transpose()?;
    if let Some((result, [_, stdout, _])) = hook.as_ref().and_then(HookFile::result).zip(streams.as_ref()) {
        rustix::io::write(stdout, &result.output)?;
        wire::send(daemon, &Reply::Running, &[])?;
        return wire::send(daemon, &Reply::Exited(result.code), &[]);
    }
    let launch = Launch::load(&request.folder)?;
    let in_gvisor = launch.gvisor.as_ref().map(|_| ExecPid::in_folder(&request.folder));
    let (child, terminal) = start(host, &launch, &request, &container, in_gvisor.as_ref(), streams)?;
    // If the daemon is gone, the poll below says so.
    let _ = wire::send(daemon, &Reply::Running, terminal.as_ref().map(AsFd::as_fd).as_slice());
    drop(terminal);

    let mut ends = [PollFd::new(&child.handle, PollFlags::IN), PollFd::new(daemon, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut ends, None))?;
    let mut output = Vec::new();
    if ends[0].revents().is_empty() {
        // The child is then only runsc, which waits for the command.
        let signal_in_gvisor = |signal| in_gvisor.as_ref().map(|pid| pid.signal(&launch, &request.folder, signal));
        match request.on_disconnect {
            OnDisconnect::Kill => {
                // This fails if the command has just exited.
                let _ = signal_in_gvisor(libc::SIGKILL);
                kill_process_tree(host.processes(), child.pid)
            }
            // The reaper adopts a command that outlasts the signal.
            OnDisconnect::HangUp => return signal_in_gvisor(libc::SIGHUP).unwrap_or_else(|| hang_up(child.pid)),
            OnDisconnect::Continue => output = drain(outputs, Some(&child.handle))?,
        }
    }
    let code = wait(&child.handle)?;
    if launch.handler.is_some() {
        // With the container's score and the command's orphans, this worker is not fit for another job.
        rustix::net::shutdown(daemon, rustix::net::Shutdown::Read)?;
    }
    let stored = hook.map_or(Ok(()), |hook| hook.store(&HookResult { code, output }));
    wire::send(daemon, &Reply::Exited(code), &[]).and(stored)
}

fn hang_up(leader: i32) -> io::Result<()> {
    let Some(leader) = Pid::from_raw(leader) else { return Ok(()) };
    // A stopped process acts on the first signal only after the second.
    for signal in [Signal::HUP, Signal::CONT] {
        rustix::process::kill_process_group(leader, signal)?;
    }
    Ok(())
}

fn start(
    host: &Host,
    launch: &Launch,
    request: &Exec,
    container: &OwnedFd,
    in_gvisor: Option<&ExecPid>,
    streams: Option<[OwnedFd; 3]>,
) -> io::Result<Running> {
    let mut process = Process { command: request.command.clone(), ..launch.process.clone() };
    if request.terminal && !process.env.iter().any(|entry| entry.value_of("TERM").is_some()) {
        process.env.push("TERM=xterm".into());
    }
    streams.iter().try_for_each(|streams| chown_pipes(streams, process.host_uid))?;
    if let Some(handler) = &launch.handler {
        set_oom_score(host.processes(), process.oom_score_adj);
        return external::exec(handler, launch, &request.folder, &process, in_gvisor, streams);
    }
    let main: Started = process::load(&request.folder.join(file::STARTED))?;
    let cgroup = CgroupFiles::beside(&launch.cgroup, main.pid)?;
    let keep_orphans = request.on_disconnect == OnDisconnect::Kill;
    spawn(host, launch, Confinement::prepare(process)?, cgroup, container, streams, keep_orphans)
}

fn spawn(
    host: &Host,
    launch: &Launch,
    confinement: Confinement,
    cgroup: CgroupFiles,
    container: &OwnedFd,
    streams: Option<[OwnedFd; 3]>,
    keep_orphans: bool,
) -> io::Result<Running> {
    let (report, reporter) = wire::pair()?;
    // The child must not show in the container's PID namespace while it has the host's root.
    host.enter_container(container)?;
    let Some(child) = cgroup.fork(0)? else {
        let run = || -> io::Result<Infallible> {
            set_oom_score(host.processes(), launch.process.oom_score_adj);
            confinement.choose_profile(host.processes())?;
            cgroup.join()?;
            let user = if launch.pins.user.is_some() { libc::CLONE_NEWUSER } else { 0 };
            enter(container, libc::CLONE_NEWCGROUP | user).context(|| "enter the container")?;
            if user != 0 {
                super::become_namespace_root()?;
            }
            rustix::process::setsid()?;
            match &streams {
                Some(streams) => take_streams(streams.each_ref().map(AsFd::as_fd))?,
                None => open_terminal(&reporter).context(|| "open a terminal")?,
            }
            if keep_orphans {
                rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
            }
            confinement.execute(reporter.as_fd())
        };
        let Err(cause) = run();
        exit_with_error(&reporter, &cause)
    };
    drop((reporter, streams));
    match await_exec(&report).and_then(|terminal| host.return_to_host().map(|()| terminal)) {
        Ok(terminal) => Ok((child, terminal)),
        Err(error) => wait(&child.handle).and(Err(error)),
    }
}

fn open_terminal(report: &OwnedFd) -> io::Result<()> {
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::NONBLOCK;
    let master = overlay::open_beneath(overlay::handle("/")?, Path::new("/dev/ptmx"), flags)?;
    // These fail on anything else that the container may have put at that path.
    rustix::pty::unlockpt(&master)?;
    let slave =
        rustix::pty::ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    wire::send(report, &Reply::Running, &[master.as_fd()])?;
    take_streams([slave.as_fd(); 3])
}

/// Each process with its parent and its session.
fn list_processes(processes: BorrowedFd) -> Vec<[i32; 3]> {
    let read = |pid: i32| {
        let stat = rustix::fs::openat(processes, format!("{pid}/stat"), OFlags::RDONLY, Mode::empty()).ok()?;
        let mut text = [0; 256];
        let length = rustix::io::read(stat, &mut text).ok()?;
        let text = String::from_utf8_lossy(&text[..length]);
        let mut fields = text.rsplit_once(')')?.1.split_whitespace();
        Some([pid, fields.nth(1)?.parse().ok()?, fields.nth(1)?.parse().ok()?])
    };
    let entries = Dir::read_from(processes).into_iter().flatten().flatten();
    entries.filter_map(|entry| read(entry.file_name().to_str().ok()?.parse().ok()?)).collect()
}

/// Kills our child `head`, its descendants and its session. Each is stopped first, so that none forks or reaps.
fn kill_process_tree(processes: BorrowedFd, head: i32) {
    let send = |pid, signal| Pid::from_raw(pid).map(|pid| rustix::process::kill_process(pid, signal));
    let mut tree = BTreeSet::new();
    let mut found = vec![head];
    while !found.is_empty() {
        for pid in found {
            send(pid, Signal::STOP);
            tree.insert(pid);
        }
        let belongs =
            |[pid, parent, session]: &[i32; 3]| !tree.contains(pid) && (tree.contains(parent) || *session == head);
        found = list_processes(processes).into_iter().filter(belongs).map(|[pid, ..]| pid).collect();
    }
    for pid in tree {
        send(pid, Signal::KILL);
    }
}
