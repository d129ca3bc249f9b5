//! Changes the cgroups of a running pod to what it has been granted.

use std::time::{Duration, Instant};

use anyhow::ensure;
use coracle_proto::cri;
use coracle_runtime::cgroups;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::{Done, Equipment, Job, Outcome};
use crate::pod::progress;
use crate::pod::seen::Run;
use crate::resources::{self, Limits};
use crate::series::CGROUP_OPERATION;
use crate::spec::PodExt;

/// What a pod's cgroup is to have, and those of its running containers that have something else.
pub struct Sizes {
    pub pod: cgroups::Limits,
    pub containers: Vec<(String, cri::LinuxContainerResources)>,
}

impl Equipment {
    pub(super) fn container_resources(&self, pod: &Pod, container: &Container) -> cri::LinuxContainerResources {
        let cpus = self.cpus.of(pod.uid(), &container.name);
        resources::container_resources(pod, container, &self.config(), self.cgroups.machine(), cpus)
    }

    pub fn sizes(&self, pod: &Pod, runs: &[Run]) -> Sizes {
        let members = pod.members();
        let differing = runs.iter().filter(|run| run.is_running() && run.stopping.is_none()).filter_map(|run| {
            let member =
                members.iter().find(|member| member.name() == run.name && !progress::is_outdated(member, run))?;
            let wanted = self.container_resources(pod, &member.container);
            (run.limits.as_ref() != Some(&Limits::of(&wanted))).then(|| (run.id.clone(), wanted))
        });
        let exclusive = self.cpus.has_exclusive(pod.uid());
        Sizes {
            containers: differing.collect(),
            pod: resources::pod_limits(pod, &self.config(), self.cgroups.machine(), exclusive),
        }
    }
}

impl Job {
    pub(super) async fn resize(&self) -> Outcome {
        let sizes = self.with.sizes(&self.pod, &self.runs);
        self.apply(&sizes).await.map_err(self.warn("ResizeError", "Pod resize error: "))?;
        Ok(Done::Resized(sizes))
    }

    /// The pod's cgroup grows before its containers do, and shrinks after them.
    async fn apply(&self, sizes: &Sizes) -> anyhow::Result<()> {
        let with = &self.with;
        let began = Instant::now();
        for (id, wanted) in &sizes.containers {
            self.fits(id, wanted.memory_limit_in_bytes).await?;
        }
        let before = self.holdings.pod_limits.as_deref();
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
            with.cgroups.ensure_pod(&self.pod, &roomy).await?;
        }
        for (id, wanted) in &sizes.containers {
            let request = cri::UpdateContainerResourcesRequest {
                container_id: id.clone(),
                linux: Some(wanted.clone()),
                ..Default::default()
            };
            self.call("update_container", Duration::ZERO, with.cri.runtime.update_container_resources(request)).await?;
        }
        if changes {
            with.cgroups.ensure_pod(&self.pod, &sizes.pod).await?;
            CGROUP_OPERATION.observe(&["update"], began.elapsed());
        }
        Ok(())
    }

    /// A memory limit below what is in use would kill the container.
    async fn fits(&self, id: &str, limit: i64) -> anyhow::Result<()> {
        let Some(run) = self.runs.iter().find(|run| run.id == id) else { return Ok(()) };
        if limit == 0 || run.limits.as_ref().is_some_and(|now| (1..=limit).contains(&now.memory)) {
            return Ok(());
        }
        let request = cri::ContainerStatsRequest { container_id: id.to_owned() };
        let stats =
            self.call("container_stats", Duration::ZERO, self.with.cri.runtime.container_stats(request)).await?;
        let used = stats.stats.and_then(|stats| stats.memory?.working_set_bytes).map_or(0, |bytes| bytes.value);
        ensure!(
            used < limit.unsigned_abs(),
            "cannot decrease memory limits: attempting to set container {:?} memory limit ({limit}) below current usage ({used})",
            run.name
        );
        Ok(())
    }
}
