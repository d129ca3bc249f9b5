//! Recovery at start-up, and removal of what nothing names any more.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use coracle_base::tree;

use super::files::{self, Lock};
use super::index::{INDEX, Index};
use super::layers::{Record, boot_id};
use super::leases::leased_folders;
use super::{CLAIMS, DOCUMENTS, FOLDERS, LEASES, RECORDS, Store, TRASH, WORK};
use crate::digest::Digest;
use crate::error::{At, Result};

/// How long the downloads of an interrupted pull wait for another attempt.
const RESUME_WITHIN: Duration = Duration::from_secs(7 * 24 * 3600);
/// A claim that seems older was made before the clock was set.
const MAX_PLAUSIBLE_AGE: Duration = Duration::from_secs(365 * 24 * 3600);

/// What becomes of interrupted transfers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unfinished {
    Keep,
    Drop,
}

impl Store {
    /// Forgets layers that may not be whole, and then the images that need them.
    pub(super) fn recover(&self) -> Result<()> {
        let lock = self.lock()?;
        let index = self.index_under_lock()?;
        let synced = named_by(&index);
        let boot = boot_id();
        for (name, path) in files::list(&self.path(RECORDS))? {
            let record: Option<Record> = files::load_or_set_aside(&path, &self.path("layer.damaged"))?;
            if record.and_then(|record| record.boot).is_some_and(|then| then != boot) && !synced.contains(&name) {
                files::remove(&path)?;
            }
        }
        for (_, path) in files::list(&self.0.options.root)?.iter().filter(|(name, _)| is_unfinished_index(name)) {
            files::remove(path)?;
        }
        drop(lock);
        let forgotten = self.change(|index| {
            index.images.retain(|image| {
                let lost = image.content.stack.iter().find(|diff_id| self.layer(diff_id).is_none());
                if let Some(layer) = lost {
                    let names = &image.tags;
                    tracing::warn!(image = %image.id, ?names, %layer, "a layer is lost; the image will be fetched again");
                }
                lost.is_none()
            });
        });
        // Such an image cannot be leased, so a disk that takes no new index need not stop the start.
        if let Err(error) = forgotten {
            tracing::warn!(%error, "cannot take images that have lost a layer off the list");
        }
        Ok(())
    }

    /// Removes what interrupted transfers have left. Those that run keep theirs.
    pub fn discard_unfinished(&self) -> Result<()> {
        self.try_sweep(Unfinished::Drop)
    }

    /// What transfers have written that belongs to no image yet.
    pub fn unfinished_bytes(&self) -> Result<u64> {
        let finished = named_by(&self.index());
        let claims = files::list(&self.path(CLAIMS))?;
        // A claim that has just ended counts for nothing.
        let claimed: HashSet<Digest> =
            claims.iter().filter_map(|(_, path)| files::load::<Vec<Digest>>(path).ok()?).flatten().collect();
        let unpacked =
            claimed.iter().filter(|digest| !finished.contains(digest.hex())).filter_map(|digest| self.layer(digest));
        let in_progress = tree::measure(&self.path(WORK)).at(&self.path(WORK))?.bytes;
        Ok(unpacked.fold(in_progress, |sum, (_, summary)| sum.saturating_add(summary.bytes)))
    }

    /// A failure leaves garbage for the next sweep, and harms nothing else.
    pub(super) fn sweep(&self, unfinished: Unfinished) {
        if let Err(error) = self.try_sweep(unfinished) {
            tracing::warn!(%error, "cannot remove unused image layers");
        }
    }

    fn try_sweep(&self, unfinished: Unfinished) -> Result<()> {
        let mut outcome = self.move_garbage(unfinished);
        let _one_at_a_time = Lock::exclusive(&self.path(TRASH))?;
        for (_, path) in files::list(&self.path(TRASH))? {
            outcome = outcome.and(files::remove(&path));
        }
        outcome
    }

