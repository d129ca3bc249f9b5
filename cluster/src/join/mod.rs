//! Makes a box a member of a cluster.
//!
//! An `Invitation` is what the operator typed. `kubeadm` or `k3s` turns it into an `Enrolment`, which is held in memory
//! until it is whole, and then stored as the `Membership`. On the way, `add_ons` decides whose network the pods get, and
//! `reach` warns of what NAT will break. `node` reads and labels the Node object afterwards.

mod add_ons;
mod contact;
mod invitation;
mod k3s;
mod kubeadm;
mod membership;
pub mod node;
mod reach;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use serde_json::Value;

pub use self::add_ons::{BUILTIN_LABEL, DAEMON_SET_RIGHTS};
pub use self::invitation::Invitation;
use self::invitation::Token;
pub use self::membership::{Cluster, FOLDER, Membership, NetworkPlan, NodeOptions, files};

/// Told each step as it is done.
pub trait Progress: Sync {
    fn step(&self, text: &str);
    fn warn(&self, text: &str);
}

/// What the box brings.
pub struct Applicant {
    pub node: NodeOptions,
    /// The addresses that the node would choose, of either family, the best first.
    pub addresses: Vec<IpAddr>,
    /// The networks on which the box has an interface.
    pub links: Vec<IpNet>,
    /// A CNI configuration that is there already.
    pub cni_configuration: Option<PathBuf>,
    pub cni_plugin_folders: Vec<PathBuf>,
    /// How long someone may take to approve the node's certificate.
    pub approval_timeout: Duration,
}

/// All that a cluster has given the node.
pub struct Enrolment {
    pub membership: Membership,
    /// The cluster's KubeletConfiguration, to be fitted to this box.
    pub kubelet_config: Value,
    credentials: Credentials,
}

enum Credentials {
    Kubeadm(kubeadm::Credentials),
    K3s(k3s::Credentials),
}

/// Stores nothing but a k3s node password, which must outlive a power cut from the moment that the server knows it.
pub async fn enrol(invitation: &Invitation, applicant: &Applicant, progress: &dyn Progress) -> Result<Enrolment> {
    match &invitation.token {
        Token::Kubeadm(token) => Box::pin(kubeadm::enrol(invitation, token, applicant, progress)).await,
        Token::K3s(secret) => Box::pin(k3s::enrol(invitation, secret, applicant, progress)).await,
    }
}

impl Enrolment {
    /// Stores all but the membership itself, whose one rename makes the box a member.
    pub fn store(&self) -> Result<()> {
        let files = files();
        match &self.credentials {
            Credentials::Kubeadm(credentials) => credentials.store(&files)?,
            Credentials::K3s(credentials) => credentials.store(&files)?,
        }
        let cluster = serde_json::json!({
            "server": format!("https://{}", self.membership.server),
            "certificate-authority": files.server_authority(),
        });
        crate::identity::kubeconfig::write_for(&files.kubeconfig(), &cluster, &self.membership.certificate())?;
        crate::k3s::files::write(&Membership::kubelet_config(), format!("{:#}\n", self.kubelet_config).as_bytes())
    }
}
