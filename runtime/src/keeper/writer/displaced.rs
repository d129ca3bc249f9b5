//! Notices when a log file is deleted or moved, also while its container is silent.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

pub struct LogWatcher(OwnedFd);

impl LogWatcher {
    /// Its events come to `events` with `key`.
    pub fn new(events: &OwnedFd, key: u64) -> io::Result<Self> {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        epoll::add(events, &watcher, EventData::new_u64(key), EventFlags::IN)?;
        Ok(Self(watcher))
    }

    /// The watch ends at its first event, or with the file. An open file's deletion shows as a change of attributes.
    pub fn watch(&self, log: &Path) -> io::Result<i32> {
        Ok(inotify::add_watch(&self.0, log, WatchFlags::ATTRIB | WatchFlags::MOVE_SELF | WatchFlags::ONESHOT)?)
    }

    /// The watches that have ended.
    pub fn fired(&self) -> Vec<i32> {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        std::iter::from_fn(|| reader.next().ok().map(|event| event.wd())).collect()
    }
}
