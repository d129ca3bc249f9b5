//! The volumes of one pod: setting each up by its kind, and keeping it current.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use coracle_base::task;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Container, Pod, Volume};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::empty_dir::{self, Medium};
use super::layout::{self, PodFolder};
use super::ownership::FsGroup;
use super::quota::PodQuota;
use super::render::Projection;
use super::usage::{UsageCache, UsageSource};
use super::{Shared, atomic, host_path, mount, persistent, projected, timed};
use crate::objects::PodObjects;
use crate::spec::PodExt;

/// What setting up a volume for one pod needs.
pub(super) struct PodContext {
    pub volumes: Arc<Shared>,
    pub folder: PodFolder,
    pub pod: watch::Sender<Arc<Pod>>,
    pub objects: PodObjects,
    pub memory_quota: PodQuota,
}

impl PodContext {
    pub fn pod(&self) -> Arc<Pod> {
        self.pod.borrow().clone()
    }

    /// Runs `work` to its end even if the caller is dropped. The pod's tear-down waits for it.
    pub async fn run_to_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let pod_lock = self.volumes.pod_locks.of(&self.folder.uid).read_owned().await;
        task::spawn(async move { (work.await, pod_lock).0 }).await?
    }

    /// Like [`PodContext::run_to_end`], for work that blocks.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let pod_lock = self.volumes.pod_locks.of(&self.folder.uid).read_owned().await;
        super::blocking(move || (work(), pod_lock).0).await
    }
}

#[derive(Clone)]
pub(super) enum Location {
    Path(PathBuf),
    Device(PathBuf),
    /// A reference, which the runtime mounts.
    Image(String),
}

/// What must be at a volume's path for it to be still set up.
#[derive(Clone, Copy)]
pub(super) enum Expected {
    Anything,
    MountPoint,
    /// The files that are made from API objects.
    Files,
}

/// A volume that is set up.
pub(super) struct ReadyVolume {
    pub location: Location,
    pub expected: Expected,
    pub read_only: bool,
    /// Whether the runtime may relabel it for SELinux.
    pub is_managed: bool,
    pub extra_group: Option<i64>,
    pub claim: Option<String>,
    pub usage_cache: UsageCache,
    pub refresher: Option<AbortOnDropHandle<()>>,
}

impl ReadyVolume {
    pub fn at(location: Location, source: UsageSource) -> Self {
        let usage_cache = UsageCache::new(source);
        let expected = Expected::Anything;
        Self {
            location,
            expected,
            read_only: false,
            is_managed: false,
            extra_group: None,
            claim: None,
            usage_cache,
            refresher: None,
        }
    }

    /// Whether its mount has gone since it was set up. It blocks.
    fn is_lost(&self) -> Result<bool> {
        let (Location::Path(path) | Location::Device(path)) = &self.location else { return Ok(false) };
        Ok(match self.expected {
            Expected::Anything => false,
            Expected::MountPoint => !mount::is_mount_point(path)?,
            Expected::Files => !atomic::is_filled(path),
        })
    }

    pub fn managed(path: PathBuf, source: UsageSource) -> Self {
        Self { is_managed: true, ..Self::at(Location::Path(path), source) }
    }

    /// Runs `refresher` for as long as the volume is in use.
    pub fn refreshed_by(mut self, refresher: impl Future<Output = ()> + Send + 'static) -> Self {
        self.refresher = Some(AbortOnDropHandle::new(task::spawn(refresher)));
        self
    }
}

pub(super) struct VolumeSet {
    pub context: Arc<PodContext>,
    ready: Mutex<BTreeMap<String, Arc<ReadyVolume>>>,
}

/// A pod's volumes. Their contents are kept current until the last clone is dropped.
#[derive(Clone)]
pub struct PodVolumes(pub(super) Arc<VolumeSet>);

pub(super) fn failure(volume: &str, error: &anyhow::Error) -> String {
    format!("MountVolume.SetUp failed for volume {volume:?} : {error:#}")
}

/// The volume's kind, for metrics.
pub(super) fn kind(volume: &Volume) -> &'static str {
    let kinds = [
        (volume.projected.is_some(), "kubernetes.io/projected"),
        (volume.config_map.is_some(), "kubernetes.io/configmap"),
        (volume.secret.is_some(), "kubernetes.io/secret"),
        (volume.downward_api.is_some(), "kubernetes.io/downward-api"),
        (volume.empty_dir.is_some(), "kubernetes.io/empty-dir"),
        (volume.host_path.is_some(), "kubernetes.io/host-path"),
        (volume.csi.is_some(), "kubernetes.io/csi"),
        (volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some(), "claim"),
    ];
    kinds.into_iter().find(|(is, _)| *is).map_or("other", |(_, name)| name)
}

