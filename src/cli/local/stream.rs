//! The client's side of exec, attach and port-forward: version 5 of the WebSocket protocol.

use std::io::IsTerminal;

use anyhow::{Context, Result, bail, ensure};
use coracle_base::task;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use http::header;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use rustix::termios::{self, OptionalActions, Termios};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_util::io::ReaderStream;

use super::client::{self, text};

/// A process's standard input, and the data of a forwarded port.
const INPUT: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const END_OF_CHANNEL: u8 = 255;

pub type Input = Box<dyn AsyncRead + Send + Unpin>;
pub type Output<'a> = &'a mut (dyn AsyncWrite + Send + Unpin);
/// Each begins with its channel's number.
type Messages = BoxStream<'static, Vec<u8>>;

#[derive(clap::Args)]
pub struct Interaction {
    /// Pass standard input to the command
    #[arg(short = 'i', long)]
    pub stdin: bool,
    /// Give the command a terminal
    #[arg(short, long, requires = "stdin")]
    pub tty: bool,
}

pub struct Connection {
    received: stream::SplitStream<WebSocketStream<TokioIo<Upgraded>>>,
    sender: Option<stream::SplitSink<WebSocketStream<TokioIo<Upgraded>>, Message>>,
    sending: Option<tokio_util::task::AbortOnDropHandle<()>>,
}

impl Interaction {
    pub fn check(&self) -> Result<()> {
        ensure!(!self.tty || std::io::stdin().is_terminal(), "--tty needs a terminal on standard input");
        Ok(())
    }

    /// The streams that a request for an exec or an attach asks for.
    pub fn query(&self) -> String {
        format!("input={}&output=1&error=1&tty={}", u8::from(self.stdin), u8::from(self.tty))
    }

    /// Joins this process's own streams to the other's, and returns its exit code.
    pub async fn relay(&self, mut connection: Connection) -> Result<u8> {
        let mut terminate = signal(SignalKind::terminate())?;
        let _raw = self.tty.then(RawTerminal::enter).transpose()?;
        let sources = [self.tty.then(sizes).transpose()?, self.stdin.then(|| input(Box::new(tokio::io::stdin())))];
        connection.send(stream::select_all(sources.into_iter().flatten()).boxed());
        let mut stdout = tokio::io::stdout();
        tokio::select! {
            code = connection.finish(&mut stdout) => code,
            _ = terminate.recv() => Ok(128 + libc::SIGTERM as u8),
        }
    }
}

impl Connection {
    pub async fn open(path: &str) -> Result<Self> {
        let request = http::Request::get(path)
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key())
            // Version 4, which is all that containerd has, cannot end the input.
            .header(header::SEC_WEBSOCKET_PROTOCOL, "v5.channel.k8s.io, v4.channel.k8s.io");
        let upgraded = TokioIo::new(hyper::upgrade::on(client::send(request).await?).await?);
        let (sender, received) = WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await.split();
        Ok(Self { received, sender: Some(sender), sending: None })
    }

    /// Sends all of `source` in the background.
    pub fn feed(&mut self, source: Input) {
        self.send(input(source));
    }

    fn send(&mut self, messages: Messages) {
        let Some(sender) = self.sender.take() else { return };
        // A command may end without reading its input, and its status is still to be had.
        let messages = messages.map(|data| Ok(Message::binary(data))).chain(stream::pending());
        let task = task::spawn(async { messages.forward(sender).await.unwrap_or_default() });
        self.sending = Some(tokio_util::task::AbortOnDropHandle::new(task));
    }

    /// A channel's number and its next data.
    pub async fn receive(&mut self) -> Option<(u8, bytes::Bytes)> {
        loop {
            match self.received.next().await?.ok()? {
                Message::Binary(data) if data.len() > 1 => return Some((data[0], data.slice(1..))),
                _ => {}
            }
        }
    }

    /// Passes a command's output on, and returns the exit code that follows it.
    pub async fn finish(&mut self, stdout: Output<'_>) -> Result<u8> {
        let mut stderr = tokio::io::stderr();
        while let Some((channel, data)) = self.receive().await {
            match channel {
                STDOUT => stdout.write_all(&data).await.and(stdout.flush().await)?,
                STDERR => stderr.write_all(&data).await.and(stderr.flush().await)?,
                STATUS => return exit_code(&serde_json::from_slice(&data).context("the command's status")?),
                _ => {}
            }
        }
        bail!("the node has closed the connection before the command ended")
    }
}

fn input(source: Input) -> Messages {
    let chunks = ReaderStream::with_capacity(source, 32 << 10).filter_map(|chunk| std::future::ready(chunk.ok()));
    chunks.map(|chunk| [&[INPUT], &chunk[..]].concat()).chain(stream::iter([vec![END_OF_CHANNEL, INPUT]])).boxed()
}

/// The terminal's size now, and after each change.
fn sizes() -> Result<Messages> {
    let mut changes = signal(SignalKind::window_change())?;
    let moments = stream::iter([()]).chain(stream::poll_fn(move |context| changes.poll_recv(context)));
    let sizes = moments.filter_map(|()| std::future::ready(termios::tcgetwinsize(std::io::stdin()).ok()));
    Ok(sizes
        .map(|size| [&[RESIZE], json!({"Width": size.ws_col, "Height": size.ws_row}).to_string().as_bytes()].concat())
        .boxed())
}

fn exit_code(status: &Value) -> Result<u8> {
    match text(&status["details"]["causes"][0]["message"]).parse::<u8>() {
        _ if status["status"] == "Success" => Ok(0),
        Ok(code) if status["reason"] == "NonZeroExitCode" => Ok(code),
        _ => bail!("{}", text(&status["message"])),
    }
}

/// Passes every key on to the command, until it is dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> Result<Self> {
        let before = termios::tcgetattr(std::io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, &self.0).ok();
    }
}
