//! Shares a few HTTP/2 connections between all callers, and replaces them when the credentials change.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use coracle_base::rate_limit::RateLimit;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use kube::client::Body;
use tokio::sync::{Mutex, Semaphore, watch};
use tower::{BoxError, ServiceExt};
use tracing::{info, warn};

use super::dial::{Link, Sender};
use super::{Purpose, Route};
use crate::series;

/// The server allows 100 streams on a connection, and makes further requests wait for one to end.
const STREAMS: usize = 90;
/// Every request waits for a dial, so one that hangs must end well within the life of the lease.
const DIAL_TIMEOUT: Duration = Duration::from_secs(15);
/// As in client-go, a request that is told to wait is made again this many times.
const RETRIES: usize = 10;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(30);
/// Callers within this time of a failed dial share its error.
const REDIAL_AFTER: Duration = Duration::from_millis(500);
/// So many requests are at the server at once, since a small one drops its watchers when a full node's all come
/// together. A request gives up its permit after `PERMIT_TIME`, so that a slow link is still filled.
const AT_ONCE: usize = 3;
const PERMIT_TIME: Duration = Duration::from_millis(100);

type Answer = Response<UnsyncBoxBody<bytes::Bytes, BoxError>>;

pub struct Connections {
    login: watch::Sender<Option<Route>>,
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
    pub async fn sign_in(&self, login: impl Into<Route>) {
        let mut state = self.state.lock().await;
        state.links.clear();
        self.login.send_replace(Some(login.into()));
    }

    pub fn client(self: &Arc<Self>) -> kube::Client {
        let connections = self.clone();
        let send = move |request| {
            let connections = connections.clone();
            async move { connections.send(request).await.map_err(|cause| BoxError::from(format!("{cause:#}"))) }
        };
        kube::Client::new(tower::service_fn(send), "default")
    }

    /// Waits out a server that asks for that.
    async fn send(&self, request: Request<Body>) -> Result<Answer> {
        let (mut head, body) = request.into_parts();
        let agent = concat!("kubelet/v1.34 coracle/", env!("CARGO_PKG_VERSION"));
        head.headers.insert(http::header::USER_AGENT, HeaderValue::from_static(agent));
        let purpose = head.extensions.get::<Purpose>().copied().unwrap_or_default();
        let body = body.collect_bytes().await?;
        let mut retries = 0..RETRIES;
        loop {
            if purpose.is_rate_limited() {
                self.rate_limit.wait().await;
            }
            let started = Instant::now();
            let answer = self.send_once(Request::from_parts(head.clone(), body.clone().into()), purpose).await;
            let code = answer.as_ref().map(Response::status);
            series::API_REQUESTS.count(&[code.as_ref().map_or("<error>", StatusCode::as_str), head.method.as_str()]);
            series::API_DURATION.observe(&[head.method.as_str()], started.elapsed());
            let answer = answer?;
            let Some(wait) = retry_after(&answer).filter(|_| retries.next().is_some()) else { return Ok(answer) };
            drop(answer);
            tokio::time::sleep(wait.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
        }
    }

    async fn send_once(&self, request: Request<Body>, purpose: Purpose) -> Result<Answer> {
        let link = self.link().await?;
        let permit = if purpose.is_rate_limited() { self.in_flight.acquire().await.ok() } else { None };
        let answer = tokio::time::timeout(purpose.deadline(), Sender::clone(&link.sender).oneshot(request));
        let mut answer = std::pin::pin!(answer);
        let prompt = tokio::time::timeout(PERMIT_TIME, &mut answer).await;
        drop(permit);
        let answer = if let Ok(answer) = prompt { answer } else { answer.await };
        let is_usable = |status| match status {
            StatusCode::UNAUTHORIZED => false,
            // A k3s server answers so while its API server is down, and another may be up.
            StatusCode::SERVICE_UNAVAILABLE => link.server.is_none(),
            _ => true,
        };
        if !matches!(&answer, Ok(Ok(response)) if is_usable(response.status())) {
            link.try_other_servers_first();
            self.state.lock().await.links.retain(|other| !Arc::ptr_eq(other, &link));
        }
        let late = || format!("the API server did not answer in {:?}", purpose.deadline());
        let response = answer.ok().with_context(late)?.map_err(anyhow::Error::from_boxed)?;
        // The stream holds the link, which counts it among its requests.
        let frames = move |body: Incoming| {
            futures::stream::try_unfold((body, link), move |(mut body, link)| async move {
                let frame = tokio::time::timeout(purpose.longest_silence(), body.frame()).await;
                let frame = frame.map_err(|_| "the API server fell silent amid its answer")?.transpose()?;
                Ok::<_, BoxError>(frame.map(|frame| (frame, (body, link))))
            })
        };
        Ok(response.map(|body| StreamBody::new(frames(body)).boxed_unsync()))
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

/// A 429 is always waited out; a fault of the server's only if it says for how long.
fn retry_after(answer: &Answer) -> Option<Duration> {
    let asked = answer.headers().get(http::header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let seconds: u64 = match answer.status() {
        StatusCode::TOO_MANY_REQUESTS => asked.unwrap_or(1),
        // This is how a server that was restored from a backup refuses a watch, which only a new list mends.
        StatusCode::GATEWAY_TIMEOUT => return None,
        status if status.is_server_error() => asked?,
        _ => return None,
    };
    Some(Duration::from_secs(seconds.max(1)).min(LONGEST_RETRY_AFTER))
}
