//! Processes, named so that a reused number is never mistaken for them.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::Context;
use crate::folders::{file, shared};
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    pub pid: i32,
    /// Clock ticks from the boot to the process's birth.
    pub ticks: u64,
    pub at: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub at: i64,
}

/// A wait status as a shell would report it.
pub fn exit_code(status: i32) -> i32 {
    if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) }
}

pub fn load<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    fs::read(path).and_then(|text| Ok(serde_json::from_slice(&text)?)).context(|| format!("read {}", path.display()))
}

pub fn store(path: &Path, value: &impl Serialize) -> io::Result<()> {
    fs::write(path, serde_json::to_vec(value)?).context(|| format!("write {}", path.display()))
}

/// The fields of /proc/PID/stat, with the state, which proc(5) numbers 3, at index 0.
fn stat(pid: impl std::fmt::Display) -> Option<Vec<String>> {
    let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let text = String::from_utf8_lossy(&text);
    Some(text.rsplit_once(')')?.1.split_whitespace().map(String::from).collect())
}

fn ticks(stat: &[String]) -> Option<u64> {
    stat.get(19)?.parse().ok()
}

/// The addresses of this process's command line.
pub fn own_arguments() -> Option<std::ops::Range<usize>> {
    let stat = stat("self")?;
    Some(stat.get(45)?.parse().ok()?..stat.get(46)?.parse().ok()?)
}

impl Started {
    /// Notes in `folder` that the unreaped process `pid` is its main one, and asks the reaper to record its exit.
    pub fn announce(pid: i32, at: i64, run_root: &Path, folder: &Path) -> io::Result<Self> {
        let ticks = stat(pid).and_then(|stat| ticks(&stat));
        let started =
            Self { pid, at, ticks: ticks.ok_or_else(|| io::Error::other("the new process is not in /proc"))? };
        let link = run_root.join(shared::PIDS).join(pid.to_string());
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(folder, &link).context(|| format!("create {}", link.display()))?;
        store(&folder.join(file::STARTED), &started)?;
        Ok(started)
    }

    fn stat(&self) -> Option<Vec<String>> {
        stat(self.pid).filter(|stat| ticks(stat) == Some(self.ticks))
    }
}

/// A hold on a process, alive or not yet reaped when it was taken.
pub struct Handle {
    pub started: Started,
    fd: AsyncFd<OwnedFd>,
}

impl Handle {
    pub fn new(started: Started, fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { started, fd: sys::watch(fd, Interest::READABLE)? })
    }

    /// `None` if the process is gone.
    pub fn find(started: Started) -> io::Result<Option<Self>> {
        let Some(pid) = started.stat().and_then(|_| Pid::from_raw(started.pid)) else { return Ok(None) };
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(fd) if started.stat().is_some() => Self::new(started, fd).map(Some),
            Err(error) if started.stat().is_some() => Err(error).context(|| format!("open process {}", started.pid)),
            _ => Ok(None),
        }
    }

    pub async fn exited(&self) {
        if self.fd.readable().await.is_err() {
            // Only a runtime that is shutting down fails here, and that says nothing of the process.
            std::future::pending().await
        }
    }

    /// How an exited process ended. The reaper writes before it reaps, so one of the first three looks succeeds
    /// unless the process has outlived its reaper.
    pub fn exit(&self, folder: &Path) -> Option<Exit> {
        let recorded = || load(&folder.join(file::EXIT)).ok();
        let of_status = |status| Exit { code: exit_code(status), at: sys::now() };
        let zombie = || self.started.stat()?.get(49)?.parse().ok().map(of_status);
        recorded().or_else(zombie).or_else(recorded).or_else(|| sys::reaped_status(self).map(of_status))
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.get_ref().as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_exit_code_is_read_before_anyone_reaps() {
        let mut child = std::process::Command::new("sh").args(["-c", "exit 7"]).spawn().unwrap();
        let pid = child.id() as i32;
        let started = Started { pid, ticks: ticks(&stat(pid).unwrap()).unwrap(), at: 0 };
        assert!(Handle::find(Started { ticks: started.ticks + 1, ..started }).unwrap().is_none());
        let handle = Handle::find(started).unwrap().unwrap();
        handle.exited().await;
        assert_eq!(handle.exit(Path::new("/nonexistent")).unwrap().code, 7);
        child.wait().unwrap();
    }
}