    /// Only renames under the lock, so that containers can start while a large layer is deleted.
    fn move_garbage(&self, unfinished: Unfinished) -> Result<()> {
        let _lock = self.lock()?;
        let index = self.index_under_lock()?;
        let mut named = named_by(&index);
        named.extend(self.claimed(&index, unfinished)?);
        let is_named = |file: &str| named.contains(file.split('.').next().unwrap_or(file));
        let leases = files::list(&self.path(LEASES))?;
        let mut used: HashSet<String> = leases.iter().flat_map(|(_, lease)| leased_folders(lease)).collect();

        let mut forgot_layers = false;
        for (name, path) in files::list(&self.path(RECORDS))? {
            match files::load_or_set_aside::<Record>(&path, &self.path("layer.damaged"))? {
                Some(record) if named.contains(&name) || used.contains(&record.folder) => {
                    _ = used.insert(record.folder)
                }
                _ => {
                    files::remove(&path)?;
                    forgot_layers = true;
                }
            }
        }
        if forgot_layers {
            // A record must not come back after a power cut when half of its folder is gone.
            fs::File::open(self.path(RECORDS)).and_then(|folder| folder.sync_all()).at(&self.path(RECORDS))?;
        }
        for (_, path) in files::list(&self.path(FOLDERS))?.iter().filter(|(name, _)| !used.contains(name)) {
            self.discard(path)?;
        }
        for (_, path) in files::list(&self.path(DOCUMENTS))?.iter().filter(|(name, _)| !is_named(name)) {
            files::remove(path)?;
        }
        for (name, path) in files::list(&self.path(WORK))? {
            let is_unused = !is_named(&name) || self.path(RECORDS).join(&name).exists() && !self.has_claims()?;
            if is_unused && let Some(_idle) = Lock::try_exclusive(&path)? {
                self.discard(&path)?;
            }
        }
        Ok(())
    }

    /// What running and resumable transfers have claimed. Other claims are removed.
    fn claimed(&self, index: &Index, unfinished: Unfinished) -> Result<Vec<String>> {
        let mut claimed = Vec::new();
        for (name, path) in files::list(&self.path(CLAIMS))? {
            // A transfer removes its claim without the lock.
            let Ok(idle) = Lock::try_exclusive(&path) else { continue };
            let finished = index.images.iter().any(|image| name.starts_with(image.id.digest().hex()));
            let given_up = finished || unfinished == Unfinished::Drop || age(&path) > RESUME_WITHIN;
            match files::load::<Vec<Digest>>(&path) {
                Ok(Some(digests)) if idle.is_none() || !given_up => {
                    claimed.extend(digests.iter().map(|digest| digest.hex().to_owned()));
                }
                Err(error) if idle.is_none() => return Err(error),
                _ => files::remove(&path)?,
            }
        }
        Ok(claimed)
    }

    fn has_claims(&self) -> Result<bool> {
        Ok(!files::list(&self.path(CLAIMS))?.is_empty())
    }

    fn discard(&self, path: &Path) -> Result<()> {
        // A rename may need a new block for the folder, and a full disk is when removal matters most.
        fs::rename(path, self.path(TRASH).join(format!("{:016x}", fastrand::u64(..)))).or_else(|_| files::remove(path))
    }
}

/// After a jump of the clock, a claim's time begins again.
fn age(claim: &Path) -> Duration {
    let age = fs::metadata(claim).and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    age.filter(|age| *age < MAX_PLAUSIBLE_AGE).unwrap_or_else(|| {
        fs::File::open(claim).and_then(|file| file.set_modified(SystemTime::now())).ok();
        Duration::ZERO
    })
}

/// The layers and documents of all images.
fn named_by(index: &Index) -> HashSet<String> {
    let digests = index.images.iter().map(|image| &image.content).flat_map(|content| {
        let documents = content.manifests.iter().chain([&content.config]);
        content.stack.iter().chain(documents.map(|document| &document.digest))
    });
    digests.map(|digest| digest.hex().to_owned()).collect()
}

fn is_unfinished_index(name: &str) -> bool {
    name.starts_with(INDEX) && name.ends_with(".new")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_of_the_clock_does_not_age_a_claim() {
        let claim = tempfile::NamedTempFile::new().unwrap();
        let now = SystemTime::now();
        let expired = [now - RESUME_WITHIN * 2, SystemTime::UNIX_EPOCH, now + MAX_PLAUSIBLE_AGE].map(|made| {
            claim.as_file().set_modified(made).unwrap();
            age(claim.path()) > RESUME_WITHIN
        });
        assert_eq!(expired, [true, false, false]);
        assert!(claim.as_file().metadata().unwrap().modified().unwrap() <= SystemTime::now());
    }
}
