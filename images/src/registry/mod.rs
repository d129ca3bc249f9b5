//! One repository at one registry or mirror.
//!
//! oci-client streams the layers. Manifests and tokens are fetched here, because it reads them with no bound on
//! their size, drops `Retry-After` and knows no identity tokens.

mod answer;
mod clients;
mod login;
mod settings;

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use http::StatusCode;
use http::header::{ACCEPT, RANGE};
use oci_client::client::BlobResponse;
use oci_client::secrets::RegistryAuth;
use tokio::sync::Mutex;

use crate::error::{Error, Result, blocking};
use crate::manifest::{Descriptor, OCI_INDEX, OCI_MANIFEST};
use crate::transfer::{Backoff, Body, Source};
pub use login::Login;
pub use settings::{Endpoint, Settings, check_registries};

const DOCKER_TYPES: &str =
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Repository {
    endpoint: Arc<Endpoint>,
    clients: clients::Clients,
    session: Mutex<Session>,
}

struct Session {
    auth: RegistryAuth,
    /// It keeps the first credentials that it is given, so it is replaced with them.
    oci: Option<oci_client::Client>,
}

impl Repository {
    pub async fn open(endpoint: Endpoint) -> Result<Self> {
        let session = Mutex::new(Session { auth: RegistryAuth::Anonymous, oci: None });
        blocking(move || Ok(Self { clients: clients::open(&endpoint)?, endpoint: Arc::new(endpoint), session })).await
    }

    /// The manifest or index of a tag or digest. A host that does not answer at all is given up at once, so that
    /// the next mirror gets its turn.
    pub async fn manifest(&self, version: &str) -> Result<Vec<u8>> {
        let mut backoff = Backoff::default();
        loop {
            let fault = match self.get(&format!("manifests/{version}"), None).await {
                Ok(response) => match answer::document(response).await {
                    Ok(document) => return Ok(document),
                    Err(error) => error,
                },
                Err(error) if matches!(error.root(), Error::Unavailable { retry_after: Some(_), .. }) => error,
                Err(error) => return Err(error),
            };
            backoff.wait(fault).await?;
        }
    }

    /// Logs in when the registry asks, which it does again when a token has expired.
    async fn get(&self, path: &str, offset: Option<u64>) -> Result<reqwest::Response> {
        let Endpoint { api, repository, mirror_of, .. } = &*self.endpoint;
        let query = mirror_of.as_ref().map(|registry| format!("?ns={registry}")).unwrap_or_default();
        let send = |auth: RegistryAuth| {
            let request = self.clients.http.get(format!("{api}/{repository}/{path}{query}"));
            let request = request.header(ACCEPT, format!("{OCI_INDEX}, {OCI_MANIFEST}, {DOCKER_TYPES}, */*"));
            let request =
                offset.iter().fold(request, |request, offset| request.header(RANGE, format!("bytes={offset}-")));
            answer::send(match auth {
                RegistryAuth::Anonymous => request,
                RegistryAuth::Basic(user, password) => request.basic_auth(user, Some(password)),
                RegistryAuth::Bearer(token) => request.bearer_auth(token),
            })
        };
        let auth = self.session.lock().await.auth.clone();
        let mut response = send(auth).await?;
        // A challenge from where a redirect led is not the registry's, and gets no login.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().host() == api.host()
            && let Some(auth) = login::meet(&self.clients.http, &self.endpoint, response.headers()).await?
        {
            *self.session.lock().await = Session { auth: auth.clone(), oci: None };
            response = send(auth).await?;
        }
        answer::success(response).await
    }

    async fn stream_layer(&self, blob: &Descriptor, offset: u64) -> Result<Body> {
        let Endpoint { api, repository, mirror_of, .. } = &*self.endpoint;
        let registry = mirror_of.as_deref().unwrap_or(api.authority());
        let mut image =
            oci_client::Reference::with_digest(registry.into(), repository.clone(), blob.digest.to_string());
        if mirror_of.is_some() {
            image.set_mirror_registry(api.authority().into());
        }
        let client = {
            let mut session = self.session.lock().await;
            if let Some(client) = &session.oci {
                client.clone()
            } else {
                let endpoint = self.endpoint.clone();
                let client = blocking(move || clients::oci_client(&endpoint)).await?;
                // Given anonymous credentials, it would ask for a challenge before each request.
                if session.auth != RegistryAuth::Anonymous {
                    client.store_auth_if_needed(image.resolve_registry(), &session.auth).await;
                }
                session.oci.insert(client).clone()
            }
        };
        let (start, body) = match client.pull_blob_stream_partial(&image, blob.digest.as_str(), offset, None).await? {
            BlobResponse::Full(body) => (0, body),
            BlobResponse::Partial(body) => (offset, body),
        };
        Ok(Body { start, chunks: body.stream.map_err(|error| Error::unavailable(&error)).boxed() })
    }
}

#[async_trait::async_trait]
impl Source for Repository {
    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.manifest(descriptor.digest.as_str()).await
    }

    async fn blob(&self, blob: &Descriptor, offset: u64) -> Result<Body> {
        if self.clients.suits_oci_client && blob.media_type.contains(".tar") {
            match self.stream_layer(blob, offset).await {
                Err(Error::Denied(_)) => {}
                other => return other,
            }
        }
        let response = self.get(&format!("blobs/{}", blob.digest), Some(offset).filter(|offset| *offset > 0)).await?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok(Body { start, chunks: response.bytes_stream().map_err(answer::broken).boxed() })
    }
}
