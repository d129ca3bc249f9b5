//! `coracle exec`, over version 5 of the WebSocket protocol.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, stream};
use http::header;
use hyper_util::rt::TokioIo;
use rustix::termios::{self, OptionalActions, Termios};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::io::ReaderStream;

use super::client::{self, ContainerName, Matching, text};
use super::describe;

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const END_OF_CHANNEL: u8 = 255;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    container: ContainerName,
    /// Pass standard input to the command
    #[arg(short = 'i', long)]
    stdin: bool,
    /// Give the command a terminal
    #[arg(short, long, requires = "stdin")]
    tty: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

pub async fn run(Arguments { container, stdin, tty, command }: Arguments) -> Result<ExitCode> {
    ensure!(!tty || std::io::stdin().is_terminal(), "--tty needs a terminal on standard input");
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(command.iter().map(|word| ("command", word)))
        .finish();
    let (target, status) = container.find(Matching::WholeName).await?;
    let path = format!("/exec/{target}?{query}&input={}&output=1&error=1&tty={}", u8::from(stdin), u8::from(tty));
    let request = http::Request::get(path)
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, "websocket")
        .header(header::SEC_WEBSOCKET_VERSION, "13")
        .header(header::SEC_WEBSOCKET_KEY, generate_key())
        // Version 4, which is all that containerd has, cannot end the input.
        .header(header::SEC_WEBSOCKET_PROTOCOL, "v5.channel.k8s.io, v4.channel.k8s.io");
    let answer = client::send(request).await.map_err(|refusal| match &status["state"] {
        state if state["running"].is_object() => refusal,
        state => anyhow!("container {target} is not running: {}", describe::state(state)),
    })?;
    let upgraded = TokioIo::new(hyper::upgrade::on(answer).await?);
    let (sender, received) = WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await.split();

    let mut terminate = signal(SignalKind::terminate())?;
    let _raw = tty.then(RawTerminal::enter).transpose()?;
    let sources = [tty.then(sizes).transpose()?, stdin.then(input)];
    let send = async {
        let messages = stream::select_all(sources.into_iter().flatten());
        // A command may end without reading its input, and its status is still to be had.
        messages.map(|data| Ok(Message::binary(data))).chain(stream::pending()).forward(sender).await.ok();
        std::future::pending().await
    };
    tokio::select! {
        never = send => never,
        status = receive(received) => exit_code(&status?),
        _ = terminate.recv() => Ok(ExitCode::from(128 + libc::SIGTERM as u8)),
    }
}

fn input() -> BoxStream<'static, Vec<u8>> {
    let chunks =
        ReaderStream::with_capacity(tokio::io::stdin(), 32 << 10).filter_map(|chunk| std::future::ready(chunk.ok()));
    chunks.map(|chunk| [&[STDIN], &chunk[..]].concat()).chain(stream::iter([vec![END_OF_CHANNEL, STDIN]])).boxed()
}

/// The terminal's size now, and after each change.
fn sizes() -> Result<BoxStream<'static, Vec<u8>>> {
    let mut changes = signal(SignalKind::window_change())?;
    let moments = stream::iter([()]).chain(stream::poll_fn(move |context| changes.poll_recv(context)));
    let sizes = moments.filter_map(|()| std::future::ready(termios::tcgetwinsize(std::io::stdin()).ok()));
    Ok(sizes
        .map(|size| [&[RESIZE], json!({"Width": size.ws_col, "Height": size.ws_row}).to_string().as_bytes()].concat())
        .boxed())
}

/// Prints the command's output, and returns the status that follows it.
async fn receive(mut messages: impl Stream<Item = Result<Message, tungstenite::Error>> + Unpin) -> Result<Value> {
    let mut stdout = tokio::io::stdout();
    let mut stderr = tokio::io::stderr();
    while let Some(Ok(message)) = messages.next().await {
        let Message::Binary(data) = message else { continue };
        match &data[..] {
            [STDOUT, data @ ..] => stdout.write_all(data).await.and(stdout.flush().await)?,
            [STDERR, data @ ..] => stderr.write_all(data).await.and(stderr.flush().await)?,
            [STATUS, data @ ..] if !data.is_empty() => {
                return serde_json::from_slice(data).context("the command's status");
            }
            _ => {}
        }
    }
    bail!("the node has closed the connection before the command ended")
}

fn exit_code(status: &Value) -> Result<ExitCode> {
    match text(&status["details"]["causes"][0]["message"]).parse::<u8>() {
        _ if status["status"] == "Success" => Ok(ExitCode::SUCCESS),
        Ok(code) if status["reason"] == "NonZeroExitCode" => Ok(code.into()),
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
