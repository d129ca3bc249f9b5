//! Makes a pod's sandbox, once the network and its dynamic resources are ready.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use coracle_cluster::events::Kind;
use coracle_proto::cri;

use super::{Done, Failure, Job, Outcome, Reason, RuntimeClient};
use crate::config::Config;
use crate::node::Node;
use crate::plugins::Devices;
use crate::pod::{start_time, translate};
use crate::spec::PodExt;

pub struct SandboxCreator {
    pub config: Arc<Config>,
    pub runtime: RuntimeClient,
    pub node: Node,
    pub devices: Devices,
}

pub(super) fn failed(job: &Job) -> impl Fn(anyhow::Error) -> Failure {
    job.warn(Reason::FailedCreatePodSandBox, "Failed to create pod sandbox: ")
}

impl SandboxCreator {
    pub(super) async fn create_sandbox(&self, job: &Job, attempt: u32) -> Outcome {
        let pod = &job.pod;
        let placement = job.placement();
        if !pod.on_host_network() {
            self.network_ready().await.map_err(job.warn(Reason::NetworkNotReady, "network is not ready: "))?;
        }
        if attempt > 0 {
            job.events.pod(
                pod,
                Kind::Normal,
                "SandboxChanged",
                "Pod sandbox changed, it will be killed and re-created.",
            );
        }
        let unprepared = job.warn(Reason::FailedPrepareDynamicResources, "Failed to prepare dynamic resources: ");
        job.unless_ending(async { self.devices.prepare(pod).await.map_err(unprepared) }).await?;
        let created = async {
            ensure!(
                placement.ids.is_none()
                    || self.node.current().handlers.get(&placement.handler).is_some_and(|can| can.user_namespaces),
                "hostUsers: false needs user namespaces, which the runtime handler {:?} does not support",
                placement.handler
            );
            let (mut config, warnings) = translate::sandbox(pod, attempt, &placement, &self.config)?;
            start_time::annotate(&mut config.annotations, job.began);
            for (reason, message) in warnings {
                job.events.pod(pod, Kind::Warning, reason, message);
            }
            let request =
                cri::RunPodSandboxRequest { config: Some(config), runtime_handler: placement.handler.clone() };
            self.runtime
                .call("run_podsandbox", self.runtime.timeout, self.runtime.service.run_pod_sandbox(request))
                .await
        };
        created.await.map_err(failed(job))?;
        Ok(Done::Nothing)
    }

    /// The node's view may be some seconds old, so a pod that it would hold up asks again.
    async fn network_ready(&self) -> anyhow::Result<()> {
        if self.node.current().network_error.is_none() {
            return Ok(());
        }
        let status = self
            .runtime
            .call("status", Duration::ZERO, self.runtime.service.status(cri::StatusRequest::default()))
            .await?;
        let conditions = status.status.unwrap_or_default().conditions;
        match conditions.iter().find(|condition| condition.r#type == "NetworkReady" && !condition.status) {
            Some(cri::RuntimeCondition { reason, message, .. }) => Err(anyhow!(
                "container runtime network not ready: NetworkReady=false reason:{reason} message:{message}"
            )),
            None => Ok(()),
        }
    }
}
