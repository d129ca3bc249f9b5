//! Volumes of CSI drivers: attach, stage and publish, and the same backwards.
//!
//! `vol_data.json` is on disk before the driver hears of a volume, and goes once the driver has let go of it. Every call
//! may be repeated, so a crash at any point is mended by starting again.

mod driver;
mod driver_spec;
mod paths;
mod refresh;
mod tear_down;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coracle_base::state_file;
use coracle_proto::plugins::csi::{Ability, Node, NodePublishVolumeRequest, NodeStageVolumeRequest};
use tokio::time::Instant;

use self::driver::{Driver, call, is_final, text};
use self::driver_spec::{DriverSpec, Strings};
use self::paths::{VolData, sha256};
pub(super) use self::paths::{VolumePaths, in_use};
pub(super) use self::tear_down::tear_down;
use super::ownership::FsGroup;
use super::pod::{Location, PodContext, ReadyVolume};
use super::source::{Csi, Source};
use super::usage::UsageSource;
use super::{blocking, layout, mount};
use crate::objects::path;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(30);
/// A PersistentVolume's name may have 253 letters, and a file's only 255 with `.json.new`.
const LONGEST_STEM: usize = 246;
const DRIVER_SPEC_FORMAT: u32 = 1;

/// One CSI volume of one pod, from the moment that `vol_data.json` is written.
pub(super) struct CsiVolume {
    context: Arc<PodContext>,
    source: Source,
    csi: Csi,
    spec: DriverSpec,
    paths: VolumePaths,
    data: VolData,
}

pub(super) async fn set_up(
    context: &Arc<PodContext>,
    source: &Source,
    csi: &Csi,
    was_ready: bool,
) -> Result<ReadyVolume> {
    let volume = Arc::new(CsiVolume::record(context, source, csi, was_ready).await?);
    if !was_ready {
        let attachment = volume.attachment().await?;
        context.run_to_end(volume.clone().mount(attachment)).await?;
    }
    let location = if source.is_block { Location::Device } else { Location::Path };
    Ok(ReadyVolume::at(location(volume.paths.target()), UsageSource::Csi(volume.clone()))
        .refreshed_by(volume.refresh_periodically()))
}

impl CsiVolume {
    async fn record(context: &Arc<PodContext>, source: &Source, csi: &Csi, was_ready: bool) -> Result<Self> {
        layout::check_name("CSI driver", &csi.driver)?;
        let stem = if source.name.len() > LONGEST_STEM { sha256(&[&source.name]) } else { source.name.clone() };
        let file = context.folder.records().join("csi").join(format!("{stem}.json"));
        let saved = blocking({
            let file = file.clone();
            move || Ok(state_file::load::<DriverSpec>(&file, DRIVER_SPEC_FORMAT))
        });
        let spec = match saved.await? {
            Some(saved) if was_ready => saved,
            saved => {
                DriverSpec::fetch(&context.volumes.server, &csi.driver).await.or_else(|error| saved.ok_or(error))?
            }
        };
        let is_inline = source.claim.is_none();
        let node = context.volumes.facts().name.to_string();
        let mode = if is_inline { "Ephemeral" } else { "Persistent" };
        ensure!(
            spec.allows(mode),
            "volume mode {mode:?} not supported by driver {}: see its CSIDriver object",
            csi.driver
        );
        let data = VolData {
            name: source.name.clone(),
            volume_handle: match is_inline {
                true => format!("csi-{}", sha256(&[&context.folder.uid, &source.name])),
                false => csi.volume_handle.clone(),
            },
            driver_name: csi.driver.clone(),
            attachment: match spec.attaches() && !is_inline {
                true => format!("csi-{}", sha256(&[&csi.volume_handle, &csi.driver, &node])),
                false => String::new(),
            },
            node_name: node,
            volume_lifecycle_mode: mode.into(),
        };
        let paths = VolumePaths::of(&context.folder, source);
        if !was_ready {
            // Without a driver there is nothing to record, and the pod can be deleted without one.
            Driver::connect(&context.volumes.drivers, &csi.driver).await?;
        }
        let volumes = context.volumes.clone();
        let own_paths = paths.clone();
        let saved_data = data.clone();
        let saved = spec.clone();
        let is_exclusive = source.access_modes.iter().any(|mode| mode == "ReadWriteOncePod");
        let volume_lock = context.volumes.volume_locks.of(&data.unique_name());
        let volume_lock = if is_exclusive && !was_ready { Some(volume_lock.write_owned().await) } else { None };
        context
            .blocking(move || {
                let is_taken = volume_lock.is_some() && own_paths.is_shared(&saved_data)?;
                ensure!(!is_taken, "volume uses the ReadWriteOncePod access mode and is already in use by another pod");
                state_file::save(&file, DRIVER_SPEC_FORMAT, &saved)?;
                own_paths.write(&saved_data)?;
                if saved_data.attachment.is_empty() { Ok(()) } else { volumes.report_in_use() }
            })
            .await?;
        Ok(Self { context: context.clone(), source: source.clone(), csi: csi.clone(), spec, paths, data })
    }

