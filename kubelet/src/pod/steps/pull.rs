//! Gets an image onto the node, as its pull policy says.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use coracle_base::rate_limit::RateLimit;
use coracle_cluster::events::Kind;
use coracle_images::Reference;
use coracle_proto::Code;
use coracle_proto::cri::{self, PullProgress};
use tokio::sync::{Semaphore, watch};

use super::{Failure, Job, Outcome, Reason, runtime};
use crate::config::Config;
use crate::credentials::{Keyring, Login, Verifier};
use crate::series::{RUNTIME_DURATION, RUNTIME_ERRORS, RUNTIME_OPERATIONS};
use crate::spec::PodExt;

/// A pull's first report of progress comes after this long, and each later one after twice the last wait.
const FIRST_REPORT: Duration = Duration::from_secs(5);
const LONGEST_REPORT_INTERVAL: Duration = Duration::from_secs(600);
/// For this long after a registry has failed, pods that have their image do not each wait for it in turn.
const OUTAGE: Duration = Duration::from_secs(5);

/// A pull that failed without the registry's word that the image is gone or forbidden.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unanswered(String);

#[derive(Clone, Copy, PartialEq)]
enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl PullPolicy {
    fn of(field: Option<&str>) -> Self {
        match field {
            Some("Always") => Self::Always,
            Some("Never") => Self::Never,
            _ => Self::IfNotPresent,
        }
    }
}

/// What all pulls of the node share.
pub struct Puller {
    images: Arc<dyn cri::ImageService>,
    extras: Option<Arc<dyn cri::Extras>>,
    timeout: Duration,
    keyring: Keyring,
    verifier: Verifier,
    permits: Semaphore,
    rate_limit: RateLimit,
    /// With no cluster, `Always` makes do with the stored image while its registry is away.
    is_alone: bool,
    /// When each registry last gave no answer.
    outages: Mutex<HashMap<String, Instant>>,
}

