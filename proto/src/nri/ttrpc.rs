//! ttrpc, as NRI carries it: two connections in one socket, one for the calls of each side.
//!
//! The socket carries frames, each with its connection's number and its length. The frames of one connection form a
//! stream of messages, each with its length, its call's number, its kind and flags.

use std::io::{self, ErrorKind};

use tokio::io::{AsyncRead, AsyncReadExt};

/// The runtime's calls of the plugin, and their answers.
pub const PLUGIN_CONNECTION: u32 = 1;
/// The plugin's calls of the runtime, and their answers.
pub const RUNTIME_CONNECTION: u32 = 2;
pub const MESSAGE_LIMIT: usize = 4 << 20;
pub const REQUEST: u8 = 1;
pub const RESPONSE: u8 = 2;
const HEADER: usize = 10;
/// Go's side hands each frame to one read, which fails if the frame is larger than its buffer. It reads the start of a
/// message into a buffer of this size, and the rest in one piece.
const FIRST_FRAME: usize = 4096;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
    #[prost(int64, tag = "4")]
    pub timeout_nano: i64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Response {
    #[prost(message, required, tag = "1")]
    pub status: Outcome,
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}

/// A gRPC status.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Outcome {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub connection: u32,
    pub call: u32,
    pub kind: u8,
    pub body: Vec<u8>,
}

fn too_large() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a message is larger than ttrpc's limit of 4 MiB")
}

fn number(bytes: &[u8]) -> u32 {
    bytes.iter().take(4).fold(0, |number, byte| number << 8 | u32::from(*byte))
}

impl Packet {
    /// What is written to the socket.
    pub fn frames(&self) -> io::Result<Vec<u8>> {
        if self.body.len() > MESSAGE_LIMIT {
            return Err(too_large());
        }
        let length = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
        let message = [&length(&self.body)[..], &self.call.to_be_bytes(), &[self.kind, 0], &self.body].concat();
        let (first, rest) = message.split_at(message.len().min(FIRST_FRAME));
        let mut frames = Vec::new();
        for frame in [first, rest].into_iter().filter(|frame| !frame.is_empty()) {
            frames.extend(self.connection.to_be_bytes());
            frames.extend(length(frame));
            frames.extend(frame);
        }
        Ok(frames)
    }
}

/// Holds the unfinished message of each connection.
#[derive(Default)]
pub struct Reader([Vec<u8>; 2]);

impl Reader {
    pub async fn next(&mut self, socket: &mut (dyn AsyncRead + Send + Unpin)) -> io::Result<Packet> {
        loop {
            for (connection, bytes) in (PLUGIN_CONNECTION..).zip(&mut self.0).filter(|(_, it)| it.len() >= HEADER) {
                let length = number(bytes) as usize;
                if length > MESSAGE_LIMIT {
                    return Err(too_large());
                }
                if bytes.len() >= HEADER + length {
                    let rest = bytes.split_off(HEADER + length);
                    let mut header = std::mem::replace(bytes, rest);
                    let body = header.split_off(HEADER);
                    return Ok(Packet { connection, call: number(&header[4..]), kind: header[8], body });
                }
            }
            let mut header = [0; 8];
            socket.read_exact(&mut header).await?;
            let stream = self.0.get_mut(number(&header).wrapping_sub(PLUGIN_CONNECTION) as usize);
            let stream = stream.ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "it does not speak NRI"))?;
            let length = number(&header[4..]) as usize;
            if length > HEADER + MESSAGE_LIMIT {
                return Err(too_large());
            }
            let known = stream.len();
            stream.resize(known + length, 0);
            socket.read_exact(&mut stream[known..]).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_is_written_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let packet = |call| {
            let length = random.choice([0, 1, 4085, 4086, 4087, 20_000]).unwrap();
            Packet { connection: random.u32(1..=2), call, kind: REQUEST, body: vec![random.u8(..); length] }
        };
        let packets: Vec<_> = (0..100).map(packet).collect();
        let bytes: Vec<_> = packets.iter().flat_map(|packet| packet.frames().unwrap()).collect();
        let mut socket = &bytes[..];
        let mut reader = Reader::default();
        for packet in packets {
            assert_eq!(reader.next(&mut socket).await.unwrap(), packet);
        }
    }

    #[tokio::test]
    async fn a_length_past_the_limit_is_refused_before_its_bytes_come() {
        let frame = b"\0\0\0\x01\xff\xff\xff\xff";
        let message = b"\0\0\0\x02\0\0\0\x0a\xff\xff\xff\xff\0\0\0\x01\x01\0";
        for mut bytes in [&frame[..], &message[..], b"GET / HTTP/1.1\r\n"] {
            assert_eq!(Reader::default().next(&mut bytes).await.unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }
}
