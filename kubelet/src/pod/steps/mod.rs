//! Carries out the steps of a plan. Each runs as a task of its own, on a copy of what it needs.

mod clear;
mod prepare;
mod pull;
mod resize;
mod start;
mod stop;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use coracle_cluster::events::{Kind, Recorder};
use coracle_proto::Status;
use coracle_proto::cri::Cri;
use k8s_openapi::api::core::v1::Pod;
use tokio_util::sync::CancellationToken;

use super::plan::Step;
use super::seen::{Run, Sandbox};
use super::translate::Placement;
use crate::config::{self, Config};
use crate::node::{Facts, Node};
use crate::objects::{Objects, PodObjects};
use crate::plugins::Devices;
use crate::resources::{Cgroups, Cpus};
use crate::series::{RUNTIME_DURATION, RUNTIME_ERRORS, RUNTIME_OPERATIONS};
use crate::sources::Cluster;
use crate::volumes::{PodVolumes, Volumes};
pub use pull::Puller;
pub use resize::Sizes;

/// The parts of the node that steps act through.
pub struct Equipment {
    pub config: config::Live,
    pub cri: Cri,
    pub events: Recorder,
    pub node: Node,
    pub cluster: Cluster,
    pub objects: Objects,
    pub volumes: Volumes,
    pub devices: Devices,
    pub cgroups: Cgroups,
    pub cpus: Arc<Cpus>,
    pub puller: Puller,
}

impl Equipment {
    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn facts(&self) -> Arc<Facts> {
        self.node.facts().borrow().clone()
    }
}

/// What a pod holds of the node while it is up.
#[derive(Clone, Default)]
pub struct Holdings {
    pub objects: Option<PodObjects>,
    pub placement: Option<Arc<Placement>>,
    pub volumes: Option<Arc<PodVolumes>>,
    /// What its cgroup was last set to.
    pub pod_limits: Option<Arc<coracle_runtime::cgroups::Limits>>,
}

pub struct Job {
    pub with: Arc<Equipment>,
    pub pod: Arc<Pod>,
    pub holdings: Holdings,
    pub sandboxes: Vec<Sandbox>,
    pub runs: Vec<Run>,
    pub ips: Vec<String>,
    /// When the pod came to the node.
    pub began: Instant,
    /// Cancelled when the pod ends. Waits give way to it; a call that makes something is seen through.
    pub ending: CancellationToken,
}

/// What a step leaves for its worker to note.
pub enum Done {
    Nothing,
    Prepared(Placement, coracle_runtime::cgroups::Limits),
    Mounted(PodVolumes),
    Started { pull: Duration },
    Resized(Sizes),
}

pub struct Failure {
    pub reason: &'static str,
    pub message: String,
}

impl Failure {
    /// The pod ended while the step waited.
    pub const CANCELLED: &str = "Cancelled";
    /// The pod cannot have its devices.
    pub const NOT_ADMITTED: &str = "UnexpectedAdmissionError";
}

type Outcome<T = Done> = Result<T, Failure>;

/// Gives an error the reason that status and events show.
fn because<E: Into<anyhow::Error>>(reason: &'static str) -> impl Fn(E) -> Failure {
    move |error| Failure { reason, message: format!("{:#}", error.into()) }
}

impl Job {
    pub async fn run(self, step: Step) -> Outcome {
        // Boxed, so that a small step does not take the memory of the largest.
        match step {
            Step::Prepare => Box::pin(self.prepare()).await,
            Step::Mount => Box::pin(self.mount()).await,
            Step::CreateSandbox { attempt } => Box::pin(self.create_sandbox(attempt)).await,
            Step::Start { name, attempt, sandbox, created } => {
                Box::pin(self.start(&name, attempt, sandbox, created)).await
            }
            Step::Resize => Box::pin(self.resize()).await,
            Step::PreStop { id } => Box::pin(self.pre_stop(&id)).await,
            Step::Stop { id, grace } => Box::pin(self.stop(id, grace)).await,
            Step::StopSandbox { id } => Box::pin(self.stop_sandbox(id)).await,
            Step::RemoveContainer { id } => Box::pin(self.remove_container(&id)).await,
            Step::RemoveSandbox { id } => Box::pin(self.remove_sandbox(id)).await,
            Step::Release => Box::pin(self.release()).await,
            Step::Clear => Box::pin(self.clear()).await,
        }
    }

    async fn unless_ending<T>(&self, wait: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let cancelled = Failure { reason: Failure::CANCELLED, message: String::new() };
        self.ending.run_until_cancelled(wait).await.unwrap_or(Err(cancelled))
    }

    /// A call to the runtime, which may take `extra` on top of the configured limit.
    async fn call<T>(
        &self,
        name: &str,
        extra: Duration,
        call: impl Future<Output = Result<T, Status>>,
    ) -> anyhow::Result<T> {
        let began = Instant::now();
        let limit = self.with.config().runtime_request_timeout + extra;
        let answer = tokio::time::timeout(limit, call).await;
        RUNTIME_OPERATIONS.count(&[name]);
        RUNTIME_DURATION.observe(&[name], began.elapsed());
        let answer = answer
            .unwrap_or_else(|_| Err(Status::deadline_exceeded(format!("the runtime gave no answer in {limit:?}"))));
        answer.inspect_err(|_| RUNTIME_ERRORS.count(&[name])).map_err(|status| anyhow!("{}", status.message()))
    }

    /// Turns an error into a failure, and tells of it in an event about the pod.
    fn warn<E: Into<anyhow::Error>>(&self, reason: &'static str, prefix: &'static str) -> impl Fn(E) -> Failure {
        move |error| {
            let failure = because(reason)(error);
            self.with.events.pod(&self.pod, Kind::Warning, reason, format!("{prefix}{}", failure.message));
            failure
        }
    }

    fn objects(&self) -> PodObjects {
        self.holdings.objects.clone().unwrap_or_else(|| self.with.objects.for_pod(&self.pod))
    }

    fn placement(&self) -> Arc<Placement> {
        self.holdings.placement.clone().unwrap_or_default()
    }
}

/// A call whose object is already gone has done its work.
async fn unless_gone<T>(call: impl Future<Output = Result<T, Status>>) -> Result<(), Status> {
    call.await
        .map(drop)
        .or_else(|status| if status.code() == coracle_proto::Code::NotFound { Ok(()) } else { Err(status) })
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
