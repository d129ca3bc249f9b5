//! The kernel's notice that a group is short of memory.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use futures::future::select_all;
use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::group::write;
use super::{Group, layout};
use crate::error::Context;

/// Wakes its owner to look at the figures. It can wake often under pressure, so pause between looks.
pub struct MemoryWatch {
    sources: Vec<AsyncFd<OwnedFd>>,
    interest: Interest,
}

impl MemoryWatch {
    pub(super) fn open(group: &Group, threshold: Option<u64>) -> io::Result<Self> {
        let folder = group.folder("memory").ok_or_else(|| io::Error::other("this host has no memory cgroup"))?;
        let (sources, interest) = if layout::get().is_v2() {
            let events = File::open(folder.join("memory.events")).map(OwnedFd::from);
            (stall_trigger(&folder).into_iter().chain(events).collect(), Interest::PRIORITY)
        } else {
            (vec![v1_events(&folder, threshold)?], Interest::READABLE)
        };
        if sources.is_empty() {
            return Err(io::Error::other(format!("{} offers no memory events", folder.display())));
        }
        let sources = sources.into_iter().map(|fd| crate::sys::watch(fd, interest)).collect::<Result<_, _>>()?;
        Ok(Self { sources, interest })
    }

    /// Returns at the next event. Safe to cancel.
    pub async fn changed(&mut self) {
        let waits = self.sources.iter().map(|source| Box::pin(source.ready(self.interest)));
        let (Ok(mut ready), ..) = select_all(waits).await else { return std::future::pending().await };
        ready.clear_ready();
        // Reading resets an eventfd, and arms memory.events again.
        let mut text = [0; 256];
        let _ = rustix::io::pread(ready.get_inner(), &mut text, 0)
            .or_else(|_| rustix::io::read(ready.get_inner(), &mut text));
    }
}

fn stall_trigger(folder: &Path) -> io::Result<OwnedFd> {
    let mut file = OpenOptions::new().read(true).write(true).open(folder.join("memory.pressure"))?;
    // A window under two seconds needs CAP_SYS_RESOURCE.
    file.write_all(b"some 10000 500000\0").or_else(|_| file.write_all(b"some 20000 2000000\0"))?;
    Ok(file.into())
}

fn v1_events(folder: &Path, threshold: Option<u64>) -> io::Result<OwnedFd> {
    let events = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let crossing = threshold.map(|bytes| ("memory.usage_in_bytes", bytes.to_string()));
    for (name, argument) in crossing.into_iter().chain([("memory.pressure_level", "low,hierarchy".into())]) {
        let file = File::open(folder.join(name)).context(|| format!("open {name} in {}", folder.display()))?;
        let request = format!("{} {} {argument}", events.as_raw_fd(), file.as_raw_fd());
        write(&folder.join("cgroup.event_control"), &request)?;
    }
    Ok(events)
}
