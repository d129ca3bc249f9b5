//! The server's side of SPDY/3.1, as Kubernetes uses it: the client opens all streams.

mod frame;
mod headers;
#[cfg(test)]
pub mod tests;

use std::collections::HashMap;
use std::io;
use std::sync::Weak;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, FramedWrite};
use tokio_util::sync::CancellationToken;

use super::channel::{self, CHUNK, Channel, Connection, Outgoing, QUEUE};
use frame::Frame;
pub use headers::Headers;

/// Open streams on one connection. A forwarded connection takes two.
const STREAM_LIMIT: usize = 1024;

/// The streams that the client opens.
pub type Streams = mpsc::Receiver<(Headers, Channel)>;

struct Open {
    /// `None` once the client has sent all of its data.
    input_sender: Option<mpsc::Sender<Bytes>>,
    reset: CancellationToken,
    in_use: Weak<()>,
}

pub async fn serve<F: Future<Output = ()>>(connection: Connection, work: impl FnOnce(Streams) -> F) {
    let (input, output) = tokio::io::split(connection);
    let (queue, queued) = mpsc::channel(QUEUE);
    let (opened, streams) = mpsc::channel(1);
    channel::drive(read(input, &queue, opened), write(output, queued), &queue, work(streams)).await;
}

async fn read(
    input: impl AsyncRead + Unpin,
    queue: &mpsc::Sender<Outgoing>,
    opened: mpsc::Sender<(Headers, Channel)>,
) -> io::Result<()> {
    let mut frames = FramedRead::with_capacity(input, frame::Reader::new(), CHUNK);
    let mut streams = HashMap::<u32, Open>::new();
    let mut newest = 0;
    while let Some(frame) = frames.next().await {
        match frame? {
            Frame::Open { id, .. } if id <= newest => return Err(headers::invalid("a stream's number does not rise")),
            Frame::Open { id, headers, last } => {
                newest = id;
                streams.retain(|_, stream| stream.in_use.strong_count() > 0);
                if streams.len() >= STREAM_LIMIT {
                    tracing::warn!(limit = STREAM_LIMIT, "refusing a stream: the connection has too many");
                    queue.send(Outgoing::Refuse(id)).await.ok();
                    continue;
                }
                let (channel, input_sender) = Channel::new(id, queue);
                streams.insert(
                    id,
                    Open {
                        input_sender: (!last).then_some(input_sender),
                        reset: channel.reset.clone(),
                        in_use: channel.sink.in_use(),
                    },
                );
                queue.send(Outgoing::Accept(id)).await.ok();
                opened.send((headers, channel)).await.ok();
            }
            Frame::Data { id, data, last } => {
                let Some(stream) = streams.get_mut(&id) else { continue };
                if let Some(input_sender) = stream.input_sender.as_ref().filter(|_| !data.is_empty()) {
                    input_sender.send(data).await.ok();
                }
                stream.input_sender.take_if(|_| last);
            }
            Frame::Reset { id } => streams.remove(&id).iter().for_each(|stream| stream.reset.cancel()),
            Frame::Ping { id } if id % 2 == 1 => drop(queue.send(Outgoing::Pong(id)).await),
            Frame::GoAway => break,
            Frame::Ping { .. } | Frame::Ignored => {}
        }
    }
    Ok(())
}

async fn write(output: impl AsyncWrite + Unpin, mut queue: mpsc::Receiver<Outgoing>) -> io::Result<()> {
    let mut frames = FramedWrite::new(output, frame::Writer::default());
    loop {
        match channel::next_to_send(&mut queue).await {
            // A client drops data that it has not yet handed on when the connection ends, so it closes first.
            Outgoing::Close => return frames.flush().await,
            next if queue.is_empty() => frames.send(next).await?,
            next => frames.feed(next).await?,
        }
    }
}
