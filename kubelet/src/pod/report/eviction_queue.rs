//! Evictions reach the API server in the order in which they happened, although each pod has a reporter of its own.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::ActualState;
use crate::spec::StatusExt;

/// A request that hangs holds the others up no longer than this.
const WAIT_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub struct EvictionQueue(Arc<Mutex<()>>);

#[derive(Default)]
pub struct QueuePosition {
    at_front: CancellationToken,
    served: CancellationToken,
}

impl QueuePosition {
    /// Joins the queue at the moment of the pod's eviction, whatever its reporter is busy with.
    pub async fn enqueue(&self, queue: EvictionQueue, mut actual_changes: watch::Receiver<ActualState>) {
        if actual_changes.wait_for(|actual| actual.status.was_evicted()).await.is_ok() {
            let _front = queue.0.lock().await;
            self.at_front.cancel();
            self.served.cancelled().await;
        }
    }

    pub async fn wait_for_front(&self) {
        let _ = tokio::time::timeout(WAIT_LIMIT, self.at_front.cancelled()).await;
    }

    /// After one attempt, successful or not.
    pub fn leave(&self) {
        self.served.cancel();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_later_eviction_waits_for_the_report_of_an_earlier_one() {
        let status = serde_json::from_str(r#"{"phase": "Failed", "reason": "Evicted"}"#).unwrap();
        let (_worker, evicted) = watch::channel(ActualState { status: Arc::new(status), ..ActualState::default() });
        let queue = EvictionQueue::default();
        let places = [QueuePosition::default(), QueuePosition::default()];
        let mut actual = futures::future::join_all(places.iter().map(|it| it.enqueue(queue.clone(), evicted.clone())));
        let mut turns = || {
            assert!((&mut actual).now_or_never().is_none());
            places.each_ref().map(|position| position.wait_for_front().now_or_never().is_some())
        };
        assert_eq!(turns(), [true, false]);
        places[0].leave();
        assert_eq!(turns(), [true, true]);
    }
}
