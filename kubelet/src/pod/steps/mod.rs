//! Carries out the steps of a plan. Each runs as a task of its own, on a [`Job`]: a copy of what is known of its pod.
//!
//! Each kind of step is a struct that holds the parts of the node that it acts through, and no others.

mod clear;
mod post_start;
mod prefetch;
mod prepare;
mod pull;
mod resize;
mod runtime;
mod sandbox;
mod start;
mod stop;

use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_base::task;
use coracle_cluster::events::{Kind, Recorder};
use k8s_openapi::api::core::v1::Pod;
use tokio_util::sync::CancellationToken;

pub use self::clear::Cleaner;
pub use self::prefetch::Prefetcher;
pub use self::prepare::Preparer;
pub use self::pull::Puller;
pub(super) use self::resize::Sizes;
pub use self::resize::{Resizer, Sizer};
pub use self::runtime::RuntimeClient;
use self::runtime::unless_gone;
pub use self::sandbox::SandboxCreator;
pub use self::start::Starter;
pub use self::stop::Stopper;
use super::failure::{Failure, Reason};
use super::observed::{Run, Sandbox};
use super::plan::Step;
use super::translate::Placement;
use crate::objects::PodObjects;
use crate::volumes::PodVolumes;

pub struct Steps {
    pub preparer: Preparer,
    pub sandbox_creator: SandboxCreator,
    pub starter: Starter,
    pub resizer: Resizer,
    pub stopper: Stopper,
    pub cleaner: Cleaner,
}

/// What a pod holds of the node while it is up.
#[derive(Clone, Default)]
pub(super) struct Acquired {
    pub objects: Option<PodObjects>,
    pub placement: Option<Arc<Placement>>,
    pub volumes: Option<Arc<PodVolumes>>,
    /// What its cgroup was last set to.
    pub pod_limits: Option<Arc<coracle_runtime::cgroups::Limits>>,
}

pub(super) struct Job {
    pub pod: Arc<Pod>,
    pub events: Recorder,
    pub acquired: Acquired,
    pub sandboxes: Vec<Sandbox>,
    pub runs: Vec<Run>,
    pub round: u32,
    pub ips: Vec<String>,
    /// When the pod came to the node.
    pub began: Instant,
    /// Cancelled when the pod ends. Waits give way to it; a call that makes something is seen through.
    pub ending: CancellationToken,
}

/// What a step leaves for its worker to note.
pub(super) enum Done {
    Nothing,
    Prepared(Placement, coracle_runtime::cgroups::Limits),
    Mounted(PodVolumes),
    Started { pull: Duration },
    Resized(Sizes),
}

type Outcome<T = Done> = Result<T, Failure>;

/// Gives an error the reason that status and events show.
fn because<E: Into<anyhow::Error>>(reason: Reason) -> impl Fn(E) -> Failure {
    move |error| Failure { reason, message: format!("{:#}", error.into()) }
}

impl Steps {
    pub(super) async fn run(self: Arc<Self>, step: Step, job: Job) -> Outcome {
        let job = &job;
        // Boxed, so that a small step does not take the memory of the largest.
        match step {
            Step::Prepare => Box::pin(self.preparer.prepare(job)).await,
            Step::Mount => Box::pin(self.preparer.mount(job)).await,
            Step::CreateSandbox { attempt } => Box::pin(self.sandbox_creator.create_sandbox(job, attempt)).await,
            Step::Start { name, attempt, sandbox, created } => {
                Box::pin(self.starter.start(job, &name, attempt, sandbox, created)).await
            }
            Step::ResumePostStart { name, id } => Box::pin(self.starter.resume_post_start(job, &name, &id)).await,
            Step::Resize => Box::pin(self.resizer.resize(job)).await,
            Step::PreStop { id } => Box::pin(self.stopper.pre_stop(job, &id)).await,
            Step::Stop { id, grace } => Box::pin(self.stopper.stop(job, &id, grace)).await,
            Step::StopSandbox { id } => Box::pin(self.stopper.stop_sandbox(job, &id)).await,
            Step::RemoveContainer { id } => Box::pin(self.cleaner.remove_container(job, &id)).await,
            Step::RemoveSandbox { id } => Box::pin(self.cleaner.remove_sandbox(&id)).await,
            Step::Release => Box::pin(self.cleaner.release(job)).await,
            Step::Clear => Box::pin(self.cleaner.clear(job)).await,
        }
    }
}

impl Job {
    async fn unless_ending<T>(&self, wait: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let cancelled = Failure { reason: Reason::Cancelled, message: String::new() };
        self.ending.run_until_cancelled(wait).await.unwrap_or(Err(cancelled))
    }

    /// Turns an error into a failure, and tells of it in an event about the pod.
    fn warn<E: Into<anyhow::Error>>(&self, reason: Reason, prefix: &'static str) -> impl Fn(E) -> Failure {
        move |error| {
            let failure = because(reason)(error);
            self.events.pod(&self.pod, Kind::Warning, &reason.to_string(), format!("{prefix}{}", failure.message));
            failure
        }
    }

    /// Turns an error into a failure, and tells of it in an event about the container.
    fn fail<'a>(&'a self, container: &'a str, reason: Reason) -> impl Fn(anyhow::Error) -> Failure + 'a {
        move |error| {
            let failure = because(reason)(error);
            self.events.container(&self.pod, container, Kind::Warning, "Failed", format!("Error: {}", failure.message));
            failure
        }
    }

    /// A pod holds its objects from `Step::Prepare` until `Step::Release`.
    fn objects(&self) -> Outcome<&PodObjects> {
        let released = || Failure { reason: Reason::Cancelled, message: "the pod has ended".to_owned() };
        self.acquired.objects.as_ref().ok_or_else(released)
    }

    fn placement(&self) -> Arc<Placement> {
        self.acquired.placement.clone().unwrap_or_default()
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> anyhow::Result<T> {
    task::spawn_blocking(work).await?
}
