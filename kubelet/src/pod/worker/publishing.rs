//! Hands a new status to the pod table and the reporter, with the events that a change of status calls for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_cluster::events::Kind;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};

use super::Worker;
use crate::pod::observed::StepKey;
use crate::pod::report::ActualState;
use crate::pod::status::{self, Inputs};
use crate::pod_table::Entry;
use crate::series::POD_START;
use crate::spec::{PodExt, StatusExt};

impl Worker {
    pub(super) fn publish(&mut self, now: Instant) {
        let pod = &self.desired.pod;
        let previous = self.status();
        let facts = self.handles.node.current();
        let clock = Timestamp::now();
        let published = self.desired.published().and_then(|pod| pod.status.as_ref());
        let mut status = match &self.refusal {
            Some(refusal) => status::refused(pod, &previous, refusal, clock),
            None => status::status(&Inputs {
                pod,
                seen: &self.seen,
                previous: &previous,
                published,
                ending: self.ended.as_ref(),
                pending_resize: self.desired.pending_resize.as_ref(),
                host_ips: &facts.ips,
                runtime_name: &facts.runtime_name,
                now,
                clock,
            }),
        };
        let health_messages = self.handles.devices.show_health(pod, &mut status);
        let is_ready = |status: &PodStatus| {
            status.conditions.iter().flatten().any(|of| of.type_ == "Ready" && of.status == "True")
        };
        if is_ready(&status)
            && let Some(started) = self.first_start.take()
        {
            self.timings.push(("probes".to_owned(), now - started));
        }
        let status = if status == *previous && health_messages == self.actual.borrow().health_messages {
            previous
        } else {
            self.emit_events(&previous, &status);
            // A clone has no spare capacity, and this one is kept.
            Arc::new(status.clone())
        };
        let lasting = [StepKey::Pod, StepKey::Volumes].into_iter().filter_map(|key| self.seen.failed_steps.get(&key));
        let blocked_by = lasting.filter(|failed_step| failed_step.delay >= Duration::from_secs(2));
        let blocked_by =
            blocked_by.map(|failed_step| format!("{}: {}", failed_step.reason, failed_step.message)).next();
        let outdated = |entry: Entry| {
            !Arc::ptr_eq(&entry.status, &status)
                || entry.history.blocked_by != blocked_by
                || entry.history.released != self.seen.released
                || !self.timings.is_empty()
        };
        if self.pods.get(&pod.pod_uid()).is_some_and(outdated) {
            self.pods.edit(|table| {
                if let Some(entry) = table.entries.get_mut(&pod.pod_uid()) {
                    entry.status = status.clone();
                    entry.history.blocked_by = blocked_by;
                    entry.history.released = self.seen.released;
                    entry.history.timings.extend(std::mem::take(&mut self.timings));
                }
            });
        }
        let ended_by_itself = self.ended.is_none() && self.refusal.is_none();
        self.actual.send_if_modified(|actual| {
            let changed = !Arc::ptr_eq(&actual.status, &status) || actual.released != self.seen.released;
            *actual = ActualState { status, released: self.seen.released, ended_by_itself, health_messages };
            changed
        });
    }

    fn emit_events(&self, before: &PodStatus, after: &PodStatus) {
        let pod = &self.desired.pod;
        let events = &self.handles.events;
        if before.phase != after.phase {
            tracing::info!(pod = pod.title(), phase = after.phase.as_deref(), "pod changed phase");
            if after.phase.as_deref() == Some("Running") {
                POD_START.observe(&[], self.arrived.elapsed());
            }
        }
        for container in after.containers() {
            let name = &container.name;
            let old = before.containers().find(|old| old.name == container.name);
            match waiting(container).filter(|_| old.and_then(waiting) != waiting(container)) {
                Some(("CrashLoopBackOff", _)) => {
                    let message = format!("Back-off restarting failed container {name} in pod {}", pod.long_name());
                    events.container(pod, name, Kind::Warning, "BackOff", message);
                }
                Some(("ImagePullBackOff", _)) => {
                    let members = pod.members();
                    let image = members
                        .iter()
                        .find(|member| member.name() == name)
                        .and_then(|member| member.container.image.as_deref());
                    events.container(
                        pod,
                        name,
                        Kind::Normal,
                        "BackOff",
                        format!("Back-off pulling image {:?}", image.unwrap_or_default()),
                    );
                    events.container(pod, name, Kind::Warning, "Failed", "Error: ImagePullBackOff");
                }
                _ => {}
            }
        }
        let resizing =
            |status: &PodStatus| status.conditions.iter().flatten().any(|of| of.type_ == "PodResizeInProgress");
        if resizing(before) && !resizing(after) && !after.is_terminal() {
            events.pod(pod, Kind::Normal, "ResizeCompleted", "Pod resize completed");
        }
    }
}

/// Why a container waits, and after how many restarts.
fn waiting(container: &ContainerStatus) -> Option<(&str, i32)> {
    Some((container.state.as_ref()?.waiting.as_ref()?.reason.as_deref()?, container.restart_count))
}
