//! Port-forward: joins a client's channels to ports on a pod's loopback.

use std::collections::HashMap;
use std::time::Duration;

use coracle_proto::cri::PortForwardRequest;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::channel::{Channel, Connection, Sink};
use super::handshake::{Negotiated, TUNNEL};
use super::{spdy, websocket};
use crate::session::StreamTarget;

/// A WebSocket numbers its channels in one byte, two for each port.
pub const PORT_LIMIT: usize = 100;
/// How long one stream of a pair waits for the other.
const PAIRING_TIMEOUT: Duration = Duration::from_secs(30);
/// A client's close and its half-close look the same, so after either the pod must keep sending to stay connected.
const SILENCE_AFTER_CLOSE: Duration = Duration::from_secs(60);

struct Pod<'a> {
    target: &'a dyn StreamTarget,
    sandbox: &'a str,
}

pub async fn serve(
    request: PortForwardRequest,
    target: &dyn StreamTarget,
    connection: Connection,
    negotiated: Negotiated,
) {
    let pod = Pod { target, sandbox: &request.pod_sandbox_id };
    let over_spdy = |connection| spdy::serve(connection, |streams| pod.pair_streams(streams));
    if !negotiated.websocket {
        return over_spdy(connection).await;
    }
    if negotiated.protocol == TUNNEL {
        return websocket::tunnel(connection, over_spdy).await;
    }
    let work = async |channels: Vec<Channel>| {
        let mut channels = channels.into_iter();
        let mut connections = Vec::new();
        for port in request.port.iter().filter_map(|port| u16::try_from(*port).ok()) {
            let Some((data, Channel { sink: errors, .. })) = channels.next().zip(channels.next()) else { break };
            data.sink.send(port.to_le_bytes().to_vec()).await;
            errors.send(port.to_le_bytes().to_vec()).await;
            connections.push(pod.connect(Some(port), data, errors));
        }
        futures::future::join_all(connections).await;
    };
    websocket::serve(connection, negotiated.base64(), 2 * request.port.len() as u32, work).await;
}

impl Pod<'_> {
    /// For each connection, the client opens an error stream and a data stream with the same request ID.
    async fn pair_streams(&self, mut streams: spdy::Streams) {
        let mut halves = HashMap::<String, (Instant, Channel)>::new();
        let mut connections = FuturesUnordered::new();
        loop {
            let (headers, channel) = tokio::select! {
                Some(()) = connections.next() => continue,
                Some(opened) = streams.recv() => opened,
                else => return,
            };
            halves.retain(|_, (since, half)| since.elapsed() < PAIRING_TIMEOUT && !half.reset.is_cancelled());
            let id = headers.get("requestID").unwrap_or_default();
            let Some((_, other)) = halves.remove(id) else {
                halves.insert(id.to_owned(), (Instant::now(), channel));
                continue;
            };
            let (data, errors) =
                if headers.get("streamType") == Some("data") { (channel, other) } else { (other, channel) };
            let port = headers.get("port").and_then(|port| port.parse().ok());
            connections.push(self.connect(port, data, errors.sink));
        }
    }

    async fn connect(&self, port: Option<u16>, Channel { source, sink, reset }: Channel, errors: Sink) {
        let dialled =
            match port.filter(|port| *port > 0) {
                Some(port) => self.target.dial(self.sandbox, port).await.map_err(|error| {
                    format!("error forwarding port {port} to pod {}: {}", self.sandbox, error.message())
                }),
                None => Err("the port must be a number from 1 to 65535".to_owned()),
            };
        match dialled {
            Err(why) => {
                drop(source);
                errors.send(why).await;
            }
            Ok(mut socket) => {
                socket.set_nodelay(true).ok();
                let (mut from_pod, mut to_pod) = socket.split();
                let client_done = CancellationToken::new();
                // Nothing here is reported, since a report makes kubectl end all of its other connections too.
                let inward = async {
                    source.copy_to(&mut to_pod).await.ok();
                    to_pod.shutdown().await.ok();
                    client_done.cancel();
                    reset.cancelled().await;
                };
                let outward = async {
                    let mut first = [0];
                    loop {
                        let silence = async {
                            client_done.cancelled().await;
                            tokio::time::sleep(SILENCE_AFTER_CLOSE).await;
                        };
                        tokio::select! {
                            _ = from_pod.peek(&mut first) => {}
                            () = silence => return,
                        }
                        if !sink.relay(&mut from_pod).await {
                            return;
                        }
                    }
                };
                tokio::select! {
                    () = inward => {}
                    () = outward => {}
                }
            }
        }
        sink.end().await;
        errors.end().await;
    }
}
