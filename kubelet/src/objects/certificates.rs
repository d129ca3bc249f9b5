//! A pod's own certificates, which a signer issues through a PodCertificateRequest. Their keys are only ever in memory.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_cluster::identity::PodKey;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCertificateProjection};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::requests::{Server, found, path};
use super::trust_bundles::{API_VERSIONS, only_certificates};
use crate::spec::PodExt;

/// The waits for a signer within one attempt.
const PAUSES_MS: [u64; 4] = [100, 400, 1500, 3000];
/// A signer may leave only ten minutes between the renewal's start and the certificate's end.
const LONGEST_JITTER: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Certificate {
    /// Both in PEM.
    pub key: String,
    pub chain: String,
    /// When to ask again.
    pub renew_at: Instant,
    expires: Instant,
}

#[derive(Clone)]
struct Request {
    path: String,
    key: String,
    made: Instant,
}

#[derive(Clone, Default)]
struct Progress {
    issued: Option<Certificate>,
    open: Option<Request>,
    /// A signer's refusal is final.
    refusal: Option<String>,
}

/// By `VOLUME/INDEX` of the projected source.
#[derive(Default)]
pub(super) struct Certificates(Mutex<BTreeMap<String, Progress>>);

impl Certificates {
    /// A certificate that is not due for renewal, or else the last one until it expires.
    pub async fn get(
        &self,
        server: &Server,
        pod: &Pod,
        id: &str,
        source: &PodCertificateProjection,
    ) -> Result<Certificate> {
        let mut progress = self.0.lock().unwrap_or_else(PoisonError::into_inner).get(id).cloned().unwrap_or_default();
        let last = progress.issued.clone();
        if let Some(fresh) = last.clone().filter(|last| Instant::now() < last.renew_at) {
            return Ok(fresh);
        }
        let renewed = Box::pin(progress.renew(server, pod, id, source)).await;
        let usable = last.filter(|last| progress.refusal.is_none() && Instant::now() < last.expires);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(id.to_owned(), progress);
        match (renewed, usable) {
            (Err(error), Some(last)) => {
                tracing::warn!("pod {} keeps its old certificate: {error:#}", pod.title());
                Ok(Certificate { renew_at: Instant::now() + RETRY, ..last })
            }
            (renewed, _) => renewed,
        }
    }
}

impl Progress {
    async fn renew(
        &mut self,
        server: &Server,
        pod: &Pod,
        id: &str,
        source: &PodCertificateProjection,
    ) -> Result<Certificate> {
        if let Some(refusal) = &self.refusal {
            bail!("{refusal}");
        }
        let request = match self.open.clone() {
            Some(request) => request,
            None => self
                .open
                .insert(create(server, pod, id, source).await.context("create a PodCertificateRequest")?)
                .clone(),
        };
        let name = format!("{}/{}", pod.namespace(), request.path.rsplit('/').next().unwrap_or_default());
        for pause in PAUSES_MS {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            let Some(object) = server.get(&request.path).await? else {
                self.open = None;
                bail!("PodCertificateRequest {name} appears to have been deleted");
            };
            for condition in object["status"]["conditions"].as_array().into_iter().flatten() {
                let outcome = match condition["type"].as_str() {
                    Some("Issued") => {
                        self.open = None;
                        return Ok(self.issued.insert(issued(&object, request)?).clone());
                    }
                    Some("Denied") => "was denied",
                    Some("Failed") => "failed",
                    _ => continue,
                };
                let why = format!("reason={}, message={}", condition["reason"], condition["message"]);
                bail!("{}", self.refusal.insert(format!("PodCertificateRequest {name} {outcome}, {why}")));
            }
        }
        bail!("credential bundle is not issued yet")
    }
}

/// The times count from the request's creation, so the node's own clock may be wrong.
fn issued(object: &Value, request: Request) -> Result<Certificate> {
    let time = |text: &Value| text.as_str().unwrap_or_default().parse::<Timestamp>();
    let created = time(&object["metadata"]["creationTimestamp"])?;
    let after = |field: &str| -> Result<Duration> {
        Ok(time(&object["status"][field])?.duration_since(created).try_into().unwrap_or_default())
    };
    let fresh_for = after("beginRefreshAt")?.max(RETRY);
    Ok(Certificate {
        chain: only_certificates(object["status"]["certificateChain"].as_str().unwrap_or_default())?.concat(),
        // A little is added so that a node's pods do not ask together.
        renew_at: request.made + fresh_for + (fresh_for / 100).min(LONGEST_JITTER).mul_f64(fastrand::f64()),
        expires: request.made + after("notAfter")?,
        key: request.key,
    })
}

async fn uid_of(server: &Server, segments: &[&str]) -> Result<Value> {
    let object = server.get(&path("api/v1", segments)).await?;
    Ok(object.with_context(|| format!("{} does not exist", segments.join("/")))?["metadata"]["uid"].clone())
}

async fn create(server: &Server, pod: &Pod, id: &str, source: &PodCertificateProjection) -> Result<Request> {
    let account = pod.spec().service_account_name.as_deref().unwrap_or("default");
    let node = pod.spec().node_name.as_deref().unwrap_or_default();
    let account_uid = uid_of(server, &["namespaces", pod.namespace(), "serviceaccounts", account]).await?;
    let node_uid = uid_of(server, &["nodes", node]).await?;
    let key = PodKey::generate(&source.key_type).await?;
    for version in API_VERSIONS {
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()});
        let mut object = json!({"metadata": {"generateName": "req-", "ownerReferences": [owner]}, "spec": {
            "signerName": source.signer_name,
            "podName": pod.name(),
            "podUID": pod.uid(),
            "serviceAccountName": account,
            "serviceAccountUID": account_uid,
            "nodeName": node,
            "nodeUID": node_uid,
            "maxExpirationSeconds": source.max_expiration_seconds,
            "unverifiedUserAnnotations": pod.newer_field(id),
        }});
        // Servers take a signing request from 1.36 on, and before that only a proof, which not every key can give.
        let proof = key.public_key_and_proof(pod.uid());
        if version == API_VERSIONS[0] || version == API_VERSIONS[1] && proof.is_err() {
            object["spec"]["stubPKCS10Request"] = BASE64_STANDARD.encode(&key.stub_request).into();
        } else {
            let (public_key, proof) = proof?;
            object["spec"]["pkixPublicKey"] = BASE64_STANDARD.encode(public_key).into();
            object["spec"]["proofOfPossession"] = BASE64_STANDARD.encode(proof).into();
        }
        let all = path(&format!("apis/{version}"), &["namespaces", pod.namespace(), "podcertificaterequests"]);
        if let Some(created) = found(server.create(&all, &object).await)? {
            let name = created["metadata"]["name"].as_str().context("the API server gave it no name")?;
            return Ok(Request { path: format!("{all}/{name}"), key: key.pem, made: Instant::now() });
        }
    }
    bail!("the API server has no PodCertificateRequests")
}
