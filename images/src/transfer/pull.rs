//! Pulling: each mirror in turn, then the registry.

use std::sync::Arc;

use super::Report;
use super::ingest::{Intake, Outline};
use crate::digest::Digest;
use crate::error::{Error, Result, blocking};
use crate::reference::Reference;
use crate::registry::{Endpoint, Login, Repository, Settings};
use crate::store::{Image, Store};

impl Store {
    /// Asks what `name` stands for now, and fetches what the store lacks of it. If the call fails or is dropped,
    /// a later one goes on where it stopped.
    pub async fn pull(&self, name: &Reference, login: &Login, report: &Report) -> Result<Arc<Image>> {
        let mut faults: Vec<(String, Error)> = Vec::new();
        for endpoint in self.endpoints(name, login).await? {
            let host = endpoint.api.authority().to_owned();
            let place = format!("{}/{}", endpoint.api, endpoint.repository);
            // A loopback registry that has answered over HTTP does not speak TLS.
            if endpoint.mirror_of.is_none()
                && endpoint.api.scheme() == "https"
                && faults
                    .iter()
                    .any(|(earlier, fault)| *earlier == place.replacen("https", "http", 1) && has_answered(fault))
            {
                continue;
            }
            match self.pull_from(endpoint, name, report).await {
                Ok(image) => {
                    for (place, error) in faults {
                        tracing::info!(image = %name, %place, %error, instead = %host, "pulled from another endpoint");
                    }
                    return Ok(image);
                }
                Err(error) => faults.push((place, error)),
            }
        }
        let (place, last) = faults.pop().ok_or_else(|| Error::NotFound(name.to_string()))?;
        let earlier: String = faults.iter().map(|(place, error)| format!("{place}: {error}; ")).collect();
        Err(last.about(format!("failed to pull image \"{name}\": {earlier}{place}")))
    }

    pub(super) async fn endpoints(&self, name: &Reference, login: &Login) -> Result<Vec<Endpoint>> {
        let file = self.options().registries_file.clone();
        let name = name.clone();
        let login = login.clone();
        blocking(move || Settings::load(&file)?.endpoints(&name, &login).map_err(|error| error.about(file.display())))
            .await
    }

    async fn pull_from(&self, endpoint: Endpoint, name: &Reference, report: &Report) -> Result<Arc<Image>> {
        let repository = Repository::open(endpoint).await?;
        let document = repository.manifest(name.version()).await?;
        let digest = match name.digest.as_deref().and_then(Digest::parse) {
            Some(asked) => asked.verify(&document).map(|()| asked).map_err(|error| error.about("manifest"))?,
            None => Digest::of(&document),
        };
        let mut names = vec![name.key(), format!("{}@{digest}", name.name())];
        names.dedup();
        let outline = match self.known_outline(&digest).await {
            Some(outline) => outline,
            None => Outline::read(&repository, digest, document).await?,
        };
        self.ingest(&repository, outline, Intake { names, pin: false, report }).await
    }

    /// Saves asking for documents that the store has, since registries count requests for manifests.
    async fn known_outline(&self, digest: &Digest) -> Option<Outline> {
        let named = |image: &Arc<Image>| image.content.manifests.first().is_some_and(|top| top.digest == *digest);
        let store = self.clone();
        let image = self.list().into_iter().find(named)?;
        blocking(move || store.outline(&image)).await.ok()
    }

    /// The documents that a stored image came with. It has no layers if it came without a manifest.
    pub(super) fn outline(&self, image: &Image) -> Result<Outline> {
        let manifests = image.content.manifests.clone();
        let documents = manifests.iter().map(|entry| Ok((entry.digest.clone(), self.document(&entry.digest)?)));
        let documents = documents.collect::<Result<Vec<_>>>()?;
        let manifest = documents.last().map(|(_, data)| crate::manifest::Manifest::parse(data)).transpose()?;
        let layers = manifest.map(|manifest| manifest.layers).unwrap_or_default();
        Ok(Outline { manifests, documents, config: self.configuration(image)?, layers })
    }
}

/// A TLS port answers plain HTTP with status 400, or not at all.
fn has_answered(fault: &Error) -> bool {
    !matches!(fault, Error::Unavailable { retry_after: None, .. })
        && !matches!(fault, Error::Invalid(why) if why.contains("400 Bad Request"))
}
