//! Stops a pod, and removes what it leaves on the disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::task;
use coracle_base::tree::remove_tree;
use coracle_cluster::events::{Kind, Recorder};
use coracle_proto::cri::{self, RuntimeService};
use k8s_openapi::api::core::v1::Pod;

use super::disk_usage::pod_selector;
use super::ranking::StaticPods;
use crate::config::Config;
use crate::pod::folders;
use crate::pod_table::{Pods, Termination};
use crate::series::EVICTIONS;
use crate::spec::{PodExt, StatusExt};
use crate::volumes::Volumes;

/// Upstream's grace period for a pod that must go at once.
pub const IMMEDIATE_GRACE: Duration = Duration::from_secs(1);
/// How long a pod may take, beyond its grace period, to give back what it held.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Evictor {
    pub config: Arc<Config>,
    pub runtime: Arc<dyn RuntimeService>,
    pub pods: Pods,
    pub events: Recorder,
    pub volumes: Volumes,
    pub static_pods: StaticPods,
}

impl Evictor {
    pub fn evictable(&self) -> Vec<Arc<Pod>> {
        let running = self.pods.list().into_iter().filter(|entry| !entry.status.is_terminal());
        running.map(|entry| entry.pod).filter(|pod| !self.static_pods.spares(pod)).collect()
    }

    pub async fn clean_up_ended_pods(&self) {
        for entry in self.pods.list().iter().filter(|entry| entry.status.is_terminal()) {
            self.remove_containers_and_logs(&entry.pod).await;
        }
    }

    /// Returns once the pod has stopped and its volumes are gone, so that the next reading shows what that freed.
    pub async fn evict(&self, pod: &Pod, signal: &str, ending: Termination) {
        self.events.pod(pod, Kind::Warning, "Evicted", &ending.message);
        EVICTIONS.count(&[signal]);
        tracing::info!("pod {} is evicted for {signal}", pod.title());
        let deadline = Instant::now() + ending.grace.unwrap_or_default() + CLEAN_UP_TIMEOUT;
        if tokio::time::timeout_at(deadline.into(), self.pods.end(&pod.pod_uid(), ending)).await.is_err() {
            tracing::warn!("evicted pod {} has not stopped yet", pod.title());
        }
        let _ =
            tokio::time::timeout_at(deadline.into(), self.volumes.wait_until_empty_dirs_removed(&pod.pod_uid())).await;
    }

    /// Removes the containers and logs of a pod that has ended for good.
    pub async fn remove_containers_and_logs(&self, pod: &Pod) {
        if self.pods.get(&pod.pod_uid()).is_none_or(|entry| !entry.status.is_terminal()) {
            return;
        }
        let remove = async {
            let filter = Some(cri::ContainerFilter { label_selector: pod_selector(pod.uid()), ..Default::default() });
            for container in self.runtime.list_containers(cri::ListContainersRequest { filter }).await?.containers {
                self.runtime.remove_container(cri::RemoveContainerRequest { container_id: container.id }).await?;
            }
            let config = self.config.clone();
            let pod = pod.clone();
            let remove_logs = move || {
                remove_tree(&folders::logs(&config, &pod))
                    .inspect(|()| folders::remove_dead_log_links(&config, Some(&pod)))
            };
            task::spawn_blocking(remove_logs).await?
        };
        if let Ok(Err(error)) = tokio::time::timeout(self.config.runtime_request_timeout, remove).await {
            tracing::warn!("cannot remove what is left of pod {}: {error:#}", pod.title());
        }
    }
}
