//! Stopping containers and sandboxes.

use std::sync::Arc;
use std::time::Duration;

use coracle_cluster::events::Kind;
use coracle_proto::cri;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::{Done, Equipment, Job, Outcome, unless_gone};
use crate::probes::{self, Target};
use crate::spec::PodExt;

impl Equipment {
    pub fn target(&self, pod: &Pod, ips: &[String], container: &Container, id: String) -> Target {
        let ip = if pod.on_host_network() {
            self.facts().ips.first().map(ToString::to_string)
        } else {
            ips.first().cloned()
        };
        Target {
            runtime: self.cri.runtime.clone(),
            id,
            container: Arc::new(container.clone()),
            ip: ip.unwrap_or_default(),
        }
    }
}

impl Job {
    pub(super) fn target(&self, container: &Container, id: String) -> Target {
        self.with.target(&self.pod, &self.ips, container, id)
    }

    /// A hook that fails holds up nothing.
    pub(super) async fn pre_stop(&self, id: &str) -> Outcome {
        let name = self.runs.iter().find(|run| run.id == id).map(|run| &run.name);
        if let Some(container) = self.pod.containers().find(|container| Some(&container.name) == name)
            && let Some(hook) = container.lifecycle.as_ref().and_then(|hooks| hooks.pre_stop.as_ref())
            && let Err(error) = probes::run_hook(&self.target(container, id.to_owned()), hook).await
        {
            tracing::warn!(pod = self.pod.title(), cause = format!("{error:#}"), "a preStop hook failed");
            self.with.events.container(
                &self.pod,
                &container.name,
                Kind::Warning,
                "FailedPreStopHook",
                "PreStopHook failed",
            );
        }
        Ok(Done::Nothing)
    }

    pub(super) async fn stop(&self, container_id: String, grace: Duration) -> Outcome {
        let request = cri::StopContainerRequest { container_id, timeout: grace.as_secs_f64().round() as i64 };
        let stopped =
            self.call("stop_container", grace, unless_gone(self.with.cri.runtime.stop_container(request))).await;
        stopped.map(|()| Done::Nothing).map_err(self.warn("FailedKillPod", "error killing pod: "))
    }

    pub(super) async fn stop_sandbox(&self, pod_sandbox_id: String) -> Outcome {
        let stopping =
            unless_gone(self.with.cri.runtime.stop_pod_sandbox(cri::StopPodSandboxRequest { pod_sandbox_id }));
        let stopped = self.call("stop_podsandbox", Duration::ZERO, stopping).await;
        stopped.map(|()| Done::Nothing).map_err(self.warn("FailedKillPod", "error killing pod: "))
    }
}
