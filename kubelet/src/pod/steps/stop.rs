//! Stopping containers and sandboxes.

use std::time::Duration;

use coracle_base::id::{ContainerId, SandboxId};
use coracle_cluster::events::Kind;
use coracle_proto::cri;

use super::{Done, Job, Outcome, Reason, RuntimeClient, unless_gone};
use crate::node::Node;
use crate::probes;
use crate::spec::PodExt;

pub struct Stopper {
    pub runtime: RuntimeClient,
    pub node: Node,
}

impl Stopper {
    /// A hook that fails holds up nothing.
    pub(super) async fn pre_stop(&self, job: &Job, id: &ContainerId) -> Outcome {
        let name = job.runs.iter().find(|run| run.id == *id).map(|run| &run.name);
        if let Some(container) = job.pod.containers().find(|container| Some(&container.name) == name)
            && let Some(hook) = container.lifecycle.as_ref().and_then(|hooks| hooks.pre_stop.as_ref())
            && let Err(error) = probes::run_hook(
                &self.runtime.target(&self.node, &job.pod, &job.ips, container, id),
                probes::Hook::PreStop,
                hook,
            )
            .await
        {
            tracing::warn!(pod = job.pod.title(), cause = format!("{error:#}"), "a preStop hook failed");
            job.events.container(&job.pod, &container.name, Kind::Warning, "FailedPreStopHook", "PreStopHook failed");
        }
        Ok(Done::Nothing)
    }

    pub(super) async fn stop(&self, job: &Job, id: &ContainerId, grace: Duration) -> Outcome {
        let request =
            cri::StopContainerRequest { container_id: id.to_string(), timeout: grace.as_secs_f64().round() as i64 };
        let stopped =
            self.runtime.call("stop_container", grace, unless_gone(self.runtime.service.stop_container(request))).await;
        stopped.map(|()| Done::Nothing).map_err(job.warn(Reason::FailedKillPod, "error killing pod: "))
    }

    pub(super) async fn stop_sandbox(&self, job: &Job, id: &SandboxId) -> Outcome {
        let pod_sandbox_id = id.to_string();
        let stopping =
            unless_gone(self.runtime.service.stop_pod_sandbox(cri::StopPodSandboxRequest { pod_sandbox_id }));
        let stopped = self.runtime.call("stop_podsandbox", Duration::ZERO, stopping).await;
        stopped.map(|()| Done::Nothing).map_err(job.warn(Reason::FailedKillPod, "error killing pod: "))
    }
}
