//! The events that wait for the API server, already counted and thinned out.

use std::collections::VecDeque;
use std::io::BufRead;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::Notify;

use super::Event;
use super::correlate::{Correlator, Series};

/// Events that can wait. Later ones are dropped.
const CAPACITY: usize = 1000;

#[derive(Default)]
pub struct Outbox {
    contents: Mutex<Contents>,
    filled: Notify,
}

#[derive(Default)]
struct Contents {
    correlator: Correlator,
    /// When each event was recorded, and what it repeats.
    heads: VecDeque<(Instant, Series)>,
    /// The events, a line of JSON each. As values, a backlog's strings would pin ten times their size of the heap.
    lines: VecDeque<u8>,
}

pub struct QueuedEvent {
    pub event: Event,
    pub series: Series,
    pub recorded: Instant,
    /// How many others wait.
    pub behind: usize,
}

impl Outbox {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn put(&self, event: &Event) {
        let mut contents = self.lock();
        let now = Instant::now();
        if contents.heads.len() == CAPACITY {
            let object = event.subject.name.as_str();
            let reason = event.reason.as_str();
            tracing::debug!(object, reason, "an event is dropped: {CAPACITY} others wait for the API server");
        } else if let (Some(series), Ok(line)) = (contents.correlator.admit(event, now), serde_json::to_vec(event)) {
            contents.heads.push_back((now, series));
            contents.lines.extend(line.iter().chain(b"\n"));
            self.filled.notify_one();
        }
    }

    /// Stops counting the events of an object that is gone. Those that wait are still sent.
    pub fn forget(&self, uid: &str) {
        self.lock().correlator.forget(uid);
    }

    pub async fn next(&self) -> QueuedEvent {
        loop {
            if let Some(queued) = self.take() {
                return queued;
            }
            self.filled.notified().await;
        }
    }

    fn take(&self) -> Option<QueuedEvent> {
        let mut contents = self.lock();
        let (recorded, series) = contents.heads.pop_front()?;
        let line = (&mut contents.lines).lines().next()?.ok()?;
        let behind = contents.heads.len();
        if behind == 0 {
            (contents.heads, contents.lines) = Default::default();
        }
        Some(QueuedEvent { event: serde_json::from_str(&line).ok()?, series, recorded, behind })
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::events::{Kind, subject};

    fn event(uid: usize, message: &str) -> Event {
        let mut subject = subject(&crate::events::test_pod(), String::new());
        subject.uid = uid.to_string();
        Event {
            subject,
            kind: Kind::Warning,
            reason: "Failed".into(),
            message: message.into(),
            at: Timestamp::now(),
            count: 1,
        }
    }

    fn drain(outbox: &Outbox) -> Vec<QueuedEvent> {
        std::iter::from_fn(|| outbox.take()).collect()
    }

    #[test]
    fn events_come_out_whole_and_in_order() {
        let outbox = Outbox::default();
        let mut draw = fastrand::Rng::with_seed(8);
        let mut waiting = VecDeque::new();
        for uid in 0..3000 {
            let signs = ['\n', '\r', '"', '\\', '\0', 'é', '🦆', 'a'];
            let event = event(uid, &(0..draw.usize(..99)).map(|_| signs[draw.usize(..8)]).collect::<String>());
            outbox.put(&event);
            waiting.push_back(event);
            for _ in 0..draw.usize(..3).min(waiting.len()) {
                let queued = outbox.take().unwrap();
                let event = waiting.pop_front().unwrap();
                assert_eq!((format!("{:?}", queued.event), queued.behind), (format!("{event:?}"), waiting.len()));
            }
        }
    }

    #[test]
    fn a_full_outbox_still_forgets_and_an_emptied_one_holds_no_memory() {
        let outbox = Outbox::default();
        (0..CAPACITY + 5).for_each(|uid| outbox.put(&event(uid, "down")));
        outbox.forget(&(CAPACITY - 1).to_string());
        assert_eq!(drain(&outbox).last().unwrap().event.subject.uid, (CAPACITY - 1).to_string());
        let contents = outbox.lock();
        assert_eq!((contents.heads.capacity(), contents.lines.capacity()), (0, 0));
        drop(contents);
        [CAPACITY - 2, CAPACITY - 1].into_iter().for_each(|uid| outbox.put(&event(uid, "down")));
        assert_eq!(drain(&outbox).iter().map(|queued| queued.series.count).collect::<Vec<_>>(), [2, 1]);
    }

    #[test]
    fn one_pods_flood_crowds_out_no_other() {
        let outbox = Outbox::default();
        (0..2 * CAPACITY).for_each(|_| outbox.put(&event(1, "down")));
        outbox.put(&event(2, "down"));
        let sent = drain(&outbox);
        assert_eq!((sent.len(), sent[25].event.subject.uid.as_str()), (26, "2"));
    }
}
