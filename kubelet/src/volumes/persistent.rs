//! Volumes whose data outlives the pod: claims, NFS shares, and the volumes of drivers.
//!
//! A record in the pod's folder says what a claim was bound to, and in which boot its set-up was last finished. With it
//! the node restarts without the API server or the driver, and mounts a local volume after an offline boot. Only the
//! kernel says whether the volume is still mounted: a soft reboot loses the mounts and keeps the boot ID.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coracle_base::state_file;
use coracle_cluster::events::Kind;
use k8s_openapi::api::core::v1::{Pod, Volume};
use serde::{Deserialize, Serialize};

use super::layout::PodFolder;
use super::ownership::FsGroup;
use super::pod::{Expected, Location, PodContext, ReadyVolume};
use super::source::{Backing, Source};
use super::usage::UsageSource;
use super::{blocking, csi, flex, host_path, layout, local, mount};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot_id: String,
    source: Source,
    /// The driver put files at the path and mounted nothing, so there is no mount to ask the kernel about.
    #[serde(default)]
    is_plain_files: bool,
}

/// Where the pod's mount of the volume is. A hostPath and a local block device have none.
fn mount_point(pod: &PodFolder, source: &Source) -> Result<Option<PathBuf>> {
    layout::check_name("volume", &source.name)?;
    let plugin = match &source.backing {
        Backing::Csi(_) => return Ok(Some(csi::VolumePaths::of(pod, source).target())),
        Backing::Local { .. } if source.is_block => return Ok(None),
        _ if source.is_block => bail!("only local and CSI volumes can have volumeMode Block"),
        Backing::HostPath { .. } => return Ok(None),
        Backing::Local { .. } => layout::LOCAL.to_owned(),
        Backing::Nfs { .. } => "kubernetes.io~nfs".to_owned(),
        Backing::FlexVolume(flex) => flex::folder_name(&flex.driver)?,
    };
    Ok(Some(pod.volume(&plugin, &source.name)))
}

/// What the record says that the volume is, and whether it is still set up. It blocks.
fn load_record(pod: &PodFolder, file: &Path, boot_id: &str) -> Result<Option<(Source, bool)>> {
    let Some(mut record) = state_file::load::<Record>(file, FORMAT) else { return Ok(None) };
    // A record that names no valid place is as good as none.
    let Ok(target) = mount_point(pod, &record.source) else { return Ok(None) };
    let is_there = |path: &Path| if record.is_plain_files { path.try_exists() } else { mount::is_mount_point(path) };
    if record.boot_id == boot_id && !target.as_deref().map_or(Ok(true), is_there)? {
        // Otherwise a crash in the middle of the next set-up would leave a mount that passes for a finished one.
        record.boot_id.clear();
        if let Err(error) = state_file::save(file, FORMAT, &record) {
            tracing::warn!("cannot record that volume {} is no longer mounted: {error}", record.source.name);
        }
    }
    Ok(Some((record.source, record.boot_id == boot_id)))
}

/// The names of the pod's persistent volumes whose set-up has ever been finished. It blocks.
pub(super) fn ever_ready(pod: &PodFolder) -> Result<BTreeSet<String>> {
    let files = layout::names_in(&pod.records())?.into_iter().map(|name| pod.records().join(name));
    let records = files.filter(|file| file.extension() == Some("json".as_ref()));
    Ok(records.filter_map(|file| Some(state_file::load::<Record>(&file, FORMAT)?.source.name)).collect())
}

