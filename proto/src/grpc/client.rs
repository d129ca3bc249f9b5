//! The calling side.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use super::codec::{Raw, decode};
use super::{MESSAGE_LIMIT, Stream};

/// A connection to a Unix socket, made at the first call and again after it breaks.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    peer: Arc<str>,
    header: Option<(&'static str, Arc<str>)>,
}

impl Client {
    /// Must be called on a tokio runtime.
    pub fn new(socket: &Path) -> Self {
        let target: Arc<Path> = socket.into();
        let connect = tower::service_fn(move |_| {
            let target = target.clone();
            async move {
                let named = |error: std::io::Error| {
                    std::io::Error::new(error.kind(), format!("connect to {}: {error}", target.display()))
                };
                UnixStream::connect(&target).await.map(TokioIo::new).map_err(named)
            }
        });
        let channel = Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect);
        Self { channel, peer: socket.to_string_lossy().into(), header: None }
    }

    /// A client for a TCP port that speaks gRPC without TLS.
    pub fn tcp(address: SocketAddr) -> Result<Self, Status> {
        let endpoint = Endpoint::from_shared(format!("http://{address}"));
        let channel = endpoint.map_err(|error| Status::invalid_argument(error.to_string()))?.connect_lazy();
        Ok(Self { channel, peer: address.to_string().into(), header: None })
    }

    /// Sends this header with every call.
    pub fn with_header(self, name: &'static str, value: &str) -> Self {
        Self { header: Some((name, value.into())), ..self }
    }

    #[doc(hidden)]
    pub async fn unary<A: Message, B: Message + Default>(&self, path: &'static str, request: A) -> Result<B, Status> {
        let mut answers = self.call(path, request.encode_to_vec().into()).await?;
        let answer = answers.next().await.ok_or_else(|| Status::internal(format!("{path} gave no answer")))??;
        // The call's status follows its answer.
        answers.next().await.transpose()?;
        decode(answer)
    }

    #[doc(hidden)]
    pub async fn stream<A: Message, B: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: A,
    ) -> Result<Stream<B>, Status> {
        let answers = self.call(path, request.encode_to_vec().into()).await?;
        Ok(answers.map(|answer| decode(answer?)).boxed())
    }

    async fn call(&self, path: &'static str, request: Bytes) -> Result<Stream<Bytes>, Status> {
        let mut request = Request::new(request);
        if let Some((name, value)) = &self.header {
            let value = value.parse().map_err(|_| Status::invalid_argument(format!("{value:?} is no {name}")))?;
            request.metadata_mut().insert(*name, value);
        }
        let mut grpc = tonic::client::Grpc::new(self.channel.clone()).max_decoding_message_size(MESSAGE_LIMIT);
        grpc.ready().await.map_err(|error| Status::unavailable(format!("{}: {error}", self.peer)))?;
        let answer = grpc.server_streaming(request, PathAndQuery::from_static(path), Raw).await?;
        Ok(answer.into_inner().boxed())
    }
}
