//! The copy of the cluster's pods from which the node starts them when it boots without the API server.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coracle_base::{state_file, task, tree};
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::spec::PodExt;

pub const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct OfflinePods(Arc<Path>);

impl OfflinePods {
    /// A copy that is no longer wanted is removed.
    pub fn open(folder: &Path, wanted: bool) -> Option<Self> {
        if !wanted && let Err(error) = tree::remove_tree(folder) {
            tracing::error!("the offline copy is no longer wanted, and cannot be removed: {error:#}");
        }
        wanted.then(|| Self(folder.into()))
    }

    pub fn file(&self, uid: &str) -> PathBuf {
        self.0.join("pods").join(format!("{uid}.json"))
    }

    /// Keeps something that pods need to know of the cluster.
    pub async fn save_beside(&self, name: &str, data: impl Serialize + Send + 'static) {
        let file = self.0.join(name);
        if let Ok(Err(error)) = task::spawn_blocking(move || state_file::save(&file, FORMAT, &data)).await {
            tracing::warn!("the offline copy is not up to date: {error}");
        }
    }

    pub async fn load_beside<T: DeserializeOwned + Send + 'static>(&self, name: &str) -> Option<T> {
        let file = self.0.join(name);
        task::spawn_blocking(move || state_file::load(&file, FORMAT)).await.ok()?
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        std::fs::read_dir(self.0.join("pods")).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    pub fn load(&self) -> Vec<Pod> {
        let whole = self.files().filter(|file| file.extension().is_some_and(|extension| extension == "json"));
        // The UID becomes a part of paths, so a record that has lost it must not be used.
        whole
            .filter_map(|file| state_file::load(&file, FORMAT).filter(|pod: &Pod| self.file(pod.uid()) == file))
            .collect()
    }

    /// Forgets the pods that were deleted while the node was down, with their drafts and damaged copies.
    pub fn retain(&self, uids: &HashSet<&str>) {
        for file in self.files() {
            let uid = file.file_name().and_then(|name| name.to_str()?.split_once(".json")).map(|(uid, _)| uid);
            if !uid.is_some_and(|uid| uids.contains(uid))
                && let Err(error) = std::fs::remove_file(&file)
            {
                tracing::warn!("cannot remove {}: {error}", file.display());
            }
        }
    }
}
