//! A mount namespace with nothing of the host's in it.
//!
//! A container's own namespace begins as a copy of this one. A copy of the host's, where every pod has mounts, would
//! make each start slower than the last.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use crate::error::Context;
use crate::overlay::{OwnMounts, on_own_thread};

/// An empty folder. The namespace has only that and /proc.
pub const STAGE: &str = "/stage";

/// `scratch` is any folder of the host.
pub fn make(scratch: &Path) -> io::Result<OwnedFd> {
    let made = on_own_thread(|| {
        OwnMounts::enter()?;
        let namespace = File::open("/proc/thread-self/ns/mnt")?;
        replace_root(scratch, MountFlags::empty(), || {
            fs::create_dir(STAGE.trim_start_matches('/'))?;
            fs::create_dir("proc")?;
            Ok(rustix::mount::mount("proc", "proc", "proc", MountFlags::empty(), c"")?)
        })?;
        Ok(namespace.into())
    });
    made.context(|| "make an empty mount namespace")
}

/// Replaces all the mounts of the caller's own namespace with a new tmpfs, in which `populate` runs first.
pub fn replace_root(scratch: &Path, flags: MountFlags, populate: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    rustix::mount::mount("empty", scratch, "tmpfs", flags, c"mode=555")?;
    rustix::process::chdir(scratch)?;
    populate()?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}
