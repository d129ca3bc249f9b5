//! Exec and attach: joins a client's channels to a process.

use std::time::Duration;

use coracle_proto::Status;
use coracle_proto::cri::{AttachRequest, ExecRequest};
use serde::Deserialize;
use serde_json::json;

use super::channel::{Channel, Connection, Sink, Source};
use super::handshake::Negotiated;
use super::{spdy, websocket};
use crate::session::{Output, Resize, Session, StreamTarget};

/// How long a SPDY client may take to open its streams.
const OPENING_TIMEOUT: Duration = Duration::from_secs(30);
/// In the order of their WebSocket channel numbers.
const STREAM_TYPES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
const RESIZE_MESSAGE_LIMIT: usize = 4096;

pub enum Command {
    Exec(ExecRequest),
    Attach(AttachRequest),
}

type Channels = [Option<Channel>; 5];

impl Command {
    /// Which of [`STREAM_TYPES`] the request needs.
    fn wanted(&self) -> [bool; 5] {
        let (stdin, stdout, stderr, tty) = match self {
            Self::Exec(request) => (request.stdin, request.stdout, request.stderr, request.tty),
            Self::Attach(request) => (request.stdin, request.stdout, request.stderr, request.tty),
        };
        [stdin, stdout, stderr && !tty, true, tty]
    }

    pub async fn serve(self, target: &dyn StreamTarget, connection: Connection, negotiated: Negotiated) {
        let mut wanted = self.wanted();
        let version = negotiated.version();
        if negotiated.websocket {
            let work = async |all: Vec<Channel>| {
                let mut all = all.into_iter();
                let channels = wanted.map(|wanted| all.next().filter(|_| wanted));
                // An empty message tells the client that the connection is ready.
                if let Some(first) = channels[1..].iter().flatten().next() {
                    first.sink.send(Vec::new()).await;
                }
                self.run(target, channels, version).await;
            };
            return websocket::serve(connection, negotiated.base64(), STREAM_TYPES.len() as u32, work).await;
        }
        wanted[4] &= version >= 3;
        let work = async |streams| match tokio::time::timeout(OPENING_TIMEOUT, accept_streams(streams, wanted)).await {
            Ok(Some(channels)) => self.run(target, channels, version).await,
            _ => tracing::warn!("a client did not open the streams of its exec or attach"),
        };
        spdy::serve(connection, work).await;
    }

    async fn run(self, target: &dyn StreamTarget, channels: Channels, version: u8) {
        let [stdin, stdout, stderr, status, resize] = channels;
        let stdin = stdin.map(|channel| (channel.source, channel.sink)).unzip();
        let resize = resize.map(|channel| channel.source);
        // Input on an output's channel is dropped, so that it cannot block the connection.
        let [stdout, stderr, status] = [stdout, stderr, status].map(|channel| channel.map(|channel| channel.sink));
        let session = match self {
            Self::Exec(request) => target.exec(request).await,
            Self::Attach(request) => target.attach(request).await,
        };
        let outcome = match session {
            Ok(session) => relay_session(session, stdin.0, [&stdout, &stderr], resize).await,
            Err(error) => Err(error),
        };
        if let Some((status, text)) = status.as_ref().zip(report(&outcome, version)) {
            status.send(text).await;
        }
        for sink in [stdin.1, stdout, stderr, status].iter().flatten() {
            sink.end().await;
        }
    }
}

async fn accept_streams(mut streams: spdy::Streams, wanted: [bool; 5]) -> Option<Channels> {
    let mut channels = Channels::default();
    while channels.iter().zip(wanted).any(|(channel, wanted)| wanted && channel.is_none()) {
        let (headers, channel) = streams.recv().await?;
        let place = STREAM_TYPES.iter().position(|kind| headers.get("streamType") == Some(kind));
        if let Some(place) = place.filter(|place| wanted[*place]) {
            channels[place] = Some(channel);
        }
    }
    Some(channels)
}

/// Returns once all output is sent and the process has ended. Input may still be flowing then.
async fn relay_session(
    session: Session,
    stdin: Option<Source>,
    [stdout, stderr]: [&Option<Sink>; 2],
    sizes: Option<Source>,
) -> Result<i32, Status> {
    let input = async {
        if let Some((source, process)) = stdin.zip(session.stdin) {
            // A process may close its input early, and that is no fault.
            source.copy_to(process).await.ok();
        }
    };
    let resizing = async {
        if let Some((sizes, resize)) = sizes.zip(session.resize) {
            follow_sizes(sizes, resize).await;
        }
    };
    let forwarding_input = async {
        tokio::join!(resizing, input);
        std::future::pending().await
    };
    let ending = async { tokio::join!(drain(session.stdout, stdout), drain(session.stderr, stderr), session.exit).2 };
    tokio::select! {
        biased;
        never = forwarding_input => never,
        outcome = ending => outcome,
    }
}

async fn drain(output: Option<Output>, sink: &Option<Sink>) {
    if let Some((mut output, sink)) = output.zip(sink.as_ref()) {
        while sink.relay(&mut output).await {}
    }
}

/// Sizes are JSON objects, one after another, cut into messages anywhere.
async fn follow_sizes(mut source: Source, resize: Resize) {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Size {
        #[serde(alias = "width")]
        width: u16,
        #[serde(alias = "height")]
        height: u16,
    }
    let mut pending = Vec::new();
    while let Some(data) = source.0.recv().await {
        pending.extend_from_slice(&data);
        let mut sizes = serde_json::Deserializer::from_slice(&pending).into_iter();
        while let Some(Ok(Size { width, height })) = sizes.next() {
            resize(width, height);
        }
        pending.drain(..sizes.byte_offset());
        if pending.len() > RESIZE_MESSAGE_LIMIT {
            return;
        }
    }
}

/// From version 4 on it is a `Status` object. Before, it is the text of a fault, or nothing.
fn report(outcome: &Result<i32, Status>, version: u8) -> Option<String> {
    let status = match outcome {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => json!({
            "metadata": {}, "status": "Failure", "reason": "NonZeroExitCode",
            "message": format!("command terminated with non-zero exit code: exit status {code}"),
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
        Err(error) => json!({
            "metadata": {}, "status": "Failure", "reason": "InternalError", "code": 500,
            "message": format!("Internal error occurred: error executing command in container: {}", error.message()),
        }),
    };
    if version >= 4 { Some(status.to_string()) } else { status["message"].as_str().map(str::to_owned) }
}
