//! Figures that need an earlier reading: the rate of CPU use, and the size of a writable layer.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use coracle_base::tree::{self, Footprint};

use crate::{locked, sys};

/// A writable layer is walked at most this often, and for at most a fiftieth of the time.
const DISK_PERIOD: Duration = Duration::from_secs(5);

/// Turns a growing count of CPU time into a rate.
#[derive(Default)]
pub struct CpuRate(Mutex<Option<(Instant, u64, Option<u64>)>>);

impl CpuRate {
    /// Nanocores since an earlier reading, which must be a second old to count.
    pub fn sample(&self, used: u64) -> Option<u64> {
        let mut last = locked(&self.0);
        let rate = match *last {
            Some((at, _, rate)) if at.elapsed() < Duration::from_secs(1) => return rate,
            Some((at, before, _)) => Some((used.saturating_sub(before) as f64 / at.elapsed().as_secs_f64()) as u64),
            None => None,
        };
        *last = Some((Instant::now(), used, rate));
        rate
    }
}

#[derive(Clone, Copy)]
pub struct Measurement {
    pub used: Footprint,
    pub timestamp: i64,
    valid_until: Instant,
}

/// The last measurement of a writable layer. Only blocking threads take the lock, and share one walk by waiting for it.
#[derive(Default)]
pub struct DiskUse(Mutex<Option<Measurement>>);

impl DiskUse {
    /// Blocks.
    pub fn measure(&self, folders: &[PathBuf]) -> Measurement {
        let mut last = locked(&self.0);
        last.filter(|last| Instant::now() < last.valid_until).unwrap_or_else(|| {
            let begun = Instant::now();
            // A walk fails if the container moves a folder meanwhile. The last figures then hold a little longer.
            let sum = folders.iter().try_fold(Footprint::default(), |sum, folder| {
                let part = tree::measure(folder).ok()?;
                Some(Footprint { bytes: sum.bytes + part.bytes, inodes: sum.inodes + part.inodes })
            });
            let used = sum.or(last.map(|last| last.used)).unwrap_or_default();
            let valid_until = begun + DISK_PERIOD.max(begun.elapsed() * 50);
            *last.insert(Measurement { used, timestamp: sys::now(), valid_until })
        })
    }
}
