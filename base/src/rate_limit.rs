//! A token bucket, kept as the moment at which it is full again.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

pub struct RateLimit {
    refill: Duration,
    burst: u32,
    full_at: Mutex<Instant>,
}

impl RateLimit {
    /// Starts full, and gains a token for each `refill`.
    pub fn new(refill: Duration, burst: u32, at: Instant) -> Self {
        Self { refill, burst: burst.max(1), full_at: Mutex::new(at) }
    }

    /// A `rate` of 0 is no limit.
    pub fn per_second(rate: u32, burst: u32) -> Self {
        Self::new(Duration::from_secs(1).checked_div(rate).unwrap_or_default(), burst, Instant::now())
    }

    /// Books the next token and says how long it is until then, unless that is longer than `longest_wait`.
    fn reserve(&self, now: Instant, longest_wait: Duration) -> Option<Duration> {
        let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
        let later = now.max(*full_at) + self.refill;
        let wait = (later - now).saturating_sub(self.refill * self.burst);
        (wait <= longest_wait).then(|| {
            *full_at = later;
            wait
        })
    }

    /// Takes a token if there is one.
    pub fn take(&self, now: Instant) -> bool {
        self.reserve(now, Duration::ZERO).is_some()
    }

    /// Waits for a token. Callers are served in order.
    pub async fn wait(&self) {
        if let Some(wait) = self.reserve(Instant::now(), Duration::MAX).filter(|wait| !wait.is_zero()) {
            tokio::time::sleep(wait).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_the_rest_is_spaced() {
        let now = Instant::now();
        let limit = RateLimit::new(Duration::from_millis(100), 2, now);
        assert_eq!([(); 4].map(|()| limit.reserve(now, Duration::MAX).unwrap().as_millis()), [0, 0, 100, 200]);
        assert!(!limit.take(now + Duration::from_millis(299)));
        assert!(limit.take(now + Duration::from_millis(300)));
    }

    #[test]
    fn a_rate_of_zero_is_no_limit() {
        let limit = RateLimit::per_second(0, 0);
        let now = Instant::now();
        assert!((0..100).all(|_| limit.take(now)));
    }
}
