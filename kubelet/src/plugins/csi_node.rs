//! Tells the cluster which CSI drivers this node has. Registration itself never waits for the API server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::registry::{Driver, Drivers, Protocol};
use crate::node::Node;
use crate::objects::{Server, path};

const NODE_ID: &str = "csi.volume.kubernetes.io/nodeid";
const STORAGE: &str = "apis/storage.k8s.io/v1";
const RETRY: Duration = Duration::from_secs(10);
/// Drivers that outlived the node's last run register within this, and so are never taken off the list.
const STARTUP_DELAY: Duration = Duration::from_secs(1);

type CsiDrivers = BTreeMap<String, Arc<Driver>>;

/// Keeps the CSINode, and the Node's topology labels and ID annotation, true to the registered drivers.
pub(super) async fn keep_current(drivers: Drivers, server: Server, node: Node) {
    let mut changes = drivers.0.subscribe();
    let mut facts = node.facts();
    let mut announced = None;
    tokio::time::sleep(STARTUP_DELAY).await;
    loop {
        let now = facts.borrow_and_update().clone();
        let all = drivers.all(Protocol::Csi);
        let wanted = now.uid.clone().map(|uid| (uid, all));
        if let Some((uid, all)) = wanted.as_ref().filter(|_| wanted != announced) {
            if let Err(error) = Box::pin(announce(&server, &now.name, uid, &now.labels, all)).await {
                tracing::warn!("cannot announce this node's CSI drivers: {error:#}");
                tokio::time::sleep(RETRY).await;
                continue;
            }
            announced = wanted;
        }
        tokio::select! {
            Ok(()) = changes.changed() => {}
            Ok(()) = facts.changed() => {}
            else => return,
        }
    }
}

fn entry(driver: &Driver) -> Value {
    let info = &driver.node_info;
    let keys: Vec<_> = info.accessible_topology.iter().flat_map(|topology| topology.segments.keys()).collect();
    let mut entry =
        json!({"name": driver.name, "nodeID": info.node_id, "topologyKeys": (!keys.is_empty()).then_some(keys)});
    if info.max_volumes_per_node > 0 {
        entry["allocatable"] = json!({"count": info.max_volumes_per_node.min(i32::MAX.into())});
    }
    entry
}

fn node_patch(labels: &BTreeMap<String, String>, drivers: &CsiDrivers) -> Value {
    let ids: BTreeMap<_, _> = drivers.iter().map(|(name, driver)| (name, &driver.node_info.node_id)).collect();
    let mut patch = json!({"metadata": {"annotations": {NODE_ID: (!ids.is_empty()).then(|| json!(ids).to_string())}}});
    for driver in drivers.values() {
        for (key, value) in driver.node_info.accessible_topology.iter().flat_map(|topology| &topology.segments) {
            match labels.get(key) {
                None => patch["metadata"]["labels"][key] = json!(value),
                Some(present) if present == value => {}
                Some(present) => {
                    tracing::warn!("CSI driver {} wants {key}={value}, but the node keeps {present}", driver.name)
                }
            }
        }
    }
    patch
}

async fn announce(
    server: &Server,
    node: &str,
    uid: &str,
    labels: &BTreeMap<String, String>,
    all: &CsiDrivers,
) -> Result<()> {
    let own = path(STORAGE, &["csinodes", node]);
    let wanted = all.values().map(|driver| entry(driver)).collect::<Vec<_>>();
    let found = server.get(&own).await.context("get the CSINode")?;
    let present = found.as_ref().and_then(|found| found["spec"]["drivers"].as_array()).cloned().unwrap_or_default();
    if !wanted.is_empty() || !present.is_empty() {
        server.patch(&path("api/v1", &["nodes", node]), &node_patch(labels, all)).await.context("patch the Node")?;
    }
    let metadata =
        json!({"name": node, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}]});
    let object = |drivers: &[Value]| json!({"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": metadata, "spec": {"drivers": drivers}});
    let Some(found) = found else {
        return server
            .create(&path(STORAGE, &["csinodes"]), &object(&wanted))
            .await
            .map(drop)
            .context("create the CSINode");
    };
    // From 1.35 an entry's limit can be edited. For all else it must be removed and added again.
    let kept: Vec<_> = present.iter().filter(|entry| wanted.contains(entry)).cloned().collect();
    if kept.len() < present.len() && server.patch(&own, &object(&wanted)).await.is_ok() {
        return Ok(());
    }
    if kept.len() < present.len() || found["metadata"]["ownerReferences"] != metadata["ownerReferences"] {
        server.patch(&own, &object(&kept)).await.context("patch the CSINode")?;
    }
    if kept.len() < wanted.len() {
        server.patch(&own, &object(&wanted)).await.context("patch the CSINode")?;
    }
    Ok(())
}
