//! Answers one shortage: frees what no pod needs, and if that is not enough, evicts one pod.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use coracle_cluster::events::{Kind, Recorder};
use coracle_proto::cri;
use k8s_openapi::api::core::v1::Pod;

use super::disk_usage::{DiskMeter, DiskUsage};
use super::evict::{Evictor, IMMEDIATE_GRACE};
use super::images::ImageCollector;
use super::ranking::{self, Candidate, StaticPods};
use super::signals::{Reading, Readings, Resource, Signal, SignalReader};
use super::thresholds::{LONGEST_INTERVAL, Rule};
use crate::pod_table::{Restart, Termination};
use crate::resources::Cgroups;
use crate::spec::{self, PodExt};

/// The wait after a try that freed no memory or PIDs, which are quick to measure and quick to run out.
const QUICK_RETRY: Duration = Duration::from_secs(1);
/// How long pods' files are not measured again for a shortage that they cannot end, while the disk stays as it is.
const REMEASURE_AFTER: Duration = Duration::from_secs(300);

/// The shortages that go on and that stopping pods would not end.
#[derive(Default)]
pub struct Unrelieved(Mutex<BTreeMap<Signal, FailedAttempt>>);

struct FailedAttempt {
    at: Instant,
    available: i64,
    /// Whether the try before it found as much available. The runtime's figures lag, so one try is not enough.
    is_settled: bool,
}

impl Unrelieved {
    fn attempts(&self) -> MutexGuard<'_, BTreeMap<Signal, FailedAttempt>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn retain(&self, due: &[Rule]) {
        self.attempts().retain(|signal, _| due.iter().any(|rule| rule.signal == *signal));
    }

    /// Returns whether this is the shortage's first futile try.
    fn insert(&self, rule: Rule, reading: &Reading) -> bool {
        let mut attempts = self.attempts();
        let is_settled = attempts.get(&rule.signal).is_some_and(|last| last.is_like(rule, reading));
        attempts
            .insert(rule.signal, FailedAttempt { at: Instant::now(), available: reading.available, is_settled })
            .is_none()
    }

    fn is_unchanged(&self, rule: Rule, readings: &Readings) -> bool {
        self.attempts().get(&rule.signal).zip(readings.get(&rule.signal)).is_some_and(|(last, reading)| {
            last.is_settled && last.at.elapsed() < REMEASURE_AFTER && last.is_like(rule, reading)
        })
    }
}

impl FailedAttempt {
    fn is_like(&self, rule: Rule, reading: &Reading) -> bool {
        (self.available - reading.available).abs()
            < ranking::least_at_fault(rule.signal.resource(), rule.level(reading))
    }
}

pub struct Reclaimer {
    /// `evictionMaxPodGracePeriod`.
    pub max_pod_grace_period: i32,
    pub signals: Arc<SignalReader>,
    pub cgroups: Cgroups,
    pub disk_meter: DiskMeter,
    pub images: Arc<ImageCollector>,
    pub evictor: Arc<Evictor>,
    pub events: Recorder,
    pub unrelieved: Unrelieved,
}

impl Reclaimer {
    /// Answers the first of these shortages that can be answered, or else waits before the next try.
    pub(super) async fn reclaim_any(&self, rules: Vec<Rule>) {
        for rule in &rules {
            if self.reclaim(*rule).await {
                return;
            }
        }
        let is_on_disk = rules.iter().any(|rule| rule.signal.resource().is_on_disk());
        let is_quick = self.evictor.static_pods == StaticPods::EvictedIfAtFault && !is_on_disk;
        tokio::time::sleep(if is_quick { QUICK_RETRY } else { LONGEST_INTERVAL }).await;
    }

