//! Konnectivity's packets, and what they mean for a tunnel's streams.

use std::collections::BTreeMap;

use prost::Message;

use crate::tunnel::streams::{Incoming, Outgoing, StreamId};

const DIAL_RSP: i32 = 1;
const CLOSE_RSP: i32 = 3;
const DATA: i32 = 4;

/// The fields after the first are a `oneof`, which on the wire is the same.
#[derive(Message, PartialEq)]
pub struct Packet {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(message, optional, tag = "2")]
    dial_request: Option<DialRequest>,
    #[prost(message, optional, tag = "3")]
    dial_response: Option<DialResponse>,
    #[prost(message, optional, tag = "4")]
    data: Option<Data>,
    #[prost(message, optional, tag = "5")]
    close_request: Option<CloseRequest>,
    #[prost(message, optional, tag = "6")]
    close_response: Option<CloseResponse>,
}

#[derive(Message, PartialEq)]
struct DialRequest {
    #[prost(string, tag = "1")]
    protocol: String,
    #[prost(string, tag = "2")]
    address: String,
    #[prost(int64, tag = "3")]
    random: i64,
}

#[derive(Message, PartialEq)]
struct DialResponse {
    #[prost(string, tag = "1")]
    error: String,
    #[prost(int64, tag = "2")]
    connect_id: i64,
    #[prost(int64, tag = "3")]
    random: i64,
}

#[derive(Message, PartialEq)]
struct Data {
    #[prost(int64, tag = "1")]
    connect_id: i64,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

#[derive(Message, PartialEq)]
struct CloseRequest {
    #[prost(int64, tag = "1")]
    connect_id: i64,
}

#[derive(Message, PartialEq)]
struct CloseResponse {
    #[prost(string, tag = "1")]
    error: String,
    #[prost(int64, tag = "2")]
    connect_id: i64,
}

/// The server names a dial by a random number, and the agent's answer gives the stream its id.
pub struct Translator {
    last_id: i64,
    unanswered: BTreeMap<StreamId, i64>,
}

impl Translator {
    /// The server keeps streams by agent and id, so a new tunnel must not use the ids of one that it still remembers.
    pub fn starting_after(last_id: i64) -> Self {
        Self { last_id, unanswered: BTreeMap::new() }
    }

    pub fn incoming(&mut self, packet: Packet) -> Option<(StreamId, Incoming)> {
        if let Some(DialRequest { protocol, address, random }) = packet.dial_request {
            self.last_id += 1;
            self.unanswered.insert(StreamId(self.last_id), random);
            return Some((StreamId(self.last_id), Incoming::Dial { network: protocol, address }));
        }
        let data = packet.data.map(|data| (StreamId(data.connect_id), Incoming::Data(data.data)));
        data.or(packet.close_request.map(|close| (StreamId(close.connect_id), Incoming::Close)))
    }

    /// None for a pause or a resume, which the protocol lacks.
    pub fn outgoing(&mut self, stream: StreamId, message: Outgoing) -> Option<Packet> {
        let connect_id = stream.0;
        let mut answer = |connect_id, error| {
            let dial_response = Some(DialResponse { error, connect_id, random: self.unanswered.remove(&stream)? });
            Some(Packet { kind: DIAL_RSP, dial_response, ..Packet::default() })
        };
        match message {
            Outgoing::Dialed => answer(connect_id, String::new()),
            Outgoing::Refused(cause) => answer(0, cause),
            Outgoing::Data(data) => {
                Some(Packet { kind: DATA, data: Some(Data { connect_id, data }), ..Packet::default() })
            }
            Outgoing::Closed(cause) => {
                let close_response = Some(CloseResponse { error: cause.unwrap_or_default(), connect_id });
                Some(Packet { kind: CLOSE_RSP, close_response, ..Packet::default() })
            }
            Outgoing::Pause | Outgoing::Resume => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dial_is_answered_once_under_the_servers_number() {
        let mut translator = Translator::starting_after(4);
        let request = Packet::decode(&b"\x12\x0c\x0a\x03tcp\x12\x03a:1\x18\x2a"[..]).unwrap();
        let (stream, dial) = translator.incoming(request).unwrap();
        assert_eq!(dial, Incoming::Dial { network: "tcp".into(), address: "a:1".into() });
        assert_eq!(
            translator.outgoing(stream, Outgoing::Dialed).unwrap().encode_to_vec(),
            b"\x08\x01\x1a\x04\x10\x05\x18\x2a"
        );
        assert_eq!(translator.outgoing(stream, Outgoing::Dialed), None);
    }
}
