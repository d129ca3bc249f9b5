//! The joined node's own Node object.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use ipnet::IpNet;
use serde_json::{Value, json};
use tracing::warn;

use super::contact::{self, Found, items, text};
use super::{BUILTIN_LABEL, Cluster, Membership};
use crate::api::{self, Backoff, Client, Purpose};

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub enum Readiness {
    Ready,
    /// With the reason.
    Waiting(String),
}

fn ready_condition(node: &Value) -> &Value {
    items(&node["status"]["conditions"]).iter().find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null)
}

pub(super) fn is_ready(node: &Value) -> bool {
    ready_condition(node)["status"] == "True"
}

/// The first of `addresses` in each family that the cluster has, in the cluster's order.
pub fn of_families(addresses: &[IpAddr], pod_ranges: &[IpNet]) -> Vec<IpAddr> {
    let first = |range: &IpNet| addresses.iter().find(|ip| ip.is_ipv4() == range.addr().is_ipv4()).copied();
    pod_ranges.iter().filter_map(first).collect()
}

impl Membership {
    /// Fails only if waiting cannot help.
    pub async fn readiness(&self) -> Result<Readiness> {
        let node = match contact::get(&self.route(), &format!("/api/v1/nodes/{}", self.node.name)).await {
            Ok(Found::Object(node)) => node,
            Ok(Found::Missing) => return Ok(Readiness::Waiting("it has not registered yet".into())),
            Ok(Found::Forbidden | Found::Unauthorized) => {
                bail!(
                    "the cluster refuses the node's certificate: run `coracle leave` and `kubectl delete node`, and join with a new token"
                )
            }
            Err(cause) => return Ok(Readiness::Waiting(format!("{cause:#}"))),
        };
        let has_taint = |key| items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == key);
        let reason = if !text(&node["status"]["nodeInfo"]["kubeletVersion"]).contains("coracle") {
            "its Node object is still the one of the kubelet before it"
        } else if !is_ready(&node) {
            text(&ready_condition(&node)["message"])
        } else if has_taint(UNINITIALIZED) {
            "the cloud controller has not initialised it yet"
        } else if has_taint("node.kubernetes.io/not-ready") || has_taint("node.kubernetes.io/unreachable") {
            "the control plane has not noticed yet"
        } else {
            return Ok(Readiness::Ready);
        };
        Ok(Readiness::Waiting(reason.into()))
    }

    /// A node may not delete its Node. Marked as not Ready, it gets no more pods, and kubeadm lets another box take its name.
    pub async fn say_goodbye(&self) -> Result<()> {
        let now = format!("{:.0}", jiff::Timestamp::now());
        let patch = json!({"status": {"conditions": [{
            "type": "Ready", "status": "False", "reason": "NodeLeft", "message": "the node has left the cluster",
            "lastHeartbeatTime": now, "lastTransitionTime": now,
        }]}});
        let request = http::Request::patch(format!("/api/v1/nodes/{}/status", self.node.name));
        let request =
            request.header(http::header::CONTENT_TYPE, api::STRATEGIC_PATCH).body(serde_json::to_vec(&patch)?)?;
        let status = self.route().send_once(request).await?.status();
        ensure!(status.is_success() || status == http::StatusCode::NOT_FOUND, "the server answers {status}");
        Ok(())
    }

    /// What the Node must say of itself, also if it was there before the join. `offers_more` is whether the tunnel
    /// reaches more than the node's port.
    pub fn metadata(&self, addresses: &[IpAddr], host_name: &str, offers_more: bool) -> Value {
        let mut metadata = json!({"labels": {BUILTIN_LABEL.0: null}});
        for (key, value) in self.labels() {
            metadata["labels"][key] = value.into();
        }
        if let Cluster::K3s(config) = &self.cluster {
            metadata["labels"]["egress.k3s.io/cluster"] =
                json!((config.tunnels_to_pods && offers_more).then_some("true"));
            // k3s's cloud controller makes the Node's addresses of these, and only then takes its taint off.
            let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
            let host_name =
                if host_name.is_empty() || host_name.contains("localhost") { &self.node.name } else { host_name };
            metadata["annotations"] = json!({
                "k3s.io/internal-ip": config.cloud_controller.then(|| addresses.join(",")),
                "k3s.io/hostname": config.cloud_controller.then_some(host_name),
            });
            // The API server would call the external address of an earlier agent, which the certificate does not name.
            if config.unsupported.iter().any(|flag| flag == "--flannel-external-ip") {
                metadata["annotations"]["k3s.io/external-ip"] = Value::Null;
            }
        }
        metadata
    }
}

/// Outwaits a server that is away.
pub async fn patch_metadata(client: &Client, name: &str, metadata: &Value) {
    let path = format!("/api/v1/nodes/{name}");
    let patch = json!({"metadata": metadata});
    let mut backoff = Backoff::default();
    while let Err(error) = api::patch::<Value>(client, Purpose::Ordinary, &path, api::STRATEGIC_PATCH, &patch).await {
        if matches!(api::status(&error), Some(400 | 403 | 422)) {
            return warn!("cannot label the Node: {}", api::describe(&error));
        }
        backoff.wait().await;
    }
}
