//! Bounds the memory that one pod's ConfigMap, Secret, downwardAPI and projected volumes take.
//!
//! A spec can name one large key thousands of times, and no cgroup of the pod is charged for the copies.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};

const POD_LIMIT: usize = 64 << 20;

/// The bytes that the volumes of one pod hold together.
#[derive(Clone, Default)]
pub(super) struct PodQuota(Arc<AtomicUsize>);

/// One volume's part of its pod's quota: the larger of the files that it has and those that are being made.
pub(super) struct Quota {
    pod: PodQuota,
    sizes: Mutex<Sizes>,
}

#[derive(Default)]
struct Sizes {
    written: usize,
    pending: usize,
}

impl Sizes {
    fn held(&self) -> usize {
        self.written.max(self.pending)
    }
}

impl Quota {
    pub fn new(pod: &PodQuota) -> Self {
        Self { pod: pod.clone(), sizes: Mutex::default() }
    }

    fn sizes(&self) -> MutexGuard<'_, Sizes> {
        self.sizes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes room for one more file of the next set, before its bytes are copied.
    pub fn reserve(&self, path: &str, length: usize) -> Result<()> {
        let mut sizes = self.sizes();
        let folders = Path::new(path).components().count().saturating_sub(1);
        // What a file takes at least, and what each name in its path counts as.
        let page = rustix::param::page_size();
        let pending = sizes.pending + length.max(1).next_multiple_of(page) + folders * page;
        let more = pending.saturating_sub(sizes.held());
        let grow = |total: usize| Some(total + more).filter(|total| *total <= POD_LIMIT);
        self.pod.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).map_err(|_| {
            anyhow!(
                "the pod's configMap, secret, downwardAPI and projected volumes hold more than {} MiB together",
                POD_LIMIT >> 20
            )
        })?;
        sizes.pending = pending;
        Ok(())
    }

    /// Ends a set of files, which has replaced the one before it or has been given up.
    pub fn settle(&self, is_written: bool) {
        let mut sizes = self.sizes();
        let held = sizes.held();
        *sizes = Sizes { written: if is_written { sizes.pending } else { sizes.written }, pending: 0 };
        self.pod.0.fetch_sub(held - sizes.held(), Ordering::Relaxed);
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        self.pod.0.fetch_sub(self.sizes().held(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_share_the_limit_and_a_refresh_counts_once() {
        let pod = PodQuota::default();
        let first = Quota::new(&pod);
        let second = Quota::new(&pod);
        for _ in 0..3 {
            first.reserve("a", 40 << 20).unwrap();
            first.settle(true);
        }
        assert!(second.reserve("a", 25 << 20).unwrap_err().to_string().contains("more than 64 MiB"));
        second.reserve("a", 24 << 20).unwrap();
        assert!(second.reserve("empty", 0).is_err());
        second.settle(false);
        drop(first);
        second.reserve("a", POD_LIMIT).unwrap();
    }
}
