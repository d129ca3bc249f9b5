//! One of the byte streams that share a connection. Queues are short, so a slow reader slows the writer.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// The most data in one frame that is sent.
pub const CHUNK: usize = 32 << 10;
pub const QUEUE: usize = 4;
/// Pings find a peer that has gone while its input is not being read.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// Closing with input unread would reset the connection, and lose output that the peer has yet to read.
const LINGER: Duration = Duration::from_secs(30);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub type Connection = Box<dyn Duplex>;

/// What a transport is asked to send.
pub enum Outgoing {
    Data(u32, Bytes),
    /// No more data on this channel.
    End(u32),
    Accept(u32),
    Refuse(u32),
    Ping,
    Pong(u32),
    /// The last thing on the connection.
    Close,
}

pub struct Channel {
    pub source: Source,
    pub sink: Sink,
    /// The peer has given the channel up in both directions.
    pub reset: CancellationToken,
}

pub struct Source(pub mpsc::Receiver<Bytes>);

pub struct Sink {
    id: u32,
    queue: mpsc::Sender<Outgoing>,
    alive: Arc<()>,
}

impl Channel {
    /// Dropping the returned sender ends the channel's input.
    pub fn new(id: u32, queue: &mpsc::Sender<Outgoing>) -> (Self, mpsc::Sender<Bytes>) {
        let (input_sender, source) = mpsc::channel(QUEUE);
        (
            Self {
                source: Source(source),
                sink: Sink { id, queue: queue.clone(), alive: Arc::default() },
                reset: CancellationToken::new(),
            },
            input_sender,
        )
    }
}

impl Source {
    pub async fn copy_to(mut self, mut output: impl AsyncWrite + Unpin) -> io::Result<()> {
        while let Some(data) = self.0.recv().await {
            output.write_all(&data).await?;
            output.flush().await?;
        }
        Ok(())
    }
}

/// Sending cannot fail: when the connection does, the transport drops whatever uses it.
impl Sink {
    /// Can be upgraded until the sink is dropped.
    pub fn in_use(&self) -> Weak<()> {
        Arc::downgrade(&self.alive)
    }

    pub async fn send(&self, data: impl Into<Bytes>) {
        self.queue.send(Outgoing::Data(self.id, data.into())).await.ok();
    }

    pub async fn end(&self) {
        self.queue.send(Outgoing::End(self.id)).await.ok();
    }

    /// Sends one read's worth, and returns whether `input` may have more.
    pub async fn relay(&self, input: &mut (impl AsyncRead + Unpin)) -> bool {
        let mut data = Vec::with_capacity(CHUNK);
        let more = input.read_buf(&mut data).await.is_ok_and(|count| count > 0);
        if more {
            self.send(data).await;
        }
        more
    }
}

pub async fn next_to_send(queue: &mut mpsc::Receiver<Outgoing>) -> Outgoing {
    match tokio::time::timeout(PING_INTERVAL, queue.recv()).await {
        Ok(next) => next.unwrap_or(Outgoing::Close),
        Err(_) => Outgoing::Ping,
    }
}

/// Runs `work` until it is done and its output is sent, or until the peer goes away.
pub async fn drive(
    reading: impl Future<Output = io::Result<()>>,
    writing: impl Future<Output = io::Result<()>>,
    queue: &mpsc::Sender<Outgoing>,
    work: impl Future<Output = ()>,
) {
    let working = async {
        work.await;
        queue.send(Outgoing::Close).await.ok();
        std::future::pending().await
    };
    let sending = async {
        writing.await?;
        tokio::time::sleep(LINGER).await;
        Ok(())
    };
    let ended = tokio::select! {
        ended = reading => ended,
        ended = sending => ended,
        never = working => never,
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a streaming connection has failed");
    }
}