pub(super) fn names_used_by(container: &Container) -> impl Iterator<Item = &str> {
    let mounts = container.volume_mounts.iter().flatten().map(|mount| mount.name.as_str());
    mounts.chain(container.volume_devices.iter().flatten().map(|device| device.name.as_str()))
}

impl VolumeSet {
    pub fn ready(&self) -> MutexGuard<'_, BTreeMap<String, Arc<ReadyVolume>>> {
        self.ready.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PodVolumes {
    pub(super) fn new(context: PodContext) -> Self {
        Self(Arc::new(VolumeSet { context: Arc::new(context), ready: Mutex::default() }))
    }

    /// Brings new labels, annotations and resources to the downward API's files.
    pub fn update(&self, pod: Arc<Pod>) {
        self.0.context.pod.send_if_modified(|current| {
            let before = std::mem::replace(current, pod);
            let old = &before.metadata;
            let new = &current.metadata;
            (&old.labels, &old.annotations) != (&new.labels, &new.annotations)
                || before.containers().zip(current.containers()).any(|(old, new)| old.resources != new.resources)
        });
    }

    /// Supplemental groups that the pod's PersistentVolumes ask for.
    pub fn extra_groups(&self) -> Vec<i64> {
        self.0.ready().values().filter_map(|ready| ready.extra_group).collect()
    }

    /// Forgets the container's volumes whose mounts are gone, so that it never starts on the empty folder beneath.
    pub(super) async fn forget_lost(&self, container: &Container) -> Result<()> {
        let ready = |name: &str| Some((name.to_owned(), self.0.ready().get(name)?.clone()));
        let used: BTreeMap<_, _> = names_used_by(container).filter_map(ready).collect();
        if used.is_empty() {
            return Ok(());
        }
        let set = self.0.clone();
        super::blocking(move || {
            for (name, ready) in used {
                if ready.is_lost().with_context(|| format!("look at volume {name:?}"))? {
                    tracing::warn!(pod = set.context.pod().title(), "volume {name} is no longer mounted");
                    set.ready().retain(|_, known| !Arc::ptr_eq(known, &ready));
                }
            }
            Ok(())
        })
        .await
    }

    /// Sets up, all at once, the volumes that these containers use and that are not ready yet.
    pub(super) async fn set_up_for(&self, containers: Vec<&Container>) -> Result<()> {
        let mut wanted: BTreeSet<&str> = containers.into_iter().flat_map(names_used_by).collect();
        wanted.retain(|name| !self.0.ready().contains_key(*name));
        let pod = self.0.context.pod();
        let set_up = async |volume: &Volume| match timed(
            "volume_mount",
            kind(volume),
            Box::pin(set_up(&self.0.context, &pod, volume)),
        )
        .await
        {
            Ok(ready) => self.0.ready().insert(volume.name.clone(), Arc::new(ready)).and(None),
            Err(error) => Some(failure(&volume.name, &error)),
        };
        let mut work = Vec::new();
        for volume in pod.spec().volumes.iter().flatten().filter(|volume| wanted.contains(volume.name.as_str())) {
            work.push(set_up(volume));
        }
        let failures: Vec<String> = join_all(work).await.into_iter().flatten().collect();
        ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(())
    }
}

async fn set_up(context: &Arc<PodContext>, pod: &Pod, volume: &Volume) -> Result<ReadyVolume> {
    layout::check_name("volume", &volume.name)?;
    if let Some(projection) = Projection::of(volume) {
        projected::set_up(context, &volume.name, projection).await
    } else if let Some(source) = &volume.empty_dir {
        let medium = Medium::of(source, pod, &context.volumes.facts().allocatable)?;
        let path = context.folder.volume(layout::EMPTY_DIR, &volume.name);
        let group = FsGroup::of(pod);
        let ready = match medium {
            Medium::Disk => ReadyVolume::managed(path.clone(), UsageSource::Folder),
            _ => ReadyVolume {
                expected: Expected::MountPoint,
                ..ReadyVolume::managed(path.clone(), UsageSource::FileSystem)
            },
        };
        context.blocking(move || empty_dir::set_up(&path, &medium, group).map(|()| ready)).await
    } else if let Some(source) = &volume.host_path {
        host_path::set_up(PathBuf::from(&source.path), source.type_.clone().unwrap_or_default()).await
    } else if let Some(source) = &volume.image {
        let reference = source.reference.clone().context("the image volume has no reference")?;
        Ok(ReadyVolume { read_only: true, ..ReadyVolume::at(Location::Image(reference), UsageSource::None) })
    } else {
        Box::pin(persistent::set_up(context, pod, volume)).await
    }
}
