//! Graceful node shutdown: pods stop in order of priority before the machine does.

mod logind;

use std::time::Duration;

use anyhow::Result;
use coracle_base::task;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use self::logind::Logind;
use crate::config::{self, Config, ShutdownPeriod};
use crate::node::Node;
use crate::pod_table::Entry;
use crate::pod_table::Restart;
use crate::pod_table::{Pods, Termination};
use crate::resources::priority;
use crate::spec::PodExt;

const CRITICAL_PRIORITY: i32 = 2_000_000_000;
/// A container is killed at the end of its period, and its last status still has to be sent.
const STATUS_DELAY: Duration = Duration::from_secs(1);
const RECONNECT_AFTER: Duration = Duration::from_secs(60);

/// Stops the pods when logind announces a shutdown, or on SIGPWR. Does nothing unless a grace period is configured.
pub fn watch(config: config::Live, node: Node, pods: Pods) {
    let periods = periods(&config.borrow());
    if periods.iter().all(|period| period.grace.is_zero()) || !config.borrow().gate("GracefulNodeShutdown") {
        return;
    }
    let shutdown = Shutdown { periods, node, pods };
    let power = signal(SignalKind::from_raw(libc::SIGPWR));
    let on_signal = shutdown.clone();
    task::spawn(async move {
        if let Ok(mut power) = power {
            power.recv().await;
            on_signal.stop_pods().await;
        }
    });
    task::spawn(async move {
        while let Err(cause) = shutdown.follow_logind().await {
            warn!("cannot follow systemd-logind, so only SIGPWR starts a graceful shutdown: {cause:#}");
            if !std::path::Path::new("/run/systemd/system").exists() {
                return;
            }
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    });
}

/// Lowest priority first.
fn periods(config: &Config) -> Vec<ShutdownPeriod> {
    let mut periods = config.shutdown_grace_period_by_pod_priority.clone();
    if periods.is_empty() {
        let critical = config.shutdown_grace_period_critical_pods;
        periods.push(ShutdownPeriod { priority: 0, grace: config.shutdown_grace_period.saturating_sub(critical) });
        periods.push(ShutdownPeriod { priority: CRITICAL_PRIORITY, grace: critical });
    }
    periods.sort_by_key(|period| period.priority);
    periods
}

/// The last period whose priority a pod reaches, or else the first.
fn period_index(periods: &[ShutdownPeriod], priority: i32) -> usize {
    periods.iter().rposition(|period| period.priority <= priority).unwrap_or(0)
}

#[derive(Clone)]
struct Shutdown {
    periods: Vec<ShutdownPeriod>,
    node: Node,
    pods: Pods,
}

impl Shutdown {
    async fn follow_logind(&self) -> Result<()> {
        let mut logind = Logind::connect(
            self.periods
                .iter()
                .map(|period| period.grace + STATUS_DELAY)
                .fold(Duration::ZERO, Duration::saturating_add),
        )
        .await?;
        loop {
            let lock = logind.delay().await?;
            logind.wait_for(true).await?;
            self.stop_pods().await;
            drop(lock);
            logind.wait_for(false).await?;
            info!("the shutdown was called off");
            self.node.report(|reported| reported.shutting_down = false);
        }
    }

    async fn stop_pods(&self) {
        info!("the machine is shutting down; stopping pods");
        self.node.report(|reported| reported.shutting_down = true);
        let pods = self.pods.list();
        for (index, period) in self.periods.iter().enumerate() {
            let ending = Termination {
                reason: "Terminated".into(),
                message: "Pod was terminated in response to imminent node shutdown.".into(),
                grace: Some(period.grace),
                disruption: true,
                restart: Restart::No,
            };
            let due = pods.iter().filter(|entry| period_index(&self.periods, priority(&entry.pod)) == index);
            // A volume's driver may be a pod of the next group.
            let stop = async |entry: &Entry| {
                self.pods.end(&entry.pod.pod_uid(), ending.clone()).await;
                self.pods.released(&entry.pod.pod_uid()).await;
            };
            let mut stopping = Vec::new();
            for entry in due {
                stopping.push(stop(entry));
            }
            let stopped = futures::future::join_all(stopping);
            if tokio::time::timeout(period.grace + STATUS_DELAY / 2, stopped).await.is_err() {
                warn!(
                    "some pods of priority {} did not stop, or their volumes were not unmounted, within {:?}",
                    period.priority, period.grace
                );
            }
        }
        tokio::time::sleep(STATUS_DELAY / 2).await;
        info!("pods have stopped for the shutdown");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn critical_pods_stop_last_within_the_total() {
        let mut config = Config::default();
        config.shutdown_grace_period = Duration::from_secs(30);
        config.shutdown_grace_period_critical_pods = Duration::from_secs(10);
        let periods = periods(&config);
        assert_eq!(periods.iter().map(|period| period.grace.as_secs()).collect::<Vec<_>>(), [20, 10]);
        assert_eq!(
            [-5, 0, CRITICAL_PRIORITY - 1, CRITICAL_PRIORITY + 1000].map(|priority| period_index(&periods, priority)),
            [0, 0, 0, 1]
        );
    }
}
