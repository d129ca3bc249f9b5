//! kube-proxy's ports: 10256 for the node's health, 10249 for metrics, and the health-check port of each Service.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use coracle_base::metrics::Text;
use coracle_base::task;
use coracle_net::model::{Backends, Name};
use coracle_net::{State, Status};
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::series;

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;
/// For each port. Further clients wait in the kernel's queue.
const CONNECTION_LIMIT: usize = 64;
/// A connection has one request, and this long for it.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
/// The least that hyper takes.
const HEAD_LIMIT: usize = 8 << 10;
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub struct Health {
    node: Arc<Node>,
    checks: BTreeMap<Name, Check>,
}

struct Node {
    status: watch::Receiver<Status>,
    is_leaving: watch::Receiver<bool>,
    node_port_ranges: Vec<IpNet>,
}

struct Check {
    port: u16,
    local_endpoints: Arc<AtomicUsize>,
    _listener: AbortOnDropHandle<()>,
}

#[derive(Clone)]
enum Page {
    Node,
    Metrics,
    Service(Name, Arc<AtomicUsize>),
}

impl Health {
    pub fn start(
        status: watch::Receiver<Status>,
        is_leaving: watch::Receiver<bool>,
        node_port_ranges: Vec<IpNet>,
    ) -> Self {
        let node = Arc::new(Node { status, is_leaving, node_port_ranges });
        task::spawn(node.clone().listen(HEALTH_PORT, Page::Node));
        task::spawn(node.clone().listen(METRICS_PORT, Page::Metrics));
        Self { node, checks: BTreeMap::new() }
    }

    pub fn set(&mut self, name: &Name, backends: Option<&Backends>) {
        let port = backends.and_then(|backends| backends.service.health_check_port);
        if self.checks.get(name).map(|check| check.port) != port {
            self.checks.remove(name);
        }
        let Some((port, backends)) = port.zip(backends) else { return };
        let check = self.checks.entry(name.clone()).or_insert_with(|| {
            let local_endpoints = Arc::new(AtomicUsize::new(0));
            let listen = self.node.clone().listen(port, Page::Service(name.clone(), local_endpoints.clone()));
            Check { port, local_endpoints, _listener: AbortOnDropHandle::new(task::spawn(listen)) }
        });
        let endpoints = backends.slices.iter().flat_map(|slice| &slice.endpoints);
        let ready: BTreeSet<_> = endpoints.filter(|it| it.local && it.ready).map(|it| it.address).collect();
        // A pod with two addresses is one endpoint.
        let ipv4 = ready.iter().filter(|address| address.is_ipv4()).count();
        check.local_endpoints.store(ipv4.max(ready.len() - ipv4), Relaxed);
    }
}

impl Node {
    /// The ports are kube-proxy's while its rules exist, and until it is known that they do not.
    async fn listen(self: Arc<Self>, port: u16, page: Page) {
        let is_ours = |status: &Status| matches!(status.state, State::Applied | State::Failed(_));
        let mut status = self.status.clone();
        let mut has_warned = false;
        while status.wait_for(is_ours).await.is_ok() {
            let failure = tokio::select! {
                Err(cause) = self.accept(port, &page) => Some(cause),
                _ = async { status.wait_for(|status| !is_ours(status)).await.is_ok() } => None,
            };
            if let Some(cause) = failure {
                if !std::mem::replace(&mut has_warned, true) {
                    warn!("cannot serve health checks on port {port}, and goes on trying: {cause}");
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn accept(self: &Arc<Self>, port: u16, page: &Page) -> io::Result<Infallible> {
        let hosts: &[IpAddr] = match page {
            Page::Metrics => &[Ipv4Addr::LOCALHOST.into()],
            _ => &[Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        };
        let listener =
            TcpListener::bind(&hosts.iter().map(|host| SocketAddr::new(*host, port)).collect::<Vec<_>>()[..]).await?;
        let permits = Arc::new(Semaphore::new(CONNECTION_LIMIT));
        loop {
            let permit = permits.clone().acquire_owned().await.map_err(io::Error::other)?;
            let (socket, _) = listener.accept().await?;
            let is_in_range =
                |own: SocketAddr| self.node_port_ranges.iter().any(|it| it.contains(&own.ip().to_canonical()));
            if matches!(page, Page::Service(..))
                && !self.node_port_ranges.is_empty()
                && !socket.local_addr().is_ok_and(is_in_range)
            {
                continue;
            }
            let node = self.clone();
            let page = page.clone();
            let answer = move |request: http::Request<_>| std::future::ready(node.answer(&page, request.uri().path()));
            let connection = hyper::server::conn::http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(HEAD_LIMIT)
                .serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer));
            task::spawn(async move {
                tokio::time::timeout(CONNECTION_TIMEOUT, connection).await.ok();
                drop(permit);
            });
        }
    }

    fn answer(&self, page: &Page, path: &str) -> http::Result<Response<String>> {
        let is_healthy = self.status.borrow().state == State::Applied;
        let is_eligible = !*self.is_leaving.borrow();
        let code = |is_good| if is_good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        let text = Response::builder().header(CONTENT_TYPE, "text/plain; charset=utf-8");
        let json =
            Response::builder().header(CONTENT_TYPE, "application/json").header("X-Content-Type-Options", "nosniff");
        match (page, path) {
            (Page::Service(name, local_endpoints), _) => {
                let count = local_endpoints.load(Relaxed);
                let service = json!({"namespace": name.namespace(), "name": name.name()});
                let body = json!({"service": service, "localEndpoints": count, "serviceProxyHealthy": is_healthy});
                let json = json.header("X-Load-Balancing-Endpoint-Weight", count);
                json.status(code(count > 0 && is_healthy)).body(body.to_string())
            }
            (Page::Node, "/healthz" | "/livez") => {
                let updated =
                    Timestamp::from_second(coracle_net::series::LAST_SYNC.get().unwrap_or_default() as i64).ok();
                let mut body = json!({"lastUpdated": updated, "currentTime": Timestamp::now(), "healthy": is_healthy});
                let (code, answers) = if path == "/healthz" {
                    body["nodeEligible"] = is_eligible.into();
                    (code(is_healthy && is_eligible), &series::HEALTHZ_ANSWERS)
                } else {
                    (code(is_healthy), &series::LIVEZ_ANSWERS)
                };
                answers.count(&[code.as_str()]);
                json.status(code).body(body.to_string())
            }
            (Page::Metrics, "/metrics") => {
                let mut metrics = Text::default();
                series::write_network(&mut metrics);
                text.body(metrics.0)
            }
            (Page::Metrics, "/proxyMode") => text.body("nftables".into()),
            (Page::Metrics, "/healthz") => text.body("ok".into()),
            _ => text.status(StatusCode::NOT_FOUND).body("404 page not found\n".into()),
        }
    }
}
