//! The streams of one tunnel. Each has a task of its own, so that one which is slow holds up no other.

mod flow;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tracing::warn;

use self::flow::{Flow, Turn};
use super::Destinations;
use super::inbox::{Chunk, FAIR_SHARE, Inbox};

const MOST_STREAMS: usize = 256;
const CHUNK: usize = 16 << 10;
/// Chunks on their way to the server, of all streams together. Streams take turns for a place.
const OUTBOX: usize = 8;
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a stream that the server has closed may take to read what is left.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId(pub i64);

#[derive(Debug, PartialEq)]
pub enum Incoming {
    Dial { network: String, address: String },
    Data(Vec<u8>),
    Close,
    Pause,
    Resume,
}

#[derive(Debug, PartialEq)]
pub enum Outgoing {
    Dialed,
    Refused(String),
    Data(Vec<u8>),
    /// With the cause, unless the stream has simply ended.
    Closed(Option<String>),
    Pause,
    Resume,
}

type Outbox = mpsc::Sender<(StreamId, Outgoing)>;

/// What is to be sent to the server.
pub struct Outbound {
    urgent: mpsc::Receiver<(StreamId, Outgoing)>,
    in_order: mpsc::Receiver<(StreamId, Outgoing)>,
}

impl Outbound {
    /// None once the tunnel has ended.
    pub async fn next(&mut self) -> Option<(StreamId, Outgoing)> {
        tokio::select! {
            biased;
            message = self.urgent.recv() => message,
            message = self.in_order.recv() => message,
        }
    }
}

struct Handle {
    inbox: Inbox,
    flow: Arc<Flow>,
    task: AbortHandle,
}

/// Dropping it ends every stream.
pub struct Streams {
    destinations: Destinations,
    open: BTreeMap<StreamId, Handle>,
    tasks: JoinSet<()>,
    /// The side that reads the tunnel never waits for the side that writes it, since the server may do the same.
    urgent: Outbox,
    in_order: Outbox,
    has_warned: bool,
}

impl Streams {
    pub fn new(destinations: Destinations) -> (Self, Outbound) {
        let (urgent, urgent_out) = mpsc::channel(4 * MOST_STREAMS);
        let (in_order, in_order_out) = mpsc::channel(OUTBOX);
        let streams =
            Self { destinations, open: BTreeMap::new(), tasks: JoinSet::new(), urgent, in_order, has_warned: false };
        (streams, Outbound { urgent: urgent_out, in_order: in_order_out })
    }

    /// An error ends the tunnel.
    pub async fn receive(&mut self, id: StreamId, message: Incoming) -> Result<()> {
        match (message, self.open.get(&id)) {
            (Incoming::Dial { network, address }, _) => return self.dial(id, &network, &address),
            (Incoming::Data(bytes), Some(_)) => return self.deliver(id, bytes).await,
            (Incoming::Close, Some(_)) => drop(self.open.remove(&id)),
            (Incoming::Pause, Some(stream)) => stream.flow.server_paused(),
            (Incoming::Resume, Some(stream)) => {
                if stream.flow.server_resumed() {
                    return self.say(id, Outgoing::Resume);
                }
            }
            // It has crossed our own word that the stream is closed.
            (_, None) => {}
        }
        Ok(())
    }

    fn say(&self, id: StreamId, message: Outgoing) -> Result<()> {
        self.urgent.try_send((id, message)).ok().context("the server does not read what it is sent")
    }

    fn dial(&mut self, id: StreamId, network: &str, address: &str) -> Result<()> {
        while self.tasks.try_join_next().is_some() {}
        self.open.retain(|_, stream| !stream.task.is_finished());
        let Some(target) = self.destinations.resolve(network, address) else {
            let address: String = address.chars().take(300).collect();
            if !std::mem::replace(&mut self.has_warned, true) {
                warn!(address, "a tunnel was asked for more than the node's port; tunnel.allow would permit that");
            }
            return self.say(id, Outgoing::Refused(format!("the node's tunnel may not reach {address}")));
        };
        if self.tasks.len() >= MOST_STREAMS {
            return self.say(id, Outgoing::Refused(format!("the node's tunnel has {MOST_STREAMS} streams open")));
        }
        let (inbox, chunks) = Inbox::new();
        let flow = Arc::<Flow>::default();
        let stream = Stream { id, outbox: self.in_order.clone(), flow: flow.clone() };
        let task = self.tasks.spawn(stream.run(target, chunks));
        self.open.insert(id, Handle { inbox, flow, task });
        Ok(())
    }

