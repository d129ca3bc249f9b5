//! Applies a new configuration. Containers outlive the daemon, so most changes are applied by executing it afresh.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::Arc;

use coracle_kubelet::config::{self, Config};
use nix::sys::signal::{SigHandler, Signal, signal};
use tracing::{error, info};

use crate::settings::Settings;

/// The fields whose readers follow changes.
const APPLIED_IN_PLACE: [&str; 8] = [
    "logging.format",
    "logging.verbosity",
    "maxPods",
    "podsPerCore",
    "nodeLeaseDurationSeconds",
    "nodeStatusMaxImages",
    "nodeStatusReportFrequency",
    "nodeStatusUpdateFrequency",
];

/// Restarts once the files say something else than `config` and `settings`, on which the daemon runs.
pub async fn on_change(mut live: config::Live, config: Arc<Config>, settings: Settings, program: PathBuf) {
    let needs_restart = |now: &Arc<Config>| {
        now.differences(&config).any(|field| field.ignored.is_empty() && !APPLIED_IN_PLACE.contains(&field.path))
    };
    tokio::select! {
        Ok(_) = live.wait_for(needs_restart) => {}
        Ok(()) = crate::settings::changed(&settings) => {}
        else => return,
    }
    info!("restarting in place to apply the new configuration; containers go on");
    // SAFETY: no handler is installed. An ignored signal stays so across exec, so a late SIGHUP cannot kill the new image.
    let _ = unsafe { signal(Signal::SIGHUP, SigHandler::SigIgn) };
    let mut arguments = std::env::args_os();
    let cause = std::process::Command::new(&program).arg0(arguments.next().unwrap_or_default()).args(arguments).exec();
    error!("cannot execute {}, so the new configuration waits for a restart: {cause}", program.display());
}
