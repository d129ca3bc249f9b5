//! Waits between retries, spread out so that a fleet does not return to its server all at once.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(7);
/// After this long without a failure, the next one counts as the first.
const RESET_AFTER: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Backoff {
    failures: u32,
    last: Option<Instant>,
}

impl Backoff {
    pub async fn wait(&mut self) {
        if self.last.replace(Instant::now()).is_some_and(|last| last.elapsed() > RESET_AFTER) {
            self.reset();
        }
        tokio::time::sleep(self.next()).await;
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    fn next(&mut self) -> Duration {
        let ceiling = LONGEST.min(FIRST * (1 << self.failures.min(8)));
        self.failures = self.failures.saturating_add(1);
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_a_ceiling_and_differ() {
        let mut backoff = Backoff::default();
        let waits: Vec<_> = (0..100).map(|_| backoff.next()).collect();
        assert!(waits[0] <= FIRST && waits[10..].iter().all(|wait| (LONGEST / 2..=LONGEST).contains(wait)));
        assert!(waits[10..].iter().any(|wait| *wait != waits[10]));
    }
}