    async fn deliver(&mut self, id: StreamId, bytes: Vec<u8>) -> Result<()> {
        let stream = &self.open[&id];
        // Each time, since remotedialer forgets a pause whenever it reads from the same stream.
        if stream.inbox.waiting() > FAIR_SHARE && self.urgent.capacity() > 2 * MOST_STREAMS {
            self.say(id, Outgoing::Pause)?;
            stream.flow.asked_to_pause();
        }
        if stream.inbox.push(bytes).await.is_ok() {
            return Ok(());
        }
        const CAUSE: &str = "its reader on the node is too slow, and would hold up the other streams";
        warn!("a tunnel's stream is closed: {CAUSE}");
        self.open.remove(&id).inspect(|stream| stream.task.abort());
        self.say(id, Outgoing::Closed(Some(CAUSE.into())))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // The server will never resume a stream that it has closed.
        self.flow.open();
    }
}

struct Stream {
    id: StreamId,
    outbox: Outbox,
    flow: Arc<Flow>,
}

impl Stream {
    async fn say(&self, message: Outgoing) {
        // With the tunnel gone, this task is about to be aborted.
        let _ = self.outbox.send((self.id, message)).await;
    }

    async fn run(self, target: SocketAddr, mut chunks: mpsc::UnboundedReceiver<Chunk>) {
        let dialed = tokio::time::timeout(DIAL_TIMEOUT, TcpStream::connect(target)).await;
        let mut socket = match dialed.unwrap_or_else(|late| Err(late.into())) {
            Ok(socket) => socket,
            Err(cause) => return self.say(Outgoing::Refused(format!("dial tcp {target}: {cause}"))).await,
        };
        let _ = socket.set_nodelay(true);
        self.say(Outgoing::Dialed).await;
        let (reader, writer) = socket.split();
        let outcome = tokio::select! {
            outcome = self.upload(reader) => outcome,
            () = self.download(&mut chunks, writer) => Ok(()),
        };
        drop(chunks);
        drop(socket);
        self.say(Outgoing::Closed(outcome.err().map(|cause| cause.to_string()))).await;
    }

    async fn upload(&self, reader: ReadHalf<'_>) -> io::Result<()> {
        loop {
            // An idle stream holds no buffer.
            reader.readable().await?;
            let mut bytes = Vec::with_capacity(CHUNK);
            match reader.try_read_buf(&mut bytes) {
                Ok(0) => return Ok(()),
                Ok(_) => self.send_data(bytes).await,
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                Err(cause) => return Err(cause),
            }
        }
    }

    async fn send_data(&self, bytes: Vec<u8>) {
        if self.flow.turn_to_send().await == Turn::AfterAPause {
            self.say(Outgoing::Pause).await;
        }
        self.say(Outgoing::Data(bytes)).await;
    }

    /// Returns once the server has closed the stream, and what it sent is written.
    async fn download(&self, chunks: &mut mpsc::UnboundedReceiver<Chunk>, mut writer: WriteHalf<'_>) {
        while let Some(chunk) = chunks.recv().await {
            // After an error, `upload` ends the stream, once it has sent all that the other side wrote.
            let mut write = std::pin::pin!(writer.write_all(&chunk.bytes));
            let mut was_closed = false;
            while tokio::time::timeout(LINGER, &mut write).await.is_err() {
                if std::mem::replace(&mut was_closed, chunks.is_closed()) {
                    return;
                }
            }
            if chunks.is_empty() && self.flow.caught_up() {
                self.say(Outgoing::Resume).await;
            }
        }
    }
}

#[cfg(test)]
mod tests;
