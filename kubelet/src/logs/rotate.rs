//! Rotation by size and count: a rename, and then the runtime opens the log anew.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_base::task;
use coracle_proto::cri::{self, Cri};
use futures::StreamExt;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use tracing::{debug, warn};

use super::files::{Rotated, if_present};
use crate::config::{self, Config};

/// Runs for good. The built-in runtime says which logs grow; with another, all are looked at now and then.
pub async fn rotate(config: config::Live, cri: Cri) {
    let mut growth = cri.extras.as_ref().map(|extras| extras.log_growth());
    loop {
        let current = config.borrow().clone();
        let running = cri::ContainerStateValue { state: cri::ContainerState::Running.into() };
        let filter = Some(cri::ContainerFilter { state: Some(running), ..Default::default() });
        match cri.runtime.list_containers(cri::ListContainersRequest { filter }).await {
            Ok(listed) => {
                for container in listed.containers {
                    check(&current, &cri, &container.id).await;
                }
            }
            Err(error) => debug!("cannot list containers to rotate their logs: {}", error.message()),
        }
        while let Some(grown) = futures::stream::iter(growth.as_mut()).flatten().next().await {
            let current = config.borrow().clone();
            if size_limit(&current).is_some_and(|limit| grown.size >= limit) {
                check(&current, &cri, &grown.container_id).await;
            }
        }
        growth = None;
        tokio::time::sleep(current.container_log_monitor_interval).await;
    }
}

/// A negative size turns rotation off.
fn size_limit(config: &Config) -> Option<u64> {
    config.container_log_max_size.whole().try_into().ok()
}

async fn check(config: &Config, cri: &Cri, id: &str) {
    let Some(limit) = size_limit(config) else { return };
    let request = cri::ContainerStatusRequest { container_id: id.to_owned(), verbose: false };
    let status = cri.runtime.container_status(request).await.ok().and_then(|answer| answer.status);
    let writes_a_log =
        |status: &cri::ContainerStatus| status.state() == cri::ContainerState::Running && !status.log_path.is_empty();
    let Some(live) = status.filter(writes_a_log).map(|status| PathBuf::from(status.log_path)) else { return };
    if let Err(error) = rotate_one(cri, id, live.clone(), limit, config.container_log_max_files as usize).await {
        warn!("cannot rotate {}: {error:#}", live.display());
    }
}

async fn rotate_one(cri: &Cri, id: &str, live: PathBuf, limit: u64, files: usize) -> Result<()> {
    let rotated = match if_present(tokio::fs::metadata(&live).await)? {
        Some(file) if file.len() < limit.max(1) => return Ok(()),
        Some(_) => {
            let live = live.clone();
            let now = Timestamp::now().to_zoned(TimeZone::UTC).datetime();
            Some(task::spawn_blocking(move || rename_live_file(&live, files, now)).await??)
        }
        // Someone has deleted it, or an earlier rotation was cut short.
        None => None,
    };
    let reopened =
        cri.runtime.reopen_container_log(cri::ReopenContainerLogRequest { container_id: id.to_owned() }).await;
    if let (Err(_), Some(rotated), false) = (&reopened, rotated, live.exists()) {
        tokio::fs::rename(rotated, &live).await?;
    }
    reopened.map(drop).context("the runtime does not reopen it")
}

/// Renames the live file. With its successor there are then `files` at most, and all older ones are compressed.
pub(super) fn rename_live_file(live: &Path, files: usize, now: DateTime) -> io::Result<PathBuf> {
    let earlier = Rotated::list(live)?;
    let (excess, kept) = earlier.split_at(earlier.len().saturating_sub(files.saturating_sub(2)));
    for old in excess {
        for ending in ["", ".gz", ".tmp"] {
            if_present(fs::remove_file(old.path(live, ending)))?;
        }
    }
    for old in kept {
        // On a full disk, rotating without compressing still bounds the log.
        if let Err(error) = compress(*old, live) {
            warn!("cannot compress {}: {error}", old.path(live, "").display());
            if_present(fs::remove_file(old.path(live, ".tmp")))?;
        }
    }
    // Names give the order, so they must rise even if the clock does not.
    let after_last = earlier.last().map(|last| last.0.saturating_add(SignedDuration::from_secs(1)));
    let path = Rotated(after_last.map_or(now, |after_last| after_last.max(now))).path(live, "");
    fs::rename(live, &path).map(|()| path)
}

fn compress(old: Rotated, live: &Path) -> io::Result<()> {
    let Some(mut plain) = if_present(File::open(old.path(live, "")))? else { return Ok(()) };
    let packed = File::create(old.path(live, ".tmp"))?;
    packed.set_permissions(plain.metadata()?.permissions())?;
    let mut packed = flate2::write::GzEncoder::new(packed, flate2::Compression::fast());
    io::copy(&mut plain, &mut packed)?;
    packed.finish()?.sync_data()?;
    fs::rename(old.path(live, ".tmp"), old.path(live, ".gz"))?;
    fs::remove_file(old.path(live, ""))
}
