//! Starts an evicted static pod afresh, since no controller will.

use k8s_openapi::api::core::v1::Pod;

use super::{ManagedPod, Supervisor};
use crate::node::Pressure;
use crate::sources::Source;
use crate::spec::{PodExt, StatusExt};

impl Supervisor {
    /// It waits until no shortage is left, which `evictionPressureTransitionPeriod` puts off.
    pub(super) fn restart_evicted(&mut self) {
        let is_to_run = |managed: &ManagedPod| {
            !managed.removed() && managed.wanted.spec().restart_policy.as_deref() != Some("Never")
        };
        let ended =
            self.managed_pods.iter().filter(|(_, managed)| managed.source != Source::Api && managed.claim.is_none());
        let due = ended.filter(|(uid, managed)| {
            is_to_run(managed) && self.pods.get(uid).is_some_and(|entry| entry.status.was_evicted())
        });
        let due: Vec<_> =
            due.map(|(uid, managed)| (uid.clone(), managed.source, Pod::clone(&managed.wanted))).collect();
        if due.is_empty() || self.handles.node.current().pressure != Pressure::default() {
            return;
        }
        for (uid, source, pod) in due {
            tracing::info!(pod = pod.title(), "starting an evicted pod afresh");
            self.remove(&uid);
            self.put(source, pod);
        }
    }
}
