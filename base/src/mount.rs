//! Asking the kernel about mounts, and undoing them.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags};

/// A path that leads to exactly the file that is open.
pub fn path_of(file: BorrowedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Whether something is mounted at `path`. It asks nothing of that file system, which may be dead.
pub fn is_mount_point(path: &Path) -> io::Result<bool> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let opened = fs::open(parent, flags, Mode::empty())
        .and_then(|parent| fs::openat2(parent, name, flags | OFlags::NOFOLLOW, Mode::empty(), ResolveFlags::NO_XDEV));
    match opened {
        Err(Errno::XDEV) => Ok(true),
        Ok(_) | Err(Errno::NOENT) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Takes away the topmost mount at `path`.
pub fn unmount(path: &Path) -> io::Result<()> {
    match rustix::mount::unmount(path, UnmountFlags::NOFOLLOW) {
        Err(Errno::BUSY) => {
            // Mounts inside a bind mount have peers at its source, and those must not go with it.
            rustix::mount::mount_change(path, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            Ok(rustix::mount::unmount(path, UnmountFlags::NOFOLLOW | UnmountFlags::DETACH)?)
        }
        result => Ok(result?),
    }
}
