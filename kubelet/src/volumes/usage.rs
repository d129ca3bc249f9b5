//! How full volumes are. Nothing is measured until someone asks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use coracle_base::{task, tree};
use tokio::sync::watch;

use super::pod::{Location, ReadyVolume};
use super::{blocking, csi};

/// A request for figures waits this long for them, and no longer for a measurement that began earlier.
pub const USAGE_WAIT: Duration = Duration::from_millis(500);

/// Bytes and inodes of a file system, or of a folder on one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    pub capacity: u64,
    pub available: u64,
    pub used: u64,
    pub inodes: u64,
    pub inodes_free: u64,
    pub inodes_used: u64,
}

impl Figures {
    /// Of the whole file system that `path` is on. It blocks.
    pub fn of(path: &Path) -> io::Result<Self> {
        let found = rustix::fs::statvfs(path)?;
        Ok(Self {
            capacity: found.f_blocks.saturating_mul(found.f_frsize),
            available: found.f_bavail.saturating_mul(found.f_frsize),
            used: found.f_blocks.saturating_sub(found.f_bfree).saturating_mul(found.f_frsize),
            inodes: found.f_files,
            inodes_free: found.f_ffree,
            inodes_used: found.f_files.saturating_sub(found.f_ffree),
        })
    }

    fn of_folder(path: &Path) -> io::Result<Self> {
        let footprint = tree::measure(path)?;
        Ok(Self { used: footprint.bytes, inodes_used: footprint.inodes, ..Self::of(path)? })
    }
}

#[derive(Clone, Debug)]
pub struct VolumeUsage {
    pub name: String,
    /// The PersistentVolumeClaim, in the pod's namespace.
    pub claim: Option<String>,
    pub figures: Figures,
    /// Whether it counts as the pod's ephemeral storage.
    pub is_ephemeral: bool,
}

#[derive(Clone)]
pub(super) enum UsageSource {
    None,
    /// A folder on the node's disk.
    Folder,
    /// A folder on the shared tmpfs.
    Memory,
    FileSystem,
    Csi(Arc<csi::CsiVolume>),
}

#[derive(Clone, Copy, Default)]
struct Reading {
    figures: Option<Figures>,
    measured_at: Option<Instant>,
    measuring_since: Option<Instant>,
}

/// A volume's latest figures. One measurement runs at a time, so a dead file system holds up one thread at most.
pub(super) struct UsageCache {
    source: UsageSource,
    latest: watch::Sender<Reading>,
}

impl UsageCache {
    pub fn new(source: UsageSource) -> Self {
        Self { source, latest: watch::Sender::default() }
    }

    /// Starts a measurement, unless one runs or the last is younger than `max_age`.
    fn refresh(&self, path: &Path, max_age: Duration) {
        let is_due = self.latest.send_if_modified(|reading| {
            let is_fresh = reading.measured_at.is_some_and(|at| at.elapsed() < max_age);
            let is_due = !is_fresh && reading.measuring_since.is_none();
            if is_due {
                reading.measuring_since = Some(Instant::now());
            }
            is_due
        });
        if !is_due {
            return;
        }
        let source = self.source.clone();
        let latest = self.latest.clone();
        let path = path.to_owned();
        task::spawn(async move {
            let figures = source.measure(path.clone()).await.unwrap_or_else(|error| {
                tracing::warn!("cannot measure the volume at {}: {error:#}", path.display());
                latest.borrow().figures
            });
            latest.send_replace(Reading { figures, measured_at: Some(Instant::now()), measuring_since: None });
        });
    }

    async fn measured(&self) {
        // The cache holds the sender, so the channel cannot close.
        let _ = self.latest.subscribe().wait_for(|reading| reading.measuring_since.is_none()).await;
    }

    /// Waits for a measurement that runs until `deadline`, unless it is overdue by then.
    async fn measured_by(&self, deadline: Instant) {
        let Some(since) = self.latest.borrow().measuring_since else { return };
        // The measurement goes on behind a caller that has left.
        let _ = tokio::time::timeout_at(deadline.min(since + USAGE_WAIT).into(), self.measured()).await;
    }
}

impl UsageSource {
    async fn measure(self, path: PathBuf) -> Result<Option<Figures>> {
        match self {
            Self::None => Ok(None),
            Self::Folder | Self::Memory => blocking(move || Ok(Some(Figures::of_folder(&path)?))).await,
            Self::FileSystem => blocking(move || Ok(Some(Figures::of(&path)?))).await,
            Self::Csi(volume) => Box::pin(volume.figures()).await,
        }
    }
}

impl ReadyVolume {
    fn path(&self) -> Option<&Path> {
        match &self.location {
            Location::Path(path) | Location::Device(path) => Some(path),
            Location::Image(_) => None,
        }
    }

    fn is_ephemeral(&self) -> bool {
        matches!(self.usage_cache.source, UsageSource::Folder)
    }

    fn usage(&self, name: String) -> Option<VolumeUsage> {
        let figures = self.usage_cache.latest.borrow().figures?;
        Some(VolumeUsage { name, claim: self.claim.clone(), figures, is_ephemeral: self.is_ephemeral() })
    }
}

/// The figures that are known at `deadline`, or sooner.
pub(super) async fn latest(
    name: String,
    ready: Arc<ReadyVolume>,
    max_age: Duration,
    deadline: Instant,
) -> Option<VolumeUsage> {
    ready.usage_cache.refresh(ready.path()?, max_age);
    ready.usage_cache.measured_by(deadline).await;
    ready.usage(name)
}

/// Fresh figures, if the volume counts as ephemeral storage.
pub(super) async fn on_disk_now(name: String, ready: Arc<ReadyVolume>) -> Option<VolumeUsage> {
    ready.usage_cache.refresh(ready.path().filter(|_| ready.is_ephemeral())?, Duration::ZERO);
    ready.usage_cache.measured().await;
    ready.usage(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_measurement_that_never_ends_leaves_the_last_figures_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let ready = Arc::new(ReadyVolume::managed(folder.path().to_owned(), UsageSource::Folder));
        assert_eq!(on_disk_now("v".into(), ready.clone()).await.unwrap().figures.inodes_used, 1);
        std::fs::write(folder.path().join("new"), "").unwrap();
        ready.usage_cache.latest.send_modify(|reading| reading.measuring_since = Some(Instant::now() - USAGE_WAIT));
        let never = Instant::now() + Duration::from_secs(86_400);
        assert_eq!(latest("v".into(), ready, Duration::ZERO, never).await.unwrap().figures.inodes_used, 1);
    }
}
