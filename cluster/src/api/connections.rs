//! Shares a few HTTP/2 connections between all callers, and replaces them when the credentials change.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use coracle_base::rate_limit::RateLimit;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use kube::client::Body;
use tokio::sync::{Mutex, Semaphore, watch};
use tower::{BoxError, ServiceExt};
use tracing::{info, warn};

use super::dial::{Link, Login, Sender};
use crate::series;

/// The server allows 100 streams on a connection, and makes further requests wait for one to end.
const STREAMS: usize = 90;
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// The server gives up on a request after a minute.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(70);
/// Callers within this time of a failed dial share its error.
const REDIAL_AFTER: Duration = Duration::from_millis(500);
/// So many requests are at the server at once, since a small one drops its watchers when a full node's all come
/// together. A request gives up its turn after `PERMIT_TIME`, so that a slow link is still filled.
const AT_ONCE: usize = 3;
const PERMIT_TIME: Duration = Duration::from_millis(100);

pub struct Connections {
    login: watch::Sender<Option<Login>>,
    rate_limit: RateLimit,
    in_flight: Semaphore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each request in progress holds a clone of its link's `Arc`.
    links: Vec<Arc<Link>>,
    failure: Option<(Instant, String)>,
}

impl Connections {
    /// Requests wait until `sign_in` is called. A rate of zero is no limit.
    pub fn new(per_second: u32, burst: u32) -> Arc<Self> {
        Arc::new(Self {
            login: <_>::default(),
            rate_limit: RateLimit::per_second(per_second, burst),
            in_flight: Semaphore::new(AT_ONCE),
            state: <_>::default(),
        })
    }

    /// New requests use `login`. Those in progress, watches too, finish on their old connections.
    pub async fn sign_in(&self, login: Login) {
        let mut state = self.state.lock().await;
        state.links.clear();
        self.login.send_replace(Some(login));
    }

    pub fn client(self: &Arc<Self>) -> kube::Client {
        let connections = self.clone();
        let send = move |request| {
            let connections = connections.clone();
            async move { connections.send(request).await.map_err(|cause| BoxError::from(format!("{cause:#}"))) }
        };
        kube::Client::new(tower::service_fn(send), "default")
    }

    async fn send(&self, mut request: Request<Body>) -> Result<Response<UnsyncBoxBody<bytes::Bytes, hyper::Error>>> {
        let agent = concat!("kubelet/v1.34 coracle/", env!("CARGO_PKG_VERSION"));
        request.headers_mut().insert(http::header::USER_AGENT, HeaderValue::from_static(agent));
        if counts_against_rate(request.uri()) {
            self.rate_limit.wait().await;
        }
        let method = request.method().clone();
        let started = Instant::now();
        let answer = async {
            let link = self.link().await?;
            let permit = if counts_against_rate(request.uri()) { self.in_flight.acquire().await.ok() } else { None };
            let answer = tokio::time::timeout(ANSWER_TIMEOUT, Sender::clone(&link.sender).oneshot(request));
            let mut answer = std::pin::pin!(answer);
            let prompt = tokio::time::timeout(PERMIT_TIME, &mut answer).await;
            drop(permit);
            let answer = if let Ok(answer) = prompt { answer } else { answer.await };
            if !matches!(&answer, Ok(Ok(response)) if response.status() != StatusCode::UNAUTHORIZED) {
                self.state.lock().await.links.retain(|other| !Arc::ptr_eq(other, &link));
            }
            let response = answer.context("the API server did not answer")?.map_err(anyhow::Error::from_boxed)?;
            let holding_link = move |frame| {
                let _ = &link;
                frame
            };
            anyhow::Ok(response.map(|body| body.map_frame(holding_link).boxed_unsync()))
        };
        let answer = answer.await;
        let code = answer.as_ref().map(Response::status);
        series::API_REQUESTS.count(&[code.as_ref().map_or("<error>", StatusCode::as_str), method.as_str()]);
        series::API_DURATION.observe(&[method.as_str()], started.elapsed());
        answer
    }

    async fn link(&self) -> Result<Arc<Link>> {
        self.login.subscribe().wait_for(Option::is_some).await?;
        let mut state = self.state.lock().await;
        state.links.retain(|link| link.shared.as_ref().is_some_and(|shared| !shared.is_closed()));
        if let Some(at) = state.links.iter().position(|link| Arc::strong_count(link) <= STREAMS) {
            let link = state.links[at].clone();
            state.links.retain(|other| Arc::strong_count(other) > 1);
            return Ok(link);
        }
        if let Some((_, cause)) = state.failure.as_ref().filter(|(at, _)| at.elapsed() < REDIAL_AFTER) {
            return Err(anyhow!("{cause}"));
        }
        let login = self.login.borrow().clone().context("no credentials")?;
        match tokio::time::timeout(DIAL_TIMEOUT, login.dial()).await.unwrap_or(Err(anyhow!("connecting timed out"))) {
            Ok(link) => {
                if state.failure.take().is_some() {
                    info!("the API server is reachable again");
                }
                let link = Arc::new(link);
                state.links.push(link.clone());
                Ok(link)
            }
            Err(cause) => {
                let words = format!("{cause:#}");
                let gist = |words: &str| words.replace(|c: char| c.is_ascii_digit(), "");
                if state.failure.as_ref().is_none_or(|(_, before)| gist(before) != gist(&words)) {
                    warn!("cannot reach the API server, and will keep trying: {words}");
                }
                state.failure = Some((Instant::now(), words));
                Err(cause)
            }
        }
    }
}

/// Heartbeats must not queue behind other work, and events have a limit of their own.
fn counts_against_rate(url: &http::Uri) -> bool {
    let exempt = ["/leases/", "/events", "/api/v1/nodes/"].iter().any(|part| url.path().contains(part));
    !exempt && !url.query().is_some_and(|query| query.contains("watch=true"))
}
