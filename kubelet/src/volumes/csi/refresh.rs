//! A CSI volume while its pod runs: republishing, expansion and figures.

use std::sync::Arc;

use anyhow::{Context, Result};
use coracle_base::quantity::Amount;
use coracle_cluster::events::Kind;
use coracle_proto::plugins::csi::{
    Ability, CapacityRange, Node, NodeExpandVolumeRequest, NodeGetVolumeStatsRequest, Unit,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::driver::{Driver, call, text};
use super::{CsiVolume, driver_spec};
use crate::spec::PodExt;
use crate::volumes::source::{claim_path, volume_path};
use crate::volumes::usage::Figures;

const RESIZE_CONDITIONS: [&str; 4] =
    ["Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError"];

fn size(capacity: &Value) -> Option<Amount> {
    Amount::parse(capacity["storage"].as_str()?).ok()
}

/// The patch that tells a claim that it has reached `size`.
fn expanded(claim: &Value, size: &Value) -> Value {
    let conditions = claim["status"]["conditions"].as_array().into_iter().flatten();
    let others: Vec<_> =
        conditions.filter(|found| RESIZE_CONDITIONS.iter().all(|kind| found["type"] != *kind)).collect();
    let mut status = json!({"capacity": {"storage": size}, "conditions": (!others.is_empty()).then_some(others)});
    if claim["status"]["allocatedResourceStatuses"].is_object() {
        status["allocatedResourceStatuses"] = json!({"storage": null});
    }
    json!({"metadata": {"resourceVersion": claim["metadata"]["resourceVersion"]}, "status": status})
}

impl CsiVolume {
    /// A node may not watch claims, so it looks every `syncFrequency` and when the pod's metadata changes.
    pub(super) async fn refresh_periodically(self: Arc<Self>) {
        let mut pod = self.context.pod.subscribe();
        let mut token_due = None;
        while self.spec.requires_republish || self.source.claim.is_some() {
            let next = Instant::now() + self.context.volumes.config().sync_frequency;
            tokio::select! {
                () = tokio::time::sleep_until(token_due.map_or(next, |due| next.min(due))) => {}
                Ok(()) = pod.changed() => {}
            }
            token_due = Box::pin(self.context.run_to_end(self.clone().refresh())).await.unwrap_or_else(|error| {
                let message = crate::volumes::pod::failure(&self.source.name, &error);
                self.context.volumes.events.pod(&self.context.pod(), Kind::Warning, "FailedMount", message);
                None
            });
        }
    }

    async fn refresh(self: Arc<Self>) -> Result<Option<Instant>> {
        let _volume_lock = self.context.volumes.volume_locks.of(&self.data.unique_name()).write_owned().await;
        let driver = match Driver::connect(&self.context.volumes.drivers, &self.csi.driver).await {
            Err(_) if !self.spec.requires_republish => return Ok(None),
            driver => driver?,
        };
        self.expand_or_warn(&driver).await;
        if !self.spec.requires_republish {
            return Ok(None);
        }
        let (request, due) = self.publish_request(&driver, self.attachment().await?).await?;
        call("NodePublishVolume", driver.client.node_publish_volume(request)).await.map(|_| due)
    }

    pub(super) async fn expand_or_warn(&self, driver: &Driver) {
        let events = &self.context.volumes.events;
        let pod = self.context.pod();
        let name = &self.source.name;
        let Some(claim) = self.source.claim.as_ref().filter(|_| driver.can(Ability::ExpandVolume)) else { return };
        let path = claim_path(pod.namespace(), claim);
        // With the API server away, no claim has grown that the node could know of.
        let Ok(Some(claim)) = self.context.volumes.server.get(&path).await else { return };
        match self.expand(driver, &path, &claim).await {
            Ok(false) => {}
            Ok(true) => {
                let message = format!("MountVolume.NodeExpandVolume succeeded for volume {name:?}");
                events.pod(&pod, Kind::Normal, "FileSystemResizeSuccessful", message);
            }
            Err(error) => {
                let message = format!("MountVolume.NodeExpandVolume failed for volume {name:?} : {error:#}");
                events.pod(&pod, Kind::Warning, "FileSystemResizeFailed", message);
            }
        }
    }

    /// Grows the file system if the controller has grown the volume under it. Returns whether it did.
    async fn expand(&self, driver: &Driver, claim_path: &str, claim: &Value) -> Result<bool> {
        let server = &self.context.volumes.server;
        let current = size(&claim["status"]["capacity"]);
        if size(&claim["spec"]["resources"]["requests"]) <= current || self.source.read_only {
            return Ok(false);
        }
        let volume = server.get(&volume_path(&self.source.name)).await?.context("its PersistentVolume is gone")?;
        let capacity = &volume["spec"]["capacity"];
        let Some(wanted) = size(capacity).filter(|wanted| Some(*wanted) > current) else { return Ok(false) };
        let request = NodeExpandVolumeRequest {
            volume_id: self.data.volume_handle.clone(),
            volume_path: text(&self.paths.target()),
            capacity_range: Some(CapacityRange { required_bytes: wanted.whole(), limit_bytes: 0 }),
            staging_target_path: self.staging(driver),
            volume_capability: Some(driver_spec::capability(
                &self.source,
                &self.csi,
                &self.context.pod(),
                &driver.capabilities,
            )),
            secrets: driver_spec::secrets(&self.context, &self.csi.node_expand_secret_ref).await?,
        };
        call("NodeExpandVolume", driver.client.node_expand_volume(request)).await?;
        let patch = expanded(claim, &capacity["storage"]);
        server.patch(&format!("{claim_path}/status"), &patch).await.context("update the claim's status")?;
        Ok(true)
    }

    /// `None` if the driver gives no figures.
    pub async fn figures(&self) -> Result<Option<Figures>> {
        let driver = Driver::connect(&self.context.volumes.drivers, &self.csi.driver).await?;
        if !driver.can(Ability::GetVolumeStats) {
            return Ok(None);
        }
        let request = NodeGetVolumeStatsRequest {
            volume_id: self.data.volume_handle.clone(),
            volume_path: text(&self.paths.target()),
            staging_target_path: String::new(),
        };
        let mut figures = Figures::default();
        for usage in call("NodeGetVolumeStats", driver.client.node_get_volume_stats(request)).await?.usage {
            let found = [usage.total, usage.available, usage.used].map(|count| count.max(0).cast_unsigned());
            match usage.unit() {
                Unit::Bytes => [figures.capacity, figures.available, figures.used] = found,
                Unit::Inodes => [figures.inodes, figures.inodes_free, figures.inodes_used] = found,
                Unit::Unknown => {}
            }
        }
        Ok(Some(figures))
    }
}
