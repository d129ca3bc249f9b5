//! Pulling: each mirror in turn, then the registry.

use std::sync::Arc;

use url::Url;

use super::ingest::IngestOptions;
use super::metadata::Metadata;
use super::progress::Report;
use crate::digest::Digest;
use crate::error::{Error, Result, blocking};
use crate::reference::Reference;
use crate::registry::{Endpoint, Login, Repository, Settings};
use crate::store::{Image, Store};

/// An endpoint that did not give the image.
struct Failure {
    api: Url,
    repository: String,
    error: Error,
}

impl Failure {
    fn place(&self) -> String {
        format!("{}/{}", self.api, self.repository)
    }

    /// A loopback registry that has answered over HTTP does not speak TLS. A TLS port gives status 400, or nothing.
    fn rules_out(&self, next: &Endpoint) -> bool {
        let has_answered = !matches!(
            self.error,
            Error::Unavailable { retry_after: None, .. } | Error::UnexpectedStatus { status: 400, .. }
        );
        has_answered
            && next.mirror_of.is_none()
            && (self.api.scheme(), next.api.scheme()) == ("http", "https")
            && (self.api.authority(), self.api.path()) == (next.api.authority(), next.api.path())
            && self.repository == next.repository
    }
}

impl Store {
    /// Asks what `name` stands for now, and fetches what the store lacks of it. If the call fails or is dropped,
    /// a later one goes on where it stopped.
    pub async fn pull(&self, name: &Reference, login: &Login, report: &Report) -> Result<Arc<Image>> {
        self.pull_as(false, name, login, report).await
    }

    /// Like [`Store::pull`], on behalf of the operator: the image is marked as preloaded.
    pub async fn preload(&self, name: &Reference, login: &Login, report: &Report) -> Result<Arc<Image>> {
        self.pull_as(true, name, login, report).await
    }

    async fn pull_as(&self, preloaded: bool, name: &Reference, login: &Login, report: &Report) -> Result<Arc<Image>> {
        let mut failures: Vec<Failure> = Vec::new();
        for endpoint in self.endpoints(name, login).await? {
            if failures.iter().any(|failure| failure.rules_out(&endpoint)) {
                continue;
            }
            let api = endpoint.api.clone();
            let repository = endpoint.repository.clone();
            let pull = async {
                let repository = Repository::new(endpoint);
                let (digest, metadata) = self.look_up(&repository, name).await?;
                let mut names = vec![name.key(), format!("{}@{digest}", name.name())];
                names.dedup();
                self.ingest(&repository, metadata, IngestOptions { names, pin: false, preloaded, report }).await
            };
            match pull.await {
                Ok(image) => {
                    for failure in failures {
                        let place = failure.place();
                        let instead = api.authority();
                        tracing::info!(image = %name, %place, error = %failure.error, %instead, "pulled from another endpoint");
                    }
                    return Ok(image);
                }
                Err(error @ Error::NoSpace { .. }) => {
                    return Err(error.about(format!("failed to pull image \"{name}\"")));
                }
                Err(error) => failures.push(Failure { api, repository, error }),
            }
        }
        let last = failures.pop().ok_or_else(|| Error::NotFound(name.to_string()))?;
        let earlier: String =
            failures.iter().map(|failure| format!("{}: {}; ", failure.place(), failure.error)).collect();
        let place = last.place();
        Err(last.error.about(format!("failed to pull image \"{name}\": {earlier}{place}")))
    }

    /// Whether the registry of `name` itself, and no mirror, takes the login.
    pub async fn check_login(&self, name: &Reference, login: &Login) -> Result<()> {
        let mut fault = None;
        for endpoint in self.endpoints(name, login).await?.into_iter().filter(|it| it.mirror_of.is_none()) {
            match Repository::new(Endpoint::for_login(endpoint)).sign_in().await {
                Err(error) if !matches!(error.root(), Error::Denied(_)) => fault = Some(error),
                answered => return answered,
            }
        }
        Err(fault.unwrap_or_else(|| Error::NotFound(name.registry.clone())))
    }

    pub(super) async fn endpoints(&self, name: &Reference, login: &Login) -> Result<Vec<Endpoint>> {
        let file = self.options().registries_file.clone();
        let name = name.clone();
        let login = login.clone();
        blocking(move || Settings::load(&file)?.endpoints(&name, &login).map_err(|error| error.about(file.display())))
            .await
    }

    /// What `name` stands for. No manifest that the store has is downloaded, since registries count each against a quota.
    async fn look_up(&self, repository: &Repository, name: &Reference) -> Result<(Digest, Metadata)> {
        let store = self.clone();
        let key = name.key();
        if blocking(move || Ok(store.resolve(&key).is_some())).await?
            && let Some(stated) = repository.stated_digest(name.version()).await?
            && name.digest.as_ref().is_none_or(|asked| *asked == stated)
            && let Some(metadata) = self.stored_metadata(name, &stated).await
        {
            return Ok((stated, metadata));
        }
        let document = repository.manifest(name.version()).await?;
        let digest = match &name.digest {
            Some(asked) => asked.verify(&document).map(|()| asked.clone()).map_err(|error| error.about("manifest"))?,
            None => Digest::of(&document),
        };
        let metadata = match self.stored_metadata(name, &digest).await {
            Some(metadata) => metadata,
            None => Metadata::read(repository, digest.clone(), document).await?,
        };
        Ok((digest, metadata))
    }

    /// Only an image of the same repository counts. A digest is no secret, so any registry could state a private one.
    async fn stored_metadata(&self, name: &Reference, digest: &Digest) -> Option<Metadata> {
        let store = self.clone();
        let by_digest = format!("{}@{digest}", name.name());
        let read = move || store.resolve(&by_digest).map(|image| Metadata::stored(&store, &image)).transpose();
        let metadata = blocking(read).await.ok()??;
        (!metadata.manifests.is_empty()).then_some(metadata)
    }
}
