//! Builds the objects, volumes and devices.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coracle_base::task;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_kubelet::config::{self};
use coracle_kubelet::node::Node;
use coracle_kubelet::objects::Objects;
use coracle_kubelet::plugins::Devices;
use coracle_kubelet::pod_table::Pods;
use coracle_kubelet::resources::Pinning;
use coracle_kubelet::volumes::Volumes;

use super::STATE;
use crate::settings::Settings;

#[derive(Clone)]
pub struct Storage {
    pub objects: Objects,
    pub volumes: Volumes,
    pub devices: Devices,
}

pub async fn open(
    config: &config::Live,
    settings: &Settings,
    client: Option<api::Client>,
    node: &Node,
    pods: &Pods,
    events: &Recorder,
) -> Result<Storage> {
    let objects = Objects::new(client);
    let server = objects.server().clone();
    let host_devices = settings.host_devices.clone();
    let for_devices = (node.clone(), server.clone());
    let open = move || Devices::open(Path::new(STATE), host_devices, for_devices.0, for_devices.1);
    let devices = task::spawn_blocking(open).await??;
    let volumes = Volumes::open(config.clone(), server.clone(), node.clone(), devices.drivers(), events.clone()).await;
    if server.exists() {
        devices.announce(server, node.clone());
        objects.keep_offline(&Path::new(STATE).join("offline-objects"), settings.offline_start);
        if settings.offline_start {
            task::spawn(prune_offline_copy(objects.clone(), pods.clone()));
        }
    }
    Ok(Storage { objects, volumes, devices })
}

/// Opens the sockets for plugins, which a node has and `coracle run` has not. Pods that need none run without them.
pub async fn serve_plugins(devices: &Devices, config: &config::Live, pods: &Pods, pinning: Arc<Pinning>) {
    let devices = devices.clone();
    let root = config.borrow().root_dir.clone();
    let pods = pods.clone();
    if let Ok(Err(error)) = task::spawn_blocking(move || devices.serve(&root, pods, pinning)).await {
        tracing::error!("plugins cannot reach this node: {error:#}");
    }
}

async fn prune_offline_copy(objects: Objects, pods: Pods) {
    let mut changes = pods.changes();
    pods.synced().await;
    loop {
        objects.retain_offline(|| pods.list().into_iter().map(|entry| entry.pod).collect());
        tokio::time::sleep(Duration::from_secs(1)).await;
        if changes.changed().await.is_err() {
            return;
        }
    }
}
