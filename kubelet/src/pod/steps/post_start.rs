//! A container's postStart hook, which a restart of the daemon must not cut short.

use std::fs;
use std::time::Duration;

use anyhow::Context;
use coracle_base::id::ContainerId;
use coracle_cluster::events::Kind;
use k8s_openapi::api::core::v1::{Container, LifecycleHandler};

use super::{Done, Job, Outcome, Reason, Starter, because, blocking};
use crate::pod::folders;
use crate::probes::{self, Hook};
use crate::spec::PodExt;

pub(super) fn post_start_hook(container: &Container) -> Option<&LifecycleHandler> {
    container.lifecycle.as_ref()?.post_start.as_ref()
}

impl Starter {
    /// Notes which run's hook has yet to succeed. The note matters only while that run lasts, so it is not synced.
    pub(super) async fn set_pending_hook(&self, job: &Job, name: &str, pending: Option<ContainerId>) {
        let path = folders::pending_post_start(&self.config, job.pod.uid(), name);
        let noted = blocking(move || {
            let noted = match pending {
                Some(id) => fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, id.as_str())),
                None if path.exists() => fs::remove_file(&path),
                None => Ok(()),
            };
            noted.with_context(|| format!("cannot update {}", path.display()))
        });
        if let Err(error) = noted.await {
            tracing::warn!("a restarted daemon will not know whether a postStart hook has ended: {error:#}");
        }
    }

    /// Waits for the hook that an earlier daemon began.
    pub(super) async fn resume_post_start(&self, job: &Job, name: &str, id: &ContainerId) -> Outcome {
        let began = job.runs.iter().find(|run| run.id == *id).and_then(|run| run.began);
        self.post_start(job, name, id, began.map_or(Duration::ZERO, |began| began.elapsed())).await
    }

    pub(super) async fn post_start(&self, job: &Job, name: &str, id: &ContainerId, age: Duration) -> Outcome {
        let container = job.pod.containers().find(|container| container.name == name);
        let Some((container, hook)) = container.zip(container.and_then(post_start_hook)) else {
            return Ok(Done::Nothing);
        };
        let target = self.runtime.target(&self.node, &job.pod, &job.ips, container, id);
        let which = Hook::PostStart { extras: self.extras.as_deref(), age };
        let hooked =
            async { probes::run_hook(&target, which, hook).await.map_err(because(Reason::PostStartHookError)) };
        job.unless_ending(hooked).await.inspect_err(|failure| {
            if failure.reason != Reason::Cancelled {
                job.events.container(&job.pod, name, Kind::Warning, "FailedPostStartHook", "PostStartHook failed");
            }
        })?;
        self.set_pending_hook(job, name, None).await;
        Ok(Done::Nothing)
    }
}
