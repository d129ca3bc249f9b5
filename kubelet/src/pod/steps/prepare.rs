//! What a pod needs before its containers: folders, a cgroup and volumes.

use std::fs::DirBuilder;
use std::net::IpAddr;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use coracle_cluster::events::Kind;
use coracle_net::names::NameServer;

use super::{Done, Job, Outcome, Reason, blocking, sandbox};
use crate::config::Config;
use crate::pod::translate::{self, Placement};
use crate::pod::{folders, id_ranges};
use crate::resources::{self, Cgroups, Pinning};
use crate::series::CGROUP_OPERATION;
use crate::sources::RuntimeClasses;
use crate::spec::PodExt;
use crate::volumes::Volumes;

pub struct Preparer {
    pub config: Arc<Config>,
    pub runtime_classes: RuntimeClasses,
    pub cgroups: Cgroups,
    pub pinning: Arc<Pinning>,
    pub volumes: Volumes,
    pub name_server: Option<NameServer>,
}

impl Preparer {
    pub(super) async fn prepare(&self, job: &Job) -> Outcome {
        let pod = &job.pod;
        let config = self.config.clone();
        let handler = async { self.runtime_classes.handler(pod).await.map_err(sandbox::failed(job)) };
        let handler = job.unless_ending(handler).await?;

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
        let ids = ids
            .await
            .map_err(job.warn(Reason::FailedToMakePodDataDirectories, "error making pod data directories: "))?;

        let limits =
            resources::pod_limits(pod, &config, self.cgroups.machine(), self.pinning.has_exclusive(&pod.pod_uid()));
        // A pod that is found running may be in the middle of a resize, which sets its cgroup in a safe order.
        let resumed = job.runs.iter().any(|run| run.is_running());
        if !resumed {
            let began = Instant::now();
            let made = self.cgroups.ensure_pod(pod, &limits).await;
            made.map_err(job.warn(Reason::FailedCreatePodContainer, "unable to ensure pod container exists: "))?;
            CGROUP_OPERATION.observe(&["create"], began.elapsed());
        }
        let resources = translate::sandbox_resources(&limits);
        let name_server = self.name_server(job).await;
        let placement = Placement { handler, cgroup_parent: self.cgroups.parent(pod), ids, name_server, resources };
        Ok(Done::Prepared(placement, if resumed { Default::default() } else { limits }))
    }

    /// Starts the node's own name server if the pod is to use it. A pod that cannot have it still runs.
    async fn name_server(&self, job: &Job) -> Option<IpAddr> {
        let server = self.name_server.as_ref().filter(|_| translate::wants_cluster_names(&job.pod))?;
        server.address().await.unwrap_or_else(|cause| {
            let message = format!("The pod gets the host's resolvers, and finds no Service by name: {cause}");
            job.events.pod(&job.pod, Kind::Warning, "MissingClusterDNS", message);
            None
        })
    }

    pub(super) async fn mount(&self, job: &Job) -> Outcome {
        let mounted =
            async { self.volumes.set_up(&job.pod, job.objects()?).await.map_err(job.warn(Reason::FailedMount, "")) };
        job.unless_ending(mounted).await.map(Done::Mounted)
    }
}
