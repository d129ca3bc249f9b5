//! A token bucket.

use std::time::{Duration, Instant};

pub struct Allowance {
    refill: Duration,
    burst: f64,
    tokens: f64,
    at: Instant,
}

impl Allowance {
    /// Starts full, and gains a token for each `refill`.
    pub fn new(refill: Duration, burst: u32, at: Instant) -> Self {
        let burst = f64::from(burst.max(1));
        Self { refill, burst, tokens: burst, at }
    }

    /// A `rate` of 0 is no limit.
    pub fn per_second(rate: u32, burst: u32) -> Self {
        Self::new(Duration::from_secs(1).checked_div(rate).unwrap_or(Duration::from_nanos(1)), burst, Instant::now())
    }

    /// Takes a token, or says how long it is until there is one.
    pub fn take(&mut self, now: Instant) -> Result<(), Duration> {
        self.tokens = self.burst.min(self.tokens + (now - self.at).div_duration_f64(self.refill));
        self.at = now;
        if self.tokens < 1.0 {
            return Err(self.refill.mul_f64(1.0 - self.tokens));
        }
        self.tokens -= 1.0;
        Ok(())
    }

    pub async fn wait(&mut self) {
        while let Err(wait) = self.take(Instant::now()) {
            tokio::time::sleep(wait).await;
        }
    }
}