pub(super) async fn set_up(context: &Arc<PodContext>, pod: &Pod, volume: &Volume) -> Result<ReadyVolume> {
    let file = context.folder.records().join(format!("{}.json", volume.name));
    let boot_id = tokio::fs::read_to_string("/proc/sys/kernel/random/boot_id").await.context("read the boot ID")?;
    let loaded = context.blocking({
        let folder = context.folder.clone();
        let file = file.clone();
        let boot_id = boot_id.clone();
        move || load_record(&folder, &file, &boot_id)
    });
    // A lone box can always be asked, and its claim's disk may not be mounted after a boot.
    let is_local = context.volumes.server.local_claims().is_some();
    let (source, was_ready) = match loaded.await?.filter(|(_, was_ready)| *was_ready || !is_local) {
        Some(loaded) => loaded,
        None => (Source::of(volume, pod, &context.volumes.server, &context.volumes.facts()).await?, false),
    };
    let target = mount_point(&context.folder, &source)?;
    let mut ready = match (&source.backing, target.clone()) {
        (Backing::Csi(csi), _) => csi::set_up(context, &source, csi, was_ready).await?,
        (_, Some(target)) => {
            if !was_ready {
                context.run_to_end(mount_here(context.clone(), source.clone(), target.clone())).await?;
            }
            ReadyVolume::at(Location::Path(target), UsageSource::FileSystem)
        }
        (Backing::HostPath { path, r#type }, None) => {
            host_path::set_up(path.clone(), r#type.clone().unwrap_or_default()).await?
        }
        (Backing::Local { path, .. }, None) => local::block_device(path.clone()).await?,
        (Backing::Nfs { .. } | Backing::FlexVolume(_), None) => bail!("it has no mount point"),
    };
    // Some drivers only put files at the path.
    let is_mounted = blocking(move || Ok(target.as_deref().map(mount::is_mount_point).transpose()?)).await?;
    if is_mounted == Some(true) {
        ready.expected = Expected::MountPoint;
    }
    ready.read_only = source.read_only;
    ready.extra_group = source.extra_group;
    ready.claim = source.claim.clone();
    if !was_ready {
        let record = Record { boot_id, source, is_plain_files: is_mounted == Some(false) };
        // The record only spares later questions, so a full disk need not keep the pod from starting.
        if let Err(error) = context.blocking(move || Ok(state_file::save(&file, FORMAT, &record)?)).await {
            tracing::warn!("volume {} will need the API server after a restart: {error:#}", volume.name);
        }
    }
    Ok(ready)
}

/// Mounts a volume that no CSI driver provides, and gives it to the pod's fsGroup where upstream does.
async fn mount_here(context: Arc<PodContext>, source: Source, target: PathBuf) -> Result<()> {
    let lock_name = match &source.backing {
        // Several PersistentVolumes may name one path.
        Backing::Local { path, .. } => format!("local:{}", path.display()),
        // A PersistentVolume's name is the cluster's, and any other only the pod's.
        _ if source.claim.is_some() => format!("/{}", source.name),
        _ => format!("{}/{}", context.folder.uid, source.name),
    };
    let _volume_lock = context.volumes.volume_locks.of(&lock_name).write_owned().await;
    let is_mounted = prepare_mount_point(target.clone()).await?;
    let mut options = source.mount_options.clone();
    options.extend(source.read_only.then(|| "ro".to_owned()));
    let group = FsGroup::of(&context.pod());
    let applies_fs_group = match &source.backing {
        Backing::FlexVolume(flex) => flex::mount(&context, &source, flex, &target, is_mounted).await?,
        Backing::Local { path, fs_type } => {
            local::mount(path, fs_type.as_deref(), &target, options, is_mounted).await?;
            match group {
                Some(group) => is_first_user(&context, &source, &target, group).await?,
                None => false,
            }
        }
        Backing::Nfs { server, path } if !is_mounted => {
            mount_nfs(server, path, &target, &options).await?;
            false
        }
        _ => false,
    };
    match group.filter(|_| applies_fs_group && !source.read_only) {
        Some(group) => blocking(move || group.apply(&target)).await,
        None => Ok(()),
    }
}

/// Whether no other pod has this local volume. A change of group would lock such a pod out of its files.
async fn is_first_user(context: &PodContext, source: &Source, target: &Path, group: FsGroup) -> Result<bool> {
    let folder = context.folder.clone();
    let target = target.to_owned();
    let present = blocking(move || local::group_if_shared(&folder, &target)).await?;
    if let Some(present) = present.filter(|present| *present != group.id) {
        let message = format!(
            "The requested fsGroup is {}, but the volume {} has GID {present}. The volume may not be shareable.",
            group.id, source.name
        );
        context.volumes.events.pod(&context.pod(), Kind::Warning, "AlreadyMountedVolume", message);
    }
    Ok(present.is_none())
}

/// Returns whether something is mounted there already.
async fn prepare_mount_point(target: PathBuf) -> Result<bool> {
    blocking(move || Ok(mount::is_mount_point(&target)? || layout::create(&target).map(|()| false)?)).await
}

async fn mount_nfs(server: &str, path: &str, target: &Path, options: &[String]) -> Result<()> {
    ensure!(path.starts_with('/'), "the NFS path {path:?} is not absolute");
    let share = if server.contains(':') { format!("[{server}]:{path}") } else { format!("{server}:{path}") };
    let mounted = mount::with_helper("nfs", share.as_ref(), target, options).await;
    if mounted.is_err() && !Path::new("/sbin/mount.nfs").exists() {
        return mounted.context("NFS needs mount.nfs on the host (package nfs-common or nfs-utils)");
    }
    mounted
}
