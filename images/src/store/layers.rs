//! Layers: their records, and the places where they are downloaded and unpacked.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use coracle_base::tree;
use serde::{Deserialize, Serialize};

use super::files::{self, Lock};
use super::{CLAIMS, FOLDERS, RECORDS, Store, Usage, WORK};
use crate::digest::{Digest, ImageId, is_hex};
use crate::error::{At, Error, Result};
use crate::layer::Summary;
use crate::space;

/// A layer that cost at least this much to fetch is synced at once, so that it outlives a power cut later in the pull.
const SYNC_ALONE_BYTES: u64 = 16 << 20;

/// A layer is whole if and only if it has a record.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub folder: String,
    /// Set if the record was written before the layer was synced. In a later boot it holds only if the index
    /// names the layer, since the index is written after a sync.
    pub boot: Option<String>,
    pub summary: Summary,
}

/// Keeps a transfer's layers and documents from being swept. It stays on disk if the transfer is cut short.
pub(crate) struct Claim {
    path: PathBuf,
    _lock: Lock,
    added_layers: AtomicBool,
}

impl Claim {
    pub(super) fn added_layers(&self) -> bool {
        self.added_layers.load(Ordering::Relaxed)
    }

    /// Returns whether the transfer leaves anything to sweep.
    pub(super) fn finish(&self) -> bool {
        if let Err(error) = files::remove(&self.path) {
            tracing::warn!(%error, "the claim of a finished transfer stays until the next sweep");
        }
        self.added_layers()
    }
}

/// The sole right, among all processes, to work on one layer.
pub(crate) struct LayerWork {
    store: Store,
    diff_id: Digest,
    path: PathBuf,
    _lock: Lock,
    /// Released after the lock, so that the work is idle once its claim has no other holder.
    _claim: Arc<Claim>,
}

impl Store {
    /// The folder of a whole layer.
    pub(crate) fn layer(&self, diff_id: &Digest) -> Option<(PathBuf, Summary)> {
        let record: Record = files::load(&self.path(RECORDS).join(diff_id.hex())).ok()??;
        let folder = self.path(FOLDERS).join(&record.folder);
        (!record.folder.is_empty() && is_hex(&record.folder) && folder.is_dir()).then_some((folder, record.summary))
    }

    pub(crate) fn whole_layer(&self, diff_id: &Digest) -> Result<(PathBuf, Summary)> {
        self.layer(diff_id).ok_or_else(|| Error::NotFound(format!("layer {diff_id}")))
    }

    /// Adds up the layers' records, so it reads no layer.
    pub fn usage(&self) -> Result<Usage> {
        let mut usage = Usage::default();
        for (_, path) in files::list(&self.path(RECORDS))? {
            // A record that a sweep has just removed counts for nothing.
            if let Ok(Some(Record { summary, .. })) = files::load(&path) {
                usage.bytes = usage.bytes.saturating_add(summary.bytes);
                usage.inodes = usage.inodes.saturating_add(summary.inodes);
            }
        }
        Ok(usage)
    }

    /// Fails unless the layers `diff_ids`, which take at least `bytes`, can fit. Interrupted transfers give way.
    pub(crate) fn make_room(&self, bytes: u64, diff_ids: &[Digest]) -> Result<()> {
        let root = &self.0.options.root;
        let begun = diff_ids.iter().filter_map(|diff_id| tree::measure(&self.path(WORK).join(diff_id.hex())).ok());
        let needed = bytes.saturating_sub(begun.map(|footprint| footprint.bytes).sum());
        let usable = || fs::File::open(root).and_then(space::usable_bytes).at(root);
        if needed > usable()? {
            self.discard_unfinished()?;
        }
        let usable = usable()?;
        if needed <= usable {
            return Ok(());
        }
        let cause = format!(
            "no space left on device: the image needs at least {needed} more bytes in {}, and images may take {usable}",
            root.display()
        );
        Err(Error::NoSpace { cause, shortfall: needed - usable })
    }

    /// Claims `digests` for the image `id`.
    pub(crate) fn claim(&self, id: &ImageId, digests: &[Digest]) -> Result<Claim> {
        let _lock = self.lock()?;
        let path = self.path(CLAIMS).join(format!("{}.{:08x}", id.digest().hex(), fastrand::u32(..)));
        fs::write(&path, files::encode(&digests)?).at(&path)?;
        let claim = Claim { _lock: Lock::shared(&path)?, path, added_layers: AtomicBool::new(false) };
        for (name, earlier) in files::list(&self.path(CLAIMS))? {
            if name.starts_with(id.digest().hex()) && matches!(Lock::try_exclusive(&earlier), Ok(Some(_))) {
                files::remove(&earlier)?;
            }
        }
        Ok(claim)
    }

    pub(crate) fn extend_claim(&self, claim: &Claim, digest: &Digest) -> Result<()> {
        let _lock = self.lock()?;
        let mut digests: Vec<Digest> = files::load(&claim.path)?.unwrap_or_default();
        digests.push(digest.clone());
        fs::write(&claim.path, files::encode(&digests)?).at(&claim.path)
    }

    /// `None` while someone else works on the layer.
    pub(crate) fn lock_layer(&self, diff_id: &Digest, claim: &Arc<Claim>) -> Result<Option<LayerWork>> {
        claim.added_layers.store(true, Ordering::Relaxed);
        let path = self.path(WORK).join(diff_id.hex());
        files::make_folder(&path)?;
        let lock = Lock::try_exclusive(&path)?;
        Ok(lock.map(|lock| LayerWork {
            store: self.clone(),
            diff_id: diff_id.clone(),
            path,
            _lock: lock,
            _claim: claim.clone(),
        }))
    }
}

impl LayerWork {
    /// Where the packed layer is kept until it is unpacked.
    pub fn download_path(&self, blob: &Digest) -> PathBuf {
        self.path.join(blob.hex())
    }

    /// Has `unpack` fill an empty folder, and makes that the layer. `fetched` is what a repeat would cost in bytes.
    pub fn build(&self, fetched: u64, unpack: impl FnOnce(&std::path::Path) -> Result<Summary>) -> Result<()> {
        let store = &self.store;
        let tree = self.path.join("tree");
        files::remove(&tree)?;
        fs::create_dir(&tree).and_then(|()| fs::set_permissions(&tree, PermissionsExt::from_mode(0o755))).at(&tree)?;
        let summary = unpack(&tree).inspect_err(|_| drop(files::remove(&tree)))?;
        // Gone before the sync, most of the download never reaches the flash.
        for (_, download) in files::list(&self.path)?.iter().filter(|(_, path)| *path != tree) {
            files::remove(download)?;
        }
        let boot = if fetched >= SYNC_ALONE_BYTES { store.sync().map(|()| None)? } else { Some(boot_id()) };
        let _lock = store.lock()?;
        let folder = loop {
            let name = format!("{:08x}", fastrand::u32(..));
            if !store.path(FOLDERS).join(&name).exists() {
                break name;
            }
        };
        fs::rename(&tree, store.path(FOLDERS).join(&folder)).at(&tree)?;
        let record = files::encode(&Record { folder, boot, summary })?;
        files::replace(&store.path(RECORDS).join(self.diff_id.hex()), &record, files::Sync::Later)
    }
}

pub(super) fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}
