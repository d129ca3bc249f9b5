//! Makes the kubelet's pods agree with a workload's state.

use std::time::{Duration, Instant};

use coracle_base::id::PodUid;
use coracle_kubelet::sources::{Source, Update};
use k8s_openapi::api::core::v1::Pod;

use super::Engine;
use super::workloads::Running;
use crate::control::{Event, Now, Replica};
use crate::key::Kind;
use crate::pods;
use crate::store::Record;

/// A pod that has left its Services gets this long to answer the requests that it has, before its stop signal.
const DRAIN: Duration = Duration::from_secs(1);

impl Engine {
    /// The stored pods of all workloads, as they were when the last daemon ended.
    pub(super) fn first_pods(&mut self) -> Vec<Pod> {
        let mut all = Vec::new();
        for record in self.store.all().filter(|record| record.key.kind.is_workload()) {
            all.extend(record.pods().iter().filter_map(|replica| self.pod(record, replica)));
            let running = Running { uid: record.uid.clone(), handed: record.pods().to_vec(), ..Running::default() };
            self.running.insert(record.key.clone(), running);
            self.keep_images(record);
        }
        all
    }

    fn pod(&self, record: &Record, replica: &Replica) -> Option<Pod> {
        pods::build(record, replica, &self.store, &self.handles.config.node_name)
    }

    /// A pod of this template that is never run. It has the workload's name and UID, and so its events.
    pub(super) fn sample_pod(&self, record: &Record, hash: &str) -> Option<Pod> {
        let replica = record.owner().replica(&mut 0, hash, None, Now::read());
        self.pod(record, &Replica { name: record.key.name.clone(), uid: record.uid.as_str().into(), ..replica })
    }

    /// `record` is None for a workload that is gone.
    pub(super) fn hand_over(&mut self, record: Option<&Record>, running: &mut Running, retry: &[PodUid]) {
        let wanted = record.map_or(&[][..], Record::pods);
        let handed = std::mem::replace(&mut running.handed, wanted.to_vec());
        let has = |list: &[Replica], pod: &Replica| list.iter().any(|other| other.uid == pod.uid);
        let is_ready = |pod: &Replica| self.sightings.get(&pod.uid).is_some_and(|it| it.seen.ready_since.is_some());
        let others_serve = wanted.iter().any(is_ready);
        let retired: Vec<_> = handed.iter().filter(|pod| !has(wanted, pod)).map(|pod| (pod, is_ready(pod))).collect();
        for (pod, is_ready) in retired {
            if let Some(record) = record {
                self.keep_logs(record, pod);
                self.tell_of_pod(record, "SuccessfulDelete", "Deleted", pod);
            }
            // A successor that needs its port could not start meanwhile.
            let holds_ports = record.and_then(|it| it.template(&pod.hash)).is_some_and(|it| !it.host_ports.is_empty());
            if is_ready && others_serve && !holds_ports {
                self.draining.insert(pod.uid.clone(), Instant::now() + DRAIN);
            } else {
                self.updates.push(Update::Removed(pod.uid.clone()));
                self.sightings.get_mut(&pod.uid).into_iter().for_each(|sighting| sighting.is_leaving = true);
            }
            self.mark_services_of_uid(&pod.uid);
        }
        let Some(record) = record else { return };
        let has_new_labels = std::mem::take(&mut running.is_edited) && record.key.kind == Kind::Pod;
        for replica in wanted {
            if retry.contains(&replica.uid) {
                self.updates.push(Update::Removed(replica.uid.clone()));
            } else if !has(&handed, replica) {
                self.tell_of_pod(record, "SuccessfulCreate", "Created", replica);
            } else if !has_new_labels {
                continue;
            }
            self.updates.extend(self.pod(record, replica).map(|pod| Update::Put(Source::Apps, pod.into())));
        }
    }

    fn tell_of_pod(&self, record: &Record, reason: &'static str, verb: &str, pod: &Replica) {
        if record.key.kind != Kind::Pod {
            self.tell(record, Event { is_warning: false, reason, message: format!("{verb} pod: {}", pod.name) });
        }
    }
}
