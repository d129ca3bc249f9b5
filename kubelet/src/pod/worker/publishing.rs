//! Hands a new status to the pod table and the reporter, with the events that a change of status calls for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_cluster::events::Kind;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, PodStatus};

use super::Worker;
use crate::pod::report::Standing;
use crate::pod::seen::Lane;
use crate::pod::status::{self, Inputs};
use crate::pod_table::Entry;
use crate::series::POD_START;
use crate::spec::{PodExt, StatusExt};

impl Worker {
    pub(super) fn publish(&mut self, now: Instant) {
        let pod = &self.wish.pod;
        let previous = self.status();
        let facts = self.with.node.current();
        let clock = Timestamp::now();
        let published = self.wish.published().and_then(|pod| pod.status.as_ref());
        let status = match &self.refusal {
            Some(refusal) => status::refused(pod, &previous, refusal, clock),
            None => status::status(&Inputs {
                pod,
                seen: &self.seen,
                previous: &previous,
                published,
                ending: self.ended.as_ref(),
                pending_resize: self.wish.pending_resize.as_ref(),
                host_ips: &facts.ips,
                runtime_name: &facts.runtime_name,
                now,
                clock,
            }),
        };
        let is_ready = |status: &PodStatus| {
            status.conditions.iter().flatten().any(|of| of.type_ == "Ready" && of.status == "True")
        };
        if is_ready(&status)
            && let Some(started) = self.first_start.take()
        {
            self.timings.push(("probes".to_owned(), now - started));
        }
        let status = if status == *previous {
            previous
        } else {
            self.announce(&previous, &status);
            // A clone has no spare capacity, and this one is kept.
            Arc::new(status.clone())
        };
        let lasting = [Lane::Pod, Lane::Volumes].into_iter().filter_map(|lane| self.seen.setbacks.get(&lane));
        let obstacle = lasting.filter(|setback| setback.delay >= Duration::from_secs(2));
        let obstacle = obstacle.map(|setback| format!("{}: {}", setback.reason, setback.message)).next();
        let outdated = |entry: Entry| {
            !Arc::ptr_eq(&entry.status, &status) || entry.history.obstacle != obstacle || !self.timings.is_empty()
        };
        if self.pods.get(pod.uid()).is_some_and(outdated) {
            self.pods.edit(|table| {
                if let Some(entry) = table.entries.get_mut(pod.uid()) {
                    (entry.status, entry.history.obstacle) = (status.clone(), obstacle);
                    entry.history.timings.extend(std::mem::take(&mut self.timings));
                }
            });
        }
        let natural = self.ended.is_none() && self.refusal.is_none();
        self.standing.send_if_modified(|standing| {
            let changed = !Arc::ptr_eq(&standing.status, &status) || standing.released != self.seen.released;
            *standing = Standing { status, released: self.seen.released, natural };
            changed
        });
    }

    fn announce(&self, before: &PodStatus, after: &PodStatus) {
        let pod = &self.wish.pod;
        let events = &self.with.events;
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
