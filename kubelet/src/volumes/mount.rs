//! Mounts on the host.

use std::ffi::{CString, OsStr};
use std::io;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub(super) use coracle_base::mount::{is_mount_point, path_of, unmount};
use rustix::mount::MountFlags;
use rustix::process::{Pid, Signal, kill_process_group};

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
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let doing = || format!("run {}", program.display());
    let child = command.process_group(0).kill_on_drop(true).spawn().with_context(doing)?;
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let Ok(ended) = tokio::time::timeout(timeout, child.wait_with_output()).await else {
        // The work is done by a child, such as mount.nfs, which would go on beside the next attempt.
        let _ = group.map(|group| kill_process_group(group, Signal::KILL));
        bail!("{} did not end in {timeout:?}", program.display());
    };
    ended.with_context(doing)
}

/// Mounts through mount(8), which knows the options that users write and the helpers of network file systems.
pub(super) async fn with_helper(kind: &str, source: &OsStr, target: &Path, options: &[String]) -> Result<()> {
    let options = if options.is_empty() { "defaults".to_owned() } else { options.join(",") };
    let [t, kind, o, options, end] = ["-t", kind, "-o", &options, "--"].map(OsStr::new);
    let ended = output("mount".as_ref(), &[t, kind, o, options, end, source, target.as_ref()], HELPER_TIMEOUT).await?;
    let output_text = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "mount {} failed ({}): {}", source.display(), ended.status, output_text.trim());
    // With the option `bg` or `nofail`, a failure passes for a success.
    ensure!(is_mount_point(target)?, "mount {} mounted nothing: {}", source.display(), output_text.trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[tokio::test]
    async fn a_program_that_is_given_up_leaves_no_child() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
        let arguments = ["-c".as_ref(), r#"(sleep 60; echo survived) >"$0" & wait"#.as_ref(), pipe.as_os_str()];
        let mut running = Box::pin(output("sh".as_ref(), &arguments, Duration::from_millis(100)));
        assert!(futures::poll!(&mut running).is_pending());
        let mut from_child = std::fs::File::open(&pipe).unwrap();
        assert!(running.await.unwrap_err().to_string().contains("did not end"));
        assert_eq!(from_child.read(&mut [0; 16]).unwrap(), 0);
    }
}
