//! Takes a CSI volume down, from what is on disk.
//!
//! A call that the driver has refused for good needs no undoing. The staging folder and the mark `unpublished` tell
//! which calls may have had an effect.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coracle_base::tree;
use coracle_proto::plugins::csi::{Ability, Node, NodeUnpublishVolumeRequest, NodeUnstageVolumeRequest};

use super::driver::{Driver, is_final, text, undo};
use super::paths::VolumePaths;
use crate::volumes::{Shared, blocking, layout, mount};

/// A driver that could never set a volume up may refuse to take it down as well. That is no fault if the kernel has
/// nothing mounted at `path`.
async fn unless_never_mounted(answer: Result<()>, path: &Path, was_ever_ready: bool) -> Result<()> {
    let Err(error) = answer else { return Ok(()) };
    let path = path.to_owned();
    if was_ever_ready || !is_final(&error) || blocking(move || Ok(mount::is_mount_point(&path)?)).await? {
        return Err(error);
    }
    tracing::warn!("a volume that was never mounted is dropped, though its driver objects: {error:#}");
    Ok(())
}

/// Unpublishes a volume, and unstages it if no other pod has it.
pub(in crate::volumes) async fn tear_down(
    volumes: Arc<Shared>,
    paths: VolumePaths,
    was_ever_ready: bool,
) -> Result<()> {
    let target = paths.target();
    let own_paths = paths.clone();
    let Some(data) = blocking(move || own_paths.read()).await? else {
        return blocking(move || tear_down_without_driver(&paths)).await;
    };
    let _volume_lock = volumes.volume_locks.of(&data.unique_name()).write_owned().await;
    let volume_id = data.volume_handle.clone();
    let own_paths = paths.clone();
    if blocking(move || own_paths.may_be_published()).await? {
        let driver = Driver::connect(&volumes.drivers, &data.driver_name).await?;
        let request = NodeUnpublishVolumeRequest { volume_id: volume_id.clone(), target_path: text(&target) };
        let answer = undo("NodeUnpublishVolume", driver.client.node_unpublish_volume(request)).await;
        unless_never_mounted(answer, &target, was_ever_ready).await?;
    }
    let own_paths = paths.clone();
    let saved_data = data.clone();
    let (is_last, may_be_staged) = blocking(move || {
        layout::remove_mount_point(&target)?;
        Ok((
            !own_paths.is_shared(&saved_data)?,
            !saved_data.is_inline() && mount::is_present(&own_paths.staging(&saved_data))?,
        ))
    })
    .await?;
    let staging = paths.staging(&data);
    if is_last && may_be_staged {
        let driver = Driver::connect(&volumes.drivers, &data.driver_name).await?;
        if driver.can(Ability::StageUnstageVolume) {
            let request = NodeUnstageVolumeRequest { volume_id, staging_target_path: text(&staging) };
            let answer = undo("NodeUnstageVolume", driver.client.node_unstage_volume(request)).await;
            unless_never_mounted(answer, &staging, was_ever_ready).await?;
        }
    }
    blocking(move || {
        if is_last {
            layout::remove_mount_point(&staging)?;
            let target = paths.target();
            let own_folder = if paths.is_block { target.parent() } else { staging.parent() };
            // A driver may keep files of its own there.
            let _ = own_folder.map(std::fs::remove_dir);
        }
        tree::remove_tree(&paths.folder())?;
        if data.attachment.is_empty() { Ok(()) } else { volumes.report_in_use() }
    })
    .await
}

/// With no `vol_data.json` there is no driver to ask: the volume was never published, or `vol_data.json` was damaged.
fn tear_down_without_driver(paths: &VolumePaths) -> Result<()> {
    let target = paths.target();
    while mount::is_mount_point(&target)? {
        mount::unmount(&target)?;
    }
    layout::remove_mount_point(&target)?;
    tree::remove_tree(&paths.folder())
}
