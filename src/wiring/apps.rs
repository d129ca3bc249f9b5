//! The applications of a box with no cluster.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use coracle_apps::{Apps, Handles};
use coracle_kubelet::config::Config;
use coracle_kubelet::server::Commands;
use coracle_kubelet::sources::applications::Applications;
use coracle_net::names::Names;

use super::STATE;
use super::kubelet::Kubelet;
use super::network::NodeNetwork;
use crate::settings::Settings;

pub fn state_folder() -> PathBuf {
    Path::new(STATE).join("apps")
}

pub fn usual_claims_folder() -> PathBuf {
    Path::new(STATE).join("claims")
}

/// Gives what answers the commands, and what takes the objects of the manifests folder.
pub async fn start(
    config: &Arc<Config>,
    settings: &Settings,
    kubelet: &Kubelet,
    network: &NodeNetwork,
) -> Result<(Commands, Applications)> {
    let handles = Handles {
        config: config.clone(),
        node: kubelet.node.clone(),
        pods: kubelet.pods.clone(),
        events: kubelet.events.clone(),
        sink: kubelet.manifest_sink.clone(),
        objects: kubelet.storage.objects.clone(),
        service_links: kubelet.service_links.clone(),
        prefetcher: kubelet.prefetcher.clone(),
        names: Names::default(),
        services: network.services.clone(),
        policies: network.policies.clone(),
    };
    let chosen = &settings.applications;
    let settings = coracle_apps::Settings {
        state_folder: state_folder(),
        claims_folder: chosen.claims_folder.clone().unwrap_or_else(usual_claims_folder),
        may_make_claims_folder: chosen.claims_folder.is_none(),
        service_ranges: settings.service_ranges(),
    };
    let (apps, applications) = Apps::start(handles, settings).await?;
    let commands: Commands = Box::new(move |request| {
        let apps = apps.clone();
        Box::pin(async move { apps.command(&request).await })
    });
    Ok((commands, applications))
}
