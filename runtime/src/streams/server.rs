//! The loopback server behind CRI's streaming URLs. A URL is a secret that works once, within a minute.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use coracle_base::task;
use coracle_proto::Status;
use coracle_proto::cri::{AttachRequest, ExecRequest, PortForwardRequest};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use ring::rand::SystemRandom;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::command::Command;
use super::forward;
use super::handshake::{self, error_response};
use crate::session::StreamTarget;

const URL_LIFETIME: Duration = Duration::from_secs(60);
/// URLs that have been given out and not yet used.
const URL_LIMIT: usize = 1000;
const SESSION_LIMIT: usize = 1000;
/// Connections that have not yet presented a URL. Any local user can make those.
const UNAUTHENTICATED_LIMIT: usize = 256;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_BYTES: usize = 32 << 10;

enum Job {
    Command(Command),
    Forward(PortForwardRequest),
}

pub struct Server {
    shared: Arc<Shared>,
    /// It starts listening for the first URL.
    listener: OnceCell<(SocketAddr, AbortOnDropHandle<()>)>,
}

struct Shared {
    target: Arc<dyn StreamTarget>,
    waiting: Mutex<HashMap<String, (Instant, Job)>>,
    sessions: Arc<Semaphore>,
}

impl Server {
    pub fn new(target: Arc<dyn StreamTarget>) -> Self {
        let shared = Shared { target, waiting: Mutex::default(), sessions: Arc::new(Semaphore::new(SESSION_LIMIT)) };
        Self { shared: Arc::new(shared), listener: OnceCell::new() }
    }

    pub async fn exec_url(&self, request: ExecRequest) -> Result<String, Status> {
        self.url("exec", Job::Command(Command::Exec(request))).await
    }

    pub async fn attach_url(&self, request: AttachRequest) -> Result<String, Status> {
        self.url("attach", Job::Command(Command::Attach(request))).await
    }

    pub async fn port_forward_url(&self, request: PortForwardRequest) -> Result<String, Status> {
        if request.port.len() > forward::PORT_LIMIT || request.port.iter().any(|port| !(1..=65535).contains(port)) {
            return Err(Status::invalid_argument(format!(
                "give at most {} ports, each from 1 to 65535",
                forward::PORT_LIMIT
            )));
        }
        self.url("portforward", Job::Forward(request)).await
    }

    async fn url(&self, kind: &str, job: Job) -> Result<String, Status> {
        let listen = async || {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let address = listener.local_addr()?;
            std::io::Result::Ok((address, AbortOnDropHandle::new(task::spawn(accept(listener, self.shared.clone())))))
        };
        let listening = self.listener.get_or_try_init(listen).await;
        let (address, _) =
            listening.map_err(|error| Status::internal(format!("cannot listen for streams on 127.0.0.1: {error}")))?;
        let secret = ring::rand::generate::<[u8; 16]>(&SystemRandom::new());
        let path =
            format!("/{kind}/{}", hex::encode(secret.map_err(|_| Status::internal("no random numbers"))?.expose()));
        let mut waiting = self.shared.waiting();
        if waiting.len() >= URL_LIMIT {
            return Err(Status::resource_exhausted(format!(
                "{URL_LIMIT} streams are waiting for their clients, which is the limit"
            )));
        }
        waiting.insert(path.clone(), (Instant::now(), job));
        Ok(format!("http://{address}{path}"))
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let unauthenticated = Arc::new(Semaphore::new(UNAUTHENTICATED_LIMIT));
    while let Ok(permit) = unauthenticated.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((socket, _)) => {
                let shared = shared.clone();
                task::spawn(async move { (shared.serve_connection(socket).await, permit) });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a streaming connection");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

impl Shared {
    fn waiting(&self) -> MutexGuard<'_, HashMap<String, (Instant, Job)>> {
        let mut waiting = crate::locked(&self.waiting);
        waiting.retain(|_, (since, _)| since.elapsed() < URL_LIFETIME);
        waiting
    }

    async fn serve_connection(&self, socket: TcpStream) {
        socket.set_nodelay(true).ok();
        let service =
            hyper::service::service_fn(|request| std::future::ready(Ok::<_, Infallible>(self.answer(request))));
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).max_buf_size(REQUEST_BYTES);
        tokio::time::timeout(REQUEST_TIMEOUT, http.serve_connection(TokioIo::new(socket), service).with_upgrades())
            .await
            .ok();
    }

    fn answer(&self, request: Request<Incoming>) -> Response<String> {
        let Some((_, job)) = self.waiting().remove(request.uri().path()) else {
            return error_response(StatusCode::NOT_FOUND, "this URL is unknown, used or expired");
        };
        let Ok(permit) = self.sessions.clone().try_acquire_owned() else {
            return error_response(
                StatusCode::TOO_MANY_REQUESTS,
                &format!("{SESSION_LIMIT} streams are open, which is the limit"),
            );
        };
        let protocols = if matches!(job, Job::Command(_)) { &handshake::COMMAND } else { &handshake::FORWARD };
        let (answer, negotiated) = handshake::negotiate(request.headers(), protocols);
        let Some(negotiated) = negotiated else { return answer };
        let target = self.target.clone();
        task::spawn(async move {
            let _permit = permit;
            let Ok(upgraded) = hyper::upgrade::on(request).await else { return };
            let connection = Box::new(TokioIo::new(upgraded));
            match job {
                Job::Command(command) => command.serve(&*target, connection, negotiated).await,
                Job::Forward(ports) => forward::serve(ports, &*target, connection, negotiated).await,
            }
        });
        answer
    }
}
