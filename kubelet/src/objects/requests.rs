//! Plain JSON requests to the API server, for objects of which the node reads a few fields.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coracle_cluster::api;
use futures::future::BoxFuture;
use http::Method;
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(15);
/// The Node authorizer learns of a new pod at the same moment as the node, so a first request can outrun it.
const PAUSES_WHEN_FORBIDDEN_MS: [u64; 6] = [5, 10, 25, 60, 150, 400];

/// The API server, or its absence on a standalone node.
#[derive(Clone)]
pub struct Server {
    pub(super) client: Option<api::Client>,
    local_claims: Arc<OnceLock<LocalClaims>>,
}

/// Gives the PersistentVolume behind the claim of a namespace and a name, or says why it cannot be used just now.
pub type LocalClaims = Box<dyn Fn(String, String) -> BoxFuture<'static, Result<Value>> + Send + Sync>;

/// The server's answer to a request that it understood and did not grant.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Refusal {
    code: u16,
    message: String,
}

/// The path of an object, as `path("api/v1", &["namespaces", namespace, "secrets", name])`.
pub fn path(group: &str, segments: &[&str]) -> String {
    let mut path = format!("/{group}");
    for segment in segments {
        path.push('/');
        path.extend(form_urlencoded::byte_serialize(segment.as_bytes()));
    }
    path
}

pub(super) fn found(answer: Result<Value>) -> Result<Option<Value>> {
    match answer {
        Err(error) if error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.code == 404) => Ok(None),
        answer => answer.map(Some),
    }
}

impl Server {
    pub(super) fn new(client: Option<api::Client>) -> Self {
        Self { client, local_claims: Arc::default() }
    }

    pub fn exists(&self) -> bool {
        self.client.is_some()
    }

    /// Says who answers for claims on a box with no cluster.
    pub fn serve_claims(&self, claims: LocalClaims) {
        let _ = self.local_claims.set(claims);
    }

    pub fn local_claims(&self) -> Option<&LocalClaims> {
        self.local_claims.get()
    }

    /// The object, or `None` if there is none of that name.
    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        found(self.send(Method::GET, path, "application/json", Vec::new()).await)
    }

    /// Gets `rest` from the first of these API versions that has it.
    pub async fn get_newest(&self, versions: &[&str], rest: &str) -> Result<Option<Value>> {
        for version in versions {
            if let Some(found) = self.get(&format!("/apis/{version}{rest}")).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.send(Method::POST, path, "application/json", object.to_string().into()).await
    }

    /// Deletes `rest` in the first of these API versions that has it, if any does.
    pub async fn delete_newest(&self, versions: &[&str], rest: &str) -> Result<()> {
        for version in versions {
            let path = format!("/apis/{version}{rest}");
            if found(self.send(Method::DELETE, &path, "application/json", Vec::new()).await)?.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, path, "application/merge-patch+json", patch.to_string().into()).await
    }

    async fn send(&self, method: Method, path: &str, content_type: &str, body: Vec<u8>) -> Result<Value> {
        let client = self.client.as_ref().context("this node has no API server")?;
        let mut pauses = PAUSES_WHEN_FORBIDDEN_MS.into_iter();
        loop {
            let request = http::Request::builder().method(&method).uri(path).header("content-type", content_type);
            let answer = Box::pin(client.request_text(request.body(body.clone())?));
            match tokio::time::timeout(TIMEOUT, answer).await {
                Ok(Ok(text)) => return serde_json::from_str(&text).context("read the API server's answer"),
                Ok(Err(kube::Error::Api(status))) => match pauses.next() {
                    Some(pause) if status.code == 403 => tokio::time::sleep(Duration::from_millis(pause)).await,
                    _ => return Err(Refusal { code: status.code, message: status.message }.into()),
                },
                Ok(Err(error)) => return Err(anyhow!("cannot reach the API server: {}", api::describe(&error))),
                Err(_) => return Err(anyhow!("the API server gave no answer in {TIMEOUT:?}")),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_stays_one_segment() {
        assert_eq!(super::path("api/v1", &["secrets", "a/b?c.d-e"]), "/api/v1/secrets/a%2Fb%3Fc.d-e");
    }
}
