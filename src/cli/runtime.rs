//! `coracle runtime`: the CRI socket with no kubelet.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coracle_runtime::cgroups::Driver;
use coracle_runtime::{Options, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use crate::settings::Settings;
use crate::wiring;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Who makes the containers' cgroups [default: systemd where it runs, otherwise cgroupfs]
    #[arg(long, value_parser = ["cgroupfs", "systemd"])]
    cgroup_driver: Option<String>,
}

/// Serves until a signal, or until a node starts and asks for the runtime. Containers go on in both cases.
pub async fn run(arguments: Arguments) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let cgroup_driver = match arguments.cgroup_driver.as_deref() {
        Some("systemd") => Driver::Systemd,
        Some(_) => Driver::Cgroupfs,
        None => Driver::of_host(),
    };
    // The kubelet on the other side may be a cluster's, whose pods must wait for its network plugin.
    let settings = Settings::load()?;
    ensure!(settings.network.policy != Some(true), "network.policy: `coracle runtime` cannot enforce NetworkPolicies");
    if settings.network.services == Some(true) {
        warn!("network.services has no effect under `coracle runtime`");
    }
    let options = Options { cgroup_driver, take_over: false, ..wiring::runtime::options(&settings, false) };
    let socket = options.run_root.join("cri.sock");
    let runtime = Runtime::open(options).await.context("cannot open the runtime")?;
    info!("serving CRI on {}", socket.display());
    tokio::select! {
        asked = runtime.takeover_requested() => {
            asked?;
            info!("handing the runtime over to a node");
        }
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    // Whatever has not reached the disk by then is written by the next owner.
    let _ = tokio::time::timeout(Duration::from_secs(2), runtime.flush()).await;
    Ok(())
}
