//! Every policy, pod and namespace, and which parts of the tables a change to one of them touches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coracle_base::id::{PodUid, SandboxId};
use tracing::error;

use super::rules::{self, Active, Holder};
use super::{TABLE, guard};
use crate::model::{Labels, Name, Pod, Policy};
use crate::netfilter::{Changes, FollowUp, Model, Table};
use crate::{bridge_filter, series};

/// A pod that this network has attached.
#[derive(Clone, Debug)]
pub struct LocalPod {
    pub name: Name,
    pub uid: PodUid,
    /// They count while its object is not known.
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
    /// Its link, if that is on the built-in bridge.
    pub bridge_port: Option<String>,
}

/// A local pod comes first: the network knows whom it gave an address, while the API server may be behind.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Local(SandboxId),
    Remote(Name),
}

#[derive(Default)]
pub struct PolicyState {
    policies: BTreeMap<Name, Arc<Policy>>,
    pods: BTreeMap<Name, Arc<Pod>>,
    namespaces: BTreeMap<String, Labels>,
    local: BTreeMap<SandboxId, LocalPod>,
    owners: BTreeSet<(IpAddr, Owner)>,
    /// The policies that select a local pod. Only these are in the kernel.
    active: BTreeMap<Name, Active>,
    name_servers: Vec<SocketAddr>,
    /// Whether the bridges are due to be made to filter.
    has_new_policies: bool,
}

/// What one change touches.
#[derive(Default)]
struct Parts {
    frame: bool,
    /// Each with its chains and all that is in its sets.
    policies: Vec<Name>,
    /// Each with its place in every set, and with its chains if it is local.
    addresses: BTreeSet<IpAddr>,
}

impl Parts {
    fn addresses(addresses: BTreeSet<IpAddr>) -> Self {
        Self { addresses, ..Self::default() }
    }
}

impl PolicyState {
    pub fn pod(&self, name: &Name) -> Option<&Pod> {
        self.pods.get(name).map(|pod| &**pod)
    }

    pub fn local_pod(&self, id: &SandboxId) -> Option<&LocalPod> {
        self.local.get(id)
    }

    pub fn local_pods(&self) -> impl Iterator<Item = &LocalPod> {
        self.local.values()
    }

