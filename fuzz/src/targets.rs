//! What must hold for any input, beyond that nothing panics, overflows, hangs or takes much memory.

use std::io::Read;
use std::time::Duration;

use bytes::BytesMut;
use tokio_util::codec::Decoder;

use crate::frame::{Frame, Reader};
use crate::log_line::Line;
use crate::manifest::{Config, Manifest};
use crate::pattern::Pattern;
use crate::platform::Platform;
use crate::quantity::Amount;
use crate::{Reference, duration, entries, log_format};

pub fn named(name: &str) -> fn(&[u8]) {
    match name {
        "spdy" => spdy,
        "log-line" => |data| drop(Line::parse(data)),
        "logs" => logs,
        "tar" => tar,
        "manifest" => manifest,
        "quantity" => |data| quantity(&String::from_utf8_lossy(data)),
        "duration" => |data| duration(&String::from_utf8_lossy(data)),
        "reference" => |data| reference(&String::from_utf8_lossy(data)),
        _ => panic!("FUZZ_TARGET: there is no target {name:?}"),
    }
}

/// The frames, with the parts of each data frame joined, and whether the stream was refused.
fn frames(wire: &[u8], piece: usize) -> (Vec<Frame>, bool) {
    let mut reader = Reader::new();
    let mut input = BytesMut::new();
    let mut frames = Vec::new();
    for piece in wire.chunks(piece) {
        input.extend_from_slice(piece);
        while let Some(frame) = reader.decode(&mut input).transpose() {
            match (frame, frames.last_mut()) {
                (Err(_), _) => return (frames, true),
                (Ok(Frame::Data { id, data, last }), Some(Frame::Data { id: open, data: so_far, last: ended }))
                    if id == *open && !*ended =>
                {
                    *so_far = [so_far.clone(), data].concat().into();
                    *ended = last;
                }
                (Ok(frame), _) => frames.push(frame),
            }
        }
    }
    (frames, false)
}

/// The input is tried as frames, and as the header block of one frame.
fn spdy(data: &[u8]) {
    assert_eq!(frames(data, 3), frames(data, usize::MAX));
    let length = data.len() as u16;
    let stored = [&[0; 10][..], &[0x78, 1, 0], &length.to_le_bytes(), &(!length).to_le_bytes(), data].concat();
    frames(&[&[0x80, 3, 0, 1][..], &(stored.len() as u32).to_be_bytes(), &stored].concat(), usize::MAX);
}

/// The input is output that is logged and read back.
fn logs(data: &[u8]) {
    let Some((size, output)) = data.split_first() else { return };
    // Each tilde stands for a run of text, so that a short input reaches the limit of a record.
    let output: Vec<u8> =
        output.iter().take(12).flat_map(|byte| vec![*byte; if *byte == b'~' { 8191 } else { 1 }]).collect();
    let read_back = |piece: usize| {
        let prefix = "2024-01-01T00:00:00Z stdout ";
        let mut log = Vec::new();
        let mut pending = Vec::new();
        output.chunks(piece).for_each(|read| log_format::lines(&mut log, prefix, &mut pending, read));
        log_format::rest(&mut log, prefix, &mut pending);
        let lines = log.split_inclusive(|byte| *byte == b'\n').map(|raw| Line::parse(raw).unwrap().text);
        lines.collect::<Vec<_>>().concat()
    };
    let ends_a_line = |at: usize| output[at..].starts_with(b"\r\n");
    let expected: Vec<u8> = (0..output.len()).filter(|at| !ends_a_line(*at)).map(|at| output[at]).collect();
    assert!(read_back(usize::from(*size) * 128 + 129) == expected);
}

/// Checksums are mended first, or hardly any input would get past its first header.
fn tar(data: &[u8]) {
    let mut data = data.to_vec();
    for block in data.chunks_exact_mut(512).filter(|block| block[148] == b'0') {
        block[148..156].fill(b' ');
        let sum = format!("{:07o}\0", block.iter().map(|byte| u32::from(*byte)).sum::<u32>());
        block[148..156].copy_from_slice(sum.as_bytes());
    }
    let mut entries = entries::Entries::new(&data[..]);
    while let Ok(Some(entry)) = entries.next() {
        assert!(entry.modified.1 < 1_000_000_000);
        if let Ok(length) = entries.read_to_end(&mut Vec::new()) {
            assert_eq!(length as u64, entry.size);
        }
    }
}

fn manifest(data: &[u8]) {
    let _ = Config::parse(data);
    if let Ok(manifest) = Manifest::parse(data) {
        let _ = manifest.entry_for(&Platform::host());
        // A digest names a file of the store.
        assert!(manifest.layers.iter().all(|layer| layer.digest.hex().bytes().all(|byte| byte.is_ascii_hexdigit())));
    }
}

fn quantity(text: &str) {
    let Ok(amount) = Amount::parse(text) else { return };
    assert_eq!([amount.decimal(), amount.binary()].map(|spelt| Amount::of(&spelt)), [amount; 2]);
    // Where the text is a plain number, floating point is a second opinion.
    if let Some(plain) = text.trim().parse::<f64>().ok().filter(|plain| plain.abs() < 1e12) {
        assert!((amount.milli() as f64 - plain * 1e3).abs() < 2.0);
    }
}

fn duration(text: &str) {
    let Some(parsed) = duration::parse(text) else { return };
    // The sum is in floating point, which is exact to the nanosecond for 104 days.
    let again = duration::parse(&duration::format(parsed)).unwrap_or(Duration::from_nanos(i64::MAX as u64));
    assert!(again.abs_diff(parsed) <= parsed.div_f64(1e15));
}

/// A second line is a pattern for the name in the first.
fn reference(text: &str) {
    let (name, pattern) = text.split_once('\n').unwrap_or((text, ""));
    let Ok(reference) = Reference::parse(name) else { return };
    assert_eq!(Reference::parse(&reference.to_string()).ok().as_ref(), Some(&reference));
    assert!(reference.repository.split('/').all(|part| !part.is_empty() && !part.starts_with('.')));
    Pattern::new(pattern).matches(&reference);
}
