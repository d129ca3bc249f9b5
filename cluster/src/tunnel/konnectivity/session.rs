//! One call of `AgentService.Connect`, on a connection of its own.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use super::packet::{Packet, Translator};
use crate::api::{Address, Route};
use crate::tunnel::Destinations;
use crate::tunnel::streams::{Outbound, Streams};

/// The server hangs up on an agent that pings more often than every 30 seconds.
const PING_AFTER: Duration = Duration::from_secs(35);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// What the server may send ahead, and so what a new stream may have to wait behind.
const WINDOW: u32 = 512 << 10;
const PACKET_LIMIT: usize = 4 << 20;

pub struct Session {
    pub server_id: String,
    /// How many servers stand behind the address.
    pub server_count: usize,
    answers: Body,
    streams: Streams,
    translator: Arc<Mutex<Translator>>,
    _connection: Channel,
}

impl Session {
    pub async fn open(
        route: &Route,
        server: &Address,
        metadata: HeaderMap,
        destinations: Destinations,
    ) -> Result<Self> {
        let mut stream = Some(TokioIo::new(route.open(server, "h2").await?));
        let connector = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the connection has ended")));
        // The connector has done the TLS.
        let endpoint = Endpoint::from_shared(format!("http://{server}"))?.origin(server.url());
        let endpoint = endpoint.http2_keep_alive_interval(PING_AFTER).keep_alive_timeout(PING_TIMEOUT);
        let connection = endpoint.initial_stream_window_size(WINDOW).connect_with_connector_lazy(connector);

        let (streams, outbound) = Streams::new(destinations);
        let translator = Arc::new(Mutex::new(Translator::starting_after(fastrand::i64(0..1 << 62))));
        let mut request = http::Request::post("/AgentService/Connect").body(packets(outbound, translator.clone()))?;
        *request.headers_mut() = metadata;
        request.headers_mut().insert(http::header::CONTENT_TYPE, "application/grpc".parse()?);
        request.headers_mut().insert(http::header::TE, "trailers".parse()?);
        let (head, answers) = connection.clone().oneshot(request).await?.into_parts();

        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let Some(server_id) = header("serverid").map(String::from) else {
            bail!("the server refuses the agent: {}", header("grpc-message").unwrap_or(head.status.as_str()));
        };
        let server_count = header("servercount").and_then(|count| count.parse().ok()).unwrap_or(1);
        Ok(Self { server_id, server_count, answers, streams, translator, _connection: connection })
    }

    pub async fn serve(mut self) -> Result<Infallible> {
        let bytes =
            self.answers.into_data_stream().map_err(|status| std::io::Error::other(status.message().to_owned()));
        // gRPC puts a flag for compression and a length before each message.
        let mut framing = LengthDelimitedCodec::builder();
        let mut frames =
            framing.length_field_offset(1).max_frame_length(PACKET_LIMIT).new_read(StreamReader::new(bytes));
        loop {
            let packet = Packet::decode(frames.next().await.context("the server has closed it")??.freeze())?;
            let incoming = self.translator.lock().unwrap_or_else(PoisonError::into_inner).incoming(packet);
            if let Some((stream, message)) = incoming {
                self.streams.receive(stream, message).await?;
            }
        }
    }
}

fn packets(outbound: Outbound, translator: Arc<Mutex<Translator>>) -> Body {
    let messages = futures::stream::unfold(outbound, async |mut outbound| Some((outbound.next().await?, outbound)));
    let frames = messages.filter_map(move |(stream, message)| {
        let packet = translator.lock().unwrap_or_else(PoisonError::into_inner).outgoing(stream, message);
        std::future::ready(packet.map(|packet| {
            let packet = packet.encode_to_vec();
            let frame = [&[0][..], &(packet.len() as u32).to_be_bytes(), &packet].concat();
            Ok::<_, tonic::Status>(Frame::data(Bytes::from(frame)))
        }))
    });
    Body::new(StreamBody::new(frames))
}
