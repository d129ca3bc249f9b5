//! k3s's tunnel: rancher/remotedialer's frames, on a websocket to one server.
//!
//! Go's client also lists its live streams each minute, in case a close was lost. This one loses none, and the list
//! would close a stream whose connect frame is still on its way, so it is not sent.

mod frame;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use tokio::time::{MissedTickBehavior, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Message, WebSocketConfig};

use super::streams::{Outbound, Streams};
use super::{CONNECT_TIMEOUT, Destinations};
use crate::api::{Address, Route, Stream};

/// The server ends a tunnel after a minute without a ping.
const PING_EVERY: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_secs(45);
/// The server writes 32 KiB at a time.
const MESSAGE_LIMIT: usize = 1 << 20;

type Socket = WebSocketStream<Box<dyn Stream>>;

pub struct Session(Socket);

impl Session {
    pub async fn open(route: &Route, server: &Address, path: &str) -> Result<Self> {
        let config = WebSocketConfig::default().read_buffer_size(16 << 10).write_buffer_size(0);
        let config = config.max_message_size(Some(MESSAGE_LIMIT)).max_frame_size(Some(MESSAGE_LIMIT));
        let open = async {
            let stream = route.open(server, "http/1.1").await?;
            let url = format!("wss://{server}{path}");
            Ok(Self(tokio_tungstenite::client_async_with_config(url, stream, Some(config)).await?.0))
        };
        timeout(CONNECT_TIMEOUT, Box::pin(open)).await.unwrap_or_else(|_| Err(anyhow!("connecting timed out")))
    }

    /// Returns why the tunnel has ended.
    pub async fn serve(self, destinations: Destinations) -> anyhow::Error {
        let (streams, outbound) = Streams::new(destinations);
        let (sink, source) = self.0.split();
        let Err(cause) = tokio::select! {
            ended = read(source, streams) => ended,
            ended = write(sink, outbound) => ended,
        };
        cause
    }
}

async fn read(mut source: SplitStream<Socket>, mut streams: Streams) -> Result<Infallible> {
    loop {
        let message = timeout(LONGEST_SILENCE, source.next()).await.ok().context("the server has fallen silent")?;
        match message.transpose()? {
            Some(Message::Binary(frame)) => {
                if let Some((stream, message)) = frame::decode(&frame)? {
                    streams.receive(stream, message).await?;
                }
            }
            Some(Message::Close(_)) | None => bail!("the server has closed it"),
            Some(_) => {}
        }
    }
}

async fn write(mut sink: SplitSink<Socket, Message>, mut outbound: Outbound) -> Result<Infallible> {
    let mut pings = tokio::time::interval(PING_EVERY);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut id = 0;
    loop {
        let message = tokio::select! {
            biased;
            _ = pings.tick() => Message::Ping(<_>::default()),
            Some((stream, message)) = outbound.next() => {
                id += 1;
                let Some(frame) = frame::encode(id, stream, message) else { continue };
                Message::Binary(frame.into())
            }
        };
        sink.send(message).await?;
    }
}
