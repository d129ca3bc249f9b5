//! Signs in to the API server: with the kubeconfig as it is, or with a certificate that is bootstrapped and renewed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coracle_base::task;
use tracing::{info, warn};

use super::kubeconfig;
use super::pair::Pair;
use super::request::{Purpose, RETRY_AFTER, request};
use super::store::Store;
use crate::api::{Client, Connections, Login, Route, Servers};
use crate::series;

/// The credentials that made a request may expire while it waits.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub struct ClientSettings {
    pub node_name: String,
    pub kubeconfig: PathBuf,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    /// In place of the kubeconfig's one server.
    pub servers: Option<Servers>,
    pub cert_dir: PathBuf,
    pub rotate_certificates: bool,
    /// Zero is no limit.
    pub requests_per_second: u32,
    pub request_burst: u32,
}

/// The client of the API server. Its requests wait while a bootstrap is in progress.
pub fn connect(settings: ClientSettings) -> Result<Client> {
    let _ = coracle_base::tls::provider().install_default();
    let identity = Identity {
        node: settings.node_name,
        kubeconfig: settings.kubeconfig,
        bootstrap: settings.bootstrap_kubeconfig,
        servers: settings.servers,
        rotate: settings.rotate_certificates,
        store: Store::new(&settings.cert_dir, "client"),
        connections: Connections::new(settings.requests_per_second, settings.request_burst),
    };
    if let Err(cause) = kubeconfig::current(&identity.kubeconfig, "cluster") {
        let Some(bootstrap) = &identity.bootstrap else { return Err(cause) };
        kubeconfig::current(bootstrap, "cluster").with_context(|| format!("{cause:#}; and the bootstrap"))?;
    }
    let client = identity.connections.client();
    task::spawn(identity.keep());
    Ok(client)
}

#[derive(Clone)]
struct Identity {
    node: String,
    kubeconfig: PathBuf,
    bootstrap: Option<PathBuf>,
    servers: Option<Servers>,
    rotate: bool,
    store: Store,
    connections: Arc<Connections>,
}

impl Identity {
    async fn keep(self) {
        let this = self.clone();
        let Ok((as_it_is, mut pair)) = task::spawn_blocking(move || this.starting_point()).await else { return };
        if as_it_is {
            return self.sign_in(Login { kubeconfig: self.kubeconfig.clone(), certificate: None }).await;
        }
        let mut fresh = false;
        loop {
            if let Some(pair) = &pair {
                series::CLIENT_EXPIRY.set(&[], pair.not_after as f64);
                self.adopt().await;
                if !self.rotate && (fresh || !pair.expired()) {
                    return;
                }
                pair.renewal_due("client", fresh).await;
            }
            pair = Some(self.renew(pair.is_some()).await);
            fresh = true;
            info!("the node has a new client certificate");
        }
    }

    async fn sign_in(&self, login: Login) {
        self.connections.sign_in(self.servers.iter().cloned().fold(Route::from(login), Route::over)).await;
    }

    fn can_bootstrap(&self) -> Option<&PathBuf> {
        self.bootstrap.as_ref().filter(|path| path.exists())
    }

    /// Whether the kubeconfig is to be used as it is; otherwise the stored certificate, if there is one.
    fn starting_point(&self) -> (bool, Option<Pair>) {
        let own = kubeconfig::certificate(&self.kubeconfig);
        let usable = own.as_ref().is_some_and(|own| !own.expired()) || self.can_bootstrap().is_none();
        if kubeconfig::has_token(&self.kubeconfig) || (usable && !self.rotate) {
            return (true, None);
        }
        let stored = self.store.load();
        let better =
            |own: &Pair| stored.as_ref().is_none_or(|stored| stored.expired() && own.not_after > stored.not_after);
        // kubeadm looks for the stored file to learn that rotation is on.
        match own.filter(better).map(|own| self.store.save(&own).map(|()| own)) {
            Some(Ok(own)) => (false, Some(own)),
            Some(Err(cause)) => {
                warn!("the client certificate will not be renewed: {cause:#}");
                (true, None)
            }
            None => (stored.is_none() && self.can_bootstrap().is_none(), stored),
        }
    }

    /// Signs in with the stored certificate, and writes a kubeconfig for it if there is no usable one.
    async fn adopt(&self) {
        let this = self.clone();
        let write = move || {
            let lacking = |_: &&PathBuf| kubeconfig::certificate(&this.kubeconfig).is_none_or(|own| own.expired());
            let Some(bootstrap) = this.can_bootstrap().filter(lacking) else { return this.kubeconfig };
            match kubeconfig::write(&this.kubeconfig, bootstrap, &this.store.current()) {
                Ok(()) => this.kubeconfig.clone(),
                Err(cause) => {
                    warn!("{cause:#}");
                    bootstrap.clone()
                }
            }
        };
        if let Ok(kubeconfig) = task::spawn_blocking(write).await {
            self.sign_in(Login { kubeconfig, certificate: Some(self.store.current()) }).await;
        }
    }

    /// Asks as the node itself, then as the bootstrap user: the server's clock decides what has expired, not ours.
    async fn renew(&self, signed_in: bool) -> Pair {
        loop {
            let mut clients = Vec::from_iter(signed_in.then(|| self.connections.client()));
            if let Some(kubeconfig) = self.can_bootstrap().cloned() {
                let connections = Connections::new(0, 0);
                connections.sign_in(Login { kubeconfig, certificate: None }).await;
                clients.push(connections.client());
            }
            for client in clients {
                let attempt = async { self.store.save_new(request(&client, &self.node, Purpose::Client).await?).await };
                match tokio::time::timeout(APPROVAL_TIMEOUT, attempt)
                    .await
                    .unwrap_or(Err(anyhow!("none was issued in time")))
                {
                    Ok(pair) => return pair,
                    Err(cause) => warn!("cannot get a client certificate: {cause:#}"),
                }
                series::CLIENT_RENEW_ERRORS.count(&[]);
            }
            tokio::time::sleep(if signed_in { RETRY_AFTER } else { RETRY_AFTER / 6 }).await;
        }
    }
}
