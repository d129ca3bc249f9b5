//! The node as a process on its host: its threads and heap, lock, kernel settings, systemd and restarts.

pub mod footprint;
mod kernel;
mod lock;
mod restart;
mod systemd;

use std::sync::Arc;

use anyhow::Result;
use coracle_base::task;
use coracle_kubelet::config::{self, Config};
use futures::FutureExt;

use crate::settings::Settings;
pub use kernel::undo;
pub use systemd::notify_ready;

/// What a long-running node does to its host before any pod starts. It fails on a host that the configuration rules out.
pub async fn prepare(live: &config::Live, config: &Arc<Config>, settings: &Settings) -> Result<()> {
    if let Some(path) = &config.lock_file {
        lock::hold(path, config.exit_on_lock_contention).await?;
    }
    config::check_host(config)?;
    kernel::tune(config)?;
    if config.make_iptables_util_chains {
        task::spawn_blocking(kernel::make_hint_chains);
    }
    let mut restart =
        restart::on_change(live.clone(), config.clone(), settings.clone(), std::env::current_exe()?).boxed();
    // A change made during a wait for the configuration file or the lock applies before any pod starts.
    if (&mut restart).now_or_never().is_none() {
        task::spawn(restart);
    }
    Ok(())
}
