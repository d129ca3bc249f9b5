//! Keeps a prober on each running container that has probes, and acts on what they find.

use std::time::Instant;

use coracle_base::id::ContainerId;
use coracle_base::task;
use tokio_util::task::AbortOnDropHandle;

use super::{Worker, instant_of};
use crate::pod::observed::{State, StopReason};
use crate::pod::plan::Decision;
use crate::probes::{ProbeChange, Prober};
use crate::spec::{PodExt, seconds};

impl Worker {
    pub(super) fn sync_probers(&mut self) {
        let pod = &self.desired.pod;
        let seen = &self.seen;
        self.probers.retain(|id, _| seen.runs.iter().any(|run| run.id == *id && run.is_running()));
        for container in pod.containers() {
            let probes = [&container.startup_probe, &container.liveness_probe, &container.readiness_probe];
            let Some(run) = seen.latest(&container.name).filter(|_| probes.iter().any(|probe| probe.is_some())) else {
                continue;
            };
            let State::Running { since } = run.state else { continue };
            if seen.is_starting(&run.name) || self.probers.contains_key(&run.id) {
                continue;
            }
            let prober = Prober {
                target: self.handles.runtime.target(&self.handles.node, pod, &seen.ips, container, &run.id),
                startup: container.startup_probe.clone().map(Box::new),
                liveness: container.liveness_probe.clone().map(Box::new),
                readiness: container.readiness_probe.clone().map(Box::new),
                pod_uid: pod.pod_uid(),
                pods: self.pods.clone(),
                events: self.handles.events.clone(),
                probe_changes: self.probe_changes.clone(),
                began: run.began.unwrap_or_else(|| instant_of(since)).into(),
                ending: self.ending.clone(),
            };
            let task = task::spawn(prober.run(run.startup_passed, run.readiness_passed));
            self.probers.insert(run.id.clone(), AbortOnDropHandle::new(task));
        }
    }

    pub(super) fn apply_probe_change(&mut self, id: ContainerId, change: ProbeChange) {
        let pod = self.pod();
        let now = Instant::now();
        let Some(run) = self.seen.run_mut(&id).filter(|run| run.is_running()) else { return };
        let Some(container) = pod.containers().find(|container| container.name == run.name) else { return };
        let (why, probe) = match change {
            ProbeChange::Started => return run.startup_passed = true,
            ProbeChange::Ready(ready) => return run.readiness_passed = ready,
            ProbeChange::StartupFailed => (StopReason::Startup, &container.startup_probe),
            ProbeChange::LivenessFailed => (StopReason::Liveness, &container.liveness_probe),
        };
        let grace =
            probe.as_ref().and_then(|probe| probe.termination_grace_period_seconds).map_or(pod.grace(), seconds);
        if run.stopping.is_none() {
            self.apply_decision(Decision::StopContainer { id, why, deadline: now + grace }, now);
        }
    }
}
