//! What is on disk. docs/images.md describes the layout.
//!
//! The index names the images, and replacing it is the moment at which an image appears or goes. A layer stays
//! while the index, a container's lease or a transfer's claim names it.

mod files;
mod index;
mod layers;
mod leases;
mod remove;
mod sweep;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::digest::{Digest, ImageId, is_hex};
use crate::error::{At, Error, Result};
use crate::reference::Reference;
pub use index::Image;
pub(crate) use index::{Archive, Content};
pub(crate) use layers::{Claim, LayerWork};
pub use remove::Removal;

/// Unpacked layers. The name is short because a mount lists each of them.
const FOLDERS: &str = "l";
const RECORDS: &str = "layers";
const DOCUMENTS: &str = "documents";
const LEASES: &str = "leases";
const CLAIMS: &str = "claims";
const WORK: &str = "work";
const TRASH: &str = "trash";
const RESERVE: &str = "reserve";

#[derive(Clone, Debug)]
pub struct Options {
    pub root: PathBuf,
    /// Mirrors, rewrites, logins and CAs. It is read for each pull, and may be missing.
    pub registries_file: PathBuf,
    /// Archives in this folder are loaded and pinned. Empty: there is none.
    pub import_folder: PathBuf,
    /// Read like the import folder, such as k3s's.
    pub further_import_folders: Vec<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            root: "/var/lib/coracle/images".into(),
            registries_file: "/etc/coracle/registries.yaml".into(),
            import_folder: "/var/lib/coracle/import".into(),
            further_import_folders: Vec::new(),
        }
    }
}

/// What the unpacked layers take on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

/// A handle to the store. Methods that are not async block on the disk.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    options: Options,
    cache: Mutex<index::Cache>,
}

impl Store {
    /// Opens or makes the store, and drops what a crash left unfinished.
    pub fn open(mut options: Options) -> Result<Self> {
        options.root = std::path::absolute(&options.root).at(&options.root)?;
        Self::check_format(&options.root)?;
        if let Some(parent) = options.root.parent() {
            std::fs::create_dir_all(parent).at(parent)?;
        }
        for name in [FOLDERS, RECORDS, DOCUMENTS, LEASES, CLAIMS, WORK, TRASH] {
            files::make_folder(&options.root.join(name))?;
        }
        let store = Self(Arc::new(Shared { options, cache: Mutex::default() }));
        store.recover()?;
        store.sweep(sweep::Unfinished::Keep);
        store.fill_reserve();
        Ok(store)
    }

    /// Fails if a later release has written any record of the store at `root`. It only reads.
    pub fn check_format(root: &Path) -> Result<()> {
        let records = [RECORDS, CLAIMS].into_iter().flat_map(|name| files::list(&root.join(name)).unwrap_or_default());
        for path in std::iter::once(root.join(index::INDEX)).chain(records.map(|(_, path)| path)) {
            if let Err(error @ Error::NewerFormat { .. }) = files::load::<serde::de::IgnoredAny>(&path) {
                return Err(error);
            }
        }
        Ok(())
    }

    pub fn options(&self) -> &Options {
        &self.0.options
    }

    pub fn list(&self) -> Vec<Arc<Image>> {
        self.index().images.clone()
    }

    pub fn get(&self, id: &ImageId) -> Option<Arc<Image>> {
        self.index().get(id).cloned()
    }

    /// Finds an image by tag, by digest, by its ID, or by a start of its ID that no other image shares.
    pub fn resolve(&self, name_or_id: &str) -> Option<Arc<Image>> {
        let index = self.index();
        if let Ok(reference) = Reference::parse(name_or_id) {
            let key = reference.key();
            if let Some(image) = index.images.iter().find(|image| image.names().any(|name| *name == key)) {
                return Some(image.clone());
            }
        }
        let start = name_or_id.strip_prefix("sha256:").unwrap_or(name_or_id);
        if start.len() < 3 || !is_hex(start) {
            return None;
        }
        let mut matching = index.images.iter().filter(|image| image.id.digest().hex().starts_with(start));
        matching.next().filter(|_| matching.next().is_none()).cloned()
    }

    /// Gives an image one more name, which leaves any image that had it.
    pub fn tag(&self, id: &ImageId, name: &Reference) -> Result<Arc<Image>> {
        if name.digest.is_some() {
            return Err(Error::InvalidName {
                name: name.to_string(),
                why: "only a registry gives an image its digest",
            });
        }
        self.change(|index| {
            if let Some(image) = index.get(id).cloned() {
                index.add(Image::clone(&image), &[name.key()]);
            }
        })?;
        self.get(id).ok_or_else(|| Error::NotFound(id.to_string()))
    }

    /// The image's configuration document, byte for byte.
    pub fn configuration(&self, image: &Image) -> Result<Vec<u8>> {
        self.document(image.id.digest())
    }

    pub(crate) fn document(&self, digest: &Digest) -> Result<Vec<u8>> {
        let path = self.path(DOCUMENTS).join(digest.hex());
        let data = std::fs::read(&path).at(&path)?;
        digest.verify(&data).map_err(|error| error.about(path.display()))?;
        Ok(data)
    }

    /// Makes an image visible under `names`, once its layers and `documents` are safely on disk.
    pub(crate) fn commit(
        &self,
        image: Image,
        names: &[String],
        documents: &[(Digest, Vec<u8>)],
        claim: &Claim,
    ) -> Result<Arc<Image>> {
        let id = image.id.clone();
        let missing: Vec<_> = documents.iter().filter(|(digest, _)| self.document(digest).is_err()).collect();
        for (digest, data) in &missing {
            let path = self.path(DOCUMENTS).join(digest.hex());
            if path.is_dir() {
                files::remove(&path)?;
            }
            files::replace(&path, data, files::Sync::Later)?;
        }
        if !missing.is_empty() || claim.added_layers() || self.get(&id).is_none() {
            self.sync()?;
        }
        let changed = self.change(|index| index.add(image, names))?;
        let stored = self.get(&id).ok_or_else(|| Error::NotFound(id.to_string()));
        if claim.finish() || changed {
            self.sweep(sweep::Unfinished::Keep);
            self.fill_reserve();
        }
        stored
    }

    /// A file without a name, on the store's disk.
    pub(crate) fn scratch_file(&self) -> Result<File> {
        tempfile::tempfile_in(self.path(TRASH)).at(&self.path(TRASH))
    }

    /// Holds room for one more index. If the disk has none, the next change tries again.
    fn fill_reserve(&self) {
        let Ok(index) = std::fs::metadata(self.path(index::INDEX)) else { return };
        let path = self.path(RESERVE);
        let size = (index.len() + 1).next_multiple_of(128 << 10) * 2;
        if !path.metadata().is_ok_and(|reserve| reserve.len() >= size) {
            let file = File::options().append(true).create(true).open(path);
            file.and_then(|file| Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size)?)).ok();
        }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.options.root.join(name)
    }

    fn sync(&self) -> Result<()> {
        let root = &self.0.options.root;
        rustix::fs::syncfs(File::open(root).at(root)?).at(root)
    }

    /// Keeps other threads and processes from changing the index or sweeping, until it is dropped.
    fn lock(&self) -> Result<files::Lock> {
        files::Lock::exclusive(&self.0.options.root)
    }
}
