//! Durations as Go writes them: `1h30m`, `1.5s`, `100ms`.

use std::time::Duration;

/// The length, and whether the duration is less than zero.
pub fn parse_signed(text: &str) -> Option<(Duration, bool)> {
    match text.strip_prefix('-').filter(|rest| !rest.starts_with('+')) {
        Some(rest) => parse(rest).map(|length| (length, !length.is_zero())),
        None => parse(text).map(|length| (length, false)),
    }
}

pub fn parse(text: &str) -> Option<Duration> {
    if matches!(text, "0" | "+0") {
        return Some(Duration::ZERO);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    let mut nanos = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        nanos += number.parse::<f64>().ok()? * scale;
        rest = tail;
        if rest.is_empty() {
            return (nanos < i64::MAX as f64).then(|| Duration::from_nanos(nanos.round() as u64));
        }
    }
}

pub fn format(duration: Duration) -> String {
    let hours = duration.as_secs() / 3600;
    let minutes = duration.as_secs() / 60 % 60;
    let seconds = (duration.as_nanos() % 60_000_000_000) as f64 / 1e9;
    match duration.as_secs() {
        0 if !duration.is_zero() => format!("{}ms", duration.as_nanos() as f64 / 1e6),
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m{seconds}s"),
        _ => format!("{hours}h{minutes}m{seconds}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_what_go_does() {
        for (text, written) in [("0", "0s"), ("90s", "1m30s"), ("1.5h", "1h30m0s"), (".1s", "100ms"), ("2m3s", "2m3s")]
        {
            assert_eq!(format(parse(text).unwrap()), written);
        }
        for text in ["", "5", "-1s", "1d", "s", "1s2", "1..2s", "9999999999h"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn what_is_written_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let duration = Duration::from_micros(random.u64(..1 << 37) >> random.u8(..37));
            assert_eq!(parse(&format(duration)), Some(duration));
        }
    }
}
