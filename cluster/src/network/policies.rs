//! Follows NetworkPolicies and, only while there is one, the cluster's pods and namespaces.

use std::collections::BTreeSet;
use std::time::Duration;

use coracle_net::Policies;
use coracle_net::model::{Labels, Name, Pod, Policy};
use futures::StreamExt;
use futures::future::OptionFuture;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::{info, warn};

use super::object::Object;
use super::offline::{FIRST_LIST_TIMEOUT, OfflineCopy, OfflineFolders};
use super::store::{self, Change, Items, Store, Watch};
use super::{RIGHTS_ADVICE, read_policy};
use crate::api::{Client, Event};

/// A cluster's first policy waits so long for the list of the pods that it allows. Then it applies without them.
const PEERS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default, Serialize, Deserialize)]
struct SavedPeers {
    pods: Items<Pod>,
    namespaces: Items<Labels>,
}

struct Follower {
    client: Client,
    network: Policies,
    policies: Store<Policy>,
    pods: Store<Pod>,
    namespaces: Store<Labels>,
    /// Of pods and of namespaces.
    peer_watches: Option<[Watch; 2]>,
    /// Policies that have changed, and wait for their peers.
    unsent: BTreeSet<Name>,
    peers_deadline: Option<Instant>,
    is_synced: bool,
    /// Apart, so that the churn of pods does not delay the copy of a policy.
    policies_copy: OfflineCopy,
    peers_copy: OfflineCopy,
}

/// Runs for good. With no `offline`, no offline copy is kept.
pub async fn follow(client: Client, network: Policies, node: String, offline: Option<OfflineFolders>) {
    let mut policies = store::watch(&client, "/apis/networking.k8s.io/v1/networkpolicies", "", "");
    let mut follower = Follower {
        client,
        network,
        policies: Store::new("NetworkPolicy"),
        pods: Store::new("Pod"),
        namespaces: Store::new("Namespace"),
        peer_watches: None,
        unsent: BTreeSet::new(),
        peers_deadline: None,
        is_synced: false,
        policies_copy: OfflineCopy::new(offline.as_ref(), "network-policies"),
        peers_copy: OfflineCopy::new(offline.as_ref(), "network-peers"),
    };
    let mut late = std::pin::pin!(futures::stream::once(tokio::time::sleep(FIRST_LIST_TIMEOUT)));
    loop {
        let has_peers = follower.has_peers();
        let (pods, namespaces) = follower.peer_watches.as_mut().map(|[pods, namespaces]| (pods, namespaces)).unzip();
        let told = tokio::select! {
            Some(told) = policies.next() => told.map(|event| follower.take_policy(&event)),
            Some(Some(told)) = OptionFuture::from(pods.map(StreamExt::next)) => told.map(|event| {
                let changes = follower.pods.take(&event, &|object| read_policy::pod(object, &node));
                follower.send_peers(changes, Vec::new());
            }),
            Some(Some(told)) = OptionFuture::from(namespaces.map(StreamExt::next)) => told.map(|event| {
                let changes = follower.namespaces.take(&event, &|object| Ok(Some(object.metadata.labels.clone().into())));
                follower.send_peers(Vec::new(), changes);
            }),
            Some(()) = OptionFuture::from(follower.peers_deadline.map(tokio::time::sleep_until)) => {
                follower.send_policies();
                continue;
            }
            Some(()) = late.next(), if !follower.is_synced => {
                Box::pin(follower.take_copy()).await;
                continue;
            }
            () = follower.policies_copy.due(), if follower.policies.is_listed => {
                follower.policies_copy.save(follower.policies.items.clone());
                continue;
            }
            () = follower.peers_copy.due(), if follower.policies.is_listed && has_peers => {
                let pods = follower.pods.items.clone();
                follower.peers_copy.save(SavedPeers { pods, namespaces: follower.namespaces.items.clone() });
                continue;
            }
        };
        match told {
            Ok(()) => follower.advance(),
            Err(refusal) => {
                warn!("NetworkPolicies are not followed; {RIGHTS_ADVICE}");
                follower.network.explain_wait(&format!("{refusal}; {RIGHTS_ADVICE}"));
            }
        }
    }
}

impl Follower {
    fn has_peers(&self) -> bool {
        self.policies.items.is_empty() || self.pods.is_listed && self.namespaces.is_listed
    }

    fn take_policy(&mut self, event: &Event<Object>) {
        let read = |object: &Object| {
            let (policy, fault) = read_policy::policy(object);
            fault.iter().for_each(|fault| store::report("NetworkPolicy", &object.name(), "allows nothing", fault));
            Ok(Some(policy))
        };
        let changes = self.policies.take(event, &read);
        if !changes.is_empty() || matches!(event, Event::InitDone) {
            self.policies_copy.note_change();
        }
        if matches!(event, Event::InitDone) {
            self.peers_copy.note_change();
        }
        self.unsent.extend(changes.into_iter().map(|change| change.name));
    }

    /// Starts or ends the watches of peers, and passes on the policies that need not wait for those.
    fn advance(&mut self) {
        if !self.policies.items.is_empty() && self.peer_watches.is_none() {
            let pods = store::watch(&self.client, "/api/v1/pods", "status.phase!=Succeeded,status.phase!=Failed", "");
            self.peer_watches = Some([pods, store::watch(&self.client, "/api/v1/namespaces", "", "")]);
        }
        if self.policies.is_listed && self.has_peers() {
            self.send_policies();
        } else if self.is_synced && !self.unsent.is_empty() && self.peers_deadline.is_none() {
            self.network.await_sync();
            self.peers_deadline = Some(Instant::now() + PEERS_TIMEOUT);
        }
        if self.policies.is_listed && self.policies.items.is_empty() {
            self.peer_watches = None;
            let pods = self.pods.clear();
            let namespaces = self.namespaces.clear();
            self.send_peers(pods, namespaces);
        }
    }

    fn send_policies(&mut self) {
        for name in std::mem::take(&mut self.unsent) {
            self.network.set_policy(name.clone(), self.policies.get(&name));
        }
        self.peers_deadline = None;
        self.is_synced = true;
        self.network.synced();
    }

    fn send_peers(&mut self, pods: Vec<Change<Pod>>, namespaces: Vec<Change<Labels>>) {
        if self.policies.is_listed && (!pods.is_empty() || !namespaces.is_empty()) {
            self.peers_copy.note_change();
        }
        for Change { name, .. } in namespaces {
            self.network.set_namespace(name.name(), self.namespaces.get(&name).as_deref().cloned());
        }
        for Change { name, .. } in pods {
            self.network.set_pod(name.clone(), self.pods.get(&name));
        }
    }

    async fn take_copy(&mut self) {
        if (self.policies_copy.is_outdated() || self.peers_copy.is_outdated()) && self.network.has_rules().await {
            return;
        }
        let Some(policies) = self.policies_copy.load().await else { return };
        info!("the API server has not listed the NetworkPolicies, so the offline copy counts until it does");
        self.unsent.extend(self.policies.fill_in(policies).into_iter().map(|change| change.name));
        let peers: SavedPeers = self.peers_copy.load().await.unwrap_or_default();
        let pods = self.pods.fill_in(peers.pods);
        let namespaces = self.namespaces.fill_in(peers.namespaces);
        self.send_peers(pods, namespaces);
        self.send_policies();
    }
}
