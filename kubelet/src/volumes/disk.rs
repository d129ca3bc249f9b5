//! The file system on a local block device: making it, repairing it, and mounting it for readers and writers at once.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;

use super::blocking;
use super::mount::{self, HELPER_TIMEOUT};

/// The exit code of blkid that says that it knows nothing on the device, or that it cannot read it.
const NOTHING_FOUND: i32 = 2;
/// The exit code of fsck that says that errors are left.
const ERRORS_LEFT: i32 = 4;
/// How long a program may take that goes over the whole device.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

fn is_read_only(options: &[String]) -> bool {
    options.iter().flat_map(|option| option.split(',')).any(|option| option == "ro")
}

pub(super) async fn mount(device: &Path, fs_type: &str, target: &Path, options: &[String]) -> Result<()> {
    let path = device.to_owned();
    let exclusive = OFlags::EXCL | OFlags::CLOEXEC;
    let is_in_use = blocking(move || Ok(rustix::fs::open(path, exclusive, Mode::empty()).err() == Some(Errno::BUSY)));
    if is_in_use.await? {
        // The kernel mounts it again only as read-only, or as writable, as it is already.
        let mount_as = async |access: &str| {
            mount::with_helper(fs_type, device.as_ref(), target, &[options, &[access.to_owned()]].concat()).await
        };
        return if mount_as("ro").await.is_ok() { Ok(()) } else { mount_as("rw").await };
    }
    if is_blank(device).await? {
        ensure!(!is_read_only(options), "{device:?} has no file system, and is read-only");
        format(device, fs_type).await?;
    } else if !is_read_only(options) {
        repair(device).await?;
    }
    mount::with_helper(fs_type, device.as_ref(), target, options).await
}

/// Makes this one mount read-only or writable, as `options` ask. The device's other mounts keep their access.
pub(super) async fn set_access(device: &Path, target: &Path, options: &[String]) -> Result<()> {
    let path = target.to_owned();
    let flags = blocking(move || Ok(rustix::fs::statvfs(path)?.f_flag)).await?;
    let remount = async |change: &[&str]| {
        let options: Vec<String> = options.iter().cloned().chain(change.iter().map(|it| it.to_string())).collect();
        mount::with_helper("none", device.as_ref(), target, &options).await
    };
    match (is_read_only(options), flags.contains(StatVfsMountFlags::RDONLY)) {
        (true, false) => remount(&["remount", "bind"]).await?,
        (false, true) => {
            // A write-protected device still serves a pod that only reads.
            if let Err(error) = remount(&["remount", "rw"]).await {
                tracing::warn!("{} stays read-only: {error:#}", device.display());
            }
        }
        _ => {}
    }
    Ok(())
}

/// Mends what fsck can mend unasked. As upstream, it fails only if fsck says that errors are left.
async fn repair(device: &Path) -> Result<()> {
    match mount::output("fsck".as_ref(), &["-a".as_ref(), device.as_ref()], DEVICE_TIMEOUT).await {
        Ok(checked) if checked.status.success() => {}
        Ok(checked) => {
            let said = [checked.stdout, checked.stderr].concat();
            let said = String::from_utf8_lossy(&said);
            let name = device.display();
            let is_damaged = checked.status.code() == Some(ERRORS_LEFT);
            ensure!(
                !is_damaged,
                "'fsck' found errors on device {name} but could not correct them: {:.1000}",
                said.trim()
            );
            tracing::warn!("fsck of {name} ended with {}: {:.1000}", checked.status, said.trim());
        }
        Err(error) if error.is::<std::io::Error>() => tracing::warn!("{} is not checked: {error:#}", device.display()),
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Whether the device can be read, and holds neither a file system nor a partition table.
async fn is_blank(device: &Path) -> Result<bool> {
    let path = device.to_owned();
    blocking(move || Ok(File::open(path)?.read_exact(&mut [0; 4096])?))
        .await
        .with_context(|| format!("read {device:?}"))?;
    let probed = mount::output("blkid".as_ref(), &["-p".as_ref(), device.as_ref()], HELPER_TIMEOUT).await?;
    match probed.status.code() {
        Some(0) => Ok(false),
        Some(NOTHING_FOUND) if probed.stderr.is_empty() => Ok(true),
        _ => bail!("blkid cannot tell what {device:?} holds: {}", String::from_utf8_lossy(&probed.stderr).trim()),
    }
}

async fn format(device: &Path, fs_type: &str) -> Result<()> {
    ensure!(fs_type.chars().all(|letter| letter.is_ascii_alphanumeric()), "{fs_type:?} is not a file system");
    let flags: &[&str] = if matches!(fs_type, "ext3" | "ext4") { &["-F", "-m0"] } else { &[] };
    let arguments: Vec<&OsStr> = flags.iter().map(OsStr::new).chain([device.as_os_str()]).collect();
    tracing::info!("{} is blank, and is formatted as {fs_type}", device.display());
    let made = mount::output(format!("mkfs.{fs_type}").as_ref(), &arguments, DEVICE_TIMEOUT).await?;
    ensure!(made.status.success(), "format {device:?}: {}", String::from_utf8_lossy(&made.stderr).trim());
    Ok(())
}
