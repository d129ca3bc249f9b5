//! `coracle leave`. The membership goes last, so a leave that is cut short is finished by the next one.

use std::path::Path;

use anyhow::{Context, Result};
use coracle_base::tree::remove_tree;
use coracle_cluster::join::{Membership, Progress};
use coracle_kubelet::config::Config;

use super::service::Service;
use super::site::cni_configurations;
use super::{Terminal, lock};
use crate::cli::node_flags::NodeFlags;
use crate::cli::reset;
use crate::settings::Settings;
use crate::wiring::{self, STATE};

/// Beside the credentials, what the state folder has from the cluster: its pods, their Secrets and its configuration.
const FROM_THE_CLUSTER: [&str; 3] = ["offline", "offline-objects", "last-good-config.json"];

#[derive(clap::Args)]
pub struct Arguments {
    /// How long a container gets between its stop signal and SIGKILL
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    grace: u16,
    #[command(flatten)]
    node: NodeFlags,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let _lock = lock()?;
    let (flags, origin) = arguments.node.resolve()?;
    wiring::formats::check(&flags)?;
    let Some(membership) = Membership::load() else {
        // A join that was killed may have left some files.
        Membership::remove()?;
        let _ = std::fs::remove_dir(STATE);
        Terminal.step("This box is in no cluster that `coracle join` has joined.");
        return Ok(());
    };
    let name = &membership.node.name;
    let without_files = || Config::load(&flags.clone().without("config").without("config-dir"));
    let (config, _) =
        Config::load(&flags).or_else(|_| without_files()).context("cannot tell where the node's files are")?;

    let service = Service::of_host();
    service.stop().await?;
    Terminal.step("Stopped the node.");
    if let Err(cause) = membership.say_goodbye().await {
        Terminal.warn(&format!("The cluster could not be told, and will notice by itself: {}", cause.root_cause()));
    }
    reset::take_down(&config, origin, arguments.grace).await?;
    if membership.came_without_cni && membership.network().backend.is_none() {
        set_cni_aside()?;
    }
    service.retire(membership.ran_alone)?;
    FROM_THE_CLUSTER.iter().try_for_each(|entry| remove_tree(&Path::new(STATE).join(entry)))?;
    Membership::remove()?;
    if !membership.ran_alone {
        reset::remove_state(&config, true)?;
    }
    Terminal.step("Removed the built-in network, the credentials, and the pods' logs and emptyDirs. Images, claims and host volumes stay.");
    if membership.ran_alone {
        Terminal.step(match service.start_if_installed()? {
            true => "The box runs its own manifests again.",
            false => "To run the box's own manifests again, start `coracle` as before.",
        });
    }
    Terminal.step(&format!("Node {name} has left. A node may not delete itself, so run `kubectl delete node {name}`."));
    Ok(())
}

/// The add-ons that wrote these files are gone, and would leave the box's own pods with no network.
fn set_cni_aside() -> Result<()> {
    for file in cni_configurations(&Settings::current()?.0.network.options(false).cni_conf_dir) {
        let aside = file.with_added_extension("disabled");
        std::fs::rename(&file, &aside).with_context(|| format!("cannot rename {}", file.display()))?;
        Terminal.step(&format!("Set the cluster's CNI configuration aside, as {}.", aside.display()));
    }
    Terminal.step("The links and rules of the cluster's add-ons, such as kube-proxy's, stay until the next boot.");
    Ok(())
}
