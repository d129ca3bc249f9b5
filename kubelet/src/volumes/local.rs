//! Local PersistentVolumes: a folder or a block device of this machine.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::layout::{self, PodFolder};
use super::pod::{Location, ReadyVolume};
use super::usage::UsageSource;
use super::{blocking, disk, host_path, mount};

pub(super) async fn block_device(path: PathBuf) -> Result<ReadyVolume> {
    blocking(move || {
        host_path::check(&path, "BlockDevice")?;
        Ok(ReadyVolume::at(Location::Device(path.canonicalize()?), UsageSource::None))
    })
    .await
}

/// `is_mounted` says that an earlier attempt, which was cut short, has mounted it.
pub(super) async fn mount(
    path: &Path,
    fs_type: Option<&str>,
    target: &Path,
    mut options: Vec<String>,
    is_mounted: bool,
) -> Result<()> {
    let kind = tokio::fs::metadata(path).await.with_context(|| format!("path {path:?}"))?.file_type();
    if kind.is_block_device() {
        let fs_type = fs_type.filter(|name| !name.is_empty()).unwrap_or("ext4");
        if !is_mounted {
            disk::mount(path, fs_type, target, &options).await?;
        }
        return disk::set_access(path, target, &options).await;
    }
    if is_mounted {
        return Ok(());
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
