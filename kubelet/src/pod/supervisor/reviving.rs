//! Starts an evicted static pod afresh, since no controller will.

use k8s_openapi::api::core::v1::Pod;

use super::{Slot, Supervisor};
use crate::node::Pressure;
use crate::sources::Source;
use crate::spec::{PodExt, StatusExt};

impl Supervisor {
    /// It waits until no shortage is left, which `evictionPressureTransitionPeriod` puts off.
    pub(super) fn revive(&mut self) {
        let is_to_run = |slot: &Slot| !slot.removed() && slot.wanted.spec().restart_policy.as_deref() != Some("Never");
        let ended = self.slots.iter().filter(|(_, slot)| slot.source != Source::Api && slot.claim.is_none());
        let due = ended.filter(|(uid, slot)| {
            is_to_run(slot) && self.pods.get(uid).is_some_and(|entry| entry.status.was_evicted())
        });
        let due: Vec<_> = due.map(|(uid, slot)| (uid.clone(), slot.source, Pod::clone(&slot.wanted))).collect();
        if due.is_empty() || self.with.node.current().pressure != Pressure::default() {
            return;
        }
        for (uid, source, pod) in due {
            tracing::info!(pod = pod.title(), "starting an evicted pod afresh");
            self.remove(&uid);
            self.put(source, pod);
        }
    }
}
