//! Gzip, Zstandard and plain streams, told apart by their first bytes: media types are often wrong.

use std::io::{self, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, sync_channel};

use super::invalid;

const CHUNK: usize = 128 << 10;

enum Format {
    Gzip,
    Zstd,
    Unsupported(&'static str),
    Plain,
}

fn format(start: &[u8]) -> Format {
    match start {
        [0x1f, 0x8b, 8, ..] => Format::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Format::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0] => Format::Unsupported("xz"),
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A'] => Format::Unsupported("bzip2"),
        [0x04, 0x22, 0x4d, 0x18, ..] => Format::Unsupported("lz4"),
        _ => Format::Plain,
    }
}

pub fn is_compressed(start: &[u8; 6]) -> bool {
    !matches!(format(start), Format::Plain)
}

pub fn decompress<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    input.by_ref().take(6).read_to_end(&mut start)?;
    let format = format(&start);
    let input = BufReader::with_capacity(CHUNK, Cursor::new(start).chain(input));
    Ok(match format {
        Format::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        Format::Zstd => Box::new(Zstd(zstd::Decoder::with_buffer(input)?)),
        Format::Plain => Box::new(input),
        Format::Unsupported(name) => return Err(invalid(format!("{name} is not supported; use gzip or zstd"))),
    })
}

/// Names the limit on a frame's window, which is zstd's default.
struct Zstd<R>(R);

impl<R: Read> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.to_string().contains("too much memory") {
            true => invalid("the zstd window is larger than the limit of 128 MiB"),
            false => error,
        })
    }
}

/// Decompresses `input` on a second thread, a few chunks ahead of `consume`.
pub fn read_ahead<T>(input: impl Read + Send, consume: impl FnOnce(Chunks) -> io::Result<T>) -> io::Result<T> {
    let (sender, receiver) = sync_channel(4);
    std::thread::scope(|scope| {
        std::thread::Builder::new().name("decompress".into()).spawn_scoped(scope, move || {
            let produce = || {
                let mut plain = decompress(input)?;
                loop {
                    let mut chunk = Vec::with_capacity(CHUNK);
                    if plain.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)? == 0
                        || sender.send(Ok(chunk)).is_err()
                    {
                        return Ok(());
                    }
                }
            };
            if let Err(error) = produce() {
                sender.send(Err(error)).ok();
            }
        })?;
        consume(Chunks { receiver, current: Cursor::default() })
    })
}

pub struct Chunks {
    receiver: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            let Ok(chunk) = self.receiver.recv() else { return Ok(0) };
            self.current = Cursor::new(chunk?);
        }
        self.current.read(buffer)
    }
}
