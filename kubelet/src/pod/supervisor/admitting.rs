//! Admits pods in the order of their creation.

use std::time::{Duration, Instant};

use coracle_base::id::PodUid;
use coracle_cluster::events::Kind;
use futures::FutureExt;
use futures::future::{Abortable, BoxFuture, abortable};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{ManagedPod, Supervisor};
use crate::admission::{self, Refusal, Reservation};
use crate::pod::desired::Admission;
use crate::pod_table::Restart;
use crate::pod_table::Termination;
use crate::resources::ClassRequests;
use crate::sources::Source;
use crate::spec::{PodExt, StatusExt, UNKNOWN_FIELDS};

/// A label or a device that the scheduler has seen reaches the node within this time.
const NODE_LAG: Duration = Duration::from_secs(1);

/// A pod's UID, and how the allocation of its CPUs, memory and devices ended.
pub(super) type Allocation = Abortable<BoxFuture<'static, (PodUid, Result<(), Refusal>)>>;

/// A pod whose admission is pending. Those that ran before come first, since they have their place already.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    is_new: bool,
    created: Option<Time>,
    arrived: Instant,
    uid: PodUid,
    has_stopped: bool,
}

impl Supervisor {
    /// Returns when to come back to a pod whose refusal is put off.
    pub(super) fn admit(&mut self) -> Option<Instant> {
        self.release_stopped();
        let mut wake = None;
        for Waiting { uid, is_new, has_stopped, .. } in self.waiting() {
            if has_stopped {
                self.finish_admission(&uid, Ok(()));
                continue;
            }
            match self.reserve(&uid, is_new) {
                Ok(()) => self.allocate(&uid, is_new),
                Err(NotAdmitted::Until(time)) => wake = wake.into_iter().chain(time).min(),
                Err(NotAdmitted::Refused(refusal)) => self.finish_admission(&uid, Err(refusal)),
            }
        }
        wake
    }

    /// Lets go of what stopped pods held, and of what was being allocated for pods that will not start.
    fn release_stopped(&mut self) {
        let table = self.pods.table.borrow();
        let has_stopped = |uid: &PodUid| table.entries.get(uid).is_none_or(|entry| entry.status.is_terminal());
        for (uid, managed) in &mut self.managed_pods {
            let is_stopped = has_stopped(uid);
            let is_leaving = is_stopped || managed.removed();
            managed.reservation.take_if(|_| is_stopped);
            managed.after.retain(|other| !has_stopped(other));
            if let Some(allocation) = managed.allocation.take_if(|_| is_leaving) {
                allocation.abort();
                // Its worker may have released the pod before the allocation's last move.
                if is_stopped {
                    self.allocator.free(uid);
                }
            }
        }
    }

    fn waiting(&self) -> Vec<Waiting> {
        let is_waiting = |managed: &ManagedPod| {
            managed.desired.borrow().admission == Admission::Pending
                && !managed.removed()
                && managed.allocation.is_none()
        };
        let describe = |(uid, managed): (&PodUid, &ManagedPod)| Waiting {
            is_new: !self.leftovers.has(uid)
                && managed.wanted.status.as_ref().is_none_or(|status| status.start_time.is_none()),
            created: managed.wanted.metadata.creation_timestamp.clone(),
            arrived: managed.arrived,
            uid: uid.clone(),
            has_stopped: self.pods.get(uid).is_none_or(|entry| entry.status.is_terminal()),
        };
        let mut waiting: Vec<_> =
            self.managed_pods.iter().filter(|(_, managed)| is_waiting(managed)).map(describe).collect();
        waiting.sort();
        waiting
    }

    /// Checks that a new pod may run here, and sets its requests and ports aside.
    fn reserve(&mut self, uid: &PodUid, is_new: bool) -> Result<(), NotAdmitted> {
        let Some(managed) = self.managed_pods.get(uid).filter(|managed| managed.reservation.is_none()) else {
            return Ok(());
        };
        let pod = managed.desired.borrow().pod.clone();
        let mut victims = if is_new { self.check(managed, &pod)? } else { Vec::new() };
        if let Some(fields) = pod.annotation(UNKNOWN_FIELDS) {
            let message = format!("The pod runs without these fields, which this node does not know: {fields}");
            self.handles.events.pod(&pod, Kind::Warning, "UnknownFields", message);
        }
        for victim in &victims {
            self.preempt(victim);
        }
        let reservation = Reservation::of(&pod);
        let in_the_way = |other: &ManagedPod| {
            let namesake = pod.is_static() && other.wanted.is_static() && other.wanted.title() == pod.title();
            let leaving =
                other.removed() && other.reservation.as_ref().is_some_and(|theirs| theirs.shares_a_port(&reservation));
            leaving || (namesake && (other.removed() || other.reservation.is_some()))
        };
        victims.extend(
            self.managed_pods
                .iter()
                .filter(|(other, managed)| *other != uid && in_the_way(managed))
                .map(|(other, _)| other.clone()),
        );
        if let Some(managed) = self.managed_pods.get_mut(uid) {
            managed.reservation = Some(reservation);
            managed.after = victims;
        }
        Ok(())
    }

