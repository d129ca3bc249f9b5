//! Counts repeats, combines similar events and thins out a flood, by upstream's rules.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use coracle_base::rate_limit::RateLimit;
use jiff::Timestamp;

use super::{Event, Kind};

/// An object may have this many events of a kind at once, and then one for each `REFILL`.
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(300);
/// This many messages with one reason, none more than `SIMILAR_WITHIN` after the last, become one event.
const SIMILAR: usize = 10;
const SIMILAR_WITHIN: Duration = Duration::from_secs(600);
/// Objects whose events are remembered.
const OBJECTS: usize = 512;
/// Distinct events that are remembered for each.
const SERIES: usize = 64;

/// The occurrences that share one Event object.
#[derive(Clone, Copy, Debug)]
pub struct Series {
    key: u64,
    reason: u64,
    latest: Instant,
    pub first: Timestamp,
    pub count: u32,
    pub combined: bool,
}

struct History {
    rate_limit: RateLimit,
    series: Vec<Series>,
}

#[derive(Default)]
pub struct Correlator {
    hasher: RandomState,
    objects: HashMap<u64, History>,
}

impl Correlator {
    /// Counts the event, and returns its series unless its object has had too many.
    pub fn admit(&mut self, event: &Event, now: Instant) -> Option<Series> {
        let object = self.hasher.hash_one((&event.subject.uid, event.kind));
        if self.objects.len() >= OBJECTS && !self.objects.contains_key(&object) {
            let oldest = self
                .objects
                .iter()
                .min_by_key(|(_, history)| history.series.last().map(|series| series.latest))
                .map(|(key, _)| *key);
            self.objects.remove(&oldest?);
        }
        let fresh = || History { rate_limit: RateLimit::new(REFILL, BURST, now), series: Vec::new() };
        let history = self.objects.entry(object).or_insert_with(fresh);

        let reason = self.hasher.hash_one(&event.reason);
        let exact = self.hasher.hash_one((&event.reason, &event.subject.field_path, &event.message));
        let similar = history
            .series
            .iter()
            .filter(|series| series.reason == reason && series.key != exact && now - series.latest < SIMILAR_WITHIN);
        let combined = similar.count() + 1 >= SIMILAR;
        let key = if combined { reason } else { exact };

        let mut series = match history.series.iter().position(|series| series.key == key) {
            Some(at) => history.series.remove(at),
            None => Series { key, reason, latest: now, first: event.at, count: 0, combined },
        };
        series.count += 1;
        series.latest = now;
        if history.series.len() == SERIES {
            history.series.remove(0);
        }
        history.series.push(series);
        history.rate_limit.take(now).then_some(series)
    }

    pub fn forget(&mut self, uid: &str) {
        for kind in [Kind::Normal, Kind::Warning] {
            self.objects.remove(&self.hasher.hash_one((uid, kind)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::subject;

    fn event(kind: Kind, message: &str) -> Event {
        let subject = subject(&crate::events::test_pod(), String::new());
        Event { subject, kind, reason: "Unhealthy".into(), message: message.into(), at: Timestamp::now(), count: 1 }
    }

    #[test]
    fn a_flood_is_counted_but_sent_once_in_five_minutes() {
        let mut correlator = Correlator::default();
        let now = Instant::now();
        let sent: Vec<_> = (0..40).filter_map(|_| correlator.admit(&event(Kind::Warning, "down"), now)).collect();
        assert_eq!(sent.iter().map(|series| series.count).collect::<Vec<_>>(), (1..=25).collect::<Vec<_>>());
        assert_eq!(correlator.admit(&event(Kind::Normal, "down"), now).unwrap().count, 1);
        assert_eq!(correlator.admit(&event(Kind::Warning, "down"), now + REFILL).unwrap().count, 41);
        correlator.forget(&event(Kind::Normal, "").subject.uid);
        assert!(correlator.objects.is_empty());
    }

    #[test]
    fn the_tenth_wording_of_a_reason_starts_a_combined_event() {
        let mut correlator = Correlator::default();
        let now = Instant::now();
        let sent = (0..12).map(|n| correlator.admit(&event(Kind::Warning, &n.to_string()), now).unwrap());
        let last: Vec<_> = sent.map(|series| (series.combined, series.count)).skip(8).collect();
        assert_eq!(last, [(false, 1), (true, 1), (true, 2), (true, 3)]);
    }
}
