//! Registers the node, follows its object, and patches the status when it changes.

use std::time::Duration;

use coracle_cluster::api::{self, Backoff, Client};
use coracle_cluster::events::{Kind, Recorder};
use futures::StreamExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::Event;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::status;
use crate::config::{self, Config};

struct Publisher {
    client: Client,
    /// The newest version seen, by the watch or in an answer; null while there is none.
    object: watch::Sender<Value>,
    events: Recorder,
    /// The status last sent, and the object's UID then.
    sent: (Value, Value),
    report_due: Instant,
    cordoned: bool,
}

pub async fn run(
    client: Client,
    config: config::Live,
    mut wanted: watch::Receiver<Value>,
    object: watch::Sender<Value>,
    events: Recorder,
) {
    events.node(Kind::Normal, "Starting", "Starting kubelet.");
    tokio::spawn(follow(client.clone(), config.borrow().node_name.clone(), object.clone()));
    let mut seen = object.subscribe();
    let mut publisher =
        Publisher { client, object, events, sent: <_>::default(), report_due: Instant::now(), cordoned: false };
    let mut backoff = Backoff::default();
    let mut complaint = String::new();
    loop {
        let current = config.borrow().clone();
        let status = wanted.borrow_and_update().clone();
        seen.mark_unchanged();
        if let Err(error) = publisher.publish(&current, status).await {
            let words = api::describe(&error);
            if api::status(&error).is_some() && words != complaint {
                warn!("cannot publish node {}: {words}", current.node_name);
            } else {
                debug!("cannot publish the node: {words}");
            }
            complaint = words;
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        complaint.clear();
        tokio::select! {
            Ok(()) = wanted.changed() => {}
            Ok(()) = seen.changed() => {}
            () = tokio::time::sleep_until(publisher.report_due) => {}
        }
        if seen.borrow().is_null() {
            warn!("node {} was deleted from the cluster", current.node_name);
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1000..3000))).await;
        }
    }
}

async fn follow(client: Client, name: String, object: watch::Sender<Value>) {
    let nodes =
        kube::Api::<DynamicObject>::all_with(client, &ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Node")));
    let mut events = api::watch(nodes, &format!("metadata.name={name}"));
    while let Some(event) = events.next().await {
        match event {
            Event::Apply(node) => remember(&object, json!(node)),
            // A list is taken whatever its version, since the server may have been restored from a backup.
            Event::InitApply(node) => drop(object.send_replace(slim(json!(node)))),
            Event::Delete(node) if object.borrow()["metadata"]["uid"] == json!(node.metadata.uid) => {
                object.send_replace(Value::Null);
            }
            _ => {}
        }
    }
}

fn slim(mut node: Value) -> Value {
    node["metadata"]["managedFields"] = Value::Null;
    node
}

/// The watch and the answers to patches race, so the older of two versions is dropped.
fn remember(object: &watch::Sender<Value>, node: Value) {
    let version = |node: &Value| node["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse::<u64>().ok());
    object.send_if_modified(|known| {
        let stale = known["metadata"]["uid"] == node["metadata"]["uid"]
            && version(&node).is_some()
            && version(&node) <= version(known);
        if !stale {
            *known = slim(node);
        }
        !stale
    });
}

impl Publisher {
    async fn publish(&mut self, config: &Config, wanted: Value) -> kube::Result<()> {
        let path = format!("/api/v1/nodes/{}", config.node_name);
        let now = format!("{:.0}", jiff::Timestamp::now());
        if self.object.borrow().is_null() {
            // The facts learn of an existing object's resources before anything is sent.
            return self.register(config, &path, wanted, &now).await;
        }
        let object = self.object.borrow().clone();
        let current = &object["status"];
        let uid = &object["metadata"]["uid"];
        let cordoned = object["spec"]["unschedulable"] == true;
        if std::mem::replace(&mut self.cordoned, cordoned) != cordoned {
            let reason = if cordoned { "NodeNotSchedulable" } else { "NodeSchedulable" };
            self.events.node(Kind::Normal, reason, format!("Node {} status is now: {reason}", config.node_name));
        }
        let metadata = status::metadata_patch(config, &object);
        let same = self.sent.0 == wanted && self.sent.1 == *uid && status::transitions(&wanted, current).is_empty();
        if same && metadata.is_none() && Instant::now() < self.report_due {
            return Ok(());
        }
        let mut patch = status::patch(config, &wanted, current, &now);
        if let Some(mut mend) = metadata {
            patch["metadata"] = mend["metadata"].take();
        }
        match api::patch(&self.client, &format!("{path}/status"), api::STRATEGIC_PATCH, &patch).await {
            Ok(patched) => remember(&self.object, patched),
            Err(error) => {
                if api::status(&error) == Some(404) {
                    self.object.send_replace(Value::Null);
                }
                return Err(error);
            }
        }
        self.mark_sent(config, wanted, current, uid);
        Ok(())
    }

    async fn register(&mut self, config: &Config, path: &str, wanted: Value, now: &str) -> kube::Result<()> {
        let node = match api::get(&self.client, path).await {
            Err(error) if api::status(&error) == Some(404) && config.register_node => {
                let node = api::post(&self.client, "/api/v1/nodes", &status::new_object(config, &wanted, now)).await?;
                info!("registered node {}", config.node_name);
                self.mark_sent(config, wanted, &Value::Null, &node["metadata"]["uid"]);
                node
            }
            found => found?,
        };
        remember(&self.object, node);
        Ok(())
    }

    fn mark_sent(&mut self, config: &Config, wanted: Value, before: &Value, uid: &Value) {
        let name = &config.node_name;
        for condition in status::transitions(&wanted, before) {
            let reason = condition["reason"].as_str().unwrap_or_default().replace("Kubelet", "Node");
            self.events.node(Kind::Normal, &reason, format!("Node {name} status is now: {reason}"));
        }
        let boots = (before["nodeInfo"]["bootID"].as_str(), wanted["nodeInfo"]["bootID"].as_str());
        if let (Some(before), Some(boot)) = boots
            && !before.is_empty()
            && before != boot
        {
            self.events.node(Kind::Warning, "Rebooted", format!("Node {name} has been rebooted, boot id: {boot}"));
        }
        self.sent = (wanted, uid.clone());
        self.report_due = Instant::now() + config.node_status_report_frequency.mul_f64(0.96 + fastrand::f64() * 0.04);
    }
}
