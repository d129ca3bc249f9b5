//! Volumes of CSI drivers: attach, stage and publish, and the same backwards.
//!
//! A note is on disk before the driver hears of a volume, and goes once the driver has let go of it. Every call may be
//! repeated, so a crash at any point is mended by starting again.

mod driver;
mod placement;
mod terms;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coracle_base::state_file;
use coracle_base::tree;
use coracle_proto::plugins::csi::{
    Ability, Node, NodePublishVolumeRequest, NodeStageVolumeRequest, NodeUnpublishVolumeRequest,
    NodeUnstageVolumeRequest,
};
use tokio::time::Instant;

use self::driver::{Driver, call, text, undo};
use self::placement::{Note, sha256};
pub(super) use self::placement::{Placement, in_use};
use self::terms::{Strings, Terms};
use super::ownership::FsGroup;
use super::pod::{Place, Ready, Site};
use super::source::{Csi, Source};
use super::usage::Meter;
use super::{Shared, blocking, layout, mount};
use crate::objects::path;

const ATTACH_PATIENCE: Duration = Duration::from_secs(30);
const TERMS_FORMAT: u32 = 1;

/// One CSI volume of one pod, from the moment that its note is written.
pub(super) struct Published {
    site: Arc<Site>,
    source: Source,
    csi: Csi,
    terms: Terms,
    placement: Placement,
    note: Note,
}

pub(super) async fn set_up(site: &Arc<Site>, source: &Source, csi: &Csi, was_ready: bool) -> Result<Ready> {
    let volume = Arc::new(Published::note_down(site, source, csi, was_ready).await?);
    let target = volume.placement.target();
    let is_there = was_ready && blocking(move || Ok(mount::is_mount_point(&target)? || target.exists())).await?;
    if !is_there {
        let attachment = volume.attachment().await?;
        site.finishing(volume.clone().mount(attachment)).await?;
    }
    let place = if source.is_block { Place::Device } else { Place::Path };
    Ok(Ready::at(place(volume.placement.target()), Meter::Csi(volume.clone())).kept_by(volume.keep_up()))
}

impl Published {
    async fn note_down(site: &Arc<Site>, source: &Source, csi: &Csi, was_ready: bool) -> Result<Self> {
        layout::check_name("CSI driver", &csi.driver)?;
        let file = site.folder.records().join("csi").join(format!("{}.json", source.name));
        let saved = blocking({
            let file = file.clone();
            move || Ok(state_file::load::<Terms>(&file, TERMS_FORMAT))
        });
        let terms = match saved.await? {
            Some(saved) if was_ready => saved,
            saved => Terms::fetch(&site.volumes.server, &csi.driver).await.or_else(|error| saved.ok_or(error))?,
        };
        let is_inline = source.claim.is_none();
        let node = site.volumes.facts().name.to_string();
        let mode = if is_inline { "Ephemeral" } else { "Persistent" };
        ensure!(
            terms.allows(mode),
            "volume mode {mode:?} not supported by driver {}: see its CSIDriver object",
            csi.driver
        );
        let note = Note {
            name: source.name.clone(),
            volume_handle: match is_inline {
                true => format!("csi-{}", sha256(&[&site.folder.uid, &source.name])),
                false => csi.volume_handle.clone(),
            },
            driver_name: csi.driver.clone(),
            attachment: match terms.attaches() && !is_inline {
                true => format!("csi-{}", sha256(&[&csi.volume_handle, &csi.driver, &node])),
                false => String::new(),
            },
            node_name: node,
            volume_lifecycle_mode: mode.into(),
        };
        let placement = Placement { pod: site.folder.clone(), name: source.name.clone(), is_block: source.is_block };
        if !was_ready {
            // Without a driver there is nothing to note, and the pod can be deleted without one.
            Driver::connect(&site.volumes.drivers, &csi.driver).await?;
        }
        let volumes = site.volumes.clone();
        let place = placement.clone();
        let noted = note.clone();
        let saved = terms.clone();
        let is_exclusive = source.access_modes.iter().any(|mode| mode == "ReadWriteOncePod");
        let alone = site.volumes.volume_locks.of(&note.unique_name());
        let alone = if is_exclusive && !was_ready { Some(alone.write_owned().await) } else { None };
        site.blocking(move || {
            let is_taken = alone.is_some() && place.is_shared(&noted)?;
            ensure!(!is_taken, "volume uses the ReadWriteOncePod access mode and is already in use by another pod");
            state_file::save(&file, TERMS_FORMAT, &saved)?;
            place.write(&noted)?;
            if noted.attachment.is_empty() { Ok(()) } else { volumes.report_in_use() }
        })
        .await?;
        Ok(Self { site: site.clone(), source: source.clone(), csi: csi.clone(), terms, placement, note })
    }

