//! SPDY/3.1 frames.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::{Decoder, Encoder};

use super::headers::{BLOCK_LIMIT, EMPTY_BLOCK, Headers, Inflater, STREAM_START, invalid};
use crate::streams::channel::Outgoing;

/// The control bit and the version.
const CONTROL: u16 = 0x8003;
const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const GOAWAY: u16 = 7;
const HEADERS: u16 = 8;
const FIN: u8 = 1;
const REFUSED_STREAM: u32 = 3;
/// A server's pings have even numbers.
const OWN_PING: u32 = 2;
const ID_BITS: u32 = 0x7fff_ffff;

#[derive(Debug, PartialEq)]
pub enum Frame {
    Open {
        id: u32,
        headers: Headers,
        last: bool,
    },
    Data {
        id: u32,
        data: Bytes,
        last: bool,
    },
    Reset {
        id: u32,
    },
    Ping {
        id: u32,
    },
    GoAway,
    /// Such as settings and window updates. Kubernetes' clients have no flow control.
    Ignored,
}

pub struct Reader {
    inflater: Inflater,
    /// A data frame may have 16 MiB, so it is handed on in parts: its stream, the bytes to come, and its FIN flag.
    unfinished: Option<(u32, usize, bool)>,
}

impl Reader {
    pub fn new() -> Self {
        Self { inflater: Inflater::new(), unfinished: None }
    }

    fn control(&mut self, kind: u16, last: bool, body: &[u8]) -> io::Result<Frame> {
        let from = |offset: usize| body.get(offset..).ok_or_else(|| invalid("a control frame is too short"));
        let first_word = || from(4).map(|_| (&body[..4]).get_u32());
        Ok(match kind {
            SYN_STREAM => Frame::Open { id: first_word()? & ID_BITS, headers: self.inflater.headers(from(10)?)?, last },
            SYN_REPLY | HEADERS => {
                // They mean nothing here, but later blocks refer to their bytes.
                self.inflater.headers(from(4)?)?;
                Frame::Data { id: first_word()? & ID_BITS, data: Bytes::new(), last }
            }
            RST_STREAM => Frame::Reset { id: first_word()? & ID_BITS },
            PING => Frame::Ping { id: first_word()? },
            GOAWAY => Frame::GoAway,
            _ => Frame::Ignored,
        })
    }
}

impl Decoder for Reader {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        if self.unfinished.is_none() {
            let Some(mut head) = input.get(..8) else { return Ok(None) };
            let word = head.get_u32();
            let last = head.get_u8() & FIN != 0;
            let length = head.get_uint(3) as usize;
            if word > ID_BITS {
                if (word >> 16) as u16 != CONTROL || length > BLOCK_LIMIT {
                    return Err(invalid("a control frame is not of version 3, or is larger than the limit of 16 KiB"));
                }
                if input.len() < 8 + length {
                    return Ok(None);
                }
                return self.control(word as u16, last, &input.split_to(8 + length)[8..]).map(Some);
            }
            input.advance(8);
            self.unfinished = Some((word, length, last));
        }
        let Some((id, length, last)) = self.unfinished.filter(|(_, length, _)| *length == 0 || !input.is_empty())
        else {
            return Ok(None);
        };
        let data = input.split_to(length.min(input.len())).freeze();
        self.unfinished = Some((id, length - data.len(), last)).filter(|(_, left, _)| *left > 0);
        Ok(Some(Frame::Data { id, data, last: last && self.unfinished.is_none() }))
    }
}

#[derive(Default)]
pub struct Writer {
    has_sent_headers: bool,
}

impl Encoder<Outgoing> for Writer {
    type Error = io::Error;

    fn encode(&mut self, next: Outgoing, output: &mut BytesMut) -> io::Result<()> {
        let control = |kind: u16| u32::from(CONTROL) << 16 | u32::from(kind);
        let mut put = |word: u32, flags: u8, parts: &[&[u8]]| {
            output.put_u32(word);
            output.put_u8(flags);
            output.put_uint(parts.iter().map(|part| part.len() as u64).sum(), 3);
            parts.iter().for_each(|part| output.put_slice(part));
        };
        match next {
            Outgoing::Data(id, data) => put(id, 0, &[&data]),
            Outgoing::End(id) => put(id, FIN, &[]),
            Outgoing::Accept(id) => {
                let start = if std::mem::replace(&mut self.has_sent_headers, true) { &[][..] } else { &STREAM_START };
                put(control(SYN_REPLY), 0, &[&id.to_be_bytes(), start, &EMPTY_BLOCK]);
            }
            Outgoing::Refuse(id) => put(control(RST_STREAM), 0, &[&id.to_be_bytes(), &REFUSED_STREAM.to_be_bytes()]),
            Outgoing::Ping => put(control(PING), 0, &[&OWN_PING.to_be_bytes()]),
            Outgoing::Pong(id) => put(control(PING), 0, &[&id.to_be_bytes()]),
            Outgoing::Close => {}
        }
        Ok(())
    }
}
