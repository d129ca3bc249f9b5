//! One websocket message: zigzag varints for an id, the stream and the type, then the payload.

use anyhow::{Context, Result};
use prost::encoding::{decode_varint, encode_varint};

use crate::tunnel::streams::{Incoming, Outgoing, StreamId};

const DATA: i64 = 1;
const CONNECT: i64 = 2;
const ERROR: i64 = 3;
const PAUSE: i64 = 6;
const RESUME: i64 = 7;
/// Data and connect frames carry a deadline in milliseconds, which nobody reads.
const DEADLINE: i64 = 15_000;

fn take(frame: &mut &[u8]) -> Result<i64> {
    let zigzag = decode_varint(frame).context("the server sent a malformed frame")?;
    Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
}

fn put(number: i64, frame: &mut Vec<u8>) {
    encode_varint(((number << 1) ^ (number >> 63)).cast_unsigned(), frame);
}

/// None for a type that only servers exchange.
pub fn decode(mut frame: &[u8]) -> Result<Option<(StreamId, Incoming)>> {
    take(&mut frame)?;
    let stream = StreamId(take(&mut frame)?);
    let kind = take(&mut frame)?;
    if matches!(kind, DATA | CONNECT) {
        take(&mut frame)?;
    }
    let message = match kind {
        DATA => Incoming::Data(frame.to_vec()),
        CONNECT => {
            let text = String::from_utf8_lossy(frame);
            let (network, address) = text.split_once('/').unwrap_or_default();
            Incoming::Dial { network: network.to_owned(), address: address.to_owned() }
        }
        ERROR => Incoming::Close,
        PAUSE => Incoming::Pause,
        RESUME => Incoming::Resume,
        _ => return Ok(None),
    };
    Ok(Some((stream, message)))
}

/// None for what the protocol does not say.
pub fn encode(id: i64, stream: StreamId, message: Outgoing) -> Option<Vec<u8>> {
    let (kind, payload) = match message {
        Outgoing::Dialed => return None,
        Outgoing::Data(bytes) => (DATA, bytes),
        Outgoing::Refused(cause) | Outgoing::Closed(Some(cause)) => (ERROR, cause.into_bytes()),
        Outgoing::Closed(None) => (ERROR, b"EOF".into()),
        Outgoing::Pause => (PAUSE, Vec::new()),
        Outgoing::Resume => (RESUME, Vec::new()),
    };
    let mut frame = Vec::with_capacity(32 + payload.len());
    for number in [id, stream.0, kind].into_iter().chain((kind == DATA).then_some(DEADLINE)) {
        put(number, &mut frame);
    }
    frame.extend(payload);
    Some(frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_laid_out_as_go_writes_them() {
        let dial = Incoming::Dial { network: "tcp".into(), address: "[::1]:10250".into() };
        assert_eq!(decode(b"\x01\x04\x04\xb0\xea\x01tcp/[::1]:10250").unwrap(), Some((StreamId(2), dial)));
        assert_eq!(encode(1, StreamId(64), Outgoing::Data(b"hi".into())).unwrap(), b"\x02\x80\x01\x02\xb0\xea\x01hi");
        assert_eq!(encode(1, StreamId(2), Outgoing::Closed(None)).unwrap(), b"\x02\x04\x06EOF");
    }

    #[test]
    fn data_comes_back_whole_and_a_cut_header_is_an_error() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..1000 {
            let stream = StreamId(random.i64(..));
            let bytes: Vec<u8> = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
            let frame = encode(random.i64(..), stream, Outgoing::Data(bytes.clone())).unwrap();
            assert!(decode(&frame[..random.usize(..frame.len() - bytes.len())]).is_err());
            assert_eq!(decode(&frame).unwrap(), Some((stream, Incoming::Data(bytes))));
        }
    }
}
