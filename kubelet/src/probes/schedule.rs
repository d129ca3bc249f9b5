//! When a running container's probes are tried, and what their answers add up to.

use std::time::Duration;

use coracle_base::id::{ContainerId, PodUid};
use coracle_cluster::events::{Kind, Recorder};
use k8s_openapi::api::core::v1::Probe;
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Target;
use super::check::{ProbeResult, check};
use crate::pod_table::Pods;
use crate::series::{PROBE_DURATION, PROBES};
use crate::spec::{PodExt, seconds};

/// No failure counts before a container is this old. Upstream takes as long to notice that it runs, and manifests
/// rely on that.
const FIRST_PROBE_AGE: Duration = Duration::from_secs(1);
/// Until then, readiness is tried at these ages, so that a quick container is Ready quickly.
const EARLY_READINESS_MS: [u64; 4] = [0, 50, 200, 500];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeChange {
    Started,
    Ready(bool),
    StartupFailed,
    LivenessFailed,
}

pub struct Prober {
    pub target: Target,
    pub startup: Option<Box<Probe>>,
    pub liveness: Option<Box<Probe>>,
    pub readiness: Option<Box<Probe>>,
    pub pod_uid: PodUid,
    pub pods: Pods,
    pub events: Recorder,
    pub probe_changes: mpsc::UnboundedSender<(ContainerId, ProbeChange)>,
    /// When the container started.
    pub began: Instant,
    /// Cancelled once the pod is ending, when only readiness still matters.
    pub ending: CancellationToken,
}

impl Prober {
    /// Runs until it is dropped. `started` and `ready` are what was last known.
    pub async fn run(self, started: bool, ready: bool) {
        if let Some(probe) = self.startup.as_deref().filter(|_| !started) {
            let mut schedule = Schedule::new(probe, self.began, FIRST_PROBE_AGE);
            let outcome = async {
                self.passes_at_once(&mut schedule).await || self.next_change("Startup", &mut schedule, None).await
            };
            match self.ending.run_until_cancelled(outcome).await {
                Some(true) => self.report(ProbeChange::Started),
                Some(false) => return self.report(ProbeChange::StartupFailed),
                None => return,
            }
        }
        let liveness = async {
            let probe = self.liveness.as_deref()?;
            let mut schedule = Schedule::new(probe, self.began, period(probe));
            self.ending.run_until_cancelled(self.next_change("Liveness", &mut schedule, Some(true))).await?;
            self.report(ProbeChange::LivenessFailed);
            Some(())
        };
        let readiness = async {
            if let Some(probe) = &self.readiness {
                self.follow_readiness(probe, ready).await;
            }
        };
        tokio::join!(liveness, readiness);
    }

    /// The first try of a startup probe counts only if it passes, so that `failureThreshold` whole periods follow it.
    async fn passes_at_once(&self, schedule: &mut Schedule<'_>) -> bool {
        schedule.clock.tick().await;
        self.passes("Startup", schedule.probe).await
    }

    /// A try whose failure is neither counted nor reported.
    async fn passes(&self, kind: &str, probe: &Probe) -> bool {
        let began = Instant::now();
        let answer = check(&self.target, probe).await;
        let passed = matches!(answer, Ok(ProbeResult::Passed | ProbeResult::Warning(_)));
        if passed {
            self.record(kind, answer, began);
        }
        passed
    }

    async fn follow_readiness(&self, probe: &Probe, mut ready: bool) {
        let ages = EARLY_READINESS_MS.map(Duration::from_millis).into_iter().filter(|age| *age >= initial_delay(probe));
        for age in ages.filter(|_| probe.success_threshold.unwrap_or(1) <= 1) {
            if ready || self.began.elapsed() >= FIRST_PROBE_AGE {
                break;
            }
            sleep_until(self.began + age).await;
            ready = self.passes("Readiness", probe).await;
            if ready {
                self.report(ProbeChange::Ready(true));
            }
        }
        let mut schedule = Schedule::new(probe, self.began, if ready { period(probe) } else { FIRST_PROBE_AGE });
        loop {
            ready = self.next_change("Readiness", &mut schedule, Some(ready)).await;
            self.report(ProbeChange::Ready(ready));
        }
    }

    /// Probes until enough answers in a row agree on something other than `known`.
    async fn next_change(&self, kind: &str, schedule: &mut Schedule<'_>, known: Option<bool>) -> bool {
        let mut last = false;
        let mut in_a_row = 0_i32;
        loop {
            schedule.clock.tick().await;
            let began = Instant::now();
            let Some(passed) = self.record(kind, check(&self.target, schedule.probe).await, began) else { continue };
            in_a_row = if passed == last { in_a_row.saturating_add(1) } else { 1 };
            last = passed;
            let needed = if passed {
                schedule.probe.success_threshold.unwrap_or(1)
            } else {
                schedule.probe.failure_threshold.unwrap_or(3)
            };
            if Some(passed) != known && in_a_row >= needed {
                return passed;
            }
        }
    }

    fn record(&self, kind: &str, answer: anyhow::Result<ProbeResult>, began: Instant) -> Option<bool> {
        let (passed, event) = match answer {
            Ok(ProbeResult::Passed) => (Some(true), None),
            Ok(ProbeResult::Warning(why)) => {
                (Some(true), Some(("ProbeWarning", format!("{kind} probe warning: {why}"))))
            }
            Ok(ProbeResult::Failed(why)) => (Some(false), Some(("Unhealthy", format!("{kind} probe failed: {why}")))),
            Err(error) => {
                (None, Some(("Unhealthy", format!("{kind} probe errored and resulted in unknown state: {error:#}"))))
            }
        };
        let pod = self.pods.get(&self.pod_uid)?.pod;
        let name = &self.target.name;
        if let Some((reason, message)) = event {
            self.events.container(&pod, name, Kind::Warning, reason, message);
        }
        let result = passed.map_or("unknown", |passed| if passed { "successful" } else { "failed" });
        PROBES.count(&[name, pod.namespace(), pod.name(), pod.uid(), kind, result]);
        PROBE_DURATION.observe(&[name, pod.namespace(), pod.name(), kind], began.elapsed());
        passed
    }

    fn report(&self, change: ProbeChange) {
        let _ = self.probe_changes.send((self.target.id.clone(), change));
    }
}

struct Schedule<'a> {
    probe: &'a Probe,
    clock: tokio::time::Interval,
}

impl<'a> Schedule<'a> {
    /// The first try comes when the container is `least_age` old, and not before the probe's initial delay.
    fn new(probe: &'a Probe, began: Instant, least_age: Duration) -> Self {
        let mut clock = tokio::time::interval_at(began + least_age.max(initial_delay(probe)), period(probe));
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { probe, clock }
    }
}

fn period(probe: &Probe) -> Duration {
    seconds(probe.period_seconds.filter(|period| *period > 0).unwrap_or(10))
}

fn initial_delay(probe: &Probe) -> Duration {
    seconds(probe.initial_delay_seconds.unwrap_or(0))
}
