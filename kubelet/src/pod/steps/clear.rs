//! Giving back and removing what a pod had.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use anyhow::Context;
use coracle_proto::cri;

use super::{Done, Job, Outcome, because, blocking, unless_gone};
use crate::pod::folders;
use crate::pod::seen::Run;
use crate::series::CGROUP_OPERATION;
use crate::spec::PodExt;
use crate::volumes;

const FAILED: &str = "FailedCleanUp";

impl Job {
    pub(super) async fn remove_container(&self, id: &str) -> Outcome {
        let Some(run) = self.runs.iter().find(|run| run.id == id) else { return Ok(Done::Nothing) };
        self.remove_run(run).await.map(|()| Done::Nothing).map_err(because(FAILED))
    }

    async fn remove_run(&self, run: &Run) -> anyhow::Result<()> {
        if !run.lost {
            let request = cri::RemoveContainerRequest { container_id: run.id.clone() };
            self.call("remove_container", Duration::ZERO, unless_gone(self.with.cri.runtime.remove_container(request)))
                .await?;
        }
        let config = self.with.config();
        let prefix = format!("{}.log", run.attempt);
        let logs = folders::logs(&config, &self.pod).join(&run.name);
        let message = folders::termination_message(&config, self.pod.uid(), &run.name, run.attempt);
        let pod = self.pod.clone();
        let link = folders::log_link(&self.pod, &run.name, &run.id);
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

    pub(super) async fn remove_sandbox(&self, pod_sandbox_id: String) -> Outcome {
        let removing =
            unless_gone(self.with.cri.runtime.remove_pod_sandbox(cri::RemovePodSandboxRequest { pod_sandbox_id }));
        self.call("remove_podsandbox", Duration::ZERO, removing).await.map(|()| Done::Nothing).map_err(because(FAILED))
    }

    pub(super) async fn release(&self) -> Outcome {
        let with = &self.with;
        let uid = self.pod.uid();
        let cgroup = async {
            let began = Instant::now();
            with.cgroups.remove_pod(uid).await.context("cannot remove the pod's cgroup")?;
            CGROUP_OPERATION.observe(&["destroy"], began.elapsed());
            let cpus = with.cpus.clone();
            let uid = uid.to_owned();
            blocking(move || {
                cpus.retain(|holder| holder != uid);
                Ok(())
            })
            .await
        };
        let (volumes, devices, cgroup) = tokio::join!(with.volumes.tear_down(uid), with.devices.release(uid), cgroup);
        volumes.and(devices).and(cgroup).map(|()| Done::Nothing).map_err(because(FAILED))
    }

    pub(super) async fn clear(&self) -> Outcome {
        for run in &self.runs {
            self.remove_run(run).await.map_err(because(FAILED))?;
        }
        for sandbox in &self.sandboxes {
            self.remove_sandbox(sandbox.id.clone()).await?;
        }
        let config = self.with.config();
        let pod = self.pod.clone();
        let removed = blocking(move || {
            volumes::remove_tree(&folders::logs(&config, &pod))?;
            folders::remove_dead_log_links(&config, Some(&pod));
            volumes::remove_tree(&folders::pod(&config, pod.uid()))
        });
        removed.await.map(|()| Done::Nothing).map_err(because(FAILED))
    }
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
