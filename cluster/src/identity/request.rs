//! Has the cluster sign a new key, through a CertificateSigningRequest.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures::StreamExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::json;
use tracing::info;

use super::pair::Pair;
use crate::api::{self, Backoff, Client, Event};

/// A failed or denied request is not made again sooner than this.
pub const RETRY_AFTER: Duration = Duration::from_secs(30);
const PATH: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

pub enum Purpose<'a> {
    Client,
    /// With the names and addresses to serve.
    Serving(&'a BTreeSet<String>),
}

/// Returns once the request is approved and signed. It outwaits a server that is away, but not one that refuses.
pub async fn request(client: &Client, node: &str, purpose: Purpose<'_>) -> Result<Pair> {
    let (signer, usage, names) = match purpose {
        Purpose::Client => ("kubernetes.io/kube-apiserver-client-kubelet", "client auth", Vec::new()),
        Purpose::Serving(names) => ("kubernetes.io/kubelet-serving", "server auth", names.iter().cloned().collect()),
    };
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    let request = STANDARD.encode(params.serialize_request(&key)?.pem()?);
    let object = json!({
        "apiVersion": "certificates.k8s.io/v1",
        "kind": "CertificateSigningRequest",
        "metadata": {"generateName": "csr-"},
        "spec": {"request": request, "signerName": signer, "usages": ["digital signature", usage]},
    });
    let mut backoff = Backoff::default();
    let created = loop {
        match api::post::<serde_json::Value>(client, api::Purpose::Ordinary, PATH, &object).await {
            Ok(created) => break created,
            Err(error) if matches!(api::status(&error), None | Some(429 | 500..)) => backoff.wait().await,
            Err(error) => bail!("the API server refuses the request: {}", api::describe(&error)),
        }
    };
    let name = created["metadata"]["name"].as_str().context("the API server gave the request no name")?;
    info!("waiting for certificate request {name} ({signer}) to be approved");
    let chain = signed(client, name).await.with_context(|| format!("request {name}"))?;
    Pair::parse([chain, key.serialize_pem().into_bytes()].concat())
        .with_context(|| format!("the answer to request {name}"))
}

async fn signed(client: &Client, name: &str) -> Result<Vec<u8>> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("certificates.k8s.io", "v1", "CertificateSigningRequest"));
    let mut events =
        api::watch(kube::Api::<DynamicObject>::all_with(client.clone(), &kind), &format!("metadata.name={name}"));
    let mut listed = false;
    while let Some(event) = events.next().await {
        match event {
            Event::Init => listed = false,
            Event::InitDone if listed => {}
            Event::InitDone | Event::Delete(_) => break,
            Event::Apply(request) | Event::InitApply(request) => {
                listed = true;
                let status = &request.data["status"];
                let mut conditions = status["conditions"].as_array().into_iter().flatten();
                if let Some(end) =
                    conditions.find(|condition| condition["type"] == "Denied" || condition["type"] == "Failed")
                {
                    bail!("{}: {}", end["type"], end["message"]);
                }
                if let Some(chain) = status["certificate"].as_str() {
                    return Ok([STANDARD.decode(chain)?, vec![b'\n']].concat());
                }
            }
        }
    }
    bail!("it was deleted")
}
