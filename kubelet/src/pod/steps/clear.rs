//! Giving back and removing what a pod had.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use coracle_base::id::{ContainerId, SandboxId};
use coracle_base::tree::remove_tree;
use coracle_proto::cri;

use super::{Done, Job, Outcome, because, blocking, unless_gone};
use super::{Reason, RuntimeClient};
use crate::config::Config;
use crate::plugins::Devices;
use crate::pod::folders;
use crate::pod::observed::Run;
use crate::resources::{Cgroups, Pinning};
use crate::series::CGROUP_OPERATION;
use crate::spec::PodExt;
use crate::volumes::Volumes;

const FAILED: Reason = Reason::FailedCleanUp;

pub struct Cleaner {
    pub config: Arc<Config>,
    pub runtime: RuntimeClient,
    pub cgroups: Cgroups,
    pub pinning: Arc<Pinning>,
    pub volumes: Volumes,
    pub devices: Devices,
}

impl Cleaner {
    pub(super) async fn remove_container(&self, job: &Job, id: &ContainerId) -> Outcome {
        let Some(run) = job.runs.iter().find(|run| run.id == *id) else { return Ok(Done::Nothing) };
        self.remove_run(job, run).await.map(|()| Done::Nothing).map_err(because(FAILED))
    }

    async fn remove_run(&self, job: &Job, run: &Run) -> anyhow::Result<()> {
        if !run.lost {
            let request = cri::RemoveContainerRequest { container_id: run.id.to_string() };
            self.runtime
                .call("remove_container", Duration::ZERO, unless_gone(self.runtime.service.remove_container(request)))
                .await?;
        }
        let config = self.config.clone();
        let prefix = format!("{}.log", run.attempt);
        let logs = folders::logs(&config, &job.pod).join(&run.name);
        let message = folders::termination_message(&config, job.pod.uid(), &run.name, run.attempt);
        let pod = job.pod.clone();
        let link = folders::log_link(&job.pod, &run.name, &run.id);
        let lost = run.lost;
        blocking(move || {
            let files = std::fs::read_dir(logs).into_iter().flatten().flatten();
            let own =
                files.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix)).map(|file| file.path());
            own.chain([message, link]).try_for_each(|file| {
                unless_absent(std::fs::remove_file(&file)).with_context(|| format!("cannot remove {}", file.display()))
            })?;
            if lost {
                folders::remove_dead_log_links(&config, Some(&pod));
            }
            Ok(())
        })
        .await
    }

    pub(super) async fn remove_sandbox(&self, id: &SandboxId) -> Outcome {
        let pod_sandbox_id = id.to_string();
        let removing =
            unless_gone(self.runtime.service.remove_pod_sandbox(cri::RemovePodSandboxRequest { pod_sandbox_id }));
        self.runtime
            .call("remove_podsandbox", Duration::ZERO, removing)
            .await
            .map(|()| Done::Nothing)
            .map_err(because(FAILED))
    }

    pub(super) async fn release(&self, job: &Job) -> Outcome {
        let uid = &job.pod.pod_uid();
        let cgroup = async {
            let began = Instant::now();
            self.cgroups.remove_pod(uid).await.context("cannot remove the pod's cgroup")?;
            CGROUP_OPERATION.observe(&["destroy"], began.elapsed());
            self.pinning.retain(|holder| holder != uid);
            Ok(())
        };
        let (volumes, devices, cgroup) = tokio::join!(self.volumes.tear_down(uid), self.devices.release(uid), cgroup);
        volumes.and(devices).and(cgroup).map(|()| Done::Nothing).map_err(because(FAILED))
    }

    pub(super) async fn clear(&self, job: &Job) -> Outcome {
        for run in &job.runs {
            self.remove_run(job, run).await.map_err(because(FAILED))?;
        }
        for sandbox in &job.sandboxes {
            self.remove_sandbox(&sandbox.id).await?;
        }
        let config = self.config.clone();
        let pod = job.pod.clone();
        let removed = blocking(move || {
            remove_tree(&folders::logs(&config, &pod))?;
            folders::remove_dead_log_links(&config, Some(&pod));
            remove_tree(&folders::pod(&config, pod.uid()))
        });
        removed.await.map(|()| Done::Nothing).map_err(because(FAILED))
    }
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
