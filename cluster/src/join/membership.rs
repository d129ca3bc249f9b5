//! The record that a box is a node of a cluster. While it exists, the node starts as one, whatever its flags say.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coracle_base::state_file;
use coracle_net::overlay::Backend;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::BUILTIN_LABEL;
use super::invitation::Pin;
use crate::api::{Address, Login, Route, Servers};
use crate::identity::pair::Pair;
use crate::identity::store::Store;
use crate::k3s::{Certificate, Files, ServerConfig};

/// Holds the credentials too, and is root's alone.
pub const FOLDER: &str = "/var/lib/coracle/cluster";
const VERSION: u32 = 1;

pub fn files() -> Files {
    Files(FOLDER.into())
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    /// As the operator gave it.
    pub server: Address,
    /// Each pin that names this cluster.
    pub(super) pins: BTreeSet<Pin>,
    pub node: NodeOptions,
    pub cluster: Cluster,
    /// Whether the box was a running node before, which it is again after it leaves.
    pub ran_alone: bool,
    /// Whether it had no CNI configuration then, so that any has come with the cluster.
    #[serde(default)]
    pub came_without_cni: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeOptions {
    pub name: String,
    /// With none, the node follows the host's.
    pub addresses: Vec<IpAddr>,
    pub labels: BTreeMap<String, String>,
    /// As `key=value:Effect`.
    pub taints: Vec<String>,
    pub offline_start: bool,
    pub konnectivity: Option<Address>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Cluster {
    Kubeadm {
        /// The address that the cluster gives for itself, which a box behind NAT may not reach.
        advertised: Option<Address>,
        network: NetworkPlan,
    },
    K3s(ServerConfig),
}

/// Which jobs the built-in network does. The cluster's add-ons do the rest.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkPlan {
    /// Set if the pods are on the built-in bridge.
    pub backend: Option<Backend>,
    pub services: bool,
    pub policy: bool,
    pub pod_ranges: Vec<IpNet>,
}

impl Membership {
    fn file() -> PathBuf {
        Path::new(FOLDER).join("membership.json")
    }

    pub fn kubelet_config() -> PathBuf {
        Path::new(FOLDER).join("kubelet.yaml")
    }

    pub fn load() -> Option<Self> {
        // To anyone but root the folder is closed, which is no damage.
        Self::file().exists().then(|| state_file::load(&Self::file(), VERSION))?
    }

    pub fn save(&self) -> Result<()> {
        Ok(state_file::save(&Self::file(), VERSION, self)?)
    }

    /// Ends the membership in one step, and then removes the credentials.
    pub fn remove() -> Result<()> {
        state_file::remove(&Self::file())?;
        if let Ok(folder) = std::fs::File::open(FOLDER) {
            folder.sync_all()?;
        }
        coracle_base::tree::remove_tree(Path::new(FOLDER))
    }

    /// Removes what a failed join has stored, but for a node password, which a k3s server may know by now.
    pub fn abandon() -> Result<()> {
        let stored = std::fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|entry| entry.path());
        Ok(stored.filter(|file| *file != files().password()).try_for_each(std::fs::remove_file)?)
    }

    pub fn network(&self) -> NetworkPlan {
        match &self.cluster {
            Cluster::Kubeadm { network, .. } => network.clone(),
            Cluster::K3s(config) => NetworkPlan {
                backend: config.backend,
                services: config.services,
                policy: config.policy,
                pod_ranges: config.pod_ranges.clone(),
            },
        }
    }

    /// The operator's, and the one that keeps a cluster's network add-ons off this node.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let builtin = self.network().backend.map(|_| (BUILTIN_LABEL.0.to_owned(), BUILTIN_LABEL.1.to_owned()));
        self.node.labels.clone().into_iter().chain(builtin).collect()
    }

    pub fn servers(&self) -> Servers {
        let others = match &self.cluster {
            Cluster::Kubeadm { advertised, .. } => advertised.iter().cloned().collect(),
            Cluster::K3s(_) => files().servers(),
        };
        Servers::new([self.server.clone()].into_iter().chain(others))
    }

    /// The file of the node's client certificate and key.
    pub(super) fn certificate(&self) -> PathBuf {
        match self.cluster {
            Cluster::Kubeadm { .. } => Store::new(Path::new(FOLDER), "client").current(),
            Cluster::K3s(_) => files().certificate(Certificate::Node),
        }
    }

    /// False after the box was off for longer than its certificate lasts. Only a token gets it back in.
    pub fn can_sign_in(&self) -> bool {
        std::fs::read(self.certificate()).is_ok_and(|pem| Pair::parse(pem).is_ok_and(|pair| !pair.expired()))
    }

    /// To the API server, as the node.
    pub fn route(&self) -> Route {
        self.route_as(Login { kubeconfig: files().kubeconfig(), certificate: None })
    }

    pub fn route_as(&self, login: Login) -> Route {
        match self.cluster {
            Cluster::Kubeadm { .. } => Route::from(login).over(self.servers()),
            Cluster::K3s(_) => Route::from(login).over_k3s(self.servers()),
        }
    }
}
