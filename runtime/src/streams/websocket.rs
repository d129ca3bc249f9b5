//! Channels over WebSocket: the first byte of each message is the channel's number.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Message, Role, WebSocketConfig};

use super::channel::{self, CHUNK, Channel, Connection, Outgoing, QUEUE};

const MESSAGE_LIMIT: usize = 4 << 20;
/// In version 5, a message of this byte and a channel's number ends that channel's input.
const END_OF_CHANNEL: u8 = 255;

async fn accept(connection: Connection) -> WebSocketStream<Connection> {
    let config = WebSocketConfig::default().read_buffer_size(CHUNK).write_buffer_size(0);
    let config = config.max_message_size(Some(MESSAGE_LIMIT)).max_frame_size(Some(MESSAGE_LIMIT));
    WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await
}

/// With `base64`, messages are text: the channel as a digit, then the data in base64.
pub async fn serve(connection: Connection, base64: bool, count: u32, work: impl AsyncFnOnce(Vec<Channel>)) {
    let (mut output, mut input) = accept(connection).await.split();
    let (queue, mut queued) = mpsc::channel(QUEUE);
    let channels = (0..count).map(|id| Channel::new(id, &queue));
    let (channels, mut input_senders): (Vec<_>, Vec<_>) =
        channels.map(|(channel, input_sender)| (channel, Some(input_sender))).unzip();
    let reading = async {
        while let Some(message) = input.next().await {
            let message = message.map_err(io::Error::other)?;
            if !message.is_binary() && !message.is_text() {
                continue;
            }
            let message = message.into_data();
            let (id, data) = match &message[..] {
                [] | [_] => continue,
                [END_OF_CHANNEL, id] => {
                    input_senders.get_mut(usize::from(*id)).map(Option::take);
                    continue;
                }
                [digit, text @ ..] if base64 => {
                    (digit.wrapping_sub(b'0'), BASE64_STANDARD.decode(text).map_err(io::Error::other)?.into())
                }
                [id, ..] => (*id, message.slice(1..)),
            };
            if let Some(Some(input_sender)) = input_senders.get(usize::from(id)) {
                input_sender.send(data).await.ok();
            }
        }
        Ok(())
    };
    let writing = async {
        loop {
            let message = match channel::next_to_send(&mut queued).await {
                Outgoing::Data(id, data) if base64 => {
                    Message::text(format!("{}{}", char::from(b'0' + id as u8), BASE64_STANDARD.encode(data)))
                }
                Outgoing::Data(id, data) => Message::binary([&[id as u8], &data[..]].concat()),
                Outgoing::Ping => Message::Ping(Bytes::new()),
                Outgoing::Close => return output.send(close_message()).await.map_err(io::Error::other),
                _ => continue,
            };
            output.send(message).await.map_err(io::Error::other)?;
        }
    };
    channel::drive(reading, writing, &queue, work(channels)).await;
}

/// Gives `work` the bytes of the messages as a connection of their own.
pub async fn tunnel<F: Future<Output = ()>>(connection: Connection, work: impl FnOnce(Connection) -> F) {
    let (mut output, mut input) = accept(connection).await.split();
    let (inner, outer) = tokio::io::duplex(CHUNK);
    let (mut from_inner, mut to_inner) = tokio::io::split(outer);
    let inward = async {
        while let Some(Ok(message)) = input.next().await {
            if message.is_binary() && to_inner.write_all(&message.into_data()).await.is_err() {
                break;
            }
        }
    };
    let outward = async {
        loop {
            let mut data = Vec::with_capacity(CHUNK);
            let more = from_inner.read_buf(&mut data).await.is_ok_and(|count| count > 0);
            if !more || output.send(Message::binary(data)).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        () = inward => {}
        () = outward => {}
        () = work(Box::new(inner)) => {}
    }
}

fn close_message() -> Message {
    Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }))
}
