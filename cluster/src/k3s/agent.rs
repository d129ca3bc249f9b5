//! Signs in to a k3s cluster three times, and keeps the certificates and the server's settings fresh.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_base::task;
use coracle_base::tls::{self, Role};
use rustls::pki_types::UnixTime;
use tokio::sync::watch;
use tracing::{debug, info, warn};

use super::supervisor::{Applicant, Refusal, Supervisor};
use super::tunnels::ServerList;
use super::{Certificate, Files, ServerConfig, files, previous, token};
use crate::api::{Address, Backoff, Client, Connections, Login, Route};
use crate::identity::pair::Pair;
use crate::identity::request::RETRY_AFTER;
use crate::series;
use crate::tunnel::Destinations;

/// A server that has gone is given this long to come back before it is asked for its settings.
const SETTLE: Duration = Duration::from_secs(5);

pub struct Agent {
    files: Files,
    node_name: String,
    list: Arc<ServerList>,
    node: Arc<Connections>,
    proxy: Arc<Connections>,
    controller: Arc<Connections>,
    /// Changes whenever the authorities have been read from a server.
    refreshed: watch::Sender<()>,
}

impl Agent {
    /// It waits for no server. `node` is the transport of the kubelet's own requests.
    pub async fn new(files: Files, server: Address, node_name: String, node: Arc<Connections>) -> Arc<Self> {
        let agent = Self {
            list: ServerList::new(files.clone(), server),
            files,
            node_name,
            node,
            proxy: Connections::new(0, 0),
            controller: Connections::new(0, 0),
            refreshed: watch::Sender::default(),
        };
        for certificate in Certificate::ALL {
            agent.sign_in(certificate).await;
        }
        Arc::new(agent)
    }

    pub fn node_client(&self) -> Client {
        self.node.client()
    }

    pub fn proxy_client(&self) -> Client {
        self.proxy.client()
    }

    pub fn controller_client(&self) -> Client {
        self.controller.client()
    }

    /// `addresses` are the node's. `on_config` gets the server's settings each time that they are read.
    pub fn start(
        self: &Arc<Self>,
        addresses: &watch::Receiver<Vec<IpAddr>>,
        destinations: Destinations,
        on_config: Box<dyn Fn(ServerConfig) + Send>,
    ) {
        for certificate in Certificate::ALL {
            task::spawn(self.clone().keep(certificate, addresses.clone()));
        }
        task::spawn(self.clone().keep_settings(on_config));
        task::spawn(self.list.clone().follow(self.controller_client()));
        task::spawn(self.list.clone().keep_tunnels(self.route(Certificate::Node), destinations));
    }

    fn route(&self, certificate: Certificate) -> Route {
        let login =
            Login { kubeconfig: self.files.kubeconfig(), certificate: Some(self.files.certificate(certificate)) };
        Route::from(login).over_k3s(self.list.servers())
    }

    async fn sign_in(&self, certificate: Certificate) {
        let connections = match certificate {
            Certificate::Serving => return,
            Certificate::Node => &self.node,
            Certificate::Proxy => &self.proxy,
            Certificate::Controller => &self.controller,
        };
        connections.sign_in(self.route(certificate)).await;
    }

    fn stored(&self, certificate: Certificate) -> Option<Pair> {
        Pair::parse(std::fs::read(self.files.certificate(certificate)).ok()?).ok()
    }

    fn supervisor(&self) -> Result<Supervisor> {
        let (_, secret) = token::parse(String::from_utf8(files::read(&self.files.token())?)?.trim())?;
        let authority = files::read(&self.files.server_authority())?;
        let certificate = self.stored(Certificate::Node).filter(|pair| !pair.expired()).map(|pair| pair.pem);
        Supervisor::new(&self.list.joined_at, self.list.servers(), &authority, &secret, certificate)
    }

    /// A server takes new settings and authorities only by a restart, which ends its tunnel.
    async fn keep_settings(self: Arc<Self>, on_config: Box<dyn Fn(ServerConfig) + Send>) {
        let mut backoff = Backoff::default();
        loop {
            match Box::pin(self.refresh()).await {
                Ok(config) => on_config(config),
                // The tunnels and the transport report a server that is away.
                Err(cause) => {
                    debug!("cannot read the k3s server's settings: {cause:#}");
                    backoff.wait().await;
                    tokio::time::sleep(if cause.is::<Refusal>() { RETRY_AFTER } else { SETTLE }).await;
                    continue;
                }
            }
            self.list.tunnel_ended.notified().await;
            tokio::time::sleep(SETTLE).await;
        }
    }

