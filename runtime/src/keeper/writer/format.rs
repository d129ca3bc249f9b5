//! CRI's log format: `<time> <stream> F|P <text>`.

/// Longer lines are split into partial records.
pub const LINE_LIMIT: usize = 16 << 10;

/// What each record of one read starts with.
pub fn prefix(stream: &str) -> String {
    format!("{:.9} {stream} ", jiff::Timestamp::now())
}

fn record(out: &mut Vec<u8>, prefix: &str, tag: &[u8], text: &[u8]) {
    for part in [prefix.as_bytes(), tag, text, b"\n"] {
        out.extend_from_slice(part);
    }
}

/// Writes all but the last piece of an overlong text, and returns that piece.
fn split<'a>(out: &mut Vec<u8>, prefix: &str, mut text: &'a [u8]) -> &'a [u8] {
    while text.len() > LINE_LIMIT {
        record(out, prefix, b"P ", &text[..LINE_LIMIT]);
        text = &text[LINE_LIMIT..];
    }
    text
}

/// Appends the records that `read` completes to `out`. An unfinished line waits in `pending`.
pub fn lines(out: &mut Vec<u8>, prefix: &str, pending: &mut Vec<u8>, read: &[u8]) {
    for piece in read.split_inclusive(|byte| *byte == b'\n') {
        let mut joined = std::mem::take(pending);
        let text = if joined.is_empty() {
            piece
        } else {
            joined.extend_from_slice(piece);
            &joined
        };
        match text.strip_suffix(b"\n") {
            Some(line) => {
                let last = split(out, prefix, line.strip_suffix(b"\r").unwrap_or(line));
                record(out, prefix, b"F ", last);
            }
            None => *pending = split(out, prefix, text).to_vec(),
        }
    }
}

/// Writes out an unfinished line at the end of its stream.
pub fn rest(out: &mut Vec<u8>, prefix: &str, pending: &mut Vec<u8>) {
    if !pending.is_empty() {
        record(out, prefix, b"P ", &std::mem::take(pending));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_whole_however_they_were_read() {
        let mut out = Vec::new();
        let mut pending = Vec::new();
        for read in ["on", "e\n\ntwo\r", "\nthr", "ee"] {
            lines(&mut out, "t ", &mut pending, read.as_bytes());
        }
        rest(&mut out, "t ", &mut pending);
        assert_eq!(String::from_utf8(out).unwrap(), "t F one\nt F \nt F two\nt P three\n");
    }

    #[test]
    fn records_give_back_what_was_written() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let spacing = [3, 500, 40_000][seed as usize % 3];
            let byte = |_| if random.u32(..spacing) == 0 { b'\n' } else { random.u8(14..) };
            let written: Vec<u8> = (0..70_000).map(byte).collect();
            let mut out = Vec::new();
            let mut pending = Vec::new();
            written.chunks(random.usize(100..66_000)).for_each(|read| lines(&mut out, "", &mut pending, read));
            rest(&mut out, "", &mut pending);
            let mut recovered = Vec::<u8>::new();
            for record in out.split_inclusive(|byte| *byte == b'\n') {
                assert!(record.len() <= LINE_LIMIT + 3, "seed {seed}");
                recovered.extend(&record[2..record.len() - usize::from(record[0] == b'P')]);
            }
            assert!(recovered == written, "seed {seed}");
        }
    }
}
