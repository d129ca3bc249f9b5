//! Evictions reach the API server in the order in which they happened, although each pod has a reporter of its own.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::Standing;
use crate::spec::StatusExt;

/// A request that hangs holds the others up no longer than this.
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub struct Line(Arc<Mutex<()>>);

#[derive(Default)]
pub struct Place {
    at_front: CancellationToken,
    served: CancellationToken,
}

impl Place {
    /// Joins the line at the moment of the pod's eviction, whatever its reporter is busy with.
    pub async fn stand(&self, line: Line, mut standings: watch::Receiver<Standing>) {
        if standings.wait_for(|standing| standing.status.was_evicted()).await.is_ok() {
            let _front = line.0.lock().await;
            self.at_front.cancel();
            self.served.cancelled().await;
        }
    }

    pub async fn turn(&self) {
        let _ = tokio::time::timeout(PATIENCE, self.at_front.cancelled()).await;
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
        let (_worker, evicted) = watch::channel(Standing { status: Arc::new(status), released: false, natural: false });
        let line = Line::default();
        let places = [Place::default(), Place::default()];
        let mut standing = futures::future::join_all(places.iter().map(|it| it.stand(line.clone(), evicted.clone())));
        let mut turns = || {
            assert!((&mut standing).now_or_never().is_none());
            places.each_ref().map(|place| place.turn().now_or_never().is_some())
        };
        assert_eq!(turns(), [true, false]);
        places[0].leave();
        assert_eq!(turns(), [true, true]);
    }
}
