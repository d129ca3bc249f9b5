//! Answers one shortage: frees what no pod needs, and if that is not enough, evicts one pod.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use coracle_cluster::events::Kind;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::Pod;

use super::Guard;
use super::footprint::{DiskUse, of_pod};
use super::judge::{Rule, SLOW_TICK};
use super::ranking::{self, Candidate, StaticPods};
use super::signals::{Reading, Readings, Resource, Signal};
use crate::pod::folders;
use crate::pod_table::Restart;
use crate::pod_table::Termination;
use crate::resources::Qos;
use crate::series::EVICTIONS;
use crate::spec::{self, PodExt, StatusExt};
use crate::volumes;

/// Upstream's grace period for a pod that must go at once.
pub const PROMPT: Duration = Duration::from_secs(1);
/// How long a pod may take, beyond its grace period, to give back what it held.
const CLEAN_UP: Duration = Duration::from_secs(30);

/// The wait after a try that freed no memory or PIDs, which are quick to measure and quick to run out.
const QUICK_RETRY: Duration = Duration::from_secs(1);
/// How long pods' files are not measured again for a shortage that they cannot end, while the disk stays as it is.
const REMEASURE_AFTER: Duration = Duration::from_secs(300);

/// The shortages that go on and that stopping pods would not end.
#[derive(Default)]
pub struct Unrelieved(Mutex<BTreeMap<Signal, FutileTry>>);

struct FutileTry {
    at: Instant,
    available: i64,
    /// Whether the try before it found as much available. The runtime's figures lag, so one try is not enough.
    is_settled: bool,
}

impl Unrelieved {
    fn tries(&self) -> MutexGuard<'_, BTreeMap<Signal, FutileTry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn retain(&self, due: &[Rule]) {
        self.tries().retain(|signal, _| due.iter().any(|rule| rule.signal == *signal));
    }

    /// Returns whether this is the shortage's first futile try.
    fn insert(&self, rule: Rule, reading: &Reading) -> bool {
        let mut tries = self.tries();
        let is_settled = tries.get(&rule.signal).is_some_and(|last| last.is_like(rule, reading));
        tries.insert(rule.signal, FutileTry { at: Instant::now(), available: reading.available, is_settled }).is_none()
    }

    fn is_unchanged(&self, rule: Rule, readings: &Readings) -> bool {
        self.tries().get(&rule.signal).zip(readings.get(&rule.signal)).is_some_and(|(last, reading)| {
            last.is_settled && last.at.elapsed() < REMEASURE_AFTER && last.is_like(rule, reading)
        })
    }
}

impl FutileTry {
    fn is_like(&self, rule: Rule, reading: &Reading) -> bool {
        (self.available - reading.available).abs()
            < ranking::least_at_fault(rule.signal.resource(), rule.level(reading))
    }
}

impl Guard {
    /// Answers the first of these shortages that can be answered, or else waits before the next try.
    pub(super) async fn relieve_any(self: &Arc<Self>, rules: Vec<Rule>) {
        for rule in &rules {
            if self.relieve(*rule).await {
                return;
            }
        }
        let is_on_disk = rules.iter().any(|rule| rule.signal.resource().is_on_disk());
        let is_quick = self.static_pods == StaticPods::EvictedIfAtFault && !is_on_disk;
        tokio::time::sleep(if is_quick { QUICK_RETRY } else { SLOW_TICK }).await;
    }

