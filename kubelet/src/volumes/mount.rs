//! Mounts on the host.

use std::ffi::{CString, OsStr};
use std::io;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub(super) use coracle_base::mount::{is_mount_point, path_of, unmount};
use rustix::mount::MountFlags;

/// How long a mount helper or a driver may take.
pub(super) const HELPER_TIMEOUT: Duration = Duration::from_secs(120);

/// Whether anything is at `path`. It asks nothing of a file system that is mounted there, which may be dead.
pub(super) fn is_present(path: &Path) -> Result<bool> {
    Ok(is_mount_point(path)? || path.symlink_metadata().is_ok())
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
    let output_text = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "mount {} failed ({}): {}", source.display(), ended.status, output_text.trim());
    Ok(())
}
