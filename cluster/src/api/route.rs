//! Which servers to call, whom to trust and how to sign in: from a kubeconfig, or from memory while a node joins.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use coracle_base::{tls, yaml};
use futures::FutureExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use secrecy::SecretString;
use tower::ServiceExt;

use super::dial::{self, Link, Login, Stream};
use super::{Address, Servers};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Route {
    source: Source,
    /// In place of the one server that the source names.
    servers: Option<Servers>,
    /// What the certificates of `servers` must name, in place of their addresses.
    server_name: Option<&'static str>,
}

#[derive(Clone)]
enum Source {
    File(Login),
    Memory(Arc<kube::Config>),
}

/// What a caller shows. A server that is shown several takes the first that it knows.
#[derive(Clone, Default)]
pub struct Credentials {
    /// A certificate and its key, in PEM.
    pub certificate: Option<Vec<u8>>,
    pub bearer: Option<SecretString>,
    pub basic: Option<(String, SecretString)>,
}

impl From<Login> for Route {
    fn from(login: Login) -> Self {
        Self { source: Source::File(login), servers: None, server_name: None }
    }
}

impl Route {
    /// To whoever answers at `server`. It cannot be given credentials.
    pub fn unverified(server: &Address) -> Self {
        let mut config = kube::Config::new(server.url());
        config.accept_invalid_certs = true;
        Self { source: Source::Memory(config.into()), servers: None, server_name: None }
    }

    /// To a server for which the certificates of `authority`, in PEM, vouch.
    pub fn verified(server: &Address, authority: &[u8], credentials: Credentials) -> Result<Self> {
        let mut config = kube::Config::new(server.url());
        config.root_cert = Some(tls::certificates(authority)?.iter().map(|root| root.to_vec()).collect());
        let user = &mut config.auth_info;
        user.client_certificate_data = credentials.certificate.map(|pem| BASE64_STANDARD.encode(pem));
        user.client_key_data = user.client_certificate_data.clone().map(Into::into);
        user.token = credentials.bearer;
        (user.username, user.password) = credentials.basic.unzip();
        Ok(Self { source: Source::Memory(config.into()), servers: None, server_name: None })
    }

    pub fn over(self, servers: Servers) -> Self {
        Self { servers: Some(servers), ..self }
    }

    /// A k3s server has no certificate for a forwarded port or an alias, and k3s's agent needs none. Every server has
    /// this name, and no node gets it unless it is called so.
    pub fn over_k3s(self, servers: Servers) -> Self {
        Self { server_name: Some("kubernetes.default.svc"), ..self.over(servers) }
    }

    async fn config(&self) -> Result<kube::Config> {
        match &self.source {
            Source::File(login) => login.read().await,
            Source::Memory(config) => Ok(kube::Config::clone(config)),
        }
    }

    pub(super) async fn dial(&self) -> Result<Link> {
        let config = self.config().await?;
        let Some(servers) = &self.servers else { return dial::connect(config).await };
        let attempt = |server: Address| dial::connect(self.at(&config, &server)).boxed();
        let (server, link) = servers.first_to_answer(attempt).await?;
        Ok(Link { server: Some((servers.clone(), server)), ..link })
    }

    /// A TLS connection to `server` that speaks `protocol`, with this route's trust and client certificate.
    pub async fn open(&self, server: &Address, protocol: &str) -> Result<Box<dyn Stream>> {
        Ok(dial::open(self.at(&self.config().await?, server), &[protocol]).await?.0)
    }

    /// One request on a connection of its own, with no retry.
    pub async fn send_once(&self, request: Request<Vec<u8>>) -> Result<Response<Bytes>> {
        let exchange = async {
            let link = self.dial().await?;
            let answer = link.sender.clone().oneshot(request.map(Into::into)).await;
            if !answer.as_ref().is_ok_and(|answer| !answer.status().is_server_error()) {
                link.try_other_servers_first();
            }
            let (head, body) = answer.map_err(anyhow::Error::from_boxed)?.into_parts();
            let body = Limited::new(body, yaml::SIZE_LIMIT).collect().await.map_err(anyhow::Error::from_boxed)?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, Box::pin(exchange)).await;
        answer.ok().with_context(|| format!("no answer within {ANSWER_TIMEOUT:?}"))?
    }

    pub async fn get_once(&self, path: &str) -> Result<Response<Bytes>> {
        self.send_once(Request::get(path).body(Vec::new())?).await
    }

    fn at(&self, config: &kube::Config, server: &Address) -> kube::Config {
        let mut config = config.clone();
        config.cluster_url = server.url();
        config.tls_server_name = self.server_name.map(String::from);
        config
    }
}
