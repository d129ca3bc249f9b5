//! The paths of a CSI volume, and the file `vol_data.json` from which it is taken down. Both are upstream's.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_base::state_file;
use coracle_base::tree;
use serde::{Deserialize, Serialize};

use crate::volumes::layout::{self, CSI, PodFolder};
use crate::volumes::mount;
use crate::volumes::source::Source;

const VOL_DATA: &str = "vol_data.json";
/// An empty file beside `vol_data.json`, while the driver is known to have published nothing for this pod.
const UNPUBLISHED: &str = "unpublished";

/// Backup tools and drivers read this file too, so it has upstream's keys and no envelope.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolData {
    #[serde(rename = "specVolID")]
    pub name: String,
    pub volume_handle: String,
    pub driver_name: String,
    #[serde(default)]
    pub node_name: String,
    /// Empty if the driver does not attach.
    #[serde(rename = "attachmentID", default)]
    pub attachment: String,
    #[serde(default)]
    pub volume_lifecycle_mode: String,
}

impl VolData {
    pub fn is_inline(&self) -> bool {
        self.volume_lifecycle_mode == "Ephemeral"
    }

    /// The volume's name in the Node's status.
    pub fn unique_name(&self) -> String {
        format!("kubernetes.io/csi/{}^{}", self.driver_name, self.volume_handle)
    }
}

pub fn sha256(parts: &[&str]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, parts.concat().as_bytes()))
}

/// One CSI volume of one pod.
#[derive(Clone)]
pub struct VolumePaths {
    pub pod: PodFolder,
    pub name: String,
    pub is_block: bool,
}

impl VolumePaths {
    pub fn of(pod: &PodFolder, source: &Source) -> Self {
        Self { pod: pod.clone(), name: source.name.clone(), is_block: source.is_block }
    }

    /// The CSI volumes that a pod has on disk.
    pub fn all_of(pod: &PodFolder) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (folder, is_block) in [(pod.volumes(), false), (pod.block_volumes(), true)] {
            all.extend(layout::names_in(&folder.join(CSI))?.into_iter().map(|name| Self {
                pod: pod.clone(),
                name,
                is_block,
            }));
        }
        Ok(all)
    }

    pub fn folder(&self) -> PathBuf {
        if self.is_block { self.pod.block_volumes() } else { self.pod.volumes() }.join(CSI).join(&self.name)
    }

    fn shared(&self) -> PathBuf {
        self.pod.root.join("plugins/kubernetes.io/csi")
    }

    pub fn target(&self) -> PathBuf {
        match self.is_block {
            true => self.shared().join("volumeDevices/publish").join(&self.name).join(&self.pod.uid),
            false => self.folder().join("mount"),
        }
    }

    pub fn staging(&self, data: &VolData) -> PathBuf {
        match self.is_block {
            true => self.shared().join("volumeDevices/staging").join(&self.name),
            false => self.shared().join(&data.driver_name).join(sha256(&[&data.volume_handle])).join("globalmount"),
        }
    }

    /// `None` if there is no `vol_data.json` or it is damaged.
    pub fn read(&self) -> Result<Option<VolData>> {
        let file = self.folder().join(VOL_DATA);
        let parse = |bytes: Vec<u8>| {
            let data: VolData = serde_json::from_slice(&bytes)?;
            layout::check_name("CSI driver", &data.driver_name).map(|()| data)
        };
        match fs::read(&file).map(parse) {
            Ok(Ok(data)) => Ok(Some(data)),
            Ok(Err(error)) => {
                tracing::warn!("{} is damaged ({error}), and is set aside", file.display());
                Ok(fs::rename(&file, file.with_added_extension("damaged")).map(|()| None)?)
            }
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => tree::remove_tree(&file).map(|()| None),
            Err(error) => Err(error).with_context(|| format!("read {}", file.display())),
        }
    }

    /// Whether another pod has the same volume.
    pub fn is_shared(&self, data: &VolData) -> Result<bool> {
        let own = self.folder();
        let unique = data.unique_name();
        Ok(all_vol_data(&self.pod.root)?.iter().any(|(folder, other)| *folder != own && other.unique_name() == unique))
    }

    pub fn mark_unpublished(&self) -> Result<()> {
        let file = self.folder().join(UNPUBLISHED);
        fs::write(&file, "").with_context(|| format!("write {}", file.display()))
    }

    /// Comes before the driver is asked to publish. Returns whether the volume was marked as unpublished.
    pub fn mark_published(&self) -> Result<bool> {
        let file = self.folder().join(UNPUBLISHED);
        match fs::remove_file(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            removed => removed
                .and_then(|()| fs::File::open(self.folder())?.sync_all())
                .map(|()| true)
                .with_context(|| format!("remove {}", file.display())),
        }
    }

    pub fn may_be_published(&self) -> Result<bool> {
        Ok(!self.folder().join(UNPUBLISHED).exists() || mount::is_mount_point(&self.target())?)
    }

    /// Returns once `vol_data.json` would outlast a power cut.
    pub fn write(&self, data: &VolData) -> Result<()> {
        if self.read()?.as_ref() == Some(data) {
            return Ok(());
        }
        let folder = self.folder();
        if !folder.exists() {
            layout::create(&folder)?;
            self.mark_unpublished()?;
        }
        state_file::replace(&folder.join(VOL_DATA), &serde_json::to_vec(data)?, 0o600)
            .with_context(|| format!("write {VOL_DATA} in {}", folder.display()))
    }
}

/// The `vol_data.json` of every pod's CSI volumes, each with its folder.
fn all_vol_data(root: &Path) -> Result<Vec<(PathBuf, VolData)>> {
    let mut found = Vec::new();
    for pod in PodFolder::all(root)? {
        for paths in VolumePaths::all_of(&pod)? {
            found.extend(paths.read()?.map(|data| (paths.folder(), data)));
        }
    }
    Ok(found)
}

/// The attached volumes that may be mounted, and so must not be detached.
pub fn in_use(root: &Path) -> Result<BTreeSet<String>> {
    Ok(all_vol_data(root)?
        .iter()
        .filter(|(_, data)| !data.attachment.is_empty())
        .map(|(_, data)| data.unique_name())
        .collect())
}
