//! Takes a box over from k3s's own agent, once the node has its credentials.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use coracle_base::state_file;
use coracle_cluster::join::Progress;

use super::service::{Service, succeed};
use crate::cli::node_flags::node_is_running;

/// Exists from the join until the agent is gone, so that the same line finishes a move that was cut short.
const PENDING: &str = "/var/lib/coracle/cluster/earlier-agent";
const SERVICE: &str = "k3s-agent";
/// k3s's installer writes it. It stops the agent, and removes its containers, mounts, links and firewall rules.
const KILLALL: &str = "k3s-killall.sh";
/// The installer's choices, which sudo may leave out of PATH.
const FOLDERS: [&str; 2] = ["/usr/local/bin", "/opt/bin"];
const BRIDGE: &str = "cni0";

fn killall() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute()).chain(FOLDERS.map(Into::into));
    folders.map(|folder| folder.join(KILLALL)).find(|file| file.is_file())
}

pub fn can_be_stopped() -> bool {
    killall().is_some()
}

pub fn plan_to_retire() -> Result<()> {
    Ok(state_file::replace(PENDING.as_ref(), b"", 0o600)?)
}

pub fn retire(service: Service, progress: &dyn Progress) -> Result<()> {
    if !Path::new(PENDING).exists() {
        return Ok(());
    }
    if service.disable_other(SERVICE)? {
        progress.step(&format!("Disabled the service {SERVICE}."));
    }
    // The script unmounts every pod's volumes, also those of a node that runs here.
    if let Some(script) = killall().filter(|_| !node_is_running()) {
        // Its exit code is that of its last command, which fails on a box with no ip6tables.
        let _ = succeed(&mut Command::new(script), KILLALL);
        progress.step(&format!("Stopped k3s's agent and its containers with {KILLALL}. The pods start again here."));
    }
    if nix::net::if_::if_nametoindex(BRIDGE).is_ok() {
        progress
            .warn(&format!("k3s's bridge {BRIDGE} is still there, and will take the pods' traffic: reboot the box."));
    }
    Ok(state_file::remove(PENDING.as_ref())?)
}
