//! What k3s's agent does at its first start: verify the cluster, read its settings, and get four certificates.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use coracle_base::{state_file, tls};
use http::StatusCode;
use ring::rand::SystemRandom;
use serde_json::{Value, json};

use super::invitation::Pin;
use super::{Applicant, Cluster, Enrolment, Invitation, Membership, Progress, contact, node, reach};
use crate::api::{self, Address, Route, Servers};
use crate::k3s::supervisor::{self, Refusal, Supervisor};
use crate::k3s::token::Secret;
use crate::k3s::{Certificate, Files, ServerConfig, files, previous};

pub struct Credentials {
    files: Vec<(PathBuf, Vec<u8>)>,
    servers: BTreeSet<Address>,
}

impl Credentials {
    pub fn store(&self, folder: &Files) -> Result<()> {
        self.files.iter().try_for_each(|(path, bytes)| files::write(path, bytes))?;
        folder.save_servers(&self.servers)
    }
}

pub async fn enrol(
    invitation: &Invitation,
    secret: &Secret,
    applicant: &Applicant,
    progress: &dyn Progress,
) -> Result<Enrolment> {
    let server = &invitation.server;
    ensure!(applicant.node.konnectivity.is_none(), "a k3s cluster has a tunnel of its own: leave out --konnectivity");
    let pinned = discover(invitation).await?;
    let supervisor = Supervisor::new(server, Servers::new([server.clone()]), &pinned, secret, None)?;
    let config = supervisor.config().await.map_err(|cause| match status(&cause) {
        Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => anyhow!(
            "the server refuses the token, which is wrong or has expired. Copy it from the server's \
             /var/lib/rancher/k3s/server/node-token, or make one with `k3s token create`"
        ),
        _ => cause,
    })?;
    progress.step(&format!("Verified the k3s cluster at {server}."));
    let addresses = node::of_families(&applicant.addresses, &config.pod_ranges);
    for range in &config.pod_ranges {
        ensure!(
            addresses.iter().any(|ip| ip.is_ipv4() == range.addr().is_ipv4()),
            "the cluster's pods are in {range}, and the node has no address of that family: give one with --node-ip"
        );
    }
    let [of_clients, of_servers] = supervisor.authorities().await?;
    let servers = supervisor.servers().await?;
    progress.step("Read the cluster's settings. Asking for the node's certificates.");
    for flag in &config.unsupported {
        progress.warn(&format!("The server runs with {flag}, which has no effect on this node."));
    }

    let folder = super::files();
    let certificates = certificates(&supervisor, &folder, &applicant.node.name, &addresses).await?;
    let [.., controller] = &certificates;
    let as_controller = api::Credentials { certificate: Some(controller.clone()), ..<_>::default() };
    // It only serves a warning, and a server's API comes up after its supervisor.
    let nodes = contact::list(&route(server, &of_servers, as_controller)?, "/api/v1/nodes").await;
    match config.backend {
        Some(backend) => progress.step(&format!("Pods use the built-in network, with flannel's {backend} backend.")),
        None => progress.step("The cluster has no flannel, so pods use its own network add-on."),
    }
    reach::warn(server, applicant, config.backend, true, &nodes.ok().flatten().unwrap_or_default(), progress).await;

    let pins = pins_of(&of_servers)?.into_iter().map(|(pin, _)| pin).chain(invitation.pins.clone()).collect();
    let mut files = vec![
        (folder.token(), secret.to_token().into_bytes()),
        (folder.client_authority(), of_clients.into()),
        (folder.server_authority(), of_servers.into()),
    ];
    files.extend(Certificate::ALL.map(|certificate| folder.certificate(certificate)).into_iter().zip(certificates));
    let kubelet_config = kubelet_config(&config, &folder);
    let cluster = Cluster::K3s(config);
    let membership = Membership {
        server: server.clone(),
        pins,
        node: applicant.node.clone(),
        cluster,
        ran_alone: false,
        came_without_cni: applicant.cni_configuration.is_none(),
    };
    Ok(Enrolment { membership, kubelet_config, credentials: super::Credentials::K3s(Credentials { files, servers }) })
}

