//! Follows the kubelet's table of pods, and marks the objects that a pod's change concerns.

use std::sync::Arc;
use std::time::Instant;

use coracle_base::id::PodUid;
use coracle_kubelet::pod_table::Entry;
use coracle_kubelet::spec::{PodExt, StatusExt};
use coracle_net::model::{self, Name, NamedPort};
use k8s_openapi::api::core::v1::Pod;

use super::Engine;
use crate::control::{Seen, SeenPods};
use crate::key::{Key, Kind};
use crate::pods;
use crate::spec::{Spec, protocol};

/// Any pod of the node, since a Service may select a static one too.
pub struct Sighting {
    pub pod: Arc<Pod>,
    pub workload: Option<Key>,
    pub seen: Seen,
    /// The kubelet is clearing it away.
    pub is_removed: bool,
    /// It is to stop, whether or not the kubelet has heard of that.
    pub is_leaving: bool,
}

impl Sighting {
    fn new(entry: Entry, before: Option<&Self>, now: Instant) -> Self {
        let is_ready = entry.status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        let mut seen = Seen { status: entry.status, ready_since: None };
        // A crash and a restart may both fall between two looks.
        let unbroken = before.filter(|before| before.seen.restarts() == seen.restarts());
        seen.ready_since = is_ready.then(|| unbroken.and_then(|before| before.seen.ready_since).unwrap_or(now));
        let is_leaving = entry.removed || before.is_some_and(|before| before.is_leaving && !before.is_removed);
        Self { workload: pods::workload_of(&entry.pod), pod: entry.pod, seen, is_removed: entry.removed, is_leaving }
    }

    pub fn is_live(&self) -> bool {
        !self.seen.status.is_terminal()
    }
}

impl Engine {
    pub(super) fn observe(&mut self, now: Instant) {
        let needs_pods = self.store.all().next_back().is_some_and(|last| last.key.kind >= Kind::PersistentVolumeClaim);
        if !needs_pods && self.sightings.is_empty() {
            return;
        }
        let mut before = std::mem::take(&mut self.sightings);
        let mut changed = Vec::new();
        for entry in self.handles.pods.list() {
            let uid = entry.pod.pod_uid();
            let old = before.remove(&uid);
            let is_same = |old: &Sighting| {
                Arc::ptr_eq(&old.pod, &entry.pod)
                    && Arc::ptr_eq(&old.seen.status, &entry.status)
                    && old.is_removed == entry.removed
            };
            let sighting = match old {
                Some(old) if is_same(&old) => old,
                old => {
                    changed.extend(old.iter().map(|old| old.pod.clone()).filter(|pod| !Arc::ptr_eq(pod, &entry.pod)));
                    changed.push(entry.pod.clone());
                    Sighting::new(entry, old.as_ref(), now)
                }
            };
            self.sightings.insert(uid, sighting);
        }
        for pod in changed.into_iter().chain(before.into_values().map(|gone| gone.pod)) {
            self.dirty.extend(pods::workload_of(&pod));
            let is_deleted =
                |key: &Key| self.store.get(key).and_then(|it| it.binding()).is_some_and(|it| it.is_deleted);
            self.dirty.extend(pods::claims_of(&pod).filter(is_deleted));
            self.mark_services_of(&pod);
            // A namespace needs no manifest here, and a policy may still select it by its name.
            if self.namespaces.insert(pod.namespace().to_owned()) {
                self.publish_policy(&Key::new(Kind::Namespace, "", pod.namespace()));
            }
            self.publish_pod(&pod);
        }
    }

    pub(super) fn mark_services_of(&mut self, pod: &Pod) {
        let nearby = self.store.of_kind(Kind::Service).filter(|record| record.key.namespace == pod.namespace());
        let selecting =
            nearby.filter(|it| matches!(&*it.spec, Spec::Service(it) if it.selects(pod.metadata.labels.as_ref())));
        self.dirty.extend(selecting.map(|record| record.key.clone()));
    }

    pub(super) fn mark_services_of_uid(&mut self, uid: &PodUid) {
        if let Some(pod) = self.sightings.get(uid).map(|sighting| sighting.pod.clone()) {
            self.mark_services_of(&pod);
        }
    }

    /// Tells the policies of the pod that has this one's name. While two share it, the earlier one is the one that runs.
    fn publish_pod(&self, named: &Pod) {
        let Some(policies) = &self.handles.policies else { return };
        let is_namesake = |it: &&Sighting| it.pod.name() == named.name() && it.pod.namespace() == named.namespace();
        let live = self.sightings.values().filter(is_namesake).filter(|it| it.is_live() && !it.pod.on_host_network());
        let pod = live.max_by_key(|it| it.seen.status.pod_ip.is_some()).map(|Sighting { pod, .. }| {
            let ports = pod.containers().flat_map(|container| container.ports.iter().flatten()).filter_map(|port| {
                let protocol = protocol(port.protocol.as_deref().unwrap_or_default());
                Some(NamedPort { name: port.name.clone()?, protocol, port: port.container_port.try_into().ok()? })
            });
            let labels = pod.metadata.labels.clone().unwrap_or_default().into();
            Arc::new(model::Pod { uid: pod.pod_uid(), labels, addresses: Vec::new(), ports: ports.collect() })
        });
        policies.set_pod(Name::new(named.namespace(), named.name()), pod);
    }

    pub(super) fn pods_of<'a>(&'a self, workload: &'a Key) -> impl Iterator<Item = &'a Sighting> {
        self.sightings.values().filter(move |sighting| sighting.workload.as_ref() == Some(workload))
    }

    /// The last state of a pod that is being started afresh says nothing of its next life.
    pub(super) fn seen(&self, workload: &Key) -> SeenPods {
        let listed = self.store.get(workload).map_or(&[][..], |record| record.pods());
        let is_current = |it: &&Sighting| !it.is_removed || listed.iter().all(|pod| *pod.uid != *it.pod.uid());
        self.pods_of(workload).filter(is_current).map(|it| (it.pod.pod_uid(), it.seen.clone())).collect()
    }

    /// Whether every pod that ran before this daemon did is known to be ready or not.
    pub(super) fn has_settled(&self) -> bool {
        let is_decided = |Sighting { seen, is_removed, .. }: &Sighting| {
            let mut starts =
                seen.status.containers().filter_map(|it| it.state.as_ref()?.running.as_ref()?.started_at.as_ref());
            *is_removed
                || seen.ready_since.is_some()
                || (seen.status.phase.is_some() && starts.all(|at| at.0.as_second() >= self.started.as_second()))
        };
        self.sightings.values().all(is_decided)
    }
}
