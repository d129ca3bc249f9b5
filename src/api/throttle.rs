//! `kubeAPIQPS` and `kubeAPIBurst`.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

pub struct Throttle {
    interval: Duration,
    burst: u32,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
}

impl Throttle {
    /// None if `per_second` is zero, which means no limit.
    pub fn new(per_second: u32, burst: u32) -> Option<Self> {
        let interval = Duration::from_secs(1).checked_div(per_second)?;
        Some(Self { interval, burst: burst.max(1), full_at: Mutex::new(Instant::now()) })
    }

    /// Takes a turn, and says how long it is until then.
    pub fn take(&self, now: Instant) -> Duration {
        let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
        *full_at = now.max(*full_at) + self.interval;
        (*full_at - now).saturating_sub(self.interval * self.burst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_the_rest_is_spaced() {
        let (throttle, now) = (Throttle::new(10, 2).unwrap(), Instant::now());
        assert_eq!([(); 4].map(|()| throttle.take(now).as_millis()), [0, 0, 100, 200]);
        assert_eq!(throttle.take(now + Duration::from_secs(1)), Duration::ZERO);
    }
}
