//! Removing an image, or one of its names.

use std::sync::Arc;

use super::{Image, Store};
use crate::error::Result;
use crate::reference::Reference;

/// What goes when a name or an ID is removed.
#[derive(Debug)]
pub struct Removal {
    pub image: Arc<Image>,
    pub names: Vec<String>,
}

impl Removal {
    pub fn whole(image: Arc<Image>) -> Self {
        Self { names: image.names().cloned().collect(), image }
    }

    pub fn of(image: Arc<Image>, name_or_id: &str) -> Self {
        let mut removal = Self { image, names: Vec::new() };
        removal.add(name_or_id);
        removal
    }

    /// An ID stands for all names. A repository's last tag takes that repository's digests along, since they came with it.
    pub fn add(&mut self, name_or_id: &str) {
        let image = &self.image;
        let Some(name) = Reference::parse(name_or_id).ok().filter(|name| image.names().any(|own| *own == name.key()))
        else {
            self.names = image.names().cloned().collect();
            return;
        };
        self.names.push(name.key());
        let in_repository = |other: &&String| Reference::parse(other).is_ok_and(|other| other.name() == name.name());
        if name.digest.is_none() && image.tags.iter().filter(in_repository).all(|tag| self.names.contains(tag)) {
            self.names.extend(image.digests.iter().filter(in_repository).cloned());
        }
    }

    /// Whether the image is left with no name, and so goes itself.
    pub fn takes_image(&self) -> bool {
        self.image.names().all(|name| self.names.contains(name))
    }
}

impl Store {
    /// Layers that containers use stay until they are released.
    pub fn remove(&self, removal: &Removal) -> Result<()> {
        self.change(|index| {
            index.images.retain_mut(|image| {
                if image.id != removal.image.id {
                    return true;
                }
                let image = Arc::make_mut(image);
                image.tags.retain(|name| !removal.names.contains(name));
                image.digests.retain(|name| !removal.names.contains(name));
                image.names().next().is_some()
            });
        })?;
        // Images are removed to make room, so what interrupted pulls have left goes too.
        self.sweep(super::sweep::Unfinished::Drop);
        self.fill_reserve();
        Ok(())
    }
}