    /// Returns the UIDs of the pods that must make room.
    fn check(&self, managed: &ManagedPod, pod: &Pod) -> Result<Vec<PodUid>, NotAdmitted> {
        let facts = self.handles.node.current();
        if (managed.source == Source::Api && facts.uid.is_none()) || pod.metadata.deletion_timestamp.is_some() {
            return Err(NotAdmitted::Until(None));
        }
        admission::admit(pod, &self.reservations_beside(&pod.pod_uid()), &facts, &self.handles.config).map_err(
            |refusal| {
                let settled = managed.arrived + NODE_LAG;
                if refusal.may_be_stale() && Instant::now() < settled {
                    return NotAdmitted::Until(Some(settled));
                }
                NotAdmitted::Refused(self.allocator.explain(pod, refusal))
            },
        )
    }

    /// Begins once the pods that are in the way have stopped. A slow plugin holds up only this pod.
    fn allocate(&mut self, uid: &PodUid, is_new: bool) {
        let Some(managed) = self.managed_pods.get_mut(uid).filter(|managed| managed.after.is_empty()) else { return };
        let pod = managed.desired.borrow().pod.clone();
        if !self.allocator.is_needed_by(&pod) {
            return self.finish_admission(uid, Ok(()));
        }
        let allocator = self.allocator.clone();
        let allocating = async move {
            let outcome = if is_new {
                allocator.allocate_new(&pod).await
            } else {
                allocator.allocate_resumed(&pod).await;
                Ok(())
            };
            (pod.pod_uid(), outcome)
        };
        let (allocating, handle) = abortable(allocating.boxed());
        managed.allocation = Some(handle);
        self.allocations.push(allocating);
    }

    pub(super) fn finish_admission(&mut self, uid: &PodUid, outcome: Result<(), Refusal>) {
        // The pod may have stopped a moment ago, with its worker's release already behind it.
        if self.managed_pods.get_mut(uid).and_then(|managed| managed.allocation.take()).is_some()
            && self.pods.get(uid).is_none_or(|entry| entry.status.is_terminal())
        {
            self.allocator.free(uid);
        }
        self.edit(uid, |desired| desired.admission = outcome.map_or_else(Admission::Refused, |()| Admission::Admitted));
    }

    fn preempt(&self, uid: &PodUid) {
        let reason = "Preempting";
        let message = "Preempted in order to admit critical pod";
        self.edit(uid, |desired| {
            self.handles.events.pod(&desired.pod, Kind::Warning, reason, message);
            desired.ending = Some(Termination {
                reason: reason.into(),
                message: message.into(),
                grace: None,
                disruption: true,
                restart: Restart::No,
            });
        });
    }

    pub(super) fn reservations_beside(&self, uid: &PodUid) -> Vec<&Reservation> {
        let others = self.managed_pods.iter().filter(|(other, managed)| *other != uid && !managed.removed());
        others.filter_map(|(_, managed)| managed.reservation.as_ref()).collect()
    }

    pub(super) async fn update_class_cgroups(&mut self) {
        let mut requests = ClassRequests::default();
        for managed in self.managed_pods.values() {
            let Some(reservation) = &managed.reservation else { continue };
            // With a pod's old and new version both counted, the lower classes could be left no memory at all.
            let counts = !managed.removed() && managed.desired.borrow().admission == Admission::Admitted;
            let memory = if counts { reservation.request("memory") } else { Default::default() };
            requests.add(reservation.qos, reservation.request("cpu"), memory);
        }
        let limits = self.handles.cgroups.class_limits(&requests, &self.handles.config);
        if self.leftovers.is_run_command() || self.class_limits == limits {
            return;
        }
        if let Err(error) = self.handles.cgroups.set_class_limits(&limits).await {
            tracing::warn!("cannot set the CPU weight and memory of the classes of pods: {error}");
        }
        self.class_limits = limits;
    }
}

enum NotAdmitted {
    /// Look again then, or when the node changes.
    Until(Option<Instant>),
    Refused(Refusal),
}
