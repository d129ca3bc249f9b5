//! Starts a static pod afresh that was evicted or found no room, since no controller will.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;

use super::{ManagedPod, Supervisor};
use crate::admission;
use crate::node::Pressure;
use crate::pod::desired::Admission;
use crate::pod_table::Restart;
use crate::sources::Source;
use crate::spec::{PodExt, RestartPolicy, StatusExt};

const FIRST_DELAY: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_secs(300);
/// A pod that ran this long before its eviction begins again with the first delay.
const RESET_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct RestartBackoff {
    delay: Duration,
    /// While the pod is evicted: when its wait ends.
    due: Option<Instant>,
}

impl RestartBackoff {
    /// When a pod that began at `started` and is found evicted at `now` may start again.
    fn due(&mut self, started: Instant, now: Instant) -> Instant {
        *self.due.get_or_insert_with(|| {
            let doubled = if now - started >= RESET_AFTER { Duration::ZERO } else { self.delay * 2 };
            self.delay = doubled.clamp(FIRST_DELAY, LONGEST_DELAY);
            now + self.delay
        })
    }
}

impl Supervisor {
    /// Returns when the next back-off ends.
    pub(super) fn restart_evicted(&mut self, now: Instant) -> Option<Instant> {
        let mut wake = None;
        let mut due = Vec::new();
        for (uid, managed) in
            self.managed_pods.iter().filter(|(_, managed)| !matches!(managed.source, Source::Api | Source::Apps))
        {
            let restart = managed.desired.borrow().ending.as_ref().map_or(Restart::No, |ending| ending.restart);
            let is_to_run = restart != Restart::No
                && !managed.removed()
                && managed.wanted.restart_policy() != RestartPolicy::Never
                && self.pods.get(uid).is_some_and(|entry| entry.status.was_evicted());
            if !is_to_run {
                continue;
            }
            let time = self.restart_backoffs.entry(uid.clone()).or_default().due(managed.arrived, now);
            if now < time {
                wake = wake.into_iter().chain([time]).min();
            } else if restart == Restart::AfterBackoff || self.handles.node.current().pressure == Pressure::default() {
                due.push((uid.clone(), managed.source, Pod::clone(&managed.wanted)));
            }
        }
        for (uid, source, pod) in due {
            tracing::info!(pod = pod.title(), "starting an evicted pod afresh");
            self.restart_backoffs.entry(uid.clone()).or_default().due = None;
            self.remove(&uid);
            self.put(source, pod);
        }
        wake
    }

    /// Gives a pod that was refused a host port or a resource another try, once it would be admitted.
    pub(super) fn retry_refused(&mut self) {
        let found_no_room = |managed: &ManagedPod| match &managed.desired.borrow().admission {
            Admission::Refused(refusal) => refusal.found_no_room,
            _ => false,
        };
        let fits = |managed: &ManagedPod| {
            let others = self.reservations_beside(&managed.wanted.pod_uid());
            admission::admit(&managed.wanted, &others, &self.handles.node.current(), &self.handles.config).is_ok()
        };
        let of_manifests = self.managed_pods.values().filter(|it| matches!(it.source, Source::File | Source::Http));
        let due = of_manifests.filter(|managed| !managed.removed() && found_no_room(managed) && fits(managed));
        for (source, pod) in due.map(|managed| (managed.source, Pod::clone(&managed.wanted))).collect::<Vec<_>>() {
            tracing::info!(pod = pod.title(), "a pod that was refused has room now");
            self.remove(&pod.pod_uid());
            self.put(source, pod);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_to_its_limit_and_a_long_run_resets_it() {
        let mut backoff = RestartBackoff::default();
        let started = Instant::now();
        let delays = [1, 1, 1, 1, 1, 1, 599, 600, 1].map(|ran| {
            let now = started + Duration::from_secs(ran);
            let due = backoff.due(started, now);
            assert_eq!(backoff.due(started, now + Duration::from_secs(5)), due);
            backoff.due = None;
            (due - now).as_secs()
        });
        assert_eq!(delays, [10, 20, 40, 80, 160, 300, 300, 10, 20]);
    }
}
