//! Takes a pod's volumes down from what is on disk, with no need of its spec.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coracle_base::id::PodUid;
use coracle_base::tree;
use futures::future::join_all;

use super::csi::{self, VolumePaths};
use super::layout::{self, PodFolder};
use super::{Shared, blocking, flex, mount, persistent};

/// The kinds whose contents belong to the pod, and end with it.
const EPHEMERAL_PLUGINS: [&str; 5] = [
    layout::EMPTY_DIR,
    layout::CONFIG_MAP,
    "kubernetes.io~secret",
    "kubernetes.io~downward-api",
    "kubernetes.io~projected",
];

/// The volumes that only their drivers can take down.
struct Remaining {
    csi: Vec<VolumePaths>,
    /// The driver's folder name and the mount point.
    flex: Vec<(String, PathBuf)>,
}

pub(super) async fn tear_down(volumes: Arc<Shared>, pod: PodFolder) -> Result<()> {
    let _pod_lock = volumes.pod_locks.of(&pod.uid).write_owned().await;
    let folder = pod.clone();
    let Some(remaining) = blocking(move || remove_own(&folder)).await? else { return Ok(()) };
    let folder = pod.clone();
    let ever_ready = blocking(move || persistent::ever_ready(&folder)).await?;
    let unpublish = async |paths: VolumePaths| {
        let name = paths.name.clone();
        Box::pin(csi::tear_down(volumes.clone(), paths, ever_ready.contains(&name)))
            .await
            .with_context(|| format!("volume {name}"))
    };
    let mut results = join_all(remaining.csi.into_iter().map(unpublish)).await;
    for (driver, target) in remaining.flex {
        results.push(flex::unmount(&volumes.config().volume_plugin_dir, &driver, &target).await);
    }
    results.into_iter().collect::<Result<()>>()?;
    blocking(move || remove_rest(&pod)).await
}

/// Takes a pod's volumes down when no driver is left to ask: theirs are only unmounted. It blocks.
pub fn tear_down_without_drivers(root: &Path, uid: &PodUid) -> Result<()> {
    let pod = PodFolder::new(root, uid)?;
    let Some(remaining) = remove_own(&pod)? else { return Ok(()) };
    for paths in remaining.csi {
        release(&paths.target())?;
        if let Some(data) = paths.read()?
            && !paths.is_shared(&data)?
        {
            release(&paths.staging(&data))?;
        }
    }
    remaining.flex.iter().try_for_each(|(_, target)| release(target))?;
    remove_rest(&pod)
}

/// Takes down all that needs no driver. Returns `None` if that was everything.
fn remove_own(pod: &PodFolder) -> Result<Option<Remaining>> {
    tree::unmount_and_remove(&pod.sub_paths())?;
    tree::unmount_and_remove(&pod.memory())?;
    let mut remaining = Remaining { csi: VolumePaths::all_of(pod)?, flex: Vec::new() };
    for plugin in layout::names_in(&pod.volumes())? {
        let folder = pod.volumes().join(&plugin);
        if EPHEMERAL_PLUGINS.contains(&plugin.as_str()) {
            tree::unmount_and_remove(&folder)?;
        } else if plugin != layout::CSI {
            for target in layout::names_in(&folder)?.iter().map(|name| folder.join(name)) {
                if flex::is_driver(&plugin) {
                    remaining.flex.push((plugin.clone(), target));
                } else {
                    release(&target)?;
                }
            }
        }
    }
    if remaining.csi.is_empty() && remaining.flex.is_empty() {
        remove_rest(pod).map(|()| None)
    } else {
        Ok(Some(remaining))
    }
}

fn release(target: &Path) -> Result<()> {
    while mount::is_mount_point(target)? {
        mount::unmount(target).with_context(|| format!("unmount {}", target.display()))?;
    }
    layout::remove_mount_point(target)
}

fn remove_rest(pod: &PodFolder) -> Result<()> {
    [pod.volumes(), pod.block_volumes(), pod.records()].iter().try_for_each(|folder| tree::remove_tree(folder))
}
