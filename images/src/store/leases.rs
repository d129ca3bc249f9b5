//! Leases keep a container's layers while its image may be removed.
//!
//! A lease is a symbolic link named `HOLDER@IMAGE` whose target lists the layers' folders. Making one is a single
//! atomic call, and needs no sync: after a power cut no container runs.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use coracle_base::id::ContainerId;

use super::files::{self, Lock};
use super::sweep::Unfinished;
use super::{Image, LEASES, Store};
use crate::error::{At, Error, Result};

impl Store {
    /// Returns the image's layer folders, top first. They are siblings, and there is at least one.
    pub fn lease(&self, image: &Image, holder: &ContainerId) -> Result<Vec<PathBuf>> {
        if holder.is_empty() || holder.contains(['/', '@']) {
            return Err(Error::Invalid(format!("{:?} cannot hold a lease", holder.as_str())));
        }
        let leased = self.link_layers(image, holder);
        if leased.as_ref().is_err_and(|error| matches!(error.root(), Error::NotFound(_))) {
            // Once the damaged image is forgotten, the next attempt pulls it.
            self.recover()?;
        }
        leased
    }

    fn link_layers(&self, image: &Image, holder: &ContainerId) -> Result<Vec<PathBuf>> {
        let _lock = Lock::shared(&self.0.options.root)?;
        let folders = image.content.stack.iter().map(|diff_id| Ok(self.whole_layer(diff_id)?.0));
        let folders =
            folders.collect::<Result<Vec<_>>>().map_err(|error| error.about(format!("image {}", image.id)))?;
        let names: Vec<_> = folders.iter().filter_map(|folder| folder.file_name()?.to_str()).collect();
        let path = self.path(LEASES).join(format!("{holder}@{}", short_id(image)));
        match std::os::unix::fs::symlink(names.join(":"), &path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Ok(leased_folders(&path).iter().map(|name| self.path(super::FOLDERS).join(name)).collect())
            }
            made => made.at(&path).map(|()| folders),
        }
    }

    /// The containers that hold the image's layers, whether or not they run.
    pub fn holders(&self, image: &Image) -> Result<Vec<ContainerId>> {
        let ending = format!("@{}", short_id(image));
        let leases = files::list(&self.path(LEASES))?;
        Ok(leases.iter().filter_map(|(name, _)| name.strip_suffix(&ending)).map(ContainerId::from).collect())
    }

    /// Ends all leases of `holder`.
    pub fn release(&self, holder: &ContainerId) {
        if self
            .end_leases(|other| other == holder)
            .is_some_and(|ended| ended.iter().any(|id| self.resolve(id).is_none()))
        {
            self.sweep(Unfinished::Keep);
        }
    }

    /// Ends the leases of everyone else, as after a reboot.
    pub fn retain_holders(&self, holders: &HashSet<ContainerId>) {
        if self.end_leases(|holder| !holders.contains(holder)).is_some_and(|ended| !ended.is_empty()) {
            self.sweep(Unfinished::Keep);
        }
    }

    /// Returns the starts of the IDs of the images concerned.
    fn end_leases(&self, ends: impl Fn(&ContainerId) -> bool) -> Option<Vec<String>> {
        let end = || -> Result<Vec<String>> {
            let mut images = Vec::new();
            for (name, path) in files::list(&self.path(LEASES))? {
                let (holder, image) = name.split_once('@').unwrap_or((&name, ""));
                if ends(&holder.into()) {
                    files::remove(&path)?;
                    images.push(image.to_owned());
                }
            }
            Ok(images)
        };
        end().inspect_err(|error| tracing::warn!(%error, "cannot end a lease on image layers")).ok()
    }
}

fn short_id(image: &Image) -> String {
    format!("{:.16}", image.id.digest().hex())
}

/// Nothing, if the lease has ended meanwhile.
pub(super) fn leased_folders(lease: &Path) -> Vec<String> {
    let target = std::fs::read_link(lease).unwrap_or_default();
    target.to_string_lossy().split_terminator(':').map(str::to_owned).collect()
}