    async fn refresh(&self) -> Result<ServerConfig> {
        let supervisor = self.supervisor()?;
        let config = supervisor.config().await?;
        let [of_clients, of_servers] = supervisor.authorities().await?;
        store(self.files.client_authority(), of_clients.into()).await?;
        store(self.files.server_authority(), of_servers.into()).await?;
        self.refreshed.send_replace(());
        self.list.update(supervisor.servers().await?).await;
        Ok(config)
    }

    async fn keep(self: Arc<Self>, certificate: Certificate, mut addresses: watch::Receiver<Vec<IpAddr>>) {
        // What the last new certificate was asked for. The server may have left some out.
        let mut asked = None;
        loop {
            if let Some(pair) = self.stored(certificate) {
                match certificate {
                    Certificate::Node => series::CLIENT_EXPIRY.set(&[], pair.not_after as f64),
                    Certificate::Serving => series::SERVER_EXPIRY.set(&[], pair.not_after as f64),
                    Certificate::Proxy | Certificate::Controller => {}
                }
                let has_moved = |now: &Vec<IpAddr>| {
                    let is_named = now.iter().all(|ip| pair.names.contains(&ip.to_string()));
                    certificate == Certificate::Serving && !is_named && asked.as_ref() != Some(now)
                };
                tokio::select! {
                    () = pair.renewal_due(certificate.name(), asked.is_some()) => {}
                    () = self.authority_replaced(certificate, &pair) => {}
                    Ok(()) = async { addresses.wait_for(has_moved).await.map(drop) } => {}
                }
            }
            asked = Some(self.renew(certificate, &addresses).await);
            info!("the node has a new {} certificate", certificate.name());
        }
    }

    /// Returns once the server signs with another authority than the one that issued `pair`.
    async fn authority_replaced(&self, certificate: Certificate, pair: &Pair) {
        let (file, role) = match certificate {
            Certificate::Serving => (self.files.server_authority(), Role::Server),
            _ => (self.files.client_authority(), Role::Client),
        };
        let when_issued = UnixTime::since_unix_epoch(Duration::from_secs(pair.not_before.unsigned_abs()));
        let mut refreshed = self.refreshed.subscribe();
        while refreshed.changed().await.is_ok() {
            let Ok(chain) = files::read(&file).and_then(|pem| tls::certificates(&pem)) else { continue };
            if tls::check_directly_issued(&pair.key.cert[0], role, &chain[..1], when_issued).is_err() {
                return;
            }
        }
    }

    /// Tries until it has a new certificate, and returns the addresses that it was asked for.
    async fn renew(&self, certificate: Certificate, addresses: &watch::Receiver<Vec<IpAddr>>) -> Vec<IpAddr> {
        let mut has_warned = false;
        loop {
            let now = addresses.borrow().clone();
            let Err(cause) = Box::pin(self.request(certificate, &now)).await else { return now };
            if !std::mem::replace(&mut has_warned, true) {
                warn!("cannot get a {} certificate, and will keep trying: {cause:#}", certificate.name());
            }
            match certificate {
                Certificate::Serving => series::SERVER_RENEW_ERRORS.count(&[]),
                _ => series::CLIENT_RENEW_ERRORS.count(&[]),
            }
            tokio::time::sleep(RETRY_AFTER.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    async fn request(&self, certificate: Certificate, addresses: &[IpAddr]) -> Result<()> {
        let file = self.files.password();
        let password = previous::read_password(&file).with_context(|| format!("{} is missing", file.display()))?;
        let applicant = Applicant { name: &self.node_name, password: &password, addresses };
        let pair = self.supervisor()?.certificate(certificate, &applicant).await?;
        store(self.files.certificate(certificate), pair.pem).await?;
        self.sign_in(certificate).await;
        Ok(())
    }
}

async fn store(path: PathBuf, bytes: Vec<u8>) -> Result<()> {
    task::spawn_blocking(move || files::write(&path, &bytes)).await?
}
