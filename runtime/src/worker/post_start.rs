//! The result of a container's postStart hook, kept for a daemon that restarts while the hook runs.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::folders::file;

const LOCK_RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

#[derive(Serialize, Deserialize)]
pub struct HookResult {
    pub code: i32,
    /// The start of what the hook wrote while no daemon was reading.
    pub output: Vec<u8>,
}

/// Locked by the worker that runs the hook, and empty until the hook has ended.
pub struct HookFile(File);

impl HookFile {
    /// Waits for any other worker that runs the hook. Fails if `daemon` goes away first.
    pub fn lock(folder: &Path, daemon: &OwnedFd) -> io::Result<Self> {
        let path = folder.join(file::POST_START);
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.context(|| format!("open {}", path.display()))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::Error(error)) => return Err(error).context(|| format!("lock {}", path.display())),
                Err(TryLockError::WouldBlock) => {}
            }
            if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(daemon, PollFlags::IN)], Some(&LOCK_RETRY)))? > 0 {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
        }
    }

    /// `None` if the hook has not run, or if its worker was killed before it ended.
    pub fn result(&self) -> Option<HookResult> {
        serde_json::from_str(&io::read_to_string(&self.0).ok()?).ok()
    }

    pub fn store(mut self, result: &HookResult) -> io::Result<()> {
        self.0.set_len(0)?;
        self.0.write_all(&serde_json::to_vec(result)?)
    }
}
