//! The reaper: forks workers, adopts the containers that they leave, and records each exit before it reaps.

use std::fs;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::daemon_socket::DaemonSocket;
use crate::error::{Context, unless_missing};
use crate::folders::{file, shared};
use crate::process::{self, Exit};
use crate::protocol::{Reply, Request};
use crate::wire;
use crate::{sys, worker};

pub fn run(daemon: &mut DaemonSocket) -> io::Result<()> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let deaths = SigSet::from(Signal::SIGCHLD);
    deaths.thread_block()?;
    let deaths = SignalFd::with_flags(&deaths, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let events = daemon.events()?;
    epoll::add(&events, &deaths, EventData::new_u64(0), EventFlags::IN)?;
    // Read once here, for every worker.
    crate::cgroups::layout::get();

    loop {
        while let Ok(Some(_)) = deaths.read_signal() {}
        reap(daemon);
        let mut ready = [MaybeUninit::uninit(); 4];
        let ready = match epoll::wait(&events, &mut ready, None) {
            Err(Errno::INTR) => continue,
            result => result?.0,
        };
        for event in ready.iter().filter(|event| DaemonSocket::owns(event)) {
            match daemon.serve(&events, event) {
                Some((Request::Fork, sockets)) => sockets.into_iter().for_each(|socket| fork(socket, &daemon.run_root)),
                Some((Request::Upgrade { build }, fds)) => daemon.upgrade(fds.first(), &build, None),
                Some((Request::Quit, _)) => return Ok(()),
                _ => {}
            }
        }
    }
}

fn fork(socket: OwnedFd, run_root: &Path) {
    // SAFETY: the reaper has one thread.
    match unsafe { nix::unistd::fork() } {
        Ok(side) if side.is_child() => {
            // SAFETY: the worker never returns to the owners of the reaper's descriptors.
            match unsafe { sys::close_others(socket.as_fd()) } {
                Ok(()) => worker::run(socket, run_root),
                Err(cause) => refuse(socket, format!("a worker cannot close the reaper's files: {cause}")),
            }
            sys::exit(0)
        }
        Ok(_) => {}
        Err(cause) => refuse(socket, format!("cannot fork a worker: {cause}")),
    }
}

fn refuse(socket: OwnedFd, cause: String) {
    // This fails only if the daemon no longer waits for the job.
    let _ = wire::send(socket, &Reply::Failed(cause), &[]);
}

/// A child that has exited, with its exit code, left unreaped.
fn zombie() -> Option<(i32, i32)> {
    // SAFETY: all zeroes is a valid siginfo_t, which waitid either fills for a child or leaves with no pid.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL);
        let signalled = if info.si_code == libc::CLD_EXITED { 0 } else { 128 };
        (info.si_pid() != 0).then(|| (info.si_pid(), signalled + info.si_status()))
    }
}

fn reap(daemon: &DaemonSocket) {
    while let Some((pid, code)) = zombie() {
        let link = daemon.run_root.join(shared::PIDS).join(pid.to_string());
        if let Ok(folder) = fs::read_link(&link) {
            // The folder is gone if the daemon was quicker and has removed the container.
            daemon.report(unless_missing(process::store(&folder.join(file::EXIT), &Exit { code, at: sys::now() })));
            daemon.report(unless_missing(fs::remove_file(&link)).context(|| format!("remove {}", link.display())));
        }
        // SAFETY: a null status is allowed.
        unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::__WALL) };
    }
}