impl Puller {
    pub fn new(config: &Config, cri: &cri::Cri, keyring: Keyring, verifier: Verifier) -> Self {
        let unlimited = if config.serialize_image_pulls { 1 } else { Semaphore::MAX_PERMITS };
        let at_once = config.max_parallel_image_pulls.filter(|most| *most > 0).map_or(unlimited, |most| most as usize);
        let rate_limit = RateLimit::per_second(config.registry_pull_qps, config.registry_burst);
        Self {
            images: cri.images.clone(),
            extras: cri.extras.clone(),
            timeout: config.runtime_request_timeout,
            keyring,
            verifier,
            permits: Semaphore::new(at_once),
            rate_limit,
            is_alone: config.kubeconfig.is_none(),
            outages: Mutex::default(),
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
        let policy = PullPolicy::of(policy);
        let tagged = name.contains('@') || name.rsplit('/').next().is_some_and(|last| last.contains(':'));
        let spec = cri::ImageSpec {
            image: if tagged { name.to_owned() } else { format!("{name}:latest") },
            user_specified_image: name.to_owned(),
            ..Default::default()
        };
        let inspect = async || {
            self.inspect(&spec).await.map_err(|error| {
                fail("InspectFailed", Reason::ImageInspectError, format!("Failed to inspect image {name:?}: {error}"))
            })
        };
        let present = async || {
            let image = if policy == PullPolicy::Always { None } else { inspect().await? };
            let Some(image) = image else { return Ok(None) };
            if !self.may_use(job, &reference, &image).await {
                return Ok(None);
            }
            tell(Kind::Normal, "Pulled", format!("Container image {name:?} already present on machine"));
            Ok(Some(image))
        };
        if let Some(image) = present().await? {
            return Ok(image);
        }
        if policy == PullPolicy::Never {
            let message = format!("Container image {name:?} is not present with pull policy of Never");
            return Err(fail("ErrImageNeverPull", Reason::ErrImageNeverPull, message));
        }
        tell(Kind::Normal, "Pulling", format!("Pulling image {name:?}"));
        let queued = Instant::now();
        let _permit = self.permits.acquire().await;
        // Another pod may have pulled it meanwhile.
        if let Some(image) = present().await? {
            return Ok(image);
        }
        let stored = async || {
            let image = self.inspect(&spec).await.ok()?.filter(|_| self.is_alone)?;
            self.may_use(job, &reference, &image).await.then_some(())?;
            tell(Kind::Warning, "Pulled", format!("The registry is away, so the stored image {name:?} is used"));
            Some(image)
        };
        let outages = || self.outages.lock().unwrap_or_else(PoisonError::into_inner);
        let is_away = outages().get(&reference.registry).is_some_and(|since| since.elapsed() < OUTAGE);
        if is_away && let Some(image) = stored().await {
            return Ok(image);
        }
        self.rate_limit.wait().await;
        let began = Instant::now();
        let logins = self.keyring.logins(&reference, &job.pod, &self.pull_secrets(job).await).await;
        let logins = if logins.is_empty() { vec![Login::default()] } else { logins };
        let pull = async {
            self.verifier.begin_pull(&reference, &logins).await?;
            let pull = async {
                let (id, login) = self.pull(job, container, &logins, &spec, sandbox).await?;
                let image = self.inspect(&cri::ImageSpec { image: id, ..spec.clone() }).await?;
                anyhow::Ok((image.context("it was removed as soon as it had arrived")?, login))
            };
            let pulled = pull.await;
            let granted = pulled.as_ref().ok().map(|(image, login)| (image, *login));
            self.verifier.end_pull(&reference, &logins, granted).await;
            pulled.map(|(image, _)| image)
        };
        let image = pull.await;
        RUNTIME_OPERATIONS.count(&["pull_image"]);
        RUNTIME_DURATION.observe(&["pull_image"], began.elapsed());
        if let Err(error) = &image {
            RUNTIME_ERRORS.count(&["pull_image"]);
            if self.is_alone && error.is::<Unanswered>() {
                outages().insert(reference.registry.clone(), Instant::now());
                if let Some(image) = stored().await {
                    return Ok(image);
                }
            }
        }
        let image = image.map_err(|error| {
            tell(Kind::Warning, "Failed", format!("Failed to pull image {name:?}: {error:#}"));
            tell(Kind::Warning, "Failed", "Error: ErrImagePull".to_owned());
            Failure { reason: Reason::ErrImagePull, message: format!("{error:#}") }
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

    async fn inspect(&self, spec: &cri::ImageSpec) -> anyhow::Result<Option<cri::Image>> {
        let request = cri::ImageStatusRequest { image: Some(spec.clone()), verbose: false };
        Ok(runtime::call("image_status", self.timeout, self.images.image_status(request)).await?.image)
    }

    /// An image that another pod's login has pulled counts as absent for a pod that has no login for it.
    async fn may_use(&self, job: &Job, name: &Reference, image: &cri::Image) -> bool {
        self.verifier.is_open(name, image).await
            || self.verifier.has_known_login(&self.keyring, name, image, &job.pod, &self.pull_secrets(job).await).await
    }

    /// Tries each login in turn. There is no time limit: the runtime notices a link that has stalled.
    async fn pull<'a>(
        &self,
        job: &Job,
        container: &str,
        logins: &'a [Login],
        spec: &cri::ImageSpec,
        sandbox: &cri::PodSandboxConfig,
    ) -> anyhow::Result<(String, &'a Login)> {
        let mut faults = Vec::new();
        let mut is_refused = false;
        for login in logins {
            let auth = Some(login.auth.clone()).filter(|auth| *auth != cri::AuthConfig::default());
            let request =
                cri::PullImageRequest { image: Some(spec.clone()), auth, sandbox_config: Some(sandbox.clone()) };
            let (progress, reports) = watch::channel(PullProgress::default());
            let pulling = match &self.extras {
                Some(extras) => extras.pull_with_progress(request, progress),
                None => self.images.pull_image(request),
            };
            let pulled = tokio::select! {
                pulled = pulling => pulled,
                () = self.report_progress(job, container, &spec.user_specified_image, reports) => continue,
            };
            match pulled {
                Ok(pulled) => return Ok((pulled.image_ref, login)),
                // No other login makes the image smaller.
                Err(status) if status.code() == Code::ResourceExhausted && self.extras.is_some() => {
                    return Err(anyhow!("{}", status.message()));
                }
                Err(status) => {
                    is_refused |= matches!(status.code(), Code::NotFound | Code::PermissionDenied);
                    faults.push(status.message().to_owned());
                }
            }
        }
        faults.dedup();
        Err(if is_refused { anyhow!("{}", faults.join("; ")) } else { Unanswered(faults.join("; ")).into() })
    }

    async fn report_progress(&self, job: &Job, container: &str, name: &str, reports: watch::Receiver<PullProgress>) {
        let mut wait = FIRST_REPORT;
        loop {
            tokio::time::sleep(wait).await;
            wait = LONGEST_REPORT_INTERVAL.min(wait * 2);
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
