//! How full volumes are. Nothing is measured until someone asks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coracle_base::tree;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::pod::{Place, Ready};
use super::{blocking, csi};

/// How long a caller waits for a measurement, which goes on behind it.
const PATIENCE: Duration = Duration::from_secs(5);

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
pub(super) enum Meter {
    None,
    /// A folder on the node's disk.
    Folder,
    /// A folder on the shared tmpfs.
    Memory,
    FileSystem,
    Csi(Arc<csi::Published>),
}

type Reading = Option<(Instant, Option<Figures>)>;

/// A volume's latest figures. One measurement runs at a time, so a dead file system holds up one thread at most.
pub(super) struct Gauge {
    meter: Meter,
    latest: Arc<Mutex<Reading>>,
}

impl Gauge {
    pub fn new(meter: Meter) -> Self {
        Self { meter, latest: Arc::default() }
    }

    async fn read(&self, path: PathBuf, max_age: Duration) -> Option<Figures> {
        let mut latest = self.latest.clone().lock_owned().await;
        if let Some((_, figures)) = latest.filter(|(at, _)| at.elapsed() < max_age) {
            return figures;
        }
        let meter = self.meter.clone();
        let measuring = tokio::spawn(async move {
            let figures = meter.measure(path.clone()).await.unwrap_or_else(|error| {
                tracing::warn!("cannot measure the volume at {}: {error:#}", path.display());
                latest.and_then(|(_, figures)| figures)
            });
            *latest = Some((Instant::now(), figures));
            figures
        });
        measuring.await.ok()?
    }
}

impl Meter {
    async fn measure(self, path: PathBuf) -> Result<Option<Figures>> {
        match self {
            Self::None => Ok(None),
            Self::Folder | Self::Memory => blocking(move || Ok(Some(Figures::of_folder(&path)?))).await,
            Self::FileSystem => blocking(move || Ok(Some(Figures::of(&path)?))).await,
            Self::Csi(volume) => Box::pin(volume.figures()).await,
        }
    }
}

/// With `only_ephemeral`, other volumes are passed over and the answer is awaited however long it takes.
pub(super) async fn of(
    name: String,
    ready: Arc<Ready>,
    max_age: Duration,
    only_ephemeral: bool,
) -> Option<VolumeUsage> {
    let (Place::Path(path) | Place::Device(path)) = &ready.place else { return None };
    let is_ephemeral = matches!(ready.gauge.meter, Meter::Folder);
    let reading = ready.gauge.read(path.clone(), max_age);
    let figures = match (only_ephemeral, is_ephemeral) {
        (true, false) => None,
        (true, true) => reading.await,
        (false, _) => tokio::time::timeout(PATIENCE, reading).await.ok()?,
    };
    Some(VolumeUsage { name, claim: ready.claim.clone(), figures: figures?, is_ephemeral })
}