    /// Waits until the volume is attached, and the controller knows not to detach it. Returns the publish context.
    async fn attachment(&self) -> Result<Strings> {
        let volumes = &self.site.volumes;
        let name = &self.note.attachment;
        let unique = self.note.unique_name();
        if name.is_empty() {
            return Ok(Strings::new());
        }
        let mut facts = volumes.node.facts();
        let is_listed = facts
            .wait_for(|facts| facts.volumes_in_use.contains(&unique) && facts.volumes_attached.contains_key(&unique));
        let is_listed = tokio::time::timeout(ATTACH_PATIENCE, is_listed).await.is_ok();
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
        let stages = driver.can(Ability::StageUnstageVolume) && !self.note.is_inline();
        if stages { text(&self.placement.staging(&self.note)) } else { String::new() }
    }

    async fn mount(self: Arc<Self>, attachment: Strings) -> Result<()> {
        let _alone = self.site.volumes.volume_locks.of(&self.note.unique_name()).write_owned().await;
        let driver = Driver::connect(&self.site.volumes.drivers, &self.csi.driver).await?;
        let pod = self.site.pod();
        let staging = self.staging(&driver);
        if !staging.is_empty() {
            let folder = self.placement.staging(&self.note);
            blocking(move || if mount::is_mount_point(&folder)? { Ok(()) } else { layout::create(&folder) }).await?;
            let request = NodeStageVolumeRequest {
                volume_id: self.note.volume_handle.clone(),
                publish_context: attachment.clone(),
                staging_target_path: staging,
                volume_capability: Some(terms::capability(&self.source, &self.csi, &pod, &driver.abilities)),
                secrets: terms::secrets(&self.site, &self.csi.node_stage_secret_ref).await?,
                volume_context: self.csi.volume_attributes.clone(),
            };
            call("NodeStageVolume", driver.client.node_stage_volume(request)).await?;
        }
        let target = self.placement.target();
        let parent = target.parent().unwrap_or(&target).to_owned();
        blocking(move || layout::create(&parent)).await?;
        self.publish(&driver, attachment).await?;
        let takes_group = self.terms.takes_group(&self.source, &self.csi) && !driver.can(Ability::VolumeMountGroup);
        if let Some(group) = FsGroup::of(&pod).filter(|_| takes_group) {
            blocking(move || group.apply(&target)).await?;
        }
        // The pod can start on the old size, and the upkeep tries again.
        self.expand_or_warn(&driver).await;
        Ok(())
    }

    /// Returns when the first token that the driver was given is due.
    async fn publish(&self, driver: &Driver, attachment: Strings) -> Result<Option<Instant>> {
        let (volume_context, due) = self.terms.context(&self.site, &self.source, &self.csi).await?;
        let request = NodePublishVolumeRequest {
            volume_id: self.note.volume_handle.clone(),
            publish_context: attachment,
            staging_target_path: self.staging(driver),
            target_path: text(&self.placement.target()),
            volume_capability: Some(terms::capability(&self.source, &self.csi, &self.site.pod(), &driver.abilities)),
            readonly: self.source.read_only,
            secrets: terms::secrets(&self.site, &self.csi.node_publish_secret_ref).await?,
            volume_context,
        };
        call("NodePublishVolume", driver.client.node_publish_volume(request)).await.map(|_| due)
    }
}

/// Unpublishes a volume, and unstages it if no other pod has it.
pub(super) async fn tear_down(volumes: Arc<Shared>, placement: Placement) -> Result<()> {
    let place = placement.clone();
    let target = placement.target();
    let Some(note) = blocking(move || place.read()).await? else {
        return blocking(move || forget_unnoted(&placement)).await;
    };
    let _alone = volumes.volume_locks.of(&note.unique_name()).write_owned().await;
    let driver = Driver::connect(&volumes.drivers, &note.driver_name).await?;
    let volume_id = note.volume_handle.clone();
    let request = NodeUnpublishVolumeRequest { volume_id: volume_id.clone(), target_path: text(&target) };
    undo("NodeUnpublishVolume", driver.client.node_unpublish_volume(request)).await?;
    let place = placement.clone();
    let noted = note.clone();
    let is_last = blocking(move || {
        layout::remove_mount_point(&target)?;
        Ok(!place.is_shared(&noted)?)
    })
    .await?;
    let staging = placement.staging(&note);
    if is_last && driver.can(Ability::StageUnstageVolume) && !note.is_inline() {
        let request = NodeUnstageVolumeRequest { volume_id, staging_target_path: text(&staging) };
        undo("NodeUnstageVolume", driver.client.node_unstage_volume(request)).await?;
    }
    blocking(move || {
        if is_last {
            layout::remove_mount_point(&staging)?;
            let target = placement.target();
            let own_folder = if placement.is_block { target.parent() } else { staging.parent() };
            // A driver may keep files of its own there.
            let _ = own_folder.map(std::fs::remove_dir);
        }
        tree::remove_tree(&placement.folder())?;
        if note.attachment.is_empty() { Ok(()) } else { volumes.report_in_use() }
    })
    .await
}

/// With no note there is no driver to ask: the volume was never published, or its note was damaged.
fn forget_unnoted(placement: &Placement) -> Result<()> {
    let target = placement.target();
    while mount::is_mount_point(&target)? {
        mount::unmount(&target)?;
    }
    layout::remove_mount_point(&target)?;
    tree::remove_tree(&placement.folder())
}
