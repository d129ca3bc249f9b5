//! A worker's way back from a container's namespaces.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::enter;
use crate::error::Context;

const VISITED: [(&str, libc::c_int); 5] = [
    ("mnt", libc::CLONE_NEWNS),
    ("pid", libc::CLONE_NEWPID),
    ("net", libc::CLONE_NEWNET),
    ("ipc", libc::CLONE_NEWIPC),
    ("uts", libc::CLONE_NEWUTS),
];

pub struct Host {
    processes: File,
    namespaces: Vec<(File, libc::c_int)>,
}

impl Host {
    pub fn open() -> io::Result<Self> {
        let namespaces = VISITED.iter().map(|(name, kind)| Ok((File::open(format!("/proc/self/ns/{name}"))?, *kind)));
        Ok(Self { processes: File::open("/proc")?, namespaces: namespaces.collect::<io::Result<_>>()? })
    }

    /// The host's /proc.
    pub fn processes(&self) -> BorrowedFd<'_> {
        self.processes.as_fd()
    }

    /// Enters the namespaces of the process `container`, but for those that only a child may enter: user and cgroup.
    pub fn enter_container(&self, container: &OwnedFd) -> io::Result<()> {
        enter(container, VISITED.iter().fold(0, |all, (_, kind)| all | kind)).context(|| "enter the container")
    }

    pub fn return_to_host(&self) -> io::Result<()> {
        self.namespaces
            .iter()
            .try_for_each(|(namespace, kind)| enter(namespace, *kind))
            .context(|| "leave the container")
    }
}
