//! Holds back a status that the next will soon replace. Most pods are past it by then, which spares the API server
//! half of its writes and keeps a burst within `kubeAPIQPS`.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use tokio::sync::watch;
use tokio::time::Instant;

use super::ActualState;
use crate::spec::StatusExt;

const LEAST: Duration = Duration::from_millis(500);
/// Pods that start or end together wait for each other.
const FOR_EACH_OTHER: Duration = Duration::from_millis(40);
const MOST: Duration = Duration::from_secs(10);

/// Counts the pods whose status is being held, each of which has a receiver.
#[derive(Clone, Default)]
pub struct DelayedStatuses(watch::Sender<()>);

pub struct StatusDelay {
    delayed: DelayedStatuses,
    /// When it began, and what counts it among the others.
    held: Option<(Instant, watch::Receiver<()>)>,
}

impl StatusDelay {
    pub fn new(delayed: DelayedStatuses) -> Self {
        Self { delayed, held: None }
    }

    /// When to ask again, if the status is not to be sent now.
    pub fn until(&mut self, is_transient: bool, now: Instant) -> Option<Instant> {
        let (since, position) = self.held.take().unwrap_or_else(|| (now, self.delayed.0.subscribe()));
        let others = u32::try_from(self.delayed.0.receiver_count() - 1).unwrap_or(u32::MAX);
        let end = since + MOST.min(LEAST + FOR_EACH_OTHER * others);
        self.held = Some((since, position)).filter(|_| is_transient && now < end);
        // Fewer pods may be waiting before then.
        self.held.as_ref().map(|_| end.min(now + LEAST))
    }
}

/// Whether the pod is merely starting, or merely on its way out. A container that turns unready is news in either case.
pub fn is_transient(pod: &Pod, actual: &ActualState) -> bool {
    let status = &actual.status;
    if pod.metadata.deletion_timestamp.is_some() {
        let runs = |of: &ContainerStatus| of.state.as_ref().is_some_and(|state| state.running.is_some());
        let unchanged = status.containers().all(|of| of.ready);
        return !actual.released && (unchanged || !status.containers().any(runs));
    }
    let reason = |of: &ContainerStatus| of.state.as_ref()?.waiting.as_ref()?.reason.clone();
    !status.is_terminal()
        && status.containers().all(|of| matches!(reason(of).as_deref(), Some("ContainerCreating" | "PodInitializing")))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_hold_lasts_longer_in_a_crowd_and_ends_with_news() {
        let delayed = DelayedStatuses::default();
        let now = Instant::now();
        let mut delay = StatusDelay::new(delayed.clone());
        assert_eq!(delay.until(true, now), Some(now + LEAST));
        assert_eq!(delay.until(true, now + LEAST), None);

        let mut others: Vec<_> = (0..1000).map(|_| StatusDelay::new(delayed.clone())).collect();
        assert!(others.iter_mut().all(|other| other.until(true, now).is_some()));
        assert!(delay.until(true, now).is_some() && delay.until(true, now + MOST / 2).is_some());
        assert_eq!(others[0].until(true, now + MOST), None);
        assert_eq!(others[1].until(false, now), None);
        drop(others);
        assert_eq!(delay.until(true, now + MOST / 2), None);
    }

    #[test]
    fn only_what_nobody_acts_on_is_passing() {
        let waiting = |reason| json!({"state": {"waiting": {"reason": reason}}});
        let running = |ready| json!({"ready": ready, "state": {"running": {}}});
        let ended = json!({"state": {"terminated": {"exitCode": 0}}});
        for (deleted, released, containers, want) in [
            (false, false, json!([waiting("ContainerCreating")]), true),
            (false, false, json!([waiting("ErrImagePull")]), false),
            (false, false, json!([running(true)]), false),
            (false, false, json!([ended]), false),
            (true, false, json!([running(true)]), true),
            (true, false, json!([running(false)]), false),
            (true, false, json!([running(true), ended]), false),
            (true, false, json!([ended]), true),
            (true, true, json!([ended]), false),
        ] {
            let time = if deleted { json!("2026-01-01T00:00:00Z") } else { Value::Null };
            let pod = from_value(json!({"metadata": {"deletionTimestamp": time}})).unwrap();
            let status = Arc::new(from_value(json!({"containerStatuses": containers})).unwrap());
            assert_eq!(
                is_transient(&pod, &ActualState { status, released, ..ActualState::default() }),
                want,
                "{deleted} {containers}"
            );
        }
    }
}
