//! Answers one shortage: frees what no pod needs, and if that is not enough, evicts one pod.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_cluster::events::Kind;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::Pod;

use super::Guard;
use super::footprint::{DiskUse, of_pod};
use super::judge::Rule;
use super::ranking::{self, Candidate};
use super::signals::{Resource, Signal};
use crate::pod::folders;
use crate::pod_table::Termination;
use crate::resources::Qos;
use crate::series::EVICTIONS;
use crate::spec::{self, PodExt, StatusExt};
use crate::volumes;

/// Upstream's grace period for a pod that must go at once.
pub const PROMPT: Duration = Duration::from_secs(1);
/// How long a pod may take, beyond its grace period, to give back what it held.
const CLEAN_UP: Duration = Duration::from_secs(30);

impl Guard {
    /// Returns whether it has freed anything.
    pub(super) async fn relieve(self: &Arc<Self>, rule: Rule) -> bool {
        let resource = rule.signal.resource();
        self.events.node(Kind::Warning, "EvictionThresholdMet", format!("Attempting to reclaim {}", resource.name()));
        let has_separate_images = resource.is_on_disk() && self.sensing(|sensors| sensors.has_separate_images()).await;
        if resource.is_on_disk() {
            for entry in self.pods.list().iter().filter(|entry| entry.status.is_terminal()) {
                self.remove_remains(&entry.pod).await;
            }
            if rule.signal.is_of_images() || !has_separate_images {
                self.remove_images_while(|readings| rule.is_unresolved(readings)).await;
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
        let Some(pod) = ranking::first_to_go(candidates, resource) else { return false };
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
            Termination { reason: "Evicted".into(), message, grace: Some(grace), disruption: true },
        )
        .await;
        if resource.is_on_disk() {
            self.remove_remains(&pod).await;
        }
        true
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
