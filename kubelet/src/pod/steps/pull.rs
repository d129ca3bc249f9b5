//! Gets an image onto the node, as its pull policy says.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use coracle_base::rate_limit::RateLimit;
use coracle_cluster::events::Kind;
use coracle_images::Reference;
use coracle_proto::cri::{self, PullProgress};
use tokio::sync::{Semaphore, watch};

use super::{Failure, Job, Outcome, Reason, runtime};
use crate::config::Config;
use crate::credentials::Keyring;
use crate::series::{RUNTIME_DURATION, RUNTIME_ERRORS, RUNTIME_OPERATIONS};
use crate::spec::PodExt;

/// A pull's first report of progress comes after this long, and each later one after twice the last wait.
const FIRST_REPORT: Duration = Duration::from_secs(5);
const RAREST_REPORT: Duration = Duration::from_secs(600);

/// What all pulls of the node share.
pub struct Puller {
    images: Arc<dyn cri::ImageService>,
    extras: Option<Arc<dyn cri::Extras>>,
    timeout: Duration,
    keyring: Keyring,
    turns: Semaphore,
    pace: RateLimit,
}

impl Puller {
    pub fn new(config: &Config, cri: &cri::Cri, keyring: Keyring) -> Self {
        let unlimited = if config.serialize_image_pulls { 1 } else { Semaphore::MAX_PERMITS };
        let at_once = config.max_parallel_image_pulls.filter(|most| *most > 0).map_or(unlimited, |most| most as usize);
        let pace = RateLimit::per_second(config.registry_pull_qps, config.registry_burst);
        Self {
            images: cri.images.clone(),
            extras: cri.extras.clone(),
            timeout: config.runtime_request_timeout,
            keyring,
            turns: Semaphore::new(at_once),
            pace,
        }
    }

    /// `container` is the one that events are about.
    pub(super) async fn image(
        &self,
        job: &Job,
        container: &str,
        name: &str,
        policy: Option<&str>,
        sandbox: &cri::PodSandboxConfig,
    ) -> Outcome<cri::Image> {
        let tell = |kind, reason, message: String| job.events.container(&job.pod, container, kind, reason, message);
        let fail = |event, reason, message: String| {
            tell(Kind::Warning, event, message.clone());
            tell(Kind::Warning, "Failed", format!("Error: {reason}"));
            Failure { reason, message }
        };
        let reference = Reference::parse(name).map_err(|error| {
            fail(
                "InspectFailed",
                Reason::InvalidImageName,
                format!("Failed to apply default image tag {name:?}: {error}"),
            )
        })?;
        let tagged = name.contains('@') || name.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let spec = cri::ImageSpec {
            image: if tagged { name.to_owned() } else { format!("{name}:latest") },
            user_specified_image: name.to_owned(),
            ..Default::default()
        };
        let inspect = async |image: &str| {
            let request = cri::ImageStatusRequest {
                image: Some(cri::ImageSpec { image: image.to_owned(), ..spec.clone() }),
                verbose: false,
            };
            let status = runtime::call("image_status", self.timeout, self.images.image_status(request)).await;
            status.map(|status| status.image).map_err(|error| {
                fail("InspectFailed", Reason::ImageInspectError, format!("Failed to inspect image {name:?}: {error}"))
            })
        };
        let present = async || {
            let image = if policy == Some("Always") { None } else { inspect(&spec.image).await? };
            Ok(image.inspect(|_| {
                tell(Kind::Normal, "Pulled", format!("Container image {name:?} already present on machine"))
            }))
        };
        if let Some(image) = present().await? {
            return Ok(image);
        }
        if policy == Some("Never") {
            let message = format!("Container image {name:?} is not present with pull policy of Never");
            return Err(fail("ErrImageNeverPull", Reason::ErrImageNeverPull, message));
        }
        tell(Kind::Normal, "Pulling", format!("Pulling image {name:?}"));
        let queued = Instant::now();
        let _turn = self.turns.acquire().await;
        // Another pod may have pulled it meanwhile.
        if let Some(image) = present().await? {
            return Ok(image);
        }
        self.pace.wait().await;
        let began = Instant::now();
        let pulled = self.pull(job, container, &reference, &spec, sandbox).await;
        RUNTIME_OPERATIONS.count(&["pull_image"]);
        RUNTIME_DURATION.observe(&["pull_image"], began.elapsed());
        let image = match pulled {
            Ok(id) => inspect(&id).await?.ok_or_else(|| anyhow!("it was removed as soon as it had arrived")),
            Err(error) => Err(error),
        };
        let image = image.map_err(|error| {
            RUNTIME_ERRORS.count(&["pull_image"]);
            tell(Kind::Warning, "Failed", format!("Failed to pull image {name:?}: {error}"));
            tell(Kind::Warning, "Failed", "Error: ErrImagePull".to_owned());
            Failure { reason: Reason::ErrImagePull, message: error.to_string() }
        })?;
        let took = began.elapsed();
        let waited = queued.elapsed();
        let size = image.size;
        let message = format!(
            "Successfully pulled image {name:?} in {took:.3?} ({waited:.3?} including waiting). Image size: {size} bytes."
        );
        tell(Kind::Normal, "Pulled", message);
        Ok(image)
    }