    pub fn selecting<'a>(&'a self, pod: &'a LocalPod) -> impl Iterator<Item = (&'a Name, &'a Arc<Policy>)> {
        let holder = self.local_holder(pod);
        self.policies_of(holder.namespace).filter(move |(_, policy)| policy.pods.matches(holder.labels))
    }

    pub fn set_policy(&mut self, name: Name, policy: Option<Arc<Policy>>, changes: Option<&mut Changes>) {
        match policy {
            Some(policy) => self.policies.insert(name.clone(), policy),
            None => self.policies.remove(&name),
        };
        self.review(vec![name], changes);
    }

    /// A pod whose object goes before its sandbox, as at a forced deletion, is to keep the labels that it last had.
    pub fn keep_labels(&mut self, name: &Name) {
        let Some(known) = self.pods.get(name) else { return };
        for local in self.local.values_mut().filter(|local| local.name == *name && local.uid == known.uid) {
            local.labels = known.labels.clone();
        }
    }

    pub fn set_pod(&mut self, name: Name, pod: Option<Arc<Pod>>, mut changes: Option<&mut Changes>) {
        let owned = |pod: Option<&Arc<Pod>>| -> Vec<_> {
            pod.into_iter().flat_map(|pod| &pod.addresses).map(|it| (*it, Owner::Remote(name.clone()))).collect()
        };
        let old = owned(self.pods.get(&name));
        let new = owned(pod.as_ref());
        let here: Vec<_> = self.local_pods().filter(|it| it.name == name).flat_map(|it| it.addresses.clone()).collect();
        let addresses = old.iter().chain(&new).map(|(address, _)| *address).chain(here.iter().copied()).collect();
        self.change(&Parts::addresses(addresses), changes.as_deref_mut(), |state| {
            state.replace_owners(&old, new);
            match pod {
                Some(pod) => state.pods.insert(name.clone(), pod),
                None => state.pods.remove(&name),
            };
        });
        if !here.is_empty() {
            self.review_namespace(name.namespace(), changes);
        }
    }

    pub fn set_local_pod(&mut self, id: &SandboxId, pod: Option<LocalPod>, mut changes: Option<&mut Changes>) {
        let owned = |pod: Option<&LocalPod>| -> Vec<_> {
            pod.into_iter().flat_map(|pod| &pod.addresses).map(|it| (*it, Owner::Local(id.clone()))).collect()
        };
        let Some(name) = pod.as_ref().or(self.local.get(id)).map(|pod| pod.name.clone()) else { return };
        let old = owned(self.local.get(id));
        let new = owned(pod.as_ref());
        let addresses = old.iter().chain(&new).map(|(address, _)| *address).collect();
        self.change(&Parts::addresses(addresses), changes.as_deref_mut(), |state| {
            state.replace_owners(&old, new);
            match pod {
                Some(pod) => state.local.insert(id.clone(), pod),
                None => state.local.remove(id),
            };
        });
        self.review_namespace(name.namespace(), changes);
    }

    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>, changes: Option<&mut Changes>) {
        let remote = self.pods.range(Name::new(name, "")..).take_while(|(pod, _)| pod.namespace() == name);
        let local = self.local_pods().filter(|pod| pod.name.namespace() == name).map(|pod| &pod.addresses);
        let addresses = remote.map(|(_, pod)| &pod.addresses).chain(local).flatten().copied().collect();
        self.change(&Parts::addresses(addresses), changes, |state| {
            match labels {
                Some(labels) => state.namespaces.insert(name.into(), labels),
                None => state.namespaces.remove(name),
            };
        });
    }

    pub fn set_name_servers(&mut self, addresses: Vec<SocketAddr>, changes: Option<&mut Changes>) {
        self.change(&Parts { frame: true, ..Parts::default() }, changes, |state| state.name_servers = addresses);
    }

    fn replace_owners(&mut self, old: &[(IpAddr, Owner)], new: Vec<(IpAddr, Owner)>) {
        old.iter().for_each(|owner| _ = self.owners.remove(owner));
        self.owners.extend(new);
    }

    fn policies_of(&self, namespace: &str) -> impl Iterator<Item = (&Name, &Arc<Policy>)> {
        let from = Name::new(namespace, "");
        self.policies.range(from.clone()..).take_while(move |(name, _)| name.namespace() == from.namespace())
    }

    /// After a change of a local pod.
    fn review_namespace(&mut self, namespace: &str, changes: Option<&mut Changes>) {
        self.review(self.policies_of(namespace).map(|(name, _)| name.clone()).collect(), changes);
    }

    /// Puts these policies into the kernel if they select a local pod, and otherwise takes them out.
    fn review(&mut self, names: Vec<Name>, changes: Option<&mut Changes>) {
        let mut parts = Parts::default();
        let mut outcomes = Vec::new();
        for name in names {
            let selected = |policy: &Policy| {
                let in_namespace = self.local_pods().filter(|pod| pod.name.namespace() == name.namespace());
                Vec::from_iter(in_namespace.filter(|pod| policy.pods.matches(self.local_holder(pod).labels)))
            };
            let before = self.active.get(&name).map(|active| &active.policy);
            let now = self.policies.get(&name).filter(|policy| !selected(policy).is_empty());
            if before != now {
                let pods = before.into_iter().chain(now).flat_map(|policy| selected(policy));
                parts.addresses.extend(pods.flat_map(|pod| &pod.addresses));
                outcomes.push((name.clone(), now.map(|policy| Active::new(&name, policy.clone()))));
                parts.policies.push(name);
            }
        }
        if !outcomes.is_empty() {
            self.has_new_policies = true;
            self.change(&parts, changes, |state| {
                for (name, active) in outcomes {
                    match active {
                        Some(active) => state.active.insert(name, active),
                        None => state.active.remove(&name),
                    };
                }
            });
        }
    }

    fn change(&mut self, parts: &Parts, changes: Option<&mut Changes>, change: impl FnOnce(&mut Self)) {
        let Some(changes) = changes else { return change(self) };
        let before = self.render(parts);
        change(self);
        before.into_iter().zip(self.render(parts)).for_each(|(before, after)| changes.record(before, after));
    }

    fn local_holder<'a>(&'a self, local: &'a LocalPod) -> Holder<'a> {
        // A namesake that has replaced the pod says nothing about it.
        let known = self.pods.get(&local.name).filter(|pod| pod.uid == local.uid);
        Holder {
            namespace: local.name.namespace(),
            namespace_labels: self.namespaces.get(local.name.namespace()),
            labels: known.map_or(&local.labels, |pod| &pod.labels),
            ports: known.map_or(&[], |pod| &pod.ports),
        }
    }

    fn remote_holder<'a>(&'a self, name: &'a Name) -> Option<Holder<'a>> {
        let pod = self.pods.get(name)?;
        let namespace_labels = self.namespaces.get(name.namespace());
        Some(Holder { namespace: name.namespace(), namespace_labels, labels: &pod.labels, ports: &pod.ports })
    }

    /// The local pods that have an address, and all that count as having it.
    fn holders(&self, address: IpAddr) -> (Vec<&LocalPod>, Vec<Holder<'_>>) {
        let from = (address, Owner::Local(SandboxId::default()));
        let mut local = Vec::new();
        let mut holders = Vec::new();
        for (_, owner) in self.owners.range(from..).take_while(|(other, _)| *other == address) {
            match owner {
                Owner::Local(id) => local.extend(self.local.get(id)),
                Owner::Remote(name) if local.is_empty() => holders.extend(self.remote_holder(name)),
                Owner::Remote(_) => {}
            }
        }
        holders.extend(local.iter().map(|pod| self.local_holder(pod)));
        (local, holders)
    }

    fn render(&self, parts: &Parts) -> [Table; 2] {
        let mut table = Table::new(TABLE);
        let mut bridge = Table::for_bridges(TABLE);
        if parts.frame {
            rules::add_frame(&mut table, &self.name_servers);
            guard::add_frame(&mut bridge);
        }
        let policies: Vec<_> = parts.policies.iter().filter_map(|name| self.active.get(name)).collect();
        policies.iter().for_each(|policy| policy.add_rules(&mut table));
        for (address, _) in self.owners.iter().take_while(|_| !policies.is_empty()) {
            let (_, holders) = self.holders(*address);
            policies.iter().for_each(|policy| policy.add_peer(&mut table, *address, &holders));
        }
        for address in parts.addresses.iter().copied() {
            let (local, holders) = self.holders(address);
            self.active.values().for_each(|policy| policy.add_peer(&mut table, address, &holders));
            let selects = |policy: &&Active| !local.is_empty() && holders.iter().any(|holder| policy.selects(holder));
            let selecting: Vec<_> = self.active.values().filter(selects).collect();
            rules::add_isolation(&mut table, address, &selecting);
            let is_isolated = selecting.iter().any(|active| active.policy.ingress.is_some());
            for port in local.iter().filter_map(|pod| pod.bridge_port.as_ref()) {
                guard::add_address(&mut bridge, port, address, is_isolated);
            }
        }
        [table, bridge]
    }
}

impl Model for PolicyState {
    const TABLE: &str = TABLE;
    const YIELDS_TO_KUBE_PROXY: bool = false;

    fn needs_tables(&self) -> bool {
        !self.policies.is_empty()
    }

    fn tables(&self) -> Vec<Table> {
        let addresses = self.local_pods().flat_map(|pod| &pod.addresses).copied().collect();
        self.render(&Parts { frame: true, policies: self.active.keys().cloned().collect(), addresses }).into()
    }

    fn follow_up(&mut self, _: bool) -> FollowUp {
        let has_new_policies = std::mem::take(&mut self.has_new_policies) && !self.active.is_empty();
        let has_cni_pods = has_new_policies && self.local_pods().any(|pod| pod.bridge_port.is_none());
        Box::new(move |took: Option<Duration>| {
            match took {
                Some(took) => series::POLICY_SYNC_DURATION.observe(&[], took),
                None => series::POLICY_SYNC_FAILURES.count(&[]),
            }
            if has_new_policies && let Err(cause) = bridge_filter::enable(has_cni_pods) {
                error!("NetworkPolicies do not hold between the running pods of one bridge: {cause}");
            }
        })
    }
}
