//! A worker: a fork of the reaper that does one job for the daemon, or one exec after another, and exits.
//!
//! It has a single thread, so it may fork again, change namespaces and call libcontainer.

mod binds;
mod cgroup;
mod confine;
mod drain;
mod exec;
mod external;
mod gvisor;
mod host;
mod init;
mod masks;
pub mod oci;
mod post_start;
mod sandbox;
mod start;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, Uid};
use rustix::process::{DumpableBehavior, WaitId, WaitIdOptions};

use crate::error::Context;
use crate::launch::Launch;
use crate::protocol::{Job, Pins, Reply};
use crate::{checkpoint, sys, wire};

pub fn run(daemon: OwnedFd, run_root: &Path) {
    if let Err(error) = work(&daemon, run_root) {
        let _ = wire::send(&daemon, &Reply::Failed(error.to_string()), &[]);
    }
}

fn work(daemon: &OwnedFd, run_root: &Path) -> io::Result<()> {
    // Standard input is the reaper's listening socket.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    // Keeps a container's processes out of our children's /proc/PID until these execute their command.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    // Hooks and external runtimes would inherit the reaper's blocked SIGCHLD.
    sys::reset_signals();
    match wire::receive(daemon)? {
        (Job::Sandbox(plan), _) => sandbox::create(daemon, run_root, &plan),
        (Job::SetSysctls { pins, sysctls }, _) => {
            sandbox::set_sysctls(&pins, &sysctls)?;
            wire::send(daemon, &Reply::Done, &[])
        }
        (Job::Start { folder, pause }, fds) => start::start(daemon, run_root, &folder, pause, fds),
        (Job::BootGvisor { folder }, _) => gvisor::boot(daemon, run_root, &folder),
        (Job::Signal { folder, signal }, _) => {
            gvisor::signal(&Launch::load(&folder)?, &folder, None, signal)?;
            wire::send(daemon, &Reply::Done, &[])
        }
        (Job::Checkpoint(job), _) => {
            checkpoint::take(daemon, &job)?;
            wire::send(daemon, &Reply::Done, &[])
        }
        (Job::Exec(first), fds) => exec::serve(daemon, first, fds),
        (Job::Release { folder }, _) => {
            start::release(&folder)?;
            wire::send(daemon, &Reply::Done, &[])
        }
        (Job::Proceed, _) => Err(io::Error::other("the worker was given no job")),
    }
}

/// Locks `folder` until this worker exits, so that a new daemon waits to see what became of the job.
fn lock_and_await_cgroup(daemon: &OwnedFd, folder: &Path) -> io::Result<File> {
    let lock = File::open(folder).context(|| format!("open {}", folder.display()))?;
    lock.lock()?;
    // A daemon that died before the lock was taken may have been replaced already.
    wire::send(daemon, &Reply::NeedsGroup { pid: rustix::process::getpid().as_raw_pid() }, &[])?;
    wire::receive::<Job>(daemon)?;
    Ok(lock)
}

/// Lets the daemon, if it has asked for the `pause`, show the process to its NRI plugins.
fn await_plugins(pause: Option<&OwnedFd>, pid: i32) -> io::Result<()> {
    let Some(daemon) = pause else { return Ok(()) };
    wire::send(daemon, &Reply::Paused { pid }, &[])?;
    wire::receive::<Job>(daemon).map(drop)
}

/// Writes to a file of the calling thread in the /proc that `processes` is.
fn write_own(processes: BorrowedFd, file: &str, text: &str) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let file = rustix::fs::openat(processes, format!("thread-self/{file}"), flags, Mode::empty())?;
    File::from(file).write_all(text.as_bytes())
}

/// Tells whether it was allowed: lowering the score needs CAP_SYS_RESOURCE.
fn set_oom_score(processes: impl AsFd, score: i64) -> bool {
    write_own(processes.as_fd(), "oom_score_adj", &score.clamp(-1000, 1000).to_string()).is_ok()
}

fn enter(namespace: impl AsFd, kinds: libc::c_int) -> io::Result<()> {
    // SAFETY: no memory is passed.
    sys::check(unsafe { libc::setns(namespace.as_fd().as_raw_fd(), kinds) }).map(drop)
}

fn enter_pins(pins: &Pins) -> io::Result<()> {
    pins.each().try_for_each(|(pin, name, kind)| {
        File::open(pin).and_then(|pin| enter(pin, kind)).context(|| format!("enter the pod's {name} namespace"))
    })
}

/// Inside a user namespace, takes the ids of its root in place of the host's.
fn become_namespace_root() -> io::Result<()> {
    confine::set_ids(0, 0, &[])
}

/// A process can open /dev/stdout and its siblings only if their pipes are its own.
fn chown_pipes(streams: &[OwnedFd], host_uid: u32) -> io::Result<()> {
    for stream in streams {
        if FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode) == FileType::Fifo {
            rustix::fs::fchown(stream, Some(Uid::from_raw(host_uid)), None)?;
        }
    }
    Ok(())
}

fn take_streams([input, output, errors]: [BorrowedFd; 3]) -> io::Result<()> {
    rustix::stdio::dup2_stdin(input)?;
    rustix::stdio::dup2_stdout(output)?;
    Ok(rustix::stdio::dup2_stderr(errors)?)
}

fn missing_descriptor<T>(_: T) -> io::Error {
    io::Error::other("the job lacks a descriptor; the keeper may have run out of them")
}

/// Ends a child that could not execute its command, and tells the worker why.
fn exit_with_error(report: impl AsFd, cause: &io::Error) -> ! {
    let _ = wire::send(report, &Reply::Failed(cause.to_string()), &[]);
    sys::exit(127)
}

/// Reads a child's reports until its exec closes the socket. One of them may carry a terminal.
fn await_exec(report: &OwnedFd) -> io::Result<Option<OwnedFd>> {
    let mut terminal = None;
    loop {
        match wire::receive(report) {
            Ok((Reply::Failed(cause), _)) => return Err(io::Error::other(cause)),
            Ok((_, mut fds)) => terminal = fds.pop(),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(terminal),
            Err(error) => return Err(error),
        }
    }
}

/// Waits for a child, and gives its exit code.
fn wait(child: &OwnedFd) -> io::Result<i32> {
    let status =
        rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(child.as_fd()), WaitIdOptions::EXITED))?;
    let code =
        status.and_then(|status| status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)));
    code.ok_or_else(|| io::Error::other("the process ended without a status"))
}