    /// Tries each login in turn. There is no time limit: the runtime notices a link that has stalled.
    async fn pull(
        &self,
        job: &Job,
        container: &str,
        reference: &Reference,
        spec: &cri::ImageSpec,
        sandbox: &cri::PodSandboxConfig,
    ) -> anyhow::Result<String> {
        let logins = self.keyring.logins(&reference.to_string(), &job.pod, &self.pull_secrets(job).await).await;
        let anonymous = logins.is_empty().then_some(None);
        let mut faults = Vec::new();
        for auth in logins.into_iter().map(Some).chain(anonymous) {
            let request =
                cri::PullImageRequest { image: Some(spec.clone()), auth, sandbox_config: Some(sandbox.clone()) };
            let (progress, reports) = watch::channel(PullProgress::default());
            let pulling = match &self.extras {
                Some(extras) => extras.pull_with_progress(request, progress),
                None => self.images.pull_image(request),
            };
            tokio::select! {
                pulled = pulling => match pulled {
                    Ok(pulled) => return Ok(pulled.image_ref),
                    Err(status) => faults.push(status.message().to_owned()),
                },
                () = self.report_progress(job, container, &spec.user_specified_image, reports) => {}
            }
        }
        faults.dedup();
        Err(anyhow!("{}", faults.join("; ")))
    }

    async fn report_progress(&self, job: &Job, container: &str, name: &str, reports: watch::Receiver<PullProgress>) {
        let mut wait = FIRST_REPORT;
        loop {
            tokio::time::sleep(wait).await;
            wait = RAREST_REPORT.min(wait * 2);
            let PullProgress { done, total } = *reports.borrow();
            if total > 0 {
                let done = indicatif::HumanBytes(done);
                let total = indicatif::HumanBytes(total);
                let message = format!("Pulling image {name:?}: {done} of {total}");
                job.events.container(&job.pod, container, Kind::Normal, "Pulling", message);
            }
        }
    }

    async fn pull_secrets(&self, job: &Job) -> Vec<Arc<k8s_openapi::api::core::v1::Secret>> {
        let Ok(objects) = job.objects() else { return Vec::new() };
        let mut found = Vec::new();
        let mut missing = Vec::new();
        for name in job
            .pod
            .spec()
            .image_pull_secrets
            .iter()
            .flatten()
            .map(|of| of.name.as_str())
            .filter(|name| !name.is_empty())
        {
            match objects.secret(name).await {
                Ok(Some(secret)) => found.push(secret),
                Ok(None) | Err(_) => missing.push(name),
            }
        }
        if !missing.is_empty() {
            let names = missing.join(", ");
            let message = format!(
                "Unable to retrieve some image pull secrets ({names}); attempting to pull the image may not succeed."
            );
            job.events.pod(&job.pod, Kind::Warning, "FailedToRetrieveImagePullSecret", message);
        }
        found
    }
}
