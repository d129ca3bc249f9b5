//! Admits pods in the order of their creation.

use std::time::{Duration, Instant};

use coracle_cluster::events::Kind;

use super::{ManagedPod, Supervisor};
use crate::admission::{self, Claim, Refusal};
use crate::pod::desired::Admission;
use crate::pod_table::Termination;
use crate::resources::Qos;
use crate::sources::Source;
use crate::spec::{PodExt, StatusExt};

/// A label or a device that the scheduler has seen reaches the node within this time.
const NODE_LAG: Duration = Duration::from_secs(1);

impl Supervisor {
    /// Returns when to come back to a pod whose refusal is put off.
    pub(super) async fn admit(&mut self) -> Option<Instant> {
        let mut wake = None;
        for (uid, new, stopped) in self.waiting() {
            let undecided = self.managed_pods.get(&uid).is_some_and(|managed| managed.claim.is_none());
            let decision = if stopped || !undecided { Ok(()) } else { self.decide(&uid, new).await };
            match decision {
                Err(NotAdmitted::Until(time)) => wake = wake.into_iter().chain(time).min(),
                Err(NotAdmitted::Refused(refusal)) => {
                    self.edit(&uid, |desired| desired.admission = Admission::Refused(refusal))
                }
                Ok(()) if self.managed_pods.get(&uid).is_some_and(|managed| managed.after.is_empty()) => {
                    self.edit(&uid, |desired| desired.admission = Admission::Admitted);
                }
                Ok(()) => {}
            }
        }
        wake
    }

    /// Lets go of what stopped pods held, and lists the pods at the admission: the UID, whether new, whether stopped.
    fn waiting(&mut self) -> Vec<(String, bool, bool)> {
        let table = self.pods.table.borrow();
        let stopped = |uid: &String| table.entries.get(uid).is_none_or(|entry| entry.status.is_terminal());
        let mut waiting = Vec::new();
        // Both maps have the same keys, and this runs at every change of any pod.
        for ((uid, managed), entry) in self.managed_pods.iter_mut().zip(table.entries.values()) {
            debug_assert_eq!(uid, entry.pod.uid());
            managed.claim.take_if(|_| entry.status.is_terminal());
            managed.after.retain(|other| !stopped(other));
            if managed.desired.borrow().admission == Admission::Pending && !managed.removed() {
                // Pods that ran before have their place already.
                let ran = self.leftovers.has(uid)
                    || managed.wanted.status.as_ref().is_some_and(|status| status.start_time.is_some());
                waiting.push((
                    !ran,
                    managed.wanted.metadata.creation_timestamp.clone(),
                    managed.arrived,
                    uid.clone(),
                    stopped(uid),
                ));
            }
        }
        waiting.sort();
        waiting.into_iter().map(|(new, _, _, uid, stopped)| (uid, new, stopped)).collect()
    }

    async fn decide(&mut self, uid: &str, new: bool) -> Result<(), NotAdmitted> {
        let (facts, Some(managed)) = (self.handles.node.current(), self.managed_pods.get(uid)) else { return Ok(()) };
        let pod = managed.desired.borrow().pod.clone();
        let mut victims = Vec::new();
        if new {
            if (managed.source == Source::Api && facts.uid.is_none()) || pod.metadata.deletion_timestamp.is_some() {
                return Err(NotAdmitted::Until(None));
            }
            victims =
                admission::admit(&pod, &self.claims_beside(uid), &facts, &self.handles.config).map_err(|refusal| {
                    let settled = managed.arrived + NODE_LAG;
                    if refusal.may_be_stale() && Instant::now() < settled {
                        NotAdmitted::Until(Some(settled))
                    } else {
                        // Upstream assigns devices before it checks the fit, and so gives this reason for them.
                        let lacking = refusal.reason.strip_prefix("OutOf");
                        let why = lacking.and_then(|resource| self.handles.devices.shortage(&pod, resource));
                        NotAdmitted::Refused(why.map_or(refusal, |why| Refusal::new("UnexpectedAdmissionError", why)))
                    }
                })?;
        }
        if self.handles.cpus.is_static() {
            let cpus = self.handles.cpus.clone();
            let asking = pod.clone();
            if let Ok(Err(why)) = tokio::task::spawn_blocking(move || cpus.assign(&asking)).await {
                let message = format!("Allocate failed due to {why}, which is unexpected");
                if new {
                    return Err(NotAdmitted::Refused(Refusal::new("UnexpectedAdmissionError", message)));
                }
                tracing::warn!(pod = pod.title(), "a running pod gets no CPUs of its own: {why}");
            }
        }
        for victim in &victims {
            self.preempt(victim);
        }
        let claim = Claim::of(&pod);
        let in_the_way = |other: &ManagedPod| {
            let namesake = pod.is_static() && other.wanted.is_static() && other.wanted.title() == pod.title();
            let leaving = other.removed() && other.claim.as_ref().is_some_and(|theirs| theirs.shares_a_port(&claim));
            leaving || (namesake && (other.removed() || other.claim.is_some()))
        };
        victims.extend(
            self.managed_pods
                .iter()
                .filter(|(other, managed)| *other != uid && in_the_way(managed))
                .map(|(other, _)| other.clone()),
        );
        if let Some(managed) = self.managed_pods.get_mut(uid) {
            (managed.claim, managed.after) = (Some(claim), victims);
        }
        Ok(())
    }

    fn preempt(&self, uid: &str) {
        let reason = "Preempting";
        let message = "Preempted in order to admit critical pod";
        self.edit(uid, |desired| {
            self.handles.events.pod(&desired.pod, Kind::Warning, reason, message);
            desired.ending =
                Some(Termination { reason: reason.into(), message: message.into(), grace: None, disruption: true });
        });
    }

    pub(super) fn claims_beside(&self, uid: &str) -> Vec<&Claim> {
        let others = self.managed_pods.iter().filter(|(other, managed)| *other != uid && !managed.removed());
        others.filter_map(|(_, managed)| managed.claim.as_ref()).collect()
    }

    pub(super) async fn update_burstable_weight(&mut self) {
        let claims = self.managed_pods.values().filter_map(|managed| managed.claim.as_ref());
        let cpu = claims.filter(|claim| claim.qos == Qos::Burstable).map(|claim| claim.request("cpu")).sum();
        if !self.leftovers.is_guest()
            && self.burstable_cpu.replace(cpu) != Some(cpu)
            && let Err(error) = self.handles.cgroups.weigh_burstable(cpu).await
        {
            tracing::warn!("cannot set the CPU weight of Burstable pods: {error}");
        }
    }
}

enum NotAdmitted {
    /// Look again then, or when the node changes.
    Until(Option<Instant>),
    Refused(Refusal),
}
