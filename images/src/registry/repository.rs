//! One repository at one registry or mirror, and wherever that redirects to.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::{StreamExt, TryStreamExt};
use http::header::{ACCEPT, RANGE};
use http::{Method, StatusCode};
use reqwest::{Client, Response};
use url::{Origin, Url};

use super::challenge::{self, Authorization};
use super::settings::{Endpoint, Tls};
use super::{answer, client};
use crate::digest::Digest;
use crate::error::{Error, Result, blocking};
use crate::limits;
use crate::manifest::{Descriptor, OCI_INDEX, OCI_MANIFEST};
use crate::source::{Backoff, Body, Source};

const DOCKER_TYPES: &str =
    "application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Repository {
    endpoint: Endpoint,
    clients: Mutex<HashMap<Tls, Client>>,
    /// The answer to each server's latest challenge, which no other server is sent.
    authorizations: Mutex<HashMap<Origin, Authorization>>,
}

impl Repository {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, clients: Mutex::default(), authorizations: Mutex::default() }
    }

    /// The manifest or index of a tag or digest. A host that does not answer at all is given up at once, so that
    /// the next mirror gets its turn.
    pub async fn manifest(&self, version: &str) -> Result<Vec<u8>> {
        let mut backoff = Backoff::default();
        loop {
            let fault = match self.request(Method::GET, &format!("manifests/{version}"), 0).await {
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

    /// The digest of that manifest, without its download. `None` if only a download will tell, or tell why not.
    pub async fn stated_digest(&self, version: &str) -> Result<Option<Digest>> {
        match self.request(Method::HEAD, &format!("manifests/{version}"), 0).await {
            Ok(response) => Ok(response
                .headers()
                .get("docker-content-digest")
                .and_then(|value| Digest::parse(value.to_str().ok()?))),
            Err(error) if matches!(error.root(), Error::Unavailable { retry_after: None, .. }) => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Asks for the root of the API, as `docker login` does.
    pub async fn sign_in(&self) -> Result<()> {
        let url = Url::parse(&format!("{}/", self.endpoint.api)).map_err(|error| Error::Invalid(error.to_string()))?;
        self.follow(Method::GET, url, 0).await.map(drop)
    }

    async fn request(&self, method: Method, path: &str, offset: u64) -> Result<Response> {
        let Endpoint { api, repository, mirror_of, .. } = &self.endpoint;
        let query = mirror_of.as_ref().map(|registry| format!("?ns={registry}")).unwrap_or_default();
        let url = Url::parse(&format!("{api}/{repository}/{path}{query}"));
        self.follow(method, url.map_err(|error| Error::Invalid(error.to_string()))?, offset).await
    }

    async fn follow(&self, method: Method, mut url: Url, offset: u64) -> Result<Response> {
        for _ in 0..=limits::REDIRECTS {
            let response = self.ask_one_server(&method, &url, offset).await?;
            match answer::redirect_target(&response)? {
                Some(target) => url = target,
                None => return answer::success(response).await,
            }
        }
        Err(answer::too_many_redirects())
    }

    /// Logs in when the server asks, which it does again when a token has expired.
    async fn ask_one_server(&self, method: &Method, url: &Url, offset: u64) -> Result<Response> {
        let http = self.client(self.endpoint.tls_for(url)).await?;
        let send = |authorization: Option<Authorization>| {
            let mut request = http.request(method.clone(), url.clone());
            request = request.header(ACCEPT, format!("{OCI_INDEX}, {OCI_MANIFEST}, {DOCKER_TYPES}, */*"));
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            if let Some(authorization) = authorization {
                request = authorization.add_to(request);
            }
            answer::send(request)
        };
        let known = locked(&self.authorizations).get(&url.origin()).cloned();
        let response = send(known).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        let login = self.endpoint.login_for(url)?;
        let Some(authorization) =
            challenge::answer_challenge(&http, &login, self.repository_in(url), &response).await?
        else {
            return Ok(response);
        };
        locked(&self.authorizations).insert(url.origin(), authorization.clone());
        send(Some(authorization)).await
    }

    /// A second registry may know the repository by another name.
    fn repository_in<'a>(&'a self, url: &'a Url) -> &'a str {
        let path = url.path().strip_prefix("/v2/").filter(|_| url.origin() != self.endpoint.api.origin());
        path.and_then(|path| path.rsplitn(3, '/').nth(2)).unwrap_or(&self.endpoint.repository)
    }

    async fn client(&self, tls: Tls) -> Result<Client> {
        if let Some(client) = locked(&self.clients).get(&tls) {
            return Ok(client.clone());
        }
        let settings = tls.clone();
        let client = blocking(move || client::open(&settings)).await?;
        Ok(locked(&self.clients).entry(tls).or_insert(client).clone())
    }
}

fn locked<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

#[async_trait::async_trait]
impl Source for Repository {
    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.manifest(descriptor.digest.as_str()).await
    }

    async fn blob(&self, blob: &Descriptor, offset: u64) -> Result<Body> {
        let response = self.request(Method::GET, &format!("blobs/{}", blob.digest), offset).await?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok(Body { start, chunks: response.bytes_stream().map_err(answer::connection_error).boxed() })
    }
}