    /// Returns whether it has freed anything.
    async fn reclaim(&self, rule: Rule) -> bool {
        let resource = rule.signal.resource();
        if !self.unrelieved.attempts().contains_key(&rule.signal) {
            let message = format!("Attempting to reclaim {}", resource.name());
            self.events.node(Kind::Warning, "EvictionThresholdMet", message);
        }
        let has_separate_images =
            resource.is_on_disk() && self.signals.blocking(|reader| reader.has_separate_images()).await;
        if resource.is_on_disk() {
            self.evictor.clean_up_ended_pods().await;
            if rule.signal.is_of_images() || !has_separate_images {
                self.images.remove_images_while(|readings| rule.is_unresolved(readings)).await;
            }
            let readings = self.signals.read().await;
            if self.unrelieved.is_unchanged(rule, &readings) {
                return false;
            }
        }
        let mut candidates = Vec::new();
        let mut by_container = BTreeMap::new();
        for pod in self.evictor.evictable() {
            let usage = if resource.is_on_disk() {
                let found = on_disk_of(rule.signal, has_separate_images, self.disk_meter.disk_usage(&pod).await);
                let each = pod.containers().map(|it| (it.name.clone(), found.of_container(&it.name))).collect();
                by_container.insert(pod.pod_uid(), each);
                if resource == Resource::Disk { found.total().bytes } else { found.total().inodes }
            } else {
                self.in_cgroup(&pod, resource).await
            };
            candidates.push(Candidate { pod, usage: usage.cast_signed() });
        }
        // Measuring takes time, in which the shortage may have ended.
        let readings = self.signals.read().await;
        let Some(reading) = readings.get(&rule.signal).filter(|_| rule.is_unresolved(&readings)) else { return true };
        let Some(pod) = self.choose(candidates, rule, reading) else { return false };
        let restart =
            if self.evictor.static_pods == StaticPods::Ranked { Restart::AfterPressure } else { Restart::AfterBackoff };
        let usage = match resource {
            Resource::Memory => self.memory_by_container(&pod).await,
            _ => by_container.remove(&pod.pod_uid()).unwrap_or_default(),
        };
        let grace = match (rule.grace, self.max_pod_grace_period) {
            // Any wait is a race against the OOM killer.
            (None, _) if resource == Resource::Memory => Duration::ZERO,
            (None, _) => IMMEDIATE_GRACE,
            (Some(_), ..0) => pod.grace(),
            (Some(_), most) => spec::seconds(most).max(IMMEDIATE_GRACE),
        };
        let message = ranking::message(&pod, resource, rule.level(reading), reading.available, &usage);
        self.evictor
            .evict(
                &pod,
                rule.signal.name(),
                Termination { reason: "Evicted".into(), message, grace: Some(grace), disruption: true, restart },
            )
            .await;
        if resource.is_on_disk() {
            self.evictor.remove_containers_and_logs(&pod).await;
        }
        true
    }

    fn choose(&self, candidates: Vec<Candidate>, rule: Rule, reading: &Reading) -> Option<Arc<Pod>> {
        let resource = rule.signal.resource();
        if self.evictor.static_pods != StaticPods::EvictedIfAtFault {
            return ranking::first_to_evict(candidates, resource);
        }
        let level = rule.level(reading);
        let pod = ranking::at_fault(candidates, resource, level, reading.available);
        if pod.is_none() && self.unrelieved.insert(rule, reading) {
            let message = format!(
                "There is a shortage of {}: {} is left, and the threshold is {}. No pod is stopped, since stopping pods would not end it.",
                resource.name(),
                resource.show(reading.available),
                resource.show(level),
            );
            self.events.node(Kind::Warning, "EvictionWouldNotHelp", message);
        }
        pod
    }

    /// The pod's working set, or its number of tasks.
    async fn in_cgroup(&self, pod: &Pod, resource: Resource) -> u64 {
        let group = self.cgroups.pod(pod);
        match self.signals.blocking(move |reader| reader.tree.stats(&group).ok()).await {
            Some(stats) if resource == Resource::Memory => stats.memory_working_set,
            Some(stats) => stats.pids,
            None if resource == Resource::Memory => {
                self.memory_by_container(pod).await.values().sum::<i64>().cast_unsigned()
            }
            None => 0,
        }
    }

    async fn memory_by_container(&self, pod: &Pod) -> BTreeMap<String, i64> {
        let working_set = |stats: cri::ContainerStats| Some(stats.memory?.working_set_bytes?.value.cast_signed());
        let all = self.disk_meter.container_stats(pod, Duration::from_millis(100)).await;
        all.into_iter().filter_map(|(name, stats)| Some((name, working_set(stats)?))).collect()
    }
}

/// The part of a pod's use that is on the signal's file system.
fn on_disk_of(signal: Signal, has_separate_images: bool, found: DiskUsage) -> DiskUsage {
    match (has_separate_images, signal.is_of_images()) {
        (false, _) => found,
        (true, true) => DiskUsage { layers: found.layers, ..DiskUsage::default() },
        (true, false) => DiskUsage { layers: BTreeMap::new(), ..found },
    }
}