fn route(server: &Address, authority: &[u8], credentials: api::Credentials) -> Result<Route> {
    Ok(Route::verified(server, authority, credentials)?.over_k3s(Servers::new([server.clone()])))
}

fn status(cause: &anyhow::Error) -> Option<StatusCode> {
    cause.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

/// The authority that the token pins, in PEM.
async fn discover(invitation: &Invitation) -> Result<Vec<u8>> {
    let server = &invitation.server;
    let answer = contact::unverified(server, "/cacerts").await?;
    let status = answer.status();
    ensure!(status.is_success(), "{server} is no k3s server, or is not ready: it answers {status} for /cacerts");
    let candidates = pins_of(answer.body()).with_context(|| format!("{server} is no k3s server: its /cacerts"))?;
    let found = candidates.into_iter().find(|(pin, _)| invitation.pins.is_empty() || invitation.pins.contains(pin));
    let (_, pinned) = found.with_context(|| {
        format!(
            "the pin in the token does not match the certificate authority of {server}: either the token is another \
             cluster's, or this is not the cluster's server"
        )
    })?;
    contact::verified(&route(server, &pinned, <_>::default())?, server, "/cacerts").await?;
    Ok(pinned)
}

/// The hashes that k3s may give a bundle, each with what it vouches for: the file's, or of a chain its root's.
pub(super) fn pins_of(bundle: &[u8]) -> Result<Vec<(Pin, Vec<u8>)>> {
    let roots =
        tls::certificates(bundle)?.into_iter().map(|root| (Pin::of(&root), contact::to_pem(&root).into_bytes()));
    Ok([(Pin::of(bundle), bundle.to_vec())].into_iter().chain(roots).collect())
}

async fn certificates(
    supervisor: &Supervisor,
    folder: &Files,
    name: &str,
    addresses: &[IpAddr],
) -> Result<[Vec<u8>; 4]> {
    let kept = previous::read_password(&folder.password());
    let password = match kept.clone().or_else(previous::password) {
        Some(password) => password,
        None => {
            hex::encode::<[u8; 16]>(ring::rand::generate(&SystemRandom::new()).ok().context("no randomness")?.expose())
        }
    };
    files::write(&folder.password(), password.as_bytes())?;
    let applicant = supervisor::Applicant { name, password: &password, addresses };
    let mut all = <[Vec<u8>; 4]>::default();
    for (pem, certificate) in all.iter_mut().zip(Certificate::ALL) {
        *pem = match supervisor.certificate(certificate, &applicant).await {
            Ok(pair) => pair.pem,
            Err(cause) if certificate == Certificate::ALL[0] && status(&cause) == Some(StatusCode::FORBIDDEN) => {
                if kept.is_none() {
                    state_file::remove(&folder.password())?;
                }
                return Err(anyhow!(
                    "the name {name} is taken: the server has another node's password for it. Give another name \
                     with --node-name, or stop that node and run `kubectl delete node {name}`"
                ));
            }
            Err(cause) => {
                // A server that is starting or busy has not looked at the password.
                let is_busy =
                    matches!(status(&cause), Some(StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS));
                if is_busy && certificate == Certificate::ALL[0] && kept.is_none() {
                    state_file::remove(&folder.password())?;
                }
                return Err(cause.context("cannot get the node's certificates"));
            }
        };
    }
    Ok(all)
}

/// Where k3s's agent departs from the kubelet's defaults. DNS is left to flags, since it may change on the server.
fn kubelet_config(config: &ServerConfig, folder: &Files) -> Value {
    let for_service_lb = ["net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"];
    json!({
        "tlsCertFile": folder.certificate(Certificate::Serving),
        "tlsPrivateKeyFile": folder.certificate(Certificate::Serving),
        "staticPodPath": previous::MANIFESTS,
        "allowedUnsafeSysctls": if config.service_lb { &for_service_lb[..] } else { &[] },
        "evictionHard": {"imagefs.available": "5%", "nodefs.available": "5%"},
        "evictionMinimumReclaim": {"imagefs.available": "10%", "nodefs.available": "10%"},
        "serializeImagePulls": false,
        "failSwapOn": false,
    })
}