    /// Waits until the volume is attached, and the controller knows not to detach it. Returns the publish context.
    async fn attachment(&self) -> Result<Strings> {
        let volumes = &self.context.volumes;
        let name = &self.data.attachment;
        let unique = self.data.unique_name();
        if name.is_empty() {
            return Ok(Strings::new());
        }
        let mut facts = volumes.node.facts();
        let is_listed = facts
            .wait_for(|facts| facts.volumes_in_use.contains(&unique) && facts.volumes_attached.contains_key(&unique));
        let is_listed = tokio::time::timeout(ATTACH_TIMEOUT, is_listed).await.is_ok();
        let found = volumes.server.get(&path("apis/storage.k8s.io/v1", &["volumeattachments", name])).await;
        let found = found.with_context(|| format!("get VolumeAttachment {name}"))?.unwrap_or_default();
        if let Some(fault) = found["status"]["attachError"]["message"].as_str() {
            bail!("VolumeAttachment {name} failed: {fault}");
        }
        let is_attached = found["status"]["attached"] == true && found["metadata"]["deletionTimestamp"].is_null();
        ensure!(is_attached && is_listed, "the volume is not attached to this node yet (VolumeAttachment {name})");
        Ok(serde_json::from_value(found["status"]["attachmentMetadata"].clone()).unwrap_or_default())
    }

    fn staging(&self, driver: &Driver) -> String {
        let stages = driver.can(Ability::StageUnstageVolume) && !self.data.is_inline();
        if stages { text(&self.paths.staging(&self.data)) } else { String::new() }
    }

    async fn mount(self: Arc<Self>, attachment: Strings) -> Result<()> {
        let _volume_lock = self.context.volumes.volume_locks.of(&self.data.unique_name()).write_owned().await;
        let driver = Driver::connect(&self.context.volumes.drivers, &self.csi.driver).await?;
        let pod = self.context.pod();
        let staging = self.staging(&driver);
        if !staging.is_empty() {
            let folder = self.paths.staging(&self.data);
            let request = NodeStageVolumeRequest {
                volume_id: self.data.volume_handle.clone(),
                publish_context: attachment.clone(),
                staging_target_path: staging,
                volume_capability: Some(driver_spec::capability(&self.source, &self.csi, &pod, &driver.capabilities)),
                secrets: driver_spec::secrets(&self.context, &self.csi.node_stage_secret_ref).await?,
                volume_context: self.csi.volume_attributes.clone(),
            };
            stage(&driver, folder, request).await?;
        }
        let target = self.paths.target();
        let parent = target.parent().unwrap_or(&target).to_owned();
        blocking(move || layout::create(&parent)).await?;
        self.publish_first(&driver, attachment).await?;
        let applies_fs_group =
            self.spec.applies_fs_group(&self.source, &self.csi) && !driver.can(Ability::VolumeMountGroup);
        if let Some(group) = FsGroup::of(&pod).filter(|_| applies_fs_group) {
            blocking(move || group.apply(&target)).await?;
        }
        // The pod can start on the old size, and the periodic refresh tries again.
        self.expand_or_warn(&driver).await;
        Ok(())
    }

    /// Publishes the volume, and keeps track of whether the driver may have something to undo.
    async fn publish_first(&self, driver: &Driver, attachment: Strings) -> Result<()> {
        let (request, _) = self.publish_request(driver, attachment).await?;
        let paths = self.paths.clone();
        let was_unpublished = blocking(move || paths.mark_published()).await?;
        let answer = call("NodePublishVolume", driver.client.node_publish_volume(request)).await;
        if was_unpublished && answer.as_ref().is_err_and(is_final) {
            let paths = self.paths.clone();
            blocking(move || paths.mark_unpublished()).await?;
        }
        answer.map(drop)
    }

    /// Also returns when the first token in it is due.
    async fn publish_request(
        &self,
        driver: &Driver,
        attachment: Strings,
    ) -> Result<(NodePublishVolumeRequest, Option<Instant>)> {
        let (volume_context, secrets, due) = self.spec.context(&self.context, &self.source, &self.csi).await?;
        let request = NodePublishVolumeRequest {
            volume_id: self.data.volume_handle.clone(),
            publish_context: attachment,
            staging_target_path: self.staging(driver),
            target_path: text(&self.paths.target()),
            volume_capability: Some(driver_spec::capability(
                &self.source,
                &self.csi,
                &self.context.pod(),
                &driver.capabilities,
            )),
            readonly: self.source.read_only,
            secrets,
            volume_context,
        };
        Ok((request, due))
    }
}

/// The staging folder exists for as long as the driver may have staged the volume.
async fn stage(driver: &Driver, folder: PathBuf, request: NodeStageVolumeRequest) -> Result<()> {
    let is_new = blocking({
        let folder = folder.clone();
        move || if mount::is_present(&folder)? { Ok(false) } else { layout::create(&folder).map(|()| true) }
    });
    let is_new = is_new.await?;
    let answer = call("NodeStageVolume", driver.client.node_stage_volume(request)).await;
    if is_new && answer.as_ref().is_err_and(is_final) {
        // It stays if the driver has left a mount or files there after all.
        let _ = tokio::fs::remove_dir(folder).await;
    }
    answer.map(drop)
}
