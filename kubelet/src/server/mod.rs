//! The node's HTTP ports: HTTPS with authentication, the read-only port, the health port and a socket for root.
//!
//! `listen` accepts connections, `route` says what a path means and what right it takes, `access` decides who is
//! calling and whether they may, and the rest answers.

mod access;
mod checkpoint;
mod client_certificate;
mod container_logs;
mod debug_pages;
mod listen;
mod local;
mod log_query;
mod metrics_token;
mod pods;
mod reply;
mod route;
mod streams;
mod system_logs;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_proto::cri::Cri;
use futures::future::BoxFuture;
use http::StatusCode;
use rustls::server::ResolvesServerCert;
use serde_json::json;

use crate::config;
use crate::metrics::Chunks;
use crate::pod_table::Pods;
use crate::sources::Refusals;
use access::{Access, Peer};
use reply::{Outcome, Query, Refusal, Request};
use route::{Port, Route};

/// Where the command line asks the node. Only root may connect.
pub const LOCAL_SOCKET: &str = "/run/coracle/node.sock";

/// Answers a path and a query with a content type and a body. `None` for a path that it does not have.
pub type Figures =
    Box<dyn Fn(String, String) -> BoxFuture<'static, Option<Result<(&'static str, Chunks)>>> + Send + Sync>;

/// Answers a command's JSON with JSON.
pub type Commands = Box<dyn Fn(bytes::Bytes) -> BoxFuture<'static, Result<String>> + Send + Sync>;
/// Several manifests, each within the limit for one.
const COMMAND_LIMIT: usize = 32 << 20;

/// What the ports show.
pub struct Server {
    pub config: config::Live,
    pub cri: Cri,
    pub pods: Pods,
    pub events: Recorder,
    /// `/stats` and `/metrics`.
    pub figures: Figures,
    pub started: std::time::Instant,
    /// Holds a token that opens `/metrics` on the HTTPS port.
    pub metrics_token_file: Option<std::path::PathBuf>,
    pub refusals: Refusals,
    /// None if the node enforces none.
    pub network_policies: Option<coracle_net::Policies>,
    /// None in a cluster.
    pub applications: Option<Commands>,
}

impl Server {
    /// Binds the configured ports, and serves them for good.
    pub async fn start(self, client: Option<api::Client>, certificate: Arc<dyn ResolvesServerCert>) -> Result<()> {
        let config = self.config.borrow().clone();
        let server = Arc::new(self);
        if let Err(error) = listen::spawn_local(server.clone(), LOCAL_SOCKET.as_ref()) {
            tracing::warn!("`coracle pods` and its like will not work: cannot listen on {LOCAL_SOCKET}: {error}");
        }
        if config.enable_server {
            let guard = (tls::acceptor(&config, certificate)?, Access::new(config.clone(), client)?);
            listen::spawn(server.clone(), SocketAddr::new(config.address, config.port), Port::Secure, Some(guard))?;
        }
        if config.read_only_port != 0 {
            listen::spawn(
                server.clone(),
                SocketAddr::new(config.address, config.read_only_port),
                Port::ReadOnly,
                None,
            )?;
        }
        if config.healthz_port != 0 {
            listen::spawn(
                server,
                SocketAddr::new(config.healthz_bind_address, config.healthz_port),
                Port::Health,
                None,
            )?;
        }
        Ok(())
    }

    async fn answer(&self, port: Port, guard: Option<(&Access, &Peer)>, request: Request) -> Outcome {
        let config = self.config.borrow().clone();
        let method = request.method().clone();
        let path = route::decode(request.uri().path());
        let route = Route::of(&path);
        let is_scraper = match &self.metrics_token_file {
            Some(file) if route == Some(Route::Figures) && path.starts_with("/metrics") => {
                metrics_token::is_shown(file, request.headers()).await
            }
            _ => false,
        };
        if let Some((access, peer)) = guard.filter(|_| !is_scraper) {
            access.check(peer, &method, request.headers(), route::subresources(&path, &config)).await?;
        }
        let route = route.filter(|route| route.is_on(port)).ok_or_else(Refusal::no_such_page)?;
        if port != Port::Local {
            route.check_enabled(&config)?;
        }
        if !route.methods().contains(&method) {
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "405: Method Not Allowed"));
        }
        let query = Query::parse(request.uri().query().unwrap_or_default().as_bytes());
        match route {
            Route::Health => Ok(reply::text("ok")),
            Route::Pods => pods::list(&self.pods, port == Port::Local && query.flag("removed")),
            Route::RunningPods => pods::running(&self.cri).await,
            Route::Configuration => reply::json(&json!({"kubeletconfig": config.to_json()})),
            Route::Flags => Ok(reply::text(debug_pages::flags(&config))),
            Route::Status => Ok(reply::text(debug_pages::status(self.started))),
            Route::Figures => {
                let asked =
                    (self.figures)(path.trim_end_matches('/').into(), request.uri().query().unwrap_or_default().into());
                let (content_type, body) = asked.await.ok_or_else(Refusal::no_such_page)?.map_err(Refusal::internal)?;
                Ok(reply::streamed(content_type, Box::pin(futures::stream::iter(body.map(|chunk| Ok(chunk.into()))))))
            }
            Route::SystemLogs(_) if config.enable_system_log_query && query.get("query").is_some() => {
                Box::pin(log_query::serve(&query, &config.pod_logs_dir)).await
            }
            Route::SystemLogs(file) => system_logs::serve(file, &config.pod_logs_dir).await,
            Route::ContainerLogs(target) => container_logs::serve(self, target, &query).await,
            Route::Run(target) => streams::run(self, target, query, request).await,
            Route::Exec(target) => streams::exec(self, target, &query, request).await,
            Route::Attach(target) => streams::attach(self, target, &query, request).await,
            Route::PortForward(target) => streams::port_forward(self, target, &query, request).await,
            Route::Checkpoint(target) => Box::pin(checkpoint::take(self, &config, target, &query)).await,
            Route::History(target) => pods::history(self, &pods::find(&self.pods, target)?),
            Route::Applications => {
                let in_cluster = || Refusal::missing("this node is in a cluster, which keeps its objects: use kubectl");
                let commands = self.applications.as_ref().ok_or_else(in_cluster)?;
                let answer = commands(reply::body_within(request, COMMAND_LIMIT).await?).await;
                Ok(reply::whole("application/json", answer.map_err(|cause| Refusal::bad(format!("{cause:#}")))?))
            }
            Route::Refusals => reply::json(&self.refusals.all()),
            Route::KeptImages if !self.pods.table.borrow().synced => {
                Err(Refusal::internal("the node has yet to hear of all its pods"))
            }
            Route::KeptImages => reply::json(&self.pods.kept_images()),
            Route::Events => local::events(&self.events, query.flag("watch")),
            Route::Debug(target) => local::debug(&self.pods, target, request).await,
            Route::Verbosity => set_verbosity(request).await,
        }
    }
}

async fn set_verbosity(request: Request) -> Outcome {
    let body = reply::body_of(request).await?;
    let level =
        String::from_utf8_lossy(&body).trim().parse().map_err(|_| Refusal::bad("the verbosity must be a number"))?;
    coracle_base::logging::set_verbosity(level);
    Ok(reply::text(format!("successfully set klog.logging.verbosity to {level}\n")))
}