    /// Returns whether it has freed anything.
    async fn relieve(self: &Arc<Self>, rule: Rule) -> bool {
        let resource = rule.signal.resource();
        if !self.unrelieved.tries().contains_key(&rule.signal) {
            let message = format!("Attempting to reclaim {}", resource.name());
            self.events.node(Kind::Warning, "EvictionThresholdMet", message);
        }
        let has_separate_images = resource.is_on_disk() && self.sensing(|sensors| sensors.has_separate_images()).await;
        if resource.is_on_disk() {
            for entry in self.pods.list().iter().filter(|entry| entry.status.is_terminal()) {
                self.remove_remains(&entry.pod).await;
            }
            if rule.signal.is_of_images() || !has_separate_images {
                self.remove_images_while(|readings| rule.is_unresolved(readings)).await;
            }
            let readings = self.read().await;
            if self.unrelieved.is_unchanged(rule, &readings) {
                return false;
            }
        }
        let mut candidates = Vec::new();
        let mut by_container = BTreeMap::new();
        for pod in self.evictable() {
            let usage = if resource.is_on_disk() {
                let found = on_disk_of(rule.signal, has_separate_images, self.disk_use(&pod).await);
                let each = pod.containers().map(|it| (it.name.clone(), found.of_container(&it.name))).collect();
                by_container.insert(pod.uid().to_owned(), each);
                if resource == Resource::Disk { found.total().bytes } else { found.total().inodes }
            } else {
                self.in_cgroup(&pod, resource).await
            };
            candidates.push(Candidate { pod, usage: usage.cast_signed() });
        }
        // Measuring takes time, in which the shortage may have ended.
        let readings = self.read().await;
        let Some(reading) = readings.get(&rule.signal).filter(|_| rule.is_unresolved(&readings)) else { return true };
        let Some(pod) = self.choose(candidates, rule, reading) else { return false };
        let restart =
            if self.static_pods == StaticPods::Ranked { Restart::AfterPressure } else { Restart::AfterBackoff };
        let usage = match resource {
            Resource::Memory => self.memory_by_container(&pod).await,
            _ => by_container.remove(pod.uid()).unwrap_or_default(),
        };
        let grace = match (rule.grace, self.config.eviction_max_pod_grace_period) {
            // Any wait is a race against the OOM killer.
            (None, _) if resource == Resource::Memory => Duration::ZERO,
            (None, _) => PROMPT,
            (Some(_), ..0) => pod.grace(),
            (Some(_), most) => spec::seconds(most).max(PROMPT),
        };
        let message = ranking::message(&pod, resource, rule.level(reading), reading.available, &usage);
        self.evict(
            &pod,
            rule.signal.name(),
            Termination { reason: "Evicted".into(), message, grace: Some(grace), disruption: true, restart },
        )
        .await;
        if resource.is_on_disk() {
            self.remove_remains(&pod).await;
        }
        true
    }

    fn choose(&self, candidates: Vec<Candidate>, rule: Rule, reading: &Reading) -> Option<Arc<Pod>> {
        let resource = rule.signal.resource();
        if self.static_pods != StaticPods::EvictedIfAtFault {
            return ranking::first_to_go(candidates, resource);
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

    /// Returns once the pod has stopped and its volumes are gone, so that the next reading shows what that freed.
    pub(super) async fn evict(&self, pod: &Pod, signal: &str, ending: Termination) {
        self.events.pod(pod, Kind::Warning, "Evicted", &ending.message);
        EVICTIONS.count(&[signal]);
        tracing::info!("pod {} is evicted for {signal}", pod.title());
        let deadline = Instant::now() + ending.grace.unwrap_or_default() + CLEAN_UP;
        if tokio::time::timeout_at(deadline.into(), self.pods.end(pod.uid(), ending)).await.is_err() {
            tracing::warn!("evicted pod {} has not stopped yet", pod.title());
        }
        let _ = tokio::time::timeout_at(deadline.into(), self.volumes.emptied(pod.uid())).await;
    }

    /// Removes the containers and logs of a pod that has ended for good.
    pub(super) async fn remove_remains(&self, pod: &Pod) {
        if self.pods.get(pod.uid()).is_none_or(|entry| !entry.status.is_terminal()) {
            return;
        }
        let remove = async {
            let filter = Some(cri::ContainerFilter { label_selector: of_pod(pod.uid()), ..Default::default() });
            for container in self.cri.runtime.list_containers(cri::ListContainersRequest { filter }).await?.containers {
                self.cri.runtime.remove_container(cri::RemoveContainerRequest { container_id: container.id }).await?;
            }
            let config = self.config.clone();
            let pod = pod.clone();
            let remove_logs = move || {
                volumes::remove_tree(&folders::logs(&config, &pod))
                    .inspect(|()| folders::remove_dead_log_links(&config, Some(&pod)))
            };
            tokio::task::spawn_blocking(remove_logs).await?
        };
        if let Ok(Err(error)) = tokio::time::timeout(self.config.runtime_request_timeout, remove).await {
            tracing::warn!("cannot remove what is left of pod {}: {error:#}", pod.title());
        }
    }

    /// The pod's working set, or its number of tasks.
    async fn in_cgroup(self: &Arc<Self>, pod: &Pod, resource: Resource) -> u64 {
        let class = match Qos::of(pod) {
            Qos::Guaranteed => self.sensors.kubepods.clone(),
            class => self.sensors.kubepods.child(class.name().to_lowercase()),
        };
        let group = class.child(format!("pod{}", pod.uid()));
        match self.sensing(move |sensors| sensors.tree.stats(&group).ok()).await {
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
        let all = self.container_stats(pod, Duration::from_millis(100)).await;
        all.into_iter().filter_map(|(name, stats)| Some((name, working_set(stats)?))).collect()
    }
}

/// The part of a pod's use that is on the signal's file system.
fn on_disk_of(signal: Signal, has_separate_images: bool, found: DiskUse) -> DiskUse {
    match (has_separate_images, signal.is_of_images()) {
        (false, _) => found,
        (true, true) => DiskUse { layers: found.layers, ..DiskUse::default() },
        (true, false) => DiskUse { layers: BTreeMap::new(), ..found },
    }
}
