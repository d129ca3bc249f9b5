//! Puts the volumes that are made from API objects in memory, and keeps them current.
//!
//! Every mount on the host slows each later container start, so these volumes share one tmpfs and have a link at
//! upstream's path. They are empty after a reboot, so no container finds files that a power cut has torn.

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use coracle_base::tree;
use coracle_cluster::events::Kind;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;
use tokio::time::Instant;

use super::atomic::{self, Files};
use super::layout::{self, PodFolder};
use super::mount;
use super::ownership::FsGroup;
use super::pod::{Expected, PodContext, ReadyVolume};
use super::quota::Quota;
use super::render::{Inputs, Projection};
use super::usage::UsageSource;

const RETRY: Duration = Duration::from_secs(20);

/// Held to mount the tmpfs and to write to it. Writes to memory are too quick to need a lock for each volume.
static MEMORY: Mutex<()> = Mutex::new(());

/// Unmounts the shared tmpfs under `root`, unless a pod still has a volume on it. It blocks.
pub fn unmount_shared_tmpfs(root: &Path) -> Result<()> {
    let _guard = MEMORY.lock().unwrap_or_else(PoisonError::into_inner);
    let memory = layout::memory(root);
    if layout::names_in(&memory)?.is_empty() { tree::unmount_and_remove(&memory) } else { Ok(()) }
}

struct Refresher {
    context: Arc<PodContext>,
    name: String,
    projection: Projection,
    /// A hash of the files that were last written.
    written: Option<u64>,
    hasher: RandomState,
    quota: Quota,
    pod: watch::Receiver<Arc<Pod>>,
}

/// What calls for the next refresh, besides a change to the pod.
struct Wake {
    objects: BoxFuture<'static, ()>,
    at: Option<Instant>,
}

pub(super) async fn set_up(context: &Arc<PodContext>, name: &str, projection: Projection) -> Result<ReadyVolume> {
    let path = context.folder.memory().join(name);
    let pod = context.pod.subscribe();
    let hasher = RandomState::new();
    let mut refresher = Refresher {
        context: context.clone(),
        name: name.to_owned(),
        projection,
        written: None,
        hasher,
        quota: Quota::new(&context.memory_quota),
        pod,
    };
    // Files from before a restart of the node serve until the API server can be reached.
    let folder = path.clone();
    let (objects, at) = match super::blocking(move || Ok(atomic::is_filled(&folder))).await? {
        true => (context.objects.changed(), Some(Instant::now())),
        false => (context.objects.changed(), refresher.refresh().await?),
    };
    let ready =
        ReadyVolume { read_only: true, expected: Expected::Files, ..ReadyVolume::managed(path, UsageSource::Memory) };
    Ok(ready.refreshed_by(refresher.follow(Wake { objects, at })))
}

impl Refresher {
    async fn follow(mut self, mut wake: Wake) {
        let mut last_fault = None;
        loop {
            tokio::select! {
                () = wake.objects => {}
                Ok(()) = self.pod.changed() => {}
                () = tokio::time::sleep_until(wake.at.unwrap_or_else(Instant::now)), if wake.at.is_some() => {}
            }
            let objects = self.context.objects.changed();
            let refreshed = Box::pin(self.refresh()).await;
            let fault = refreshed.as_ref().err().map(|error| super::pod::failure(&self.name, error));
            if let Some(message) = fault.as_ref().filter(|_| fault != last_fault) {
                self.context.volumes.events.pod(&self.context.pod(), Kind::Warning, "FailedMount", message);
            }
            last_fault = fault;
            wake = Wake { objects, at: refreshed.unwrap_or(Some(Instant::now() + RETRY)) };
        }
    }

    /// Returns when a token is due.
    async fn refresh(&mut self) -> Result<Option<Instant>> {
        let due = self.render_and_write().await;
        self.quota.settle(due.is_ok());
        due
    }

    async fn render_and_write(&mut self) -> Result<Option<Instant>> {
        let pod = self.pod.borrow_and_update().clone();
        let facts = self.context.volumes.facts();
        let inputs =
            Inputs { pod: &pod, objects: &self.context.objects, allocatable: &facts.allocatable, quota: &self.quota };
        let rendered = self.projection.render(inputs).await?;
        let hash = Some(self.hasher.hash_one(&rendered.files));
        if hash != self.written {
            let folder = self.context.folder.clone();
            let plugin = self.projection.plugin;
            let name = self.name.clone();
            let group = FsGroup::of(&pod).map(|group| group.id);
            self.written = None;
            self.context.blocking(move || write(&folder, plugin, &name, &rendered.files, group)).await?;
            self.written = hash;
        }
        Ok(rendered.renew_at)
    }
}

fn write(pod: &PodFolder, plugin: &str, name: &str, files: &Files, group: Option<u32>) -> Result<()> {
    let volume = pod.memory().join(name);
    let is_new = !atomic::is_filled(&volume);
    if is_new {
        // The link comes first: a pod's folder on disk is how clean-up learns of its volumes in memory.
        let link = pod.volume(plugin, name);
        layout::create(&pod.volumes().join(plugin))?;
        tree::unmount_and_remove(&link)?;
        symlink(PathBuf::from("../../../..").join(volume.strip_prefix(&pod.root)?), link)?;
    }
    let _guard = MEMORY.lock().unwrap_or_else(PoisonError::into_inner);
    if is_new {
        let memory = layout::memory(&pod.root);
        if !mount::is_mount_point(&memory)? {
            layout::create(&memory)?;
            mount::tmpfs(&memory, "mode=750")?;
        }
        layout::create(&volume)?;
        chown(&volume, None, group)?;
        // Upstream keeps a ConfigMap in a plain folder, and each of the others at the top of a tmpfs.
        let sticky = if plugin == layout::CONFIG_MAP { 0 } else { 0o1000 };
        fs::set_permissions(&volume, Permissions::from_mode(sticky | if group.is_some() { 0o2777 } else { 0o777 }))?;
    }
    atomic::write(&volume, files, group)
}
