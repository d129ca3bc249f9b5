//! The node's own log, on standard error: klog's text layout, or one JSON object a line.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, span};

use crate::service_log;

static VERBOSITY: AtomicU32 = AtomicU32::new(0);
static JSON: AtomicBool = AtomicBool::new(false);
static QUIET: AtomicBool = AtomicBool::new(false);

/// Starts the log. `quiet` keeps only warnings and errors, in plain words, for commands that print their own output.
pub fn init(quiet: bool) {
    QUIET.store(quiet, Relaxed);
    service_log::rotate_if_full();
    let _ = tracing::subscriber::set_global_default(Log);
}

pub fn configure(json: bool, verbosity: u32) {
    JSON.store(json, Relaxed);
    set_verbosity(verbosity);
}

/// From 4, debug lines appear; from 6, trace lines and those of libraries.
pub fn set_verbosity(verbosity: u32) {
    VERBOSITY.store(verbosity, Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

fn level() -> LevelFilter {
    match VERBOSITY.load(Relaxed) {
        0 if QUIET.load(Relaxed) => LevelFilter::WARN,
        0..4 => LevelFilter::INFO,
        4..6 => LevelFilter::DEBUG,
        _ => LevelFilter::TRACE,
    }
}

/// The node opens no spans, so this keeps no state.
struct Log;

impl tracing::Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let library = || VERBOSITY.load(Relaxed) >= 6 && *metadata.level() <= Level::INFO;
        metadata.is_event() && *metadata.level() <= level() && (metadata.target().starts_with("coracle") || library())
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(level())
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line::default();
        event.record(&mut line);
        let level = *event.metadata().level();
        let source = event.metadata().target().trim_start_matches("coracle::").trim_start_matches("coracle_kubelet::");
        let text = match (JSON.load(Relaxed), QUIET.load(Relaxed)) {
            (true, _) => line.json(level, source),
            (false, true) => format!("coracle: {}", line.text()),
            (false, false) => {
                let time = jiff::Timestamp::now().strftime("%m%d %H:%M:%S.%6f");
                format!("{}{time} {:7} {source}] {}", &level.as_str()[..1], std::process::id(), line.text())
            }
        };
        let mut stderr = std::io::stderr().lock();
        service_log::rotate_if_full();
        let _ = stderr.write_all((text + "\n").as_bytes());
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[derive(Default)]
struct Line {
    message: String,
    fields: Vec<(&'static str, String)>,
}

impl tracing::field::Visit for Line {
    fn record_str(&mut self, field: &tracing::field::Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &tracing::field::Field, value: &dyn Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name => self.fields.push((name, format!("{value:?}"))),
        }
    }
}

impl Line {
    /// Control characters are escaped, so that a pod's words cannot forge a line or drive a terminal.
    fn text(&self) -> String {
        let mut text = String::with_capacity(self.message.len());
        for character in self.message.chars() {
            if character.is_control() { text.extend(character.escape_default()) } else { text.push(character) }
        }
        for (name, value) in &self.fields {
            let _ = write!(text, " {name}={value:?}");
        }
        text
    }

    fn json(&self, level: Level, source: &str) -> String {
        let mut object: serde_json::Value = self.fields.iter().map(|(name, value)| (*name, value.as_str())).collect();
        object["ts"] = json!(jiff::Timestamp::now().as_microsecond() as f64 / 1e3);
        object["caller"] = json!(source);
        object["msg"] = json!(self.message);
        object["level"] = json!(level.as_str().to_lowercase());
        match level {
            Level::ERROR => {}
            Level::WARN | Level::INFO => object["v"] = json!(0),
            Level::DEBUG => object["v"] = json!(4),
            Level::TRACE => object["v"] = json!(6),
        }
        object.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_on_one_line() {
        let line = Line { message: "a\nE0101 \x1b[2J".into(), fields: vec![("pod", "x\"\n".into())] };
        assert_eq!(line.text(), r#"a\nE0101 \u{1b}[2J pod="x\"\n""#);
        let parsed: serde_json::Value = serde_json::from_str(&line.json(Level::INFO, "here")).unwrap();
        assert_eq!((&parsed["msg"], &parsed["pod"]), (&json!(line.message), &json!("x\"\n")));
    }
}
