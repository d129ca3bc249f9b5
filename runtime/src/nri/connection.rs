//! Calls in both directions on a plugin's socket.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use coracle_proto::nri::ttrpc::{self, Outcome, PLUGIN_CONNECTION, Packet, REQUEST, RESPONSE, RUNTIME_CONNECTION};
use coracle_proto::{Status, nri};
use futures::future::BoxFuture;
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// A plugin's call of the runtime.
pub struct Call {
    number: u32,
    pub request: ttrpc::Request,
}

pub struct Connection {
    writer: Mutex<OwnedWriteHalf>,
    /// Held during a call. The number of the next one, which must be odd, and the answers.
    calling: Mutex<(u32, mpsc::Receiver<Packet>)>,
    pub closed: CancellationToken,
}

impl Connection {
    /// Also gives the plugin's calls, and the reading of the socket, which ends when the connection is closed.
    pub fn new(socket: UnixStream) -> (Arc<Self>, mpsc::Receiver<Call>, BoxFuture<'static, io::Result<()>>) {
        let (mut reader, writer) = socket.into_split();
        let (answer, answers) = mpsc::channel(1);
        let (call, calls) = mpsc::channel(16);
        let closed = CancellationToken::new();
        let connection = Self { writer: Mutex::new(writer), calling: Mutex::new((1, answers)), closed: closed.clone() };
        let read = async move {
            let mut packets = ttrpc::Reader::default();
            loop {
                let packet = packets.next(&mut reader).await?;
                let taken = match (packet.connection, packet.kind) {
                    (PLUGIN_CONNECTION, RESPONSE) => answer.try_send(packet).is_ok(),
                    (RUNTIME_CONNECTION, REQUEST) => {
                        call.send(Call { number: packet.call, request: Message::decode(&*packet.body)? }).await.is_ok()
                    }
                    _ => false,
                };
                if !taken {
                    return Err(io::Error::other("it sent a message out of turn"));
                }
            }
        };
        let reading = async move {
            let _closing = closed.drop_guard_ref();
            closed.run_until_cancelled(read).await.unwrap_or(Ok(()))
        };
        (Arc::new(connection), calls, Box::pin(reading))
    }

    async fn send(&self, packet: Packet) -> io::Result<()> {
        let frames = packet.frames()?;
        self.writer.lock().await.write_all(&frames).await
    }

    /// The outer error is the connection's, and the inner one the plugin's own.
    pub async fn call(&self, method: &str, payload: Vec<u8>) -> io::Result<Result<Vec<u8>, Status>> {
        let timeout_nano = REQUEST_TIMEOUT.as_nanos() as i64;
        let request =
            ttrpc::Request { service: nri::PLUGIN_SERVICE.into(), method: method.into(), payload, timeout_nano };
        let body = request.encode_to_vec();
        if body.len() > ttrpc::MESSAGE_LIMIT {
            return Ok(Err(Status::resource_exhausted("the request is larger than ttrpc's limit of 4 MiB")));
        }
        let (next, answers) = &mut *self.calling.lock().await;
        let call = *next;
        *next = call.wrapping_add(2);
        let exchange = async {
            self.send(Packet { connection: PLUGIN_CONNECTION, call, kind: REQUEST, body }).await?;
            loop {
                let answer = answers.recv().await.ok_or_else(|| io::Error::other("its connection has ended"))?;
                // Any other is for a caller that has given up.
                if answer.call == call {
                    return io::Result::Ok(ttrpc::Response::decode(&*answer.body)?);
                }
            }
        };
        let late = |_| Err(io::Error::other("it did not answer in 2 seconds"));
        let ttrpc::Response { status, payload } = timeout(REQUEST_TIMEOUT, exchange).await.unwrap_or_else(late)?;
        Ok(if status.code == 0 { Ok(payload) } else { Err(Status::new(status.code.into(), status.message)) })
    }

    pub async fn answer(&self, call: &Call, result: Result<Vec<u8>, Status>) -> io::Result<()> {
        let response = match result {
            Ok(payload) => ttrpc::Response { status: Outcome::default(), payload },
            Err(fault) => {
                let status = Outcome { code: fault.code().into(), message: fault.message().into() };
                ttrpc::Response { status, payload: Vec::new() }
            }
        };
        let body = response.encode_to_vec();
        let packet = Packet { connection: RUNTIME_CONNECTION, call: call.number, kind: RESPONSE, body };
        timeout(REQUEST_TIMEOUT, self.send(packet)).await?
    }
}
