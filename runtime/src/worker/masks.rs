//! Hides the kernel's sensitive files, and makes its settings read-only.
//!
//! This comes after the volumes, so that a volume at /sys or /proc uncovers nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::error::Context;
use crate::overlay;
use crate::sys::MountChange;

pub struct Masks {
    pub hidden: Vec<String>,
    pub read_only: Vec<String>,
}

impl Masks {
    /// `null` is /dev/null, opened before a volume could cover it.
    pub fn apply(&self, root: &OwnedFd, null: &OwnedFd) -> io::Result<()> {
        for path in &self.read_only {
            cover(root, path, read_only_copy).context(|| format!("make {path} read-only"))?;
        }
        let empty = |place: &OwnedFd| {
            if overlay::is_folder(place)? { empty_folder() } else { overlay::clone_tree(null, Path::new("")) }
        };
        self.hidden.iter().try_for_each(|path| cover(root, path, empty).context(|| format!("mask {path}")))
    }
}

/// A path that this kernel does not have needs no cover.
fn cover(root: &OwnedFd, path: &str, with: impl Fn(&OwnedFd) -> io::Result<OwnedFd>) -> io::Result<()> {
    match overlay::open_beneath(root, Path::new(path), OFlags::PATH) {
        Ok(place) => overlay::attach(with(&place)?, place),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn read_only_copy(place: &OwnedFd) -> io::Result<OwnedFd> {
    let tree = overlay::clone_tree(place, Path::new(""))?;
    MountChange::read_only().apply(&tree, false).map(|()| tree)
}

fn empty_folder() -> io::Result<OwnedFd> {
    let tmpfs = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_create(&tmpfs)?;
    Ok(rustix::mount::fsmount(tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?)
}
