//! The node itself: what it has, how it is, and its Node and Lease objects.
//!
//! `observe` gathers `Facts` from the machine, the runtime and the Node object, and never waits for the API server.
//! `publish` registers the node and sends the status that `status` computes; `lease` is the heartbeat.

mod addresses;
mod capacity;
mod lease;
pub mod machine;
mod observe;
mod publish;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use coracle_base::quantity::Amount;
use coracle_base::task;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_cluster::identity::NodeNames;
use coracle_proto::cri::{self, Cri};
use k8s_openapi::api::core::v1::Taint;
use tokio::sync::watch;

pub use self::addresses::Chooser as AddressChooser;
pub use self::capacity::reserved;
use crate::config;

pub type Resources = BTreeMap<String, Amount>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub name: String,
    /// None until the Node object is seen. Until then, labels and taints are those of the configuration.
    pub uid: Option<String>,
    /// Never empty; the node's first family comes first.
    pub ips: Vec<IpAddr>,
    /// The names and addresses by which the API server may call the node.
    pub host_names: BTreeSet<String>,
    /// The ranges from which its pods get addresses, where the cluster or the configuration gives any.
    pub pod_ranges: Vec<String>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Why pods cannot get a network of their own.
    pub network_error: Option<String>,
    pub runtime_error: Option<String>,
    /// The scheme of container IDs.
    pub runtime_name: String,
    pub runtime_version: String,
    /// The default handler has the name "".
    pub handlers: BTreeMap<String, cri::RuntimeHandlerFeatures>,
    pub supplemental_groups_policy: bool,
    pub pressure: Pressure,
    pub shutting_down: bool,
    /// Device paths by unique volume name, as the attach controller reports them.
    pub volumes_attached: BTreeMap<String, String>,
    /// The volumes in use that the API server has been told of.
    pub volumes_in_use: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pressure {
    pub memory: bool,
    pub disk: bool,
    pub pids: bool,
}

/// What other parts of the kubelet add to the node's status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reported {
    /// By resource name. A resource whose plugin has gone stays, at zero.
    pub devices: BTreeMap<String, DeviceCount>,
    pub pressure: Pressure,
    /// None until the volumes on disk are known; the Node object's list stays as it is meanwhile.
    pub volumes_in_use: Option<BTreeSet<String>>,
    pub shutting_down: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceCount {
    pub all: i64,
    pub healthy: i64,
}

#[derive(Clone)]
pub struct Node {
    facts: watch::Receiver<Arc<Facts>>,
    reported: watch::Sender<Reported>,
}

impl Node {
    /// Returns once the local facts are known. Registration goes on in the background, and until the Node object is
    /// seen, `last_pod_ranges` stand in for its own.
    pub async fn start(
        config: config::Live,
        client: Option<api::Client>,
        cri: Cri,
        events: Recorder,
        last_pod_ranges: Option<Vec<String>>,
    ) -> Self {
        let reported = watch::Sender::default();
        let object = watch::Sender::default();
        let (facts, wanted) = observe::start(
            config.clone(),
            cri,
            reported.subscribe(),
            object.subscribe(),
            client.is_some(),
            last_pod_ranges,
        )
        .await;
        if let Some(client) = client {
            task::spawn(lease::keep(client.clone(), config.clone(), facts.clone()));
            task::spawn(publish::run(client, config, wanted, object, events));
        }
        Self { facts, reported }
    }

    pub fn current(&self) -> Arc<Facts> {
        self.facts.borrow().clone()
    }

    pub fn facts(&self) -> watch::Receiver<Arc<Facts>> {
        self.facts.clone()
    }

    /// What the serving certificate is to say, from now on.
    pub fn names(&self) -> watch::Receiver<NodeNames> {
        let of = |facts: &Facts| NodeNames {
            name: facts.name.clone(),
            host_names: facts.host_names.clone(),
            registered: facts.uid.is_some(),
        };
        let mut facts = self.facts();
        let (sender, names) = watch::channel(of(&facts.borrow_and_update()));
        task::spawn(async move { while facts.changed().await.is_ok() && sender.send(of(&facts.borrow())).is_ok() {} });
        names
    }

    pub fn report(&self, change: impl FnOnce(&mut Reported)) {
        self.reported.send_if_modified(|reported| {
            let before = reported.clone();
            change(reported);
            *reported != before
        });
    }
}
