//! The list of images and their names.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, PoisonError};

use serde::{Deserialize, Serialize};

use super::{RESERVE, Store, files};
use crate::digest::{Digest, ImageId};
use crate::error::{Error, Result};
use crate::manifest::{Config, Descriptor};

pub(super) const INDEX: &str = "index.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub id: ImageId,
    /// Full names, such as `docker.io/library/busybox:1`.
    pub tags: Vec<String>,
    /// Full names of the form `repository@digest`.
    pub digests: Vec<String>,
    /// The bytes of its configuration and layers as they arrived.
    pub size: u64,
    /// Garbage collection must leave it alone.
    pub pinned: bool,
    /// The operator has imported or pulled it, so it belongs to no pod's login.
    #[serde(default)]
    pub preloaded: bool,
    pub config: Config,
    pub(crate) content: Content,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Content {
    /// From the document that its name stood for, through any indexes, to its manifest. Empty for `docker save`.
    pub manifests: Vec<Descriptor>,
    pub config: Descriptor,
    /// The layers to mount, top first, by the digests of their tar streams.
    pub stack: Vec<Digest>,
    /// Pinned on request, and not only by an archive in the import folder.
    pub kept: bool,
}

impl Image {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tags.iter().chain(&self.digests)
    }
}

/// A file of the import folder that has been loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Archive {
    pub size: u64,
    pub modified: (i64, i64),
    pub images: Vec<ImageId>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub images: Vec<Arc<Image>>,
    pub archives: BTreeMap<String, Archive>,
}

impl Index {
    pub fn get(&self, id: &ImageId) -> Option<&Arc<Image>> {
        self.images.iter().find(|image| image.id == *id)
    }

    /// A name belongs to one image, so it moves from any that had it.
    pub fn add(&mut self, image: Image, names: &[String]) {
        for other in self.images.iter_mut().filter(|other| other.id != image.id) {
            if other.names().any(|name| names.contains(name)) {
                let other = Arc::make_mut(other);
                other.tags.retain(|name| !names.contains(name));
                other.digests.retain(|name| !names.contains(name));
            }
        }
        let place = self.images.iter().position(|other| other.id == image.id).unwrap_or_else(|| {
            self.images.push(Arc::new(image.clone()));
            self.images.len() - 1
        });
        let stored = Arc::make_mut(&mut self.images[place]);
        stored.preloaded |= image.preloaded;
        stored.content.kept |= image.content.kept;
        stored.content.stack = image.content.stack;
        if stored.content.manifests.is_empty() {
            stored.content.manifests = image.content.manifests;
        }
        for name in names {
            let list = if name.contains('@') { &mut stored.digests } else { &mut stored.tags };
            if !list.contains(name) {
                list.push(name.clone());
            }
        }
    }

    fn update_pins(&mut self) {
        for image in &mut self.images {
            let pinned = image.content.kept || self.archives.values().any(|archive| archive.images.contains(&image.id));
            if image.pinned != pinned {
                Arc::make_mut(image).pinned = pinned;
            }
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Cache {
    /// Inode, size and change time of the file that was read.
    stamp: Option<(u64, u64, i64, i64)>,
    index: Arc<Index>,
}

impl Store {
    /// The current index. One `stat` tells whether another process has replaced it.
    pub(crate) fn index(&self) -> Arc<Index> {
        let path = self.path(INDEX);
        let cache = || self.0.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let stamp =
            std::fs::metadata(&path).ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()));
        let known = cache().clone();
        if stamp == known.stamp {
            return known.index;
        }
        match files::load(&path) {
            Ok(index) => {
                let index: Arc<Index> = Arc::new(index.unwrap_or_default());
                *cache() = Cache { stamp, index: index.clone() };
                index
            }
            Err(error) => {
                tracing::warn!(file = %path.display(), %error, "keeping the image list last read");
                known.index
            }
        }
    }

    /// Edits the index, and returns whether that made a difference. If not, nothing is written.
    pub(crate) fn change(&self, edit: impl FnOnce(&mut Index)) -> Result<bool> {
        let _lock = self.lock()?;
        let mut index = self.index_under_lock()?;
        let before = files::encode(&index)?;
        edit(&mut index);
        index.update_pins();
        let after = files::encode(&index)?;
        if before != after {
            let write = || files::replace(&self.path(INDEX), &after, files::Sync::Now);
            match write() {
                // On a full disk, an index without an image needs room before that image's layers can go.
                Err(Error::File { cause, .. })
                    if cause.kind() == std::io::ErrorKind::StorageFull && after.len() < before.len() =>
                {
                    files::remove(&self.path(RESERVE)).and_then(|()| write())?;
                }
                written => written?,
            }
            self.0.cache.lock().unwrap_or_else(PoisonError::into_inner).stamp = None;
        }
        Ok(before != after)
    }

    /// Read afresh, since writing or sweeping by a stale copy would lose images.
    pub(super) fn index_under_lock(&self) -> Result<Index> {
        Ok(files::load_or_set_aside(&self.path(INDEX), &self.path("index.damaged"))?.unwrap_or_default())
    }
}
