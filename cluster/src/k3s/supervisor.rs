//! The requests that an agent makes of a k3s server.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use coracle_base::tls;
use http::{HeaderValue, Request, StatusCode};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;

use super::token::Secret;
use super::{Certificate, ServerConfig};
use crate::api::{Address, Credentials, Route, Servers};
use crate::identity::pair::Pair;

/// A server that is starting, or has many agents at once, asks them to come again.
const BUSY_RETRIES: u32 = 45;
const BUSY_WAIT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("{path}: the server answers {status}: {message}")]
pub struct Refusal {
    pub status: StatusCode,
    path: String,
    message: String,
}

/// Who asks for a certificate. The server ties a name to the first password that it is shown for it.
pub struct Applicant<'a> {
    pub name: &'a str,
    pub password: &'a str,
    pub addresses: &'a [IpAddr],
}

pub struct Supervisor {
    /// With the node's certificate first, if it has one, since that outlives the token. The server refuses it when
    /// the Node object is gone, and then the token alone is tried.
    routes: Vec<Route>,
}

impl Supervisor {
    pub fn new(
        server: &Address,
        servers: Servers,
        authority: &[u8],
        secret: &Secret,
        certificate: Option<Vec<u8>>,
    ) -> Result<Self> {
        let with_certificate = certificate.map(|pem| Credentials { certificate: Some(pem), ..secret.credentials() });
        let route = |credentials| Ok(Route::verified(server, authority, credentials)?.over_k3s(servers.clone()));
        Ok(Self {
            routes: with_certificate.into_iter().chain([secret.credentials()]).map(route).collect::<Result<_>>()?,
        })
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Bytes> {
        let mut routes = &self.routes[..];
        let mut retries = 0..BUSY_RETRIES;
        loop {
            let answer = routes[0].send_once(request.clone()).await?;
            match answer.status() {
                StatusCode::OK => return Ok(answer.into_body()),
                StatusCode::UNAUTHORIZED if routes.len() > 1 => routes = &routes[1..],
                StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE if retries.next().is_some() => {
                    tokio::time::sleep(BUSY_WAIT.mul_f64(0.5 + fastrand::f64())).await;
                }
                status => {
                    let said: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
                    let message = said["message"].as_str().unwrap_or("it gives no reason").to_owned();
                    return Err(Refusal { status, path: request.uri().to_string(), message }.into());
                }
            }
        }
    }

    async fn get(&self, name: &str) -> Result<Bytes> {
        self.send(Request::get(format!("/v1-k3s/{name}")).body(Vec::new())?).await
    }

    pub async fn config(&self) -> Result<ServerConfig> {
        let control = serde_json::from_slice(&self.get("config").await?);
        control.map_err(Into::into).and_then(|control| ServerConfig::read(&control)).context("the server's settings")
    }

    /// The authorities of clients and of servers, in PEM.
    pub async fn authorities(&self) -> Result<[Bytes; 2]> {
        let both = [self.get("client-ca.crt").await?, self.get("server-ca.crt").await?];
        both.iter().try_for_each(|pem| tls::certificates(pem).map(drop)).context("the server's authority")?;
        Ok(both)
    }

    pub async fn servers(&self) -> Result<BTreeSet<Address>> {
        let list: Value = serde_json::from_slice(&self.get("apiservers").await?).context("the list of servers")?;
        Ok(list.as_array().into_iter().flatten().filter_map(|address| address.as_str()?.parse().ok()).collect())
    }

    /// Has a new key signed. The server chooses what the certificate says.
    pub async fn certificate(&self, certificate: Certificate, applicant: &Applicant<'_>) -> Result<Pair> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut empty = CertificateParams::default();
        empty.distinguished_name = DistinguishedName::new();
        let mut request = Request::post(format!("/v1-k3s/{}.crt", certificate.name()));
        if matches!(certificate, Certificate::Serving | Certificate::Node) {
            let mut password = HeaderValue::try_from(applicant.password).context("the node password")?;
            password.set_sensitive(true);
            let addresses: Vec<_> = applicant.addresses.iter().map(ToString::to_string).collect();
            request = request.header("k3s-Node-Name", applicant.name).header("k3s-Node-Password", password);
            request = request.header("k3s-Node-IP", addresses.join(","));
        }
        let mut pem = self.send(request.body(empty.serialize_request(&key)?.der().to_vec())?).await?.to_vec();
        // An older server signs a key of its own, and sends that along.
        if PrivateKeyDer::from_pem_slice(&pem).is_err() {
            pem.push(b'\n');
            pem.extend(key.serialize_pem().bytes());
        }
        Pair::parse(pem).with_context(|| format!("the server's {}.crt", certificate.name()))
    }
}
