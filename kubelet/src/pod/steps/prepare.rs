//! What a pod needs before its containers: devices, folders, a cgroup, volumes and a sandbox.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use coracle_cluster::events::Kind;
use coracle_proto::cri;

use super::{Done, Failure, Job, Outcome, blocking};
use crate::pod::translate::{self, Placement};
use crate::pod::{birth, folders, id_ranges};
use crate::resources;
use crate::series::CGROUP_OPERATION;
use crate::spec::PodExt;

const SANDBOX_FAILED: (&str, &str) = ("FailedCreatePodSandBox", "Failed to create pod sandbox: ");

impl Job {
    pub(super) async fn prepare(&self) -> Outcome {
        let with = &self.with;
        let pod = &self.pod;
        let config = self.with.config();
        let admitted = async {
            with.devices.admit(pod).await.map_err(|message| Failure { reason: Failure::NOT_ADMITTED, message })
        };
        self.unless_ending(admitted).await?;
        let handler = async { with.cluster.handler(pod).await.map_err(self.warn(SANDBOX_FAILED.0, SANDBOX_FAILED.1)) };
        let handler = self.unless_ending(handler).await?;

        let folder = folders::pod(&config, pod.uid());
        let uid = pod.uid().to_owned();
        let own_users = pod.spec().host_users == Some(false);
        let all_pods = folders::all_pods(&config);
        let length = config.ids_per_pod;
        let ids = blocking(move || {
            let made = DirBuilder::new().recursive(true).mode(0o750).create(&folder);
            made.with_context(|| format!("cannot make {}", folder.display()))?;
            own_users.then(|| id_ranges::claim(&all_pods, &uid, length)).transpose()
        });
        let ids =
            ids.await.map_err(self.warn("FailedToMakePodDataDirectories", "error making pod data directories: "))?;

        let limits = resources::pod_limits(pod, &config, with.cgroups.machine(), with.cpus.has_exclusive(pod.uid()));
        // A pod that is found running may be in the middle of a resize, which sets its cgroup in a safe order.
        let resumed = self.runs.iter().any(|run| run.is_running());
        if !resumed {
            let began = Instant::now();
            let made = with.cgroups.ensure_pod(pod, &limits).await;
            made.map_err(self.warn("FailedCreatePodContainer", "unable to ensure pod container exists: "))?;
            CGROUP_OPERATION.observe(&["create"], began.elapsed());
        }
        let resources = cri::LinuxContainerResources {
            cpu_shares: limits.cpu_shares.unwrap_or(0).cast_signed(),
            cpu_period: limits.cpu_period.unwrap_or(0).cast_signed(),
            cpu_quota: limits.cpu_quota.unwrap_or(0).max(0),
            memory_limit_in_bytes: limits.memory.unwrap_or(0).max(0),
            ..Default::default()
        };
        let placement = Placement { handler, cgroup_parent: with.cgroups.parent(pod), ids, resources };
        Ok(Done::Prepared(placement, if resumed { Default::default() } else { limits }))
    }

    pub(super) async fn mount(&self) -> Outcome {
        let objects = self.objects();
        let mounted =
            async { self.with.volumes.set_up(&self.pod, &objects).await.map_err(self.warn("FailedMount", "")) };
        self.unless_ending(mounted).await.map(Done::Mounted)
    }

    pub(super) async fn create_sandbox(&self, attempt: u32) -> Outcome {
        let with = &self.with;
        let pod = &self.pod;
        let placement = self.placement();
        if !pod.on_host_network() {
            self.network_ready().await.map_err(self.warn("NetworkNotReady", "network is not ready: "))?;
        }
        if attempt > 0 {
            with.events.pod(
                pod,
                Kind::Normal,
                "SandboxChanged",
                "Pod sandbox changed, it will be killed and re-created.",
            );
        }
        let unprepared = self.warn("FailedPrepareDynamicResources", "Failed to prepare dynamic resources: ");
        self.unless_ending(async { with.devices.prepare(pod).await.map_err(unprepared) }).await?;
        let created = async {
            ensure!(
                placement.ids.is_none()
                    || with.facts().handlers.get(&placement.handler).is_some_and(|can| can.user_namespaces),
                "hostUsers: false needs user namespaces, which the runtime handler {:?} does not support",
                placement.handler
            );
            let (mut config, warnings) = translate::sandbox(pod, attempt, &placement, &with.config())?;
            birth::note(&mut config.annotations, self.began);
            for (reason, message) in warnings {
                with.events.pod(pod, Kind::Warning, reason, message);
            }
            let request =
                cri::RunPodSandboxRequest { config: Some(config), runtime_handler: placement.handler.clone() };
            self.call(
                "run_podsandbox",
                with.config().runtime_request_timeout,
                with.cri.runtime.run_pod_sandbox(request),
            )
            .await
        };
        created.await.map_err(self.warn(SANDBOX_FAILED.0, SANDBOX_FAILED.1))?;
        Ok(Done::Nothing)
    }

    /// The node's view may be some seconds old, so a pod that it would hold up asks again.
    async fn network_ready(&self) -> anyhow::Result<()> {
        if self.with.facts().network_error.is_none() {
            return Ok(());
        }
        let status =
            self.call("status", Duration::ZERO, self.with.cri.runtime.status(cri::StatusRequest::default())).await?;
        let conditions = status.status.unwrap_or_default().conditions;
        match conditions.iter().find(|condition| condition.r#type == "NetworkReady" && !condition.status) {
            Some(cri::RuntimeCondition { reason, message, .. }) => Err(anyhow!(
                "container runtime network not ready: NetworkReady=false reason:{reason} message:{message}"
            )),
            None => Ok(()),
        }
    }
}
