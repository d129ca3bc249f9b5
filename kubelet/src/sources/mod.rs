//! Where pods come from: the API server, a folder of manifests, a URL, and a lone box's workloads.
//!
//! Each source is a task that sends [`Update`]s to the pods' supervisor.

pub mod api;
pub mod applications;
pub mod files;
pub mod manifest;
mod newer_fields;
pub mod offline;
mod refusals;
mod runtime_classes;
mod service_links;
mod unknown_fields;
pub mod url;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use coracle_base::id::PodUid;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use tokio::sync::mpsc;

use self::manifest::Contents;
pub use self::refusals::Refusals;
pub use self::runtime_classes::RuntimeClasses;
pub use self::service_links::ServiceLinks;
use crate::objects::Objects;
use crate::spec::{APPS, PodExt, SOURCE};

/// On a pod from a file: that file.
pub const MANIFEST: &str = "coracle.io/manifest";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Api,
    File,
    Http,
    /// The arguments of `coracle run`.
    Run,
    /// The workloads of a box with no cluster.
    Apps,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::File => "file",
            Self::Http => "http",
            Self::Run => "run",
            Self::Apps => APPS,
        }
    }

    pub fn of(pod: &Pod) -> Self {
        let named = |source: &Self| pod.annotation(SOURCE) == Some(source.name());
        [Self::File, Self::Http, Self::Run, Self::Apps].into_iter().find(named).unwrap_or(Self::Api)
    }
}

pub enum Update {
    Listed(Listing),
    /// One of the API server's pods is new or has changed.
    Changed(Box<Pod>),
    /// Its last version.
    Deleted(Box<Pod>),
    /// A new pod of a source that has listed its others.
    Put(Source, Box<Pod>),
    Removed(PodUid),
}

/// All the pods of one source.
pub struct Listing {
    pub source: Source,
    pub pods: Vec<Pod>,
    /// Manifests that cannot be read. What they started goes on.
    pub spared: Vec<PathBuf>,
    /// False for the offline copy, from which a pod's absence proves nothing.
    pub complete: bool,
}

/// Takes what manifests hold to where it belongs.
#[derive(Clone)]
pub struct ManifestSink {
    updates: mpsc::Sender<Update>,
    objects: Objects,
    local: Arc<Mutex<HashMap<Source, LocalObjects>>>,
    pub refusals: Refusals,
}

type LocalObjects = (Vec<ConfigMap>, Vec<Secret>);

impl ManifestSink {
    pub fn new(updates: mpsc::Sender<Update>, objects: Objects) -> Self {
        let refusals = Refusals::default();
        refusals.publish();
        Self { updates, objects, local: Arc::default(), refusals }
    }

    pub async fn send(&self, update: Update) {
        let _ = self.updates.send(update).await;
    }

    pub async fn list(&self, source: Source, contents: Contents, spared: Vec<PathBuf>) {
        {
            let mut local = self.local.lock().unwrap_or_else(PoisonError::into_inner);
            local.insert(source, (contents.config_maps, contents.secrets));
            let config_maps = local.values().flat_map(|objects| objects.0.clone()).collect();
            self.objects.set_local(config_maps, local.values().flat_map(|objects| objects.1.clone()).collect());
        }
        self.send(Update::Listed(Listing { source, pods: contents.pods, spared, complete: true })).await;
    }
}
