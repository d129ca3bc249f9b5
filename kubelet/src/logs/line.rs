//! One line of a log file: `TIME STREAM TAGS TEXT`, or the JSON that Docker writes.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq)]
pub struct Line<'a> {
    pub time: Timestamp,
    pub stream: Stream,
    /// Ends in a newline unless the container's line goes on in the next one.
    pub text: Cow<'a, [u8]>,
}

impl<'a> Line<'a> {
    /// `raw` includes its newline.
    pub fn parse(raw: &'a [u8]) -> Option<Self> {
        if raw.starts_with(b"{") {
            #[derive(Deserialize)]
            struct Json {
                log: String,
                stream: Stream,
                time: Timestamp,
            }
            let Json { log, stream, time } = serde_json::from_slice(raw).ok()?;
            return Some(Self { time, stream, text: log.into_bytes().into() });
        }
        let mut fields = raw.splitn(4, |byte| *byte == b' ');
        let time = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let stream = match fields.next()? {
            b"stdout" => Stream::Stdout,
            b"stderr" => Stream::Stderr,
            _ => return None,
        };
        let partial = fields.next()?.split(|byte| *byte == b':').next() == Some(b"P");
        let text = fields.next()?;
        Some(Self { time, stream, text: text.strip_suffix(b"\n").filter(|_| partial).unwrap_or(text).into() })
    }
}
