//! The heartbeat: a Lease that is renewed four times in its life.

use std::sync::Arc;
use std::time::Duration;

use coracle_cluster::api::{self, Backoff, Client, Purpose};
use serde_json::json;
use tokio::sync::watch;
use tracing::{debug, warn};

use super::Facts;
use crate::config;

pub async fn keep(client: Client, config: config::Live, mut facts: watch::Receiver<Arc<Facts>>) {
    let mut backoff = Backoff::default();
    let mut refused = false;
    while let Ok(node) = facts.wait_for(|facts| facts.uid.is_some()).await.map(|facts| facts.clone()) {
        let seconds = config.borrow().node_lease_duration_seconds;
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": node.name,
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}],
            },
            "spec": {
                "holderIdentity": node.name,
                "leaseDurationSeconds": seconds,
                "renewTime": format!("{:.6}", jiff::Timestamp::now()),
            },
        });
        // A server-side apply creates or renews in one request, and cannot conflict.
        let path = format!(
            "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}?fieldManager=kubelet&force=true",
            node.name
        );
        let period = Duration::from_secs(seconds.into()) / 4;
        let purpose = Purpose::Heartbeat(period.clamp(Duration::from_secs(1), Duration::from_secs(10)));
        match api::patch::<serde::de::IgnoredAny>(&client, purpose, &path, "application/apply-patch+yaml", &lease).await
        {
            Ok(_) => {
                backoff.reset();
                refused = false;
                let pause = period.mul_f64(1.0 + fastrand::f64() * 0.04);
                let _ = tokio::time::timeout(pause, facts.wait_for(|facts| facts.uid != node.uid)).await;
            }
            Err(error) => {
                if api::status(&error).is_some() && !std::mem::replace(&mut refused, true) {
                    warn!("cannot renew the node's lease: {}", api::describe(&error));
                } else {
                    debug!("cannot renew the node's lease: {}", api::describe(&error));
                }
                backoff.wait().await;
            }
        }
    }
}
