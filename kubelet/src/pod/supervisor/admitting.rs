//! Opens the gate for pods that are admitted, in the order of their creation.

use std::time::{Duration, Instant};

use coracle_cluster::events::Kind;

use super::{Slot, Supervisor};
use crate::admission::{self, Claim, Refusal};
use crate::pod::wish::Gate;
use crate::pod_table::Ending;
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
            let undecided = self.slots.get(&uid).is_some_and(|slot| slot.claim.is_none());
            let decision = if stopped || !undecided { Ok(()) } else { self.decide(&uid, new).await };
            match decision {
                Err(NotAdmitted::Until(time)) => wake = wake.into_iter().chain(time).min(),
                Err(NotAdmitted::Refused(refusal)) => self.edit(&uid, |wish| wish.gate = Gate::Refused(refusal)),
                Ok(()) if self.slots.get(&uid).is_some_and(|slot| slot.after.is_empty()) => {
                    self.edit(&uid, |wish| wish.gate = Gate::Open);
                }
                Ok(()) => {}
            }
        }
        wake
    }

    /// Lets go of what stopped pods held, and lists the pods at the gate: the UID, whether new, whether stopped.
    fn waiting(&mut self) -> Vec<(String, bool, bool)> {
        let table = self.pods.table.borrow();
        let stopped = |uid: &String| table.entries.get(uid).is_none_or(|entry| entry.status.is_terminal());
        let mut waiting = Vec::new();
        // Both maps have the same keys, and this runs at every change of any pod.
        for ((uid, slot), entry) in self.slots.iter_mut().zip(table.entries.values()) {
            debug_assert_eq!(uid, entry.pod.uid());
            slot.claim.take_if(|_| entry.status.is_terminal());
            slot.after.retain(|other| !stopped(other));
            if slot.wish.borrow().gate == Gate::Shut && !slot.removed() {
                // Pods that ran before have their place already.
                let ran = self.leftovers.has(uid)
                    || slot.wanted.status.as_ref().is_some_and(|status| status.start_time.is_some());
                waiting.push((
                    !ran,
                    slot.wanted.metadata.creation_timestamp.clone(),
                    slot.arrived,
                    uid.clone(),
                    stopped(uid),
                ));
            }
        }
        waiting.sort();
        waiting.into_iter().map(|(new, _, _, uid, stopped)| (uid, new, stopped)).collect()
    }

    async fn decide(&mut self, uid: &str, new: bool) -> Result<(), NotAdmitted> {
        let (facts, Some(slot)) = (self.with.node.current(), self.slots.get(uid)) else { return Ok(()) };
        let pod = slot.wish.borrow().pod.clone();
        let mut victims = Vec::new();
        if new {
            if (slot.source == Source::Api && facts.uid.is_none()) || pod.metadata.deletion_timestamp.is_some() {
                return Err(NotAdmitted::Until(None));
            }
            victims =
                admission::admit(&pod, &self.claims_beside(uid), &facts, &self.with.config).map_err(|refusal| {
                    let settled = slot.arrived + NODE_LAG;
                    if refusal.may_be_stale() && Instant::now() < settled {
                        NotAdmitted::Until(Some(settled))
                    } else {
                        // Upstream assigns devices before it checks the fit, and so gives this reason for them.
                        let lacking = refusal.reason.strip_prefix("OutOf");
                        let why = lacking.and_then(|resource| self.with.devices.shortage(&pod, resource));
                        NotAdmitted::Refused(why.map_or(refusal, |why| Refusal::new("UnexpectedAdmissionError", why)))
                    }
                })?;
        }
        if self.with.cpus.is_static() {
            let cpus = self.with.cpus.clone();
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
        let in_the_way = |other: &Slot| {
            let namesake = pod.is_static() && other.wanted.is_static() && other.wanted.title() == pod.title();
            let leaving = other.removed() && other.claim.as_ref().is_some_and(|theirs| theirs.shares_a_port(&claim));
            leaving || (namesake && (other.removed() || other.claim.is_some()))
        };
        victims.extend(
            self.slots.iter().filter(|(other, slot)| *other != uid && in_the_way(slot)).map(|(other, _)| other.clone()),
        );
        if let Some(slot) = self.slots.get_mut(uid) {
            (slot.claim, slot.after) = (Some(claim), victims);
        }
        Ok(())
    }

    fn preempt(&self, uid: &str) {
        let reason = "Preempting";
        let message = "Preempted in order to admit critical pod";
        self.edit(uid, |wish| {
            self.with.events.pod(&wish.pod, Kind::Warning, reason, message);
            wish.ending =
                Some(Ending { reason: reason.into(), message: message.into(), grace: None, disruption: true });
        });
    }

    pub(super) fn claims_beside(&self, uid: &str) -> Vec<&Claim> {
        let others = self.slots.iter().filter(|(other, slot)| *other != uid && !slot.removed());
        others.filter_map(|(_, slot)| slot.claim.as_ref()).collect()
    }

    pub(super) async fn weigh(&mut self) {
        let claims = self.slots.values().filter_map(|slot| slot.claim.as_ref());
        let cpu = claims.filter(|claim| claim.qos == Qos::Burstable).map(|claim| claim.request("cpu")).sum();
        if !self.leftovers.is_guest()
            && self.burstable_cpu.replace(cpu) != Some(cpu)
            && let Err(error) = self.with.cgroups.weigh_burstable(cpu).await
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
