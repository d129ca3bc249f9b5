//! Volumes whose data outlives the pod: claims, NFS shares, and the volumes of drivers.
//!
//! A record in the pod's folder says what a claim was bound to, and in which boot it was last mounted. With it the node
//! restarts without the API server or the driver, and mounts a local volume after an offline boot.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coracle_base::state_file;
use k8s_openapi::api::core::v1::{Pod, Volume};
use serde::{Deserialize, Serialize};

use super::ownership::FsGroup;
use super::pod::{Place, Ready, Site};
use super::source::{Backing, Source};
use super::usage::Meter;
use super::{blocking, csi, flex, host_path, layout, local, mount};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    boot_id: String,
    source: Source,
}

pub(super) async fn set_up(site: &Arc<Site>, pod: &Pod, volume: &Volume) -> Result<Ready> {
    let file = site.folder.records().join(format!("{}.json", volume.name));
    let (record, boot_id) = blocking({
        let file = file.clone();
        move || {
            Ok((state_file::load::<Record>(&file, FORMAT), std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?))
        }
    })
    .await?;
    let was_ready = record.as_ref().is_some_and(|record| record.boot_id == boot_id);
    let source = match record {
        Some(record) => record.source,
        None => Source::of(volume, pod, &site.volumes.server, &site.volumes.facts()).await?,
    };
    let mut ready = match &source.backing {
        Backing::Csi(csi) => csi::set_up(site, &source, csi, was_ready).await?,
        _ => site.finishing(mount_here(site.clone(), source.clone(), was_ready)).await?,
    };
    (ready.read_only, ready.extra_group, ready.claim) = (source.read_only, source.extra_group, source.claim.clone());
    if !was_ready {
        // The record only spares later questions, so a full disk need not keep the pod from starting.
        if let Err(error) =
            site.blocking(move || Ok(state_file::save(&file, FORMAT, &Record { boot_id, source })?)).await
        {
            tracing::warn!("volume {} will need the API server after a restart: {error:#}", volume.name);
        }
    }
    Ok(ready)
}

/// Mounts a volume that no CSI driver provides.
async fn mount_here(site: Arc<Site>, source: Source, was_ready: bool) -> Result<Ready> {
    // A PersistentVolume's name is the cluster's, and any other only the pod's.
    let owner = if source.claim.is_some() { "" } else { &site.folder.uid };
    let _alone = site.volumes.volume_locks.of(&format!("{owner}/{}", source.name)).write_owned().await;
    let plugin = match &source.backing {
        Backing::Local { path, .. } if source.is_block => return local::block_device(path.clone()).await,
        _ if source.is_block => anyhow::bail!("only local and CSI volumes can have volumeMode Block"),
        Backing::HostPath { path, r#type } => {
            let path = path.clone();
            let kind = r#type.clone().unwrap_or_default();
            return blocking(move || {
                host_path::check(&path, &kind).map(|()| Ready::at(Place::Path(path), Meter::None))
            })
            .await;
        }
        Backing::Local { .. } => "kubernetes.io~local-volume".to_owned(),
        Backing::Nfs { .. } => "kubernetes.io~nfs".to_owned(),
        Backing::FlexVolume(flex) => flex::folder_name(&flex.driver)?,
        Backing::Csi(_) => anyhow::bail!("a CSI volume needs its driver"),
    };
    let target = site.folder.volume(&plugin, &source.name);
    let is_mounted = prepare_mount_point(target.clone()).await?;
    if is_mounted && was_ready {
        return Ok(Ready::at(Place::Path(target), Meter::FileSystem));
    }
    let mut options = source.mount_options.clone();
    options.extend(source.read_only.then(|| "ro".to_owned()));
    let takes_group = match &source.backing {
        Backing::FlexVolume(flex) => flex::mount(&site, &source, flex, &target, is_mounted).await?,
        Backing::Local { path, fs_type } if !is_mounted => {
            local::mount(path, fs_type.as_deref(), &target, options).await.map(|()| true)?
        }
        Backing::Nfs { server, path } if !is_mounted => {
            mount_nfs(server, path, &target, &options).await.map(|()| false)?
        }
        backing => matches!(backing, Backing::Local { .. }),
    };
    if let Some(group) = FsGroup::of(&site.pod()).filter(|_| takes_group && !source.read_only) {
        let target = target.clone();
        blocking(move || group.apply(&target)).await?;
    }
    Ok(Ready::at(Place::Path(target), Meter::FileSystem))
}

/// Returns whether something is mounted there already.
async fn prepare_mount_point(target: PathBuf) -> Result<bool> {
    blocking(move || Ok(mount::is_mount_point(&target)? || layout::create(&target).map(|()| false)?)).await
}

async fn mount_nfs(server: &str, path: &str, target: &Path, options: &[String]) -> Result<()> {
    ensure!(path.starts_with('/'), "the NFS path {path:?} is not absolute");
    let share = if server.contains(':') { format!("[{server}]:{path}") } else { format!("{server}:{path}") };
    let mounted = mount::with_helper("nfs", OsStr::new(&share), target, options).await;
    mounted.context("NFS, which needs mount.nfs on the host (package nfs-common or nfs-utils)")
}
