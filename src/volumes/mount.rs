//! Mounts on the host.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

/// How long a mount helper or a driver may take.
pub(super) const HELPER_TIMEOUT: Duration = Duration::from_secs(120);

/// A path that leads to exactly the file that is open.
pub(super) fn path_of(file: BorrowedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Whether something is mounted at `path`. It asks nothing of that file system, which may be dead.
pub(super) fn is_mount_point(path: &Path) -> io::Result<bool> {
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
pub(super) fn unmount(path: &Path) -> io::Result<()> {
    match rustix::mount::unmount(path, UnmountFlags::NOFOLLOW) {
        Err(Errno::BUSY) => {
            // Mounts inside a bind mount have peers at its source, and those must not go with it.
            rustix::mount::mount_change(path, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            Ok(rustix::mount::unmount(path, UnmountFlags::NOFOLLOW | UnmountFlags::DETACH)?)
        }
        result => Ok(result?),
    }
}

pub(super) fn memory(kind: &str, target: &Path, options: &str) -> io::Result<()> {
    Ok(rustix::mount::mount(kind, target, kind, MountFlags::empty(), CString::new(options)?.as_c_str())?)
}

/// Mounts a tmpfs that stays out of swap, on kernels that can promise it (6.4 and later).
pub(super) fn tmpfs(target: &Path, options: &str) -> Result<()> {
    memory("tmpfs", target, &format!("{options},noswap"))
        .or_else(|_| memory("tmpfs", target, options))
        .with_context(|| format!("mount a tmpfs on {}", target.display()))
}

/// Runs a program of the host to its end, with no shell between.
pub(super) async fn output(program: &OsStr, arguments: &[&OsStr], timeout: Duration) -> Result<Output> {
    let mut command = tokio::process::Command::new(program);
    let running = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let ended = tokio::time::timeout(timeout, running).await;
    let ended = ended.ok().with_context(|| format!("{} did not end in {timeout:?}", program.display()))?;
    ended.with_context(|| format!("run {}", program.display()))
}

/// Mounts through mount(8), which knows the options that users write and the helpers of network file systems.
pub(super) async fn with_helper(kind: &str, source: &OsStr, target: &Path, options: &[String]) -> Result<()> {
    let options = if options.is_empty() { "defaults".to_owned() } else { options.join(",") };
    let [t, kind, o, options, end] = ["-t", kind, "-o", &options, "--"].map(OsStr::new);
    let ended = output("mount".as_ref(), &[t, kind, o, options, end, source, target.as_ref()], HELPER_TIMEOUT).await?;
    let said = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "mount {} failed ({}): {}", source.display(), ended.status, said.trim());
    Ok(())
}
