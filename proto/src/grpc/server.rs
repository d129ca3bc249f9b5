//! The answering side.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::BufReader;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tonic::{Request, Response, Status};

use super::codec::Raw;
use super::{MESSAGE_LIMIT, Stream, authority};

/// For each socket. Further clients wait.
const CONNECTION_LIMIT: usize = 1024;

type Handler = dyn Fn(String, Bytes) -> BoxFuture<'static, Result<Stream<Bytes>, Status>> + Send + Sync;

/// One service's methods, ready to be served.
#[derive(Clone)]
pub struct Routes {
    service: &'static str,
    handler: Arc<Handler>,
}

impl Routes {
    #[doc(hidden)]
    pub fn new(service: &'static str, handler: Arc<Handler>) -> Self {
        Self { service, handler }
    }
}

/// Answers on `listener` until the future is dropped, which also ends its connections.
pub async fn serve(listener: UnixListener, services: Vec<Routes>) {
    let services: Arc<[Routes]> = services.into();
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < CONNECTION_LIMIT => match accepted {
                Ok((stream, _)) => drop(connections.spawn(serve_connection(stream, services.clone()))),
                Err(error) => {
                    tracing::warn!("cannot accept a gRPC connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

/// Answers on one connection until the peer closes it.
async fn serve_connection(stream: UnixStream, services: Arc<[Routes]>) {
    let (from_client, to_client) = stream.into_split();
    let (rewritten, to_server) = tokio::io::duplex(authority::FRAME_LIMIT);
    let service = hyper::service::service_fn(move |request| answer(services.clone(), request));
    let connection = TokioIo::new(tokio::io::join(rewritten, to_client));
    tokio::select! {
        ended = http2::Builder::new(TokioExecutor::new()).serve_connection(connection, service) => {
            tracing::debug!("a gRPC connection ended: {ended:?}");
        }
        Err(error) = authority::relay(BufReader::new(from_client), to_server) => {
            tracing::debug!("a gRPC connection ended: {error}");
        }
    }
}

async fn answer(
    services: Arc<[Routes]>,
    request: http::Request<Incoming>,
) -> Result<http::Response<tonic::body::Body>, Infallible> {
    let (service, method) = request.uri().path().trim_start_matches('/').split_once('/').unwrap_or_default();
    let Some(routes) = services.iter().find(|routes| routes.service == service) else {
        return Ok(Status::unimplemented(format!("unknown service {service}")).into_http());
    };
    let handler = routes.handler.clone();
    let method = method.to_owned();
    let call = tower::service_fn(move |request: Request<Bytes>| {
        let answers = handler(method.clone(), request.into_inner());
        async move { answers.await.map(Response::new) }
    });
    Ok(tonic::server::Grpc::new(Raw).max_decoding_message_size(MESSAGE_LIMIT).server_streaming(call, request).await)
}
