//! Joins the cluster's Nodes to the tunnel between nodes.

use std::time::Duration;

use coracle_base::task;
use coracle_cluster::api::Client;
use coracle_cluster::overlay::Member;
use coracle_kubelet::node::Node;
use coracle_net::Network;
use coracle_net::overlay::Backend;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::settings::NetworkSettings;

const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// The logins of a node in a cluster.
pub struct Clients {
    pub own: Client,
    /// May watch all Nodes.
    pub watching: Client,
}

/// `network` is None if another runtime runs the pods, and `clients` on a standalone node.
pub fn start(settings: &NetworkSettings, network: Option<Network>, clients: Option<Clients>, node: &Node) {
    let unused = if network.is_none() {
        Some("another runtime gives pods their network")
    } else if clients.is_none() {
        Some("a standalone node has no peers")
    } else if settings.builtin == Some(false) {
        Some("network.builtin is false")
    } else {
        None
    };
    if let Some(cause) = unused.filter(|_| settings.backend.is_some()) {
        warn!("network.backend is ignored: {cause}");
    }
    let Some(network) = network else { return };
    let Some((backend, clients)) = settings.backend.zip(clients).filter(|_| unused.is_none()) else {
        task::spawn(async move { network.disconnect_from_peers().await });
        return;
    };
    if !settings.subnets.is_empty() {
        warn!(
            "other nodes route this node's podCIDR here, and not network.subnets: remove that, unless it is the same"
        );
    }
    let mut facts = node.facts();
    let (sender, addresses) = watch::channel(facts.borrow_and_update().ips.clone());
    task::spawn(
        async move { while facts.changed().await.is_ok() && sender.send(facts.borrow().ips.clone()).is_ok() {} },
    );
    let name = node.current().name.clone();
    task::spawn(run(
        backend,
        network,
        Member { name, own_client: clients.own, watch_client: clients.watching, addresses },
    ));
}

async fn run(backend: Backend, network: Network, member: Member) {
    loop {
        if !network.uses_bridge().await {
            info!("network.backend is unused while there is a CNI configuration");
            network.disconnect_from_peers().await;
            network.wait_for_bridge().await;
        }
        let (topology, topology_changes) = watch::channel(None);
        let (endpoints, endpoint_changes) = watch::channel(Vec::new());
        let ended = tokio::select! {
            ended = network.connect_to_peers(backend, topology_changes, endpoints) => ended,
            () = member.run(topology, endpoint_changes) => Ok(()),
        };
        if let Err(cause) = ended {
            warn!("changes to the cluster's nodes are not followed: {cause}");
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
