//! Lets in the clients whose `:authority` is a socket's path.
//!
//! grpc-go sends one when it is given a bare path to dial, as many device plugins and older CRI clients do, and the h2 crate resets
//! such a stream. This layer replaces the header's value on the way in. The new value is never longer than the old,
//! so the server's HPACK table holds at least the entries of the client's, at the same indexes.

use std::collections::VecDeque;
use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const PREFACE_LENGTH: usize = 24;
/// HTTP/2's initial limit on a frame, which the server does not raise. It also bounds a request's headers.
pub const FRAME_LIMIT: usize = 16 << 10;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

const STATIC_ENTRIES: usize = 61;
/// An entry takes at least 32 of the table's 4096 bytes.
const DYNAMIC_ENTRIES: usize = 128;
/// The name as a string literal: plain, and in HPACK's Huffman code.
const NAMES: [&[u8]; 2] = [b"\x0a:authority", b"\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];
const REPLACEMENT: &[u8] = b"\x01n";

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

fn invalid(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut head = [0; 9];
        from.read_exact(&mut head).await?;
        let [high, middle, low, kind, flags, stream @ ..] = head;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > FRAME_LIMIT {
            return Err(invalid("a frame is larger than 16 KiB"));
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        Ok(Self { kind, flags, stream: u32::from_be_bytes(stream), payload })
    }

    fn encode(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [&length[1..], &[self.kind, self.flags], &self.stream.to_be_bytes(), &self.payload].concat()
    }

    /// The part of a HEADERS frame that is neither padding nor priority.
    fn fragment(&self) -> Option<&[u8]> {
        let mut rest = self.payload.as_slice();
        if self.flags & PADDED != 0 {
            let (&padding, body) = rest.split_first()?;
            rest = body.get(..body.len().checked_sub(padding.into())?)?;
        }
        if self.flags & PRIORITY != 0 { rest.get(5..) } else { Some(rest) }
    }
}

/// Copies what a client sends, with each authority replaced. It ends only with an error.
pub async fn relay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut preface = [0; PREFACE_LENGTH];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    let mut table = Table::default();
    loop {
        let mut frame = Frame::read(&mut from).await?;
        if frame.kind == HEADERS {
            let mut block = frame.fragment().ok_or_else(|| invalid("a HEADERS frame is cut short"))?.to_vec();
            let mut flags = frame.flags;
            while flags & END_HEADERS == 0 {
                let next = Frame::read(&mut from).await?;
                block.extend(next.payload);
                if next.kind != CONTINUATION || block.len() > FRAME_LIMIT {
                    return Err(invalid("headers are interrupted, or larger than 16 KiB"));
                }
                flags = next.flags;
            }
            frame.payload = table.rewrite(&block).ok_or_else(|| invalid("headers are not valid HPACK"))?;
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        to.write_all(&frame.encode()).await?;
    }
}

/// For each entry of the client's dynamic table, newest first: whether its name is `:authority`.
#[derive(Default)]
struct Table(VecDeque<bool>);

impl Table {
    fn rewrite(&mut self, mut block: &[u8]) -> Option<Vec<u8>> {
        let mut rewritten = Vec::with_capacity(block.len());
        while let Some(&first) = block.first() {
            let field = block;
            let (prefix_bits, is_literal) = match first {
                0x80.. => (7, false),
                0x40.. => (6, true),
                0x20.. => (5, false),
                _ => (4, true),
            };
            let index = integer(&mut block, prefix_bits)?;
            let is_authority = is_literal
                && match index {
                    0 => NAMES.contains(&string(&mut block)?),
                    1..=STATIC_ENTRIES => index == 1,
                    _ => self.0.get(index - STATIC_ENTRIES - 1) == Some(&true),
                };
            rewritten.extend(&field[..field.len() - block.len()]);
            if is_literal {
                let value = string(&mut block)?;
                rewritten.extend(if is_authority && value.len() > 1 { REPLACEMENT } else { value });
            }
            if prefix_bits == 6 {
                self.0.push_front(is_authority);
                self.0.truncate(DYNAMIC_ENTRIES);
            }
        }
        Some(rewritten)
    }
}

fn integer(input: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let mask = (1 << prefix_bits) - 1;
    let mut value = usize::from(*input.split_off_first()?) & mask;
    if value < mask {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *input.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// Takes a string literal, and returns it as it is encoded, with its length.
fn string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let start = *input;
    let length = integer(input, 7)?;
    *input = input.get(length..)?;
    Some(&start[..start.len() - input.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_authority_is_replaced_however_its_name_is_given() {
        let mut table = Table::default();
        for name in [&b"\x41"[..], b"\x01", b"\x40\x0a:authority", &[b"\x10", NAMES[1]].concat(), b"\x7f\x00"] {
            let block = [b"\x83\x86", name, b"\x07/a.sock\xbe"].concat();
            assert_eq!(table.rewrite(&block).unwrap(), [b"\x83\x86", name, b"\x01n\xbe"].concat());
        }
    }

    #[test]
    fn other_headers_pass_unchanged() {
        let block = b"\x3f\xe1\x1f\x44\x04/a/b\x40\x02te\x08trailers\x7e\x03abc";
        assert_eq!(Table::default().rewrite(block).unwrap(), block);
    }

    #[test]
    fn random_bytes_never_panic_or_grow() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut table = Table::default();
        for _ in 0..50_000 {
            let block: Vec<u8> = (0..random.usize(..24)).map(|_| random.u8(..) >> random.u8(..8)).collect();
            assert!(table.rewrite(&block).is_none_or(|rewritten| rewritten.len() <= block.len()));
        }
    }

    #[tokio::test]
    async fn padded_and_continued_headers_become_one_frame() {
        let frame = |kind, flags, payload: &[u8]| Frame { kind, flags, stream: 1, payload: payload.into() }.encode();
        let preface = vec![0; PREFACE_LENGTH];
        let first = frame(HEADERS, PADDED | PRIORITY | END_STREAM, b"\x02prior\x41\x04/a\0\0");
        let input = [preface.clone(), first, frame(CONTINUATION, END_HEADERS, b"/b\x83")].concat();
        let mut output = Vec::new();
        assert_eq!(relay(input.as_slice(), &mut output).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert_eq!(output, [preface, frame(HEADERS, END_STREAM | END_HEADERS, b"\x41\x01n\x83")].concat());
    }
}
