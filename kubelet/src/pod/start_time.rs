//! Notes on sandboxes and containers of when something began, by the monotonic clock.
//!
//! A new daemon reads ages from them, since the wall clock may have been set meanwhile. They hold for one boot, as
//! does whatever runs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Milliseconds after the boot; negative for a pod that began in an earlier one.
const BEGAN: &str = "coracle.io/began";

fn uptime_ms() -> i64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec * 1000 + now.tv_nsec / 1_000_000
}

pub fn annotate(annotations: &mut BTreeMap<String, String>, began: Instant) {
    let age = i64::try_from(began.elapsed().as_millis()).unwrap_or(i64::MAX);
    annotations.insert(BEGAN.to_owned(), (uptime_ms() - age).to_string());
}

pub fn read(annotations: &BTreeMap<String, String>) -> Option<Instant> {
    let age = uptime_ms().checked_sub(annotations.get(BEGAN)?.parse().ok()?)?;
    Instant::now().checked_sub(Duration::from_millis(age.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_reads_back_unless_it_makes_no_sense() {
        let year = Duration::from_secs(365 * 86_400);
        let mut annotations = BTreeMap::new();
        assert_eq!(read(&annotations), None);
        annotate(&mut annotations, Instant::now() - year);
        assert_eq!((read(&annotations).unwrap().elapsed().as_secs() + 1800) / 3600, 365 * 24);
        for text in ["soon".to_owned(), i64::MAX.to_string(), i64::MIN.to_string()] {
            assert_eq!(read(&[(BEGAN.to_owned(), text)].into()), None);
        }
    }
}
