//! `--lock-file`: one kubelet at a time, and a way for the next one to ask for its turn.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use coracle_base::task;
use futures::StreamExt;
use inotify::{Inotify, WatchMask};
use tracing::info;

/// Waits for the lock, and holds it for the life of the process.
pub async fn hold(path: &Path, exit_on_contention: bool) -> Result<()> {
    let about = || format!("lock file {}", path.display());
    let mut file = File::options().create(true).append(true).open(path).with_context(about)?;
    if file.try_lock().is_err() {
        info!("waiting for the {}", about());
        file = task::spawn_blocking(move || file.lock().map(|()| file)).await?.with_context(about)?;
    }
    std::mem::forget(file);
    if exit_on_contention {
        let mut events = Inotify::init()?.into_event_stream([0; 256])?;
        events.watches().add(path, WatchMask::OPEN | WatchMask::DELETE_SELF).with_context(about)?;
        task::spawn(async move {
            events.next().await;
            info!("another process wants the lock file; exiting");
            std::process::exit(0);
        });
    }
    Ok(())
}
