//! Local PersistentVolumes: a folder or a block device of this machine.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::layout::{self, PodFolder};
use super::mount::{self, HELPER_TIMEOUT};
use super::pod::{Location, ReadyVolume};
use super::usage::UsageSource;
use super::{blocking, host_path};

/// The exit code of blkid that says that it knows nothing on the device, or that it cannot read it.
const NOTHING_FOUND: i32 = 2;

pub(super) async fn block_device(path: PathBuf) -> Result<ReadyVolume> {
    blocking(move || {
        host_path::check(&path, "BlockDevice")?;
        Ok(ReadyVolume::at(Location::Device(path.canonicalize()?), UsageSource::None))
    })
    .await
}

pub(super) async fn mount(path: &Path, fs_type: Option<&str>, target: &Path, mut options: Vec<String>) -> Result<()> {
    let kind = tokio::fs::metadata(path).await.with_context(|| format!("path {path:?}"))?.file_type();
    if kind.is_block_device() {
        let fs_type = fs_type.filter(|name| !name.is_empty()).unwrap_or("ext4");
        if is_blank(path).await? {
            ensure!(!options.iter().any(|option| option == "ro"), "{path:?} has no file system, and is read-only");
            format(path, fs_type).await?;
        }
        return mount::with_helper(fs_type, path.as_ref(), target, &options).await;
    }
    ensure!(kind.is_dir(), "path {path:?} is neither a directory nor a block device");
    if options.is_empty() {
        let path = path.to_owned();
        let target = target.to_owned();
        return blocking(move || rustix::mount::mount_bind(&path, target).with_context(|| format!("bind {path:?}")))
            .await;
    }
    options.insert(0, "bind".into());
    mount::with_helper("none", path.as_ref(), target, &options).await
}

/// The group of the volume mounted at `target`, if another pod has the same volume mounted. It blocks.
pub(super) fn group_if_shared(pod: &PodFolder, target: &Path) -> Result<Option<u32>> {
    let own = target.metadata().with_context(|| format!("look at {}", target.display()))?;
    for other in PodFolder::all(&pod.root)?.iter().filter(|other| other.uid != pod.uid) {
        for name in layout::names_in(&other.volumes().join(layout::LOCAL))? {
            // With nothing mounted there, it is a folder of its own.
            let theirs = other.volume(layout::LOCAL, &name).metadata();
            if theirs.is_ok_and(|theirs| (theirs.dev(), theirs.ino()) == (own.dev(), own.ino())) {
                return Ok(Some(own.gid()));
            }
        }
    }
    Ok(None)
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
    let made = mount::output(format!("mkfs.{fs_type}").as_ref(), &arguments, HELPER_TIMEOUT * 15).await?;
    ensure!(made.status.success(), "format {device:?}: {}", String::from_utf8_lossy(&made.stderr).trim());
    Ok(())
}
