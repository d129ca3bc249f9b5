//! Registers the node, follows its object, and patches the status when it changes.

use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_cluster::api::{self, Backoff, Client, Event, Purpose};
use coracle_cluster::events::{Kind, Recorder};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::status;
use crate::config::{self, Config};

const PURPOSE: Purpose = Purpose::Heartbeat(Duration::from_secs(10));

/// The newest version seen, by the watch or in an answer.
type Known = watch::Sender<Option<Arc<Node>>>;

struct Publisher {
    client: Client,
    object: Known,
    events: Recorder,
    /// The status last sent, and the object's UID then.
    sent: Option<(NodeStatus, Option<String>)>,
    report_due: Instant,
    cordoned: bool,
}

pub async fn run(
    client: Client,
    config: config::Live,
    mut wanted: watch::Receiver<NodeStatus>,
    object: Known,
    events: Recorder,
) {
    events.node(Kind::Normal, "Starting", "Starting kubelet.");
    task::spawn(follow(client.clone(), config.borrow().node_name.clone(), object.clone()));
    let mut seen = object.subscribe();
    let mut publisher =
        Publisher { client, object, events, sent: <_>::default(), report_due: Instant::now(), cordoned: false };
    let mut backoff = Backoff::default();
    let mut last_fault = String::new();
    loop {
        let current = config.borrow().clone();
        let status = wanted.borrow_and_update().clone();
        seen.mark_unchanged();
        if let Err(error) = publisher.publish(&current, status).await {
            let words = api::describe(&error);
            if api::status(&error).is_some() && words != last_fault {
                warn!("cannot publish node {}: {words}", current.node_name);
            } else {
                debug!("cannot publish the node: {words}");
            }
            last_fault = words;
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        last_fault.clear();
        tokio::select! {
            Ok(()) = wanted.changed() => {}
            Ok(()) = seen.changed() => {}
            () = tokio::time::sleep_until(publisher.report_due) => {}
        }
        if seen.borrow().is_none() {
            warn!("node {} was deleted from the cluster", current.node_name);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1000..3000))).await;
        }
    }
}

async fn follow(client: Client, name: String, object: Known) {
    let mut events = api::watch(kube::Api::<Node>::all(client), &format!("metadata.name={name}"));
    while let Some(event) = events.next().await {
        match event {
            Event::Apply(node) => remember(&object, node),
            // A list is taken whatever its version, since the server may have been restored from a backup.
            Event::InitApply(node) => drop(object.send_replace(Some(slim(node)))),
            Event::Delete(node) => {
                object
                    .send_if_modified(|known| known.take_if(|known| known.metadata.uid == node.metadata.uid).is_some());
            }
            Event::Init | Event::InitDone => {}
        }
    }
}

fn slim(mut node: Node) -> Arc<Node> {
    node.metadata.managed_fields = None;
    Arc::new(node)
}

/// The watch and the answers to patches race, so the older of two versions is dropped.
fn remember(object: &Known, node: Node) {
    let version = |node: &Node| node.metadata.resource_version.as_ref()?.parse::<u64>().ok();
    object.send_if_modified(|known| {
        let stale = known.as_ref().is_some_and(|known| {
            known.metadata.uid == node.metadata.uid && version(&node).is_some() && version(&node) <= version(known)
        });
        if !stale {
            *known = Some(slim(node));
        }
        !stale
    });
}

impl Publisher {
    async fn publish(&mut self, config: &Config, wanted: NodeStatus) -> kube::Result<()> {
        let path = format!("/api/v1/nodes/{}", config.node_name);
        let now = Time(jiff::Timestamp::now());
        let Some(object) = self.object.borrow().clone() else {
            // The facts learn of an existing object's resources before anything is sent.
            return self.register(config, &path, wanted, &now).await;
        };
        let current = object.status.clone().unwrap_or_default();
        let cordoned = object.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
        if std::mem::replace(&mut self.cordoned, cordoned) != cordoned {
            let reason = if cordoned { "NodeNotSchedulable" } else { "NodeSchedulable" };
            self.events.node(Kind::Normal, reason, format!("Node {} status is now: {reason}", config.node_name));
        }
        let sent = self.sent.as_ref().filter(|(_, uid)| *uid == object.metadata.uid).map(|(status, _)| status);
        let metadata = status::metadata_patch(config, &object.metadata, sent.is_none());
        let same = sent == Some(&wanted) && status::transitions(&wanted, &current).is_empty();
        if same && metadata.is_none() && Instant::now() < self.report_due {
            return Ok(());
        }
        let mut patch = json!({"status": status::patch(config, &wanted, &current, &now)});
        patch["status"]["declaredFeatures"] = status::declared_features(&wanted);
        if let Some(metadata) = metadata {
            patch["metadata"] = metadata;
        }
        match api::patch(&self.client, PURPOSE, &format!("{path}/status"), api::STRATEGIC_PATCH, &patch).await {
            Ok(patched) => remember(&self.object, patched),
            Err(error) => {
                if api::status(&error) == Some(404) {
                    self.object.send_replace(None);
                }
                return Err(error);
            }
        }
        self.mark_sent(config, wanted, &current, &object);
        Ok(())
    }

    async fn register(&mut self, config: &Config, path: &str, wanted: NodeStatus, now: &Time) -> kube::Result<()> {
        let node = match api::get(&self.client, PURPOSE, path).await {
            Err(error) if api::status(&error) == Some(404) && config.register_node => {
                let mut node = json!(status::new_object(config, &wanted, now));
                node["status"]["declaredFeatures"] = status::declared_features(&wanted);
                let node = api::post(&self.client, PURPOSE, "/api/v1/nodes", &node).await?;
                info!("registered node {}", config.node_name);
                self.mark_sent(config, wanted, &NodeStatus::default(), &node);
                node
            }
            found => found?,
        };
        remember(&self.object, node);
        Ok(())
    }

    fn mark_sent(&mut self, config: &Config, wanted: NodeStatus, before: &NodeStatus, object: &Node) {
        let name = &config.node_name;
        for condition in status::transitions(&wanted, before) {
            let reason = condition.reason.as_deref().unwrap_or_default().replace("Kubelet", "Node");
            self.events.node(Kind::Normal, &reason, format!("Node {name} status is now: {reason}"));
        }
        if let Some((before, now)) = before.node_info.as_ref().zip(wanted.node_info.as_ref())
            && !before.boot_id.is_empty()
            && before.boot_id != now.boot_id
        {
            let message = format!("Node {name} has been rebooted, boot id: {}", now.boot_id);
            self.events.node(Kind::Warning, "Rebooted", message);
        }
        self.sent = Some((wanted, object.metadata.uid.clone()));
        self.report_due = Instant::now() + config.node_status_report_frequency.mul_f64(0.96 + fastrand::f64() * 0.04);
    }
}
