//! What `coracle join` has chosen, under whatever the settings file says.

use std::path::{Path, PathBuf};

use coracle_cluster::api::Address;
use coracle_cluster::join::{self, Cluster, Membership};
use coracle_cluster::k3s::previous;
use coracle_cluster::tunnel::Allowed;
use serde::{Deserialize, Serialize};

use super::Settings;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TunnelSettings {
    /// The Konnectivity server's port for agents.
    pub konnectivity: Option<Address>,
    /// A token for that server, beside the node's certificate.
    pub token_file: Option<PathBuf>,
    /// What a tunnel may reach beside the node's own port.
    pub allow: Vec<Allowed>,
}

impl Settings {
    pub(super) fn with_membership(mut self, membership: Option<Membership>) -> Self {
        let Some(membership) = membership else { return self };
        self.offline_start |= membership.node.offline_start;
        self.tunnel.konnectivity = self.tunnel.konnectivity.or(membership.node.konnectivity.clone());

        let plan = membership.network();
        let network = &mut self.network;
        if plan.backend.is_some() && *network.builtin.get_or_insert(true) {
            network.backend = network.backend.or(plan.backend);
            // They were chosen for a box alone, and other nodes route only the podCIDR here.
            network.subnets.clear();
        }
        network.services = network.services.or(plan.services.then_some(true));
        network.policy = network.policy.or(plan.policy.then_some(true));
        if network.cluster_subnets.is_empty() {
            network.cluster_subnets = plan.pod_ranges;
        }

        if let Cluster::K3s(config) = &membership.cluster {
            if config.backend.is_some() {
                // With flannel, k3s does not read /etc/cni/net.d either, where Podman may have left a network.
                network.cni_conf_dir.get_or_insert_with(|| Path::new(join::FOLDER).join("cni"));
            }
            let images = &mut self.images;
            if !coracle_images::Options::default().registries_file.exists() {
                images.registries_file.get_or_insert_with(|| previous::REGISTRIES.into());
            }
            images.further_import_folders.push(previous::AIR_GAP_FOLDER.into());
        }
        Self { membership: Some(membership), ..self }
    }
}
