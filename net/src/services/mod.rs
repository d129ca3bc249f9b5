//! Services, as kube-proxy gives them.
//!
//! `frontend` works out where each address and port of a Service leads, `state` holds all Services and finds what a
//! change touches, and `rules` turns that into nftables. `flows` ends stale UDP flows, and `listing` reads the kernel.

mod flows;
mod frontend;
mod listing;
mod routes;
mod rules;
mod sets;
mod state;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;

use coracle_base::id::SandboxId;
use coracle_base::task;
use ipnet::IpNet;
use tokio::sync::watch;

pub use self::listing::{Listed, list};
use self::state::ServiceState;
use crate::bridge::links;
use crate::error::{Context, Error, blocking};
use crate::model::{Backends, Name};
use crate::netfilter::{Mirror, SharedConnection, State, Status, Table};

const TABLE: &str = "coracle-services";

/// A handle to the node's Services. The kernel is left alone until `synced` is called.
#[derive(Clone)]
pub struct Services(Arc<Mirror<ServiceState>>);

impl Services {
    pub(crate) fn new(connection: SharedConnection) -> Self {
        Self(Mirror::new(connection))
    }

    /// Adds, changes or removes one Service.
    pub fn set(&self, name: Name, backends: Option<Backends>) {
        if self.0.read(|state| state.get(&name) != backends.as_ref()) {
            self.0.edit(|state, changes| state.set(name, backends, changes));
        }
    }

    /// Addresses in these ranges that no Service has are dropped, so that they do not leave by the default route.
    pub fn set_service_ranges(&self, ranges: Vec<IpNet>) {
        self.0.edit(|state, changes| state.set_host(|host| host.service_ranges = ranges, changes));
    }

    /// Callers in these ranges count as pods, beside those that this network has attached.
    pub fn set_pod_ranges(&self, ranges: Vec<IpNet>) {
        self.0.edit(|state, changes| state.set_host(|host| host.pod_ranges = ranges, changes));
    }

    /// Node ports answer only on the host's addresses in these ranges, if there are any.
    pub fn set_node_port_ranges(&self, ranges: Vec<IpNet>) {
        self.0.edit(|state, changes| state.set_host(|host| host.node_port_ranges = ranges, changes));
    }

    /// For pods that another runtime attaches, by CNI.
    pub fn expect_foreign_pods(&self) {
        self.0.edit(|state, changes| state.set_host(|host| host.has_foreign_pods = true, changes));
    }

    /// The host then reaches Services even while it has no default route.
    pub fn route_service_ranges(&self) {
        self.0.edit(|state, changes| state.set_host(|host| host.routes_service_ranges = true, changes));
    }

    /// Every Service has been set.
    pub fn synced(&self) {
        if !self.0.is_started() {
            task::spawn(links::filter_bridge());
            self.0.start();
        }
    }

    /// Returns once the changes so far are in the kernel. It waits for `synced`.
    pub async fn applied(&self) -> Result<(), Error> {
        match self.0.settled().await {
            State::Failed(cause) => Err(std::io::Error::other(cause)).context("write the Services' rules"),
            _ => Ok(()),
        }
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.0.status()
    }

    /// Whether the kernel has rules, which before `synced` are those of an earlier process.
    pub async fn has_rules(&self) -> bool {
        blocking(|| Ok(Table::exists(TABLE))).await.unwrap_or(false)
    }

    /// Removes the rules that an earlier process left. For a node that does not call `synced`.
    pub async fn turn_off(&self) -> Result<(), Error> {
        blocking(|| Table::delete(TABLE)).await.context("remove the Services' rules")
    }

    /// With no addresses, the pod is forgotten.
    pub(crate) fn set_local_pod(&self, id: &SandboxId, addresses: &[IpAddr], is_on_cni: bool) {
        if !addresses.is_empty() || self.0.read(|state| state.has_pod(id)) {
            self.0.edit(|state, changes| state.set_pod(id, addresses, is_on_cni, changes));
        }
    }

    /// Waits so that a pod's first packet counts as a pod's. It starts all the same if the rules cannot be written.
    pub(crate) async fn serve_new_pod(&self) {
        if self.0.is_started() {
            self.0.settled().await;
        }
    }
}
