//! Changes the cgroups of a running pod to what it has been granted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use coracle_base::id::ContainerId;
use coracle_proto::cri;
use coracle_runtime::cgroups;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::{Done, Job, Outcome, Reason, RuntimeClient};
use crate::config::Config;
use crate::pod::observed::Run;
use crate::pod::{progress, translate};
use crate::resources::{self, Cgroups, Limits, Pinning};
use crate::series::CGROUP_OPERATION;
use crate::spec::PodExt;

/// What a pod's cgroup is to have, and those of its running containers that have something else.
pub struct Sizes {
    pub pod: cgroups::Limits,
    pub containers: Vec<(ContainerId, cri::LinuxContainerResources)>,
}

/// Works out the limits of pods and containers.
#[derive(Clone)]
pub struct Sizer {
    pub config: Arc<Config>,
    pub cgroups: Cgroups,
    pub pinning: Arc<Pinning>,
}

pub struct Resizer {
    pub runtime: RuntimeClient,
    pub sizer: Sizer,
}

impl Sizer {
    pub(super) fn container_resources(&self, pod: &Pod, container: &Container) -> cri::LinuxContainerResources {
        let cpuset = self.pinning.cpuset(&pod.pod_uid(), &container.name);
        resources::container_resources(pod, container, &self.config, self.cgroups.machine(), cpuset)
    }

    pub fn sizes(&self, pod: &Pod, runs: &[Run]) -> Sizes {
        let members = pod.members();
        let differing = runs.iter().filter(|run| run.is_running() && run.stopping.is_none()).filter_map(|run| {
            let member =
                members.iter().find(|member| member.name() == run.name && !progress::is_outdated(member, run))?;
            let wanted = self.container_resources(pod, &member.container);
            (run.limits.as_ref() != Some(&Limits::of(&wanted))).then(|| (run.id.clone(), wanted))
        });
        let exclusive = self.pinning.has_exclusive(&pod.pod_uid());
        Sizes {
            containers: differing.collect(),
            pod: resources::pod_limits(pod, &self.config, self.cgroups.machine(), exclusive),
        }
    }
}

impl Resizer {
    pub(super) async fn resize(&self, job: &Job) -> Outcome {
        let sizes = self.sizer.sizes(&job.pod, &job.runs);
        self.apply(job, &sizes).await.map_err(job.warn(Reason::ResizeError, "Pod resize error: "))?;
        Ok(Done::Resized(sizes))
    }

    /// The pod's cgroup grows before its containers do, and shrinks after them.
    async fn apply(&self, job: &Job, sizes: &Sizes) -> anyhow::Result<()> {
        let began = Instant::now();
        for (id, wanted) in &sizes.containers {
            self.fits(job, id, wanted.memory_limit_in_bytes).await?;
        }
        let before = job.acquired.pod_limits.as_deref();
        if job.pod.spec().resources.is_some() {
            self.pod_fits(job, before.and_then(|before| before.memory), sizes.pod.memory).await?;
        }
        let changes = before != Some(&sizes.pod);
        if changes && !sizes.containers.is_empty() {
            let larger = |old: Option<i64>, new: Option<i64>| {
                old.zip(new).filter(|(old, new)| *old > 0 && *new > 0).map_or(-1, |(old, new)| old.max(new))
            };
            let roomy = cgroups::Limits {
                cpu_quota: Some(larger(before.and_then(|before| before.cpu_quota), sizes.pod.cpu_quota)),
                memory: Some(larger(before.and_then(|before| before.memory), sizes.pod.memory)),
                ..sizes.pod.clone()
            };
            self.sizer.cgroups.ensure_pod(&job.pod, &roomy).await?;
        }
        for (id, wanted) in &sizes.containers {
            let request = cri::UpdateContainerResourcesRequest {
                container_id: id.to_string(),
                linux: Some(wanted.clone()),
                ..Default::default()
            };
            self.runtime
                .call("update_container", Duration::ZERO, self.runtime.service.update_container_resources(request))
                .await?;
        }
        if changes {
            self.sizer.cgroups.ensure_pod(&job.pod, &sizes.pod).await?;
            CGROUP_OPERATION.observe(&["update"], began.elapsed());
            self.tell_runtime(job, &sizes.pod).await;
        }
        Ok(())
    }

    /// Only NRI plugins act on it, and older runtimes lack the call. So its failure holds up no resize.
    async fn tell_runtime(&self, job: &Job, limits: &cgroups::Limits) {
        let Some(sandbox) = job.sandboxes.first().filter(|sandbox| sandbox.ready) else { return };
        let request = cri::UpdatePodSandboxResourcesRequest {
            pod_sandbox_id: sandbox.id.to_string(),
            overhead: None,
            resources: Some(translate::sandbox_resources(limits)),
        };
        let told =
            tokio::time::timeout(self.runtime.timeout, self.runtime.service.update_pod_sandbox_resources(request));
        if let Ok(Err(status)) = told.await {
            tracing::debug!(
                pod = job.pod.title(),
                "the runtime does not take the pod's new size: {}",
                status.message()
            );
        }
    }

    /// A memory limit below what is in use would kill the container.
    async fn fits(&self, job: &Job, id: &ContainerId, limit: i64) -> anyhow::Result<()> {
        let Some(run) = job.runs.iter().find(|run| run.id == *id) else { return Ok(()) };
        if limit == 0 || run.limits.as_ref().is_some_and(|now| (1..=limit).contains(&now.memory)) {
            return Ok(());
        }
        let used = self.memory_used(id).await?;
        ensure!(
            used < limit.unsigned_abs(),
            "cannot decrease memory limits: attempting to set container {:?} memory limit ({limit}) below current usage ({used})",
            run.name
        );
        Ok(())
    }

    /// Containers that each fit under the pod's new limit may not do so together.
    async fn pod_fits(&self, job: &Job, before: Option<i64>, limit: Option<i64>) -> anyhow::Result<()> {
        let is_lower = |limit: &i64| *limit > 0 && before.is_none_or(|before| !(1..=*limit).contains(&before));
        let Some(limit) = limit.filter(is_lower) else { return Ok(()) };
        let mut used = 0;
        for run in &job.runs {
            used += if run.is_running() { self.memory_used(&run.id).await? } else { 0 };
        }
        ensure!(
            used < limit.unsigned_abs(),
            "cannot decrease memory limits: attempting to set pod memory limit ({limit}) below current usage ({used})"
        );
        Ok(())
    }

    async fn memory_used(&self, id: &ContainerId) -> anyhow::Result<u64> {
        let request = cri::ContainerStatsRequest { container_id: id.to_string() };
        let stats =
            self.runtime.call("container_stats", Duration::ZERO, self.runtime.service.container_stats(request)).await?;
        Ok(stats.stats.and_then(|stats| stats.memory?.working_set_bytes).map_or(0, |bytes| bytes.value))
    }
}
