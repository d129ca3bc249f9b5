//! What an agent keeps on disk.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_base::state_file;

use crate::api::Address;

const SERVERS_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Certificate {
    Serving,
    Node,
    /// `system:kube-proxy`, which reads Services and their endpoints.
    Proxy,
    /// `system:k3s-controller`, which reads Nodes, Pods and NetworkPolicies.
    Controller,
}

impl Certificate {
    /// In the order in which k3s's agent asks for them.
    pub const ALL: [Self; 4] = [Self::Serving, Self::Node, Self::Proxy, Self::Controller];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Serving => "serving-kubelet",
            Self::Node => "client-kubelet",
            Self::Proxy => "client-kube-proxy",
            Self::Controller => "client-k3s-controller",
        }
    }
}

/// The folder of a joined node. A node of a kubeadm cluster has the same kubeconfig and authorities.
#[derive(Clone, Debug)]
pub struct Files(pub PathBuf);

impl Files {
    /// Each file holds the key too, so that one rename replaces both.
    pub fn certificate(&self, certificate: Certificate) -> PathBuf {
        self.0.join(certificate.name()).with_extension("pem")
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    pub fn server_authority(&self) -> PathBuf {
        self.0.join("server-ca.crt")
    }

    pub fn client_authority(&self) -> PathBuf {
        self.0.join("client-ca.crt")
    }

    pub fn password(&self) -> PathBuf {
        self.0.join("password")
    }

    pub fn token(&self) -> PathBuf {
        self.0.join("token")
    }

    /// The last known servers, so that a node which boots while one is down finds another.
    pub fn servers(&self) -> BTreeSet<Address> {
        state_file::load(&self.0.join("servers.json"), SERVERS_VERSION).unwrap_or_default()
    }

    pub fn save_servers(&self, servers: &BTreeSet<Address>) -> Result<()> {
        Ok(state_file::save(&self.0.join("servers.json"), SERVERS_VERSION, servers)?)
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// For root alone. A file that says the same already is not written.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    state_file::replace(path, bytes, 0o600).with_context(|| format!("cannot write {}", path.display()))
}
