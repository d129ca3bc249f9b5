//! Starting a child inside a cgroup, without the kernel's slow path for moving a process.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use crate::cgroups::Group;
use crate::error::Context;
use crate::sys::{self, Child};

/// A group's files, opened while the host's are still in reach.
pub struct CgroupFiles {
    v2: Option<OwnedFd>,
    /// A thread that moves itself through `tasks` takes no machine-wide lock.
    v1: Vec<File>,
}

impl CgroupFiles {
    pub fn open(path: &str) -> io::Result<Self> {
        let mut cgroup = Self { v2: None, v1: Vec::new() };
        for (hierarchy, folder) in Group::new(path)?.folders() {
            let action = || format!("open the cgroup {}", folder.display());
            if hierarchy.is_v2() {
                cgroup.v2 = Some(File::open(&folder).context(action)?.into());
            } else {
                cgroup.v1.push(OpenOptions::new().write(true).open(folder.join("tasks")).context(action)?);
            }
        }
        Ok(cgroup)
    }

    /// The group of the container's main process. A container that runs an init system keeps it in a subgroup,
    /// and v2 then admits no process above that.
    pub fn beside(path: &str, pid: i32) -> io::Result<Self> {
        let current = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let current = current.strip_prefix("0::").map(str::trim_end);
        Self::open(current.filter(|current| std::path::Path::new(current).starts_with(path)).unwrap_or(path))
    }

    /// Forks into new `namespaces`. The child, which gets `None`, must call [`join`](Self::join).
    pub fn fork(&self, namespaces: libc::c_int) -> io::Result<Option<Child>> {
        // SAFETY: a worker has one thread.
        unsafe { sys::clone(namespaces, self.v2.as_ref().map(AsFd::as_fd)) }.context(|| "fork into the cgroup")
    }

    pub fn join(self) -> io::Result<()> {
        self.v1.into_iter().try_for_each(|mut tasks| tasks.write_all(b"0")).context(|| "join the cgroup")
    }
}
