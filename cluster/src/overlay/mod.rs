//! The cluster's side of the network between nodes: it turns Nodes into peers, and announces this node to them.

mod annotations;
mod node;

use std::collections::BTreeMap;
use std::net::IpAddr;

use coracle_net::overlay::{Endpoint, Peer, Topology};
use futures::StreamExt;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::{debug, warn};

pub use self::annotations::peers;
pub use self::node::Node;
use crate::api::{self, Backoff, Client, Event, Purpose, Query};
use crate::network::RIGHTS_ADVICE;

/// A page is read whole, and a Node's list of images makes it large.
const PAGE_SIZE: u32 = 50;

pub struct Member {
    pub name: String,
    /// May patch this node's own Node.
    pub own_client: Client,
    /// May watch all Nodes.
    pub watch_client: Client,
    /// The addresses that the kubelet reports.
    pub addresses: watch::Receiver<Vec<IpAddr>>,
}

/// What is kept of another Node.
#[derive(PartialEq)]
struct Other {
    peers: Vec<Peer>,
    faults: Vec<String>,
}

impl Member {
    /// Runs for ever. `topology` stays as it is until the Nodes are listed whole and this one has a pod range.
    pub async fn run(&self, topology: watch::Sender<Option<Topology>>, endpoints: watch::Receiver<Vec<Endpoint>>) {
        let (own, own_changes) = watch::channel(None);
        futures::join!(self.follow(topology, own), self.announce(own_changes, endpoints));
    }

    async fn follow(&self, topology: watch::Sender<Option<Topology>>, own: watch::Sender<Option<Node>>) {
        let query = Query { path: "/api/v1/nodes".into(), fields: String::new(), labels: "", page_size: PAGE_SIZE };
        let mut events = api::watch_query::<Node>(self.watch_client.clone(), query);
        let mut addresses = self.addresses.clone();
        let mut others = BTreeMap::new();
        // While a list is under way, this has the nodes that it has not named yet.
        let mut unlisted = Some(BTreeMap::new());
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                Ok(()) = addresses.changed() => None,
            };
            let refused = |_: &String| warn!("the other nodes are not followed; {RIGHTS_ADVICE}");
            match event.and_then(|event| event.inspect_err(refused).ok()) {
                Some(Event::Init) => unlisted = Some(std::mem::take(&mut others)),
                Some(Event::InitDone) => unlisted = None,
                Some(Event::Delete(node)) if node.name() == self.name => drop(own.send_replace(None)),
                Some(Event::Delete(node)) => drop(others.remove(node.name())),
                Some(Event::InitApply(node) | Event::Apply(node)) if node.name() == self.name => {
                    own.send_replace(Some(node));
                }
                Some(Event::InitApply(node) | Event::Apply(node)) => {
                    let other = Other::of(&node);
                    let known = others.get(node.name());
                    // Most changes of a Node are its heartbeat.
                    if known == Some(&other) {
                        continue;
                    }
                    if unlisted.as_ref().and_then(|unlisted| unlisted.get(node.name())) != Some(&other) {
                        other.faults.iter().for_each(|fault| warn!("{fault}"));
                    }
                    others.insert(node.name().to_owned(), other);
                }
                None => {}
            }
            if let Some(own) = own.borrow().as_ref().filter(|own| unlisted.is_none() && !own.subnets().is_empty()) {
                let now = Some(Topology {
                    subnets: own.subnets(),
                    addresses: annotations::chosen_addresses(own).chain(addresses.borrow().iter().copied()).collect(),
                    peers: others.values().flat_map(|other| other.peers.iter().cloned()).collect(),
                });
                if *topology.borrow() != now {
                    topology.send_replace(now);
                }
            }
        }
    }

    async fn announce(&self, mut own: watch::Receiver<Option<Node>>, mut endpoints: watch::Receiver<Vec<Endpoint>>) {
        let path = format!("/api/v1/nodes/{}/status", self.name);
        let mut backoff = Backoff::default();
        let mut last_refusal = String::new();
        loop {
            let wanted = endpoints.borrow_and_update().clone();
            let patch = own.borrow_and_update().as_ref().and_then(|own| patch(own, &wanted));
            if let Some(patch) = patch
                && let Err(error) =
                    api::patch::<IgnoredAny>(&self.own_client, Purpose::Ordinary, &path, api::STRATEGIC_PATCH, &patch)
                        .await
            {
                let words = api::describe(&error);
                if api::status(&error).is_some() && words != last_refusal {
                    warn!("cannot tell the other nodes how to reach this node's pods: {words}");
                } else {
                    debug!("cannot announce the node: {words}");
                }
                last_refusal = words;
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            tokio::select! {
                Ok(()) = own.changed() => {}
                Ok(()) = endpoints.changed() => {}
                else => return,
            }
        }
    }
}

impl Other {
    fn of(node: &Node) -> Self {
        let mut other = Self { peers: Vec::new(), faults: Vec::new() };
        for peer in peers(node) {
            match peer {
                Ok(peer) => other.peers.push(peer),
                Err(fault) => other.faults.push(format!("{fault:#}")),
            }
        }
        other
    }
}

/// None if the Node already says it all.
fn patch(own: &Node, endpoints: &[Endpoint]) -> Option<Value> {
    let annotations = annotations::changes(own, endpoints);
    if endpoints.is_empty() || annotations.is_empty() && own.has_network() {
        return None;
    }
    let mut patch = json!({"metadata": {"annotations": annotations}});
    if !own.has_network() {
        let now = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(jiff::Timestamp::now());
        patch["status"] = json!({"conditions": [{
            "type": "NetworkUnavailable",
            "status": "False",
            "reason": "PodNetworkIsUp",
            "message": "coracle carries pods' traffic to the other nodes",
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
        }]});
    }
    Some(patch)
}
