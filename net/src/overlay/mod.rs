//! Carries pods' traffic between nodes, with flannel's devices, so that flannel's nodes are peers like any other.
//!
//! [`Overlay::apply`] reads the `host`, lets `plan` decide, and corrects only what differs: the `device`, its peers in
//! `vxlan` or `wireguard`, and the `routes`. So a restart is no special case, and loses no packet.

mod changes;
mod device;
mod family;
pub(crate) mod host;
mod model;
mod plan;
mod routes;
mod saved;
#[cfg(test)]
mod tests;
mod vxlan;
mod wireguard;

use std::collections::BTreeSet;
use std::path::PathBuf;

use coracle_base::state_file;
use ipnet::IpNet;
use rtnetlink::Handle;
use tracing::{info, warn};

pub(crate) use self::changes::Changes;
use self::family::Family;
use self::host::Host;
pub(crate) use self::model::overlap;
pub use self::model::{Backend, Endpoint, Key, Mac, Peer, Topology, Tunnel, VXLAN_ID};
use self::saved::Saved;
use crate::bridge::{Bridge, OtherNodes, Vxlan, links};
use crate::error::{Context, Error, blocking};
use crate::netfilter::conntrack;
use crate::options::Options;

pub(crate) struct Overlay {
    file: PathBuf,
    cluster_subnets: Vec<IpNet>,
    mtu: Option<u32>,
    /// None on a node that has never had a backend.
    saved: Option<Saved>,
    /// What the log has said, and is still so.
    complaints: BTreeSet<String>,
}

#[derive(Default)]
pub(crate) struct Applied {
    /// What peers must know of this node, for each family that works.
    pub endpoints: Vec<Endpoint>,
    /// Whether something failed that may succeed later with no change on the host.
    pub needs_retry: bool,
}

impl Overlay {
    pub fn new(options: &Options) -> Self {
        Self {
            file: options.state_dir.join("overlay.json"),
            cluster_subnets: options.cluster_subnets.clone(),
            mtu: options.mtu,
            saved: None,
            complaints: BTreeSet::new(),
        }
    }

    /// Tells the bridge what an earlier process knew, before the bridge writes its rules or gets a pod.
    pub async fn recover(&mut self, bridge: &Bridge) {
        self.saved = Saved::load(&self.file).await;
        if let Some(Saved { backend, topology, pod_mtu, .. }) = &self.saved {
            bridge.assume(other_nodes(*backend, &topology.subnets, &topology.peers), *pod_mtu);
        }
    }

    /// The topology that was last applied, in this boot or an earlier one.
    pub fn last_topology(&self) -> Option<Topology> {
        self.saved.as_ref().map(|saved| saved.topology.clone()).filter(|topology| !topology.subnets.is_empty())
    }

    pub async fn apply(&mut self, backend: Backend, topology: &Topology, bridge: &Bridge) -> Applied {
        let mut complaints = Vec::new();
        let applied = self.correct(backend, topology, bridge, &mut complaints).await.unwrap_or_else(|cause| {
            complaints.push(format!("pods cannot reach other nodes: {cause}"));
            Applied { needs_retry: true, ..Applied::default() }
        });
        complaints.iter().filter(|new| !self.complaints.contains(*new)).for_each(|new| warn!("{new}"));
        self.complaints = complaints.into_iter().collect();
        applied
    }

    async fn correct(
        &mut self,
        backend: Backend,
        topology: &Topology,
        bridge: &Bridge,
        complaints: &mut Vec<String>,
    ) -> Result<Applied, Error> {
        let before = self.identity(backend).await?;
        let (netlink, host) = read_host().await?;
        let (peers, refusals) = plan::peers(backend, topology, &before.topology.peers, &self.cluster_subnets, &host);
        complaints.extend(refusals);
        // Before the routes, so that no pod's packet is masqueraded on its way to a new peer.
        bridge.set_other_nodes(other_nodes(backend, &topology.subnets, &peers)).await?;
        delete_devices(&host, &backend.devices(&topology.subnets)).await?;
        delete_routes(&netlink, &host, &topology.subnets).await?;

        let mut applied = Applied::default();
        let mut uplinks = Vec::new();
        let mut after =
            Saved { backend, topology: Topology { peers: Vec::new(), ..topology.clone() }, ..before.clone() };
        for &subnet in &topology.subnets {
            let is_of_family = |peer: &&Peer| peer.subnet.addr().is_ipv4() == subnet.addr().is_ipv4();
            let mut in_kernel = &before.topology.peers;
            let failure = |cause| format!("the pods in {subnet} cannot reach other nodes: {cause}");
            match plan::uplink(backend, subnet, &host, &topology.addresses, before.uplink.as_deref()) {
                None => complaints.push(failure("the link of the node's address has no address of that family".into())),
                Some(mut uplink) => {
                    uplink.pod_mtu = self.mtu.unwrap_or(uplink.pod_mtu);
                    let family = Family { backend, subnet, uplink, peers: peers.iter().filter(is_of_family).collect() };
                    match family.correct(&netlink, &host, &before, complaints).await {
                        Ok(endpoint) => {
                            applied.endpoints.push(endpoint);
                            in_kernel = &peers;
                        }
                        Err(cause) => {
                            complaints.push(failure(cause.to_string()));
                            applied.needs_retry = true;
                        }
                    }
                    uplinks.push(family.uplink);
                }
            }
            after.topology.peers.extend(in_kernel.iter().filter(is_of_family).cloned());
        }
        after.uplink = uplinks.first().map(|uplink| uplink.name.clone()).or(after.uplink);
        after.pod_mtu = plan::pod_mtu(&uplinks, &topology.subnets).or(after.pod_mtu);
        bridge.set_mtu(after.pod_mtu).await;
        if after != before {
            forget_flows_to_new_peers(&before.topology.peers, &after.topology.peers).await;
            // A full disk must not keep the node from announcing itself.
            if let Err(cause) = after.save(&self.file).await {
                complaints.push(format!("the peers will be unknown after a reboot: {cause}"));
                applied.needs_retry = true;
            }
            self.saved = Some(after);
        }
        Ok(applied)
    }

    /// It is on disk before any device is made, so that a later process knows that there is something to undo.
    async fn identity(&mut self, backend: Backend) -> Result<Saved, Error> {
        if let Some(saved) = &self.saved {
            return Ok(saved.clone());
        }
        let saved = Saved::generate(backend).context("make the tunnel's key")?;
        saved.save(&self.file).await.context("keep the tunnel's key")?;
        Ok(self.saved.insert(saved).clone())
    }

    /// Removes the routes, and leaves the devices: a flannel that has been installed may already use them.
    pub async fn stand_aside(&mut self, bridge: &Bridge) -> Result<(), Error> {
        let Some(saved) = self.saved.as_mut().filter(|saved| !saved.topology.subnets.is_empty()) else { return Ok(()) };
        let (netlink, host) = read_host().await?;
        delete_routes(&netlink, &host, &[]).await?;
        bridge.set_other_nodes(OtherNodes::default()).await?;
        saved.topology = Topology::default();
        info!("the routes to other nodes' pods are removed");
        saved.save(&self.file).await.context("forget the peers")
    }

    /// Removes all that any backend made.
    pub async fn remove(&mut self) -> Result<(), Error> {
        let (netlink, host) = read_host().await?;
        delete_routes(&netlink, &host, &[]).await?;
        delete_devices(&host, &[]).await?;
        self.saved = None;
        let file = self.file.clone();
        blocking(move || state_file::remove(&file)).await.context(format!("remove {}", self.file.display()))
    }

    pub fn was_ever_used(&self) -> bool {
        self.saved.is_some()
    }
}

pub(crate) async fn read_host() -> Result<(Handle, Host), Error> {
    let netlink = links::open().context("open a netlink socket")?;
    let host = Host::read(&netlink).await.context("read the host's links and routes")?;
    Ok((netlink, host))
}

fn other_nodes(backend: Backend, subnets: &[IpNet], peers: &[Peer]) -> OtherNodes {
    let addresses = peers.iter().flat_map(|peer| peer.other_addresses.iter().chain([&peer.endpoint.address]));
    let vxlan = || Vxlan { port: model::VXLAN_PORT, id: VXLAN_ID, senders: addresses.copied().collect() };
    OtherNodes {
        own_subnets: subnets.into(),
        subnets: peers.iter().map(|peer| peer.subnet).collect(),
        vxlan: (backend == Backend::Vxlan && !subnets.is_empty()).then(vxlan),
        encrypting_devices: if backend == Backend::Wireguard { backend.devices(subnets) } else { Vec::new() },
    }
}

/// A flow that began before its peer was known is masqueraded for as long as it lasts, and UDP has no end.
async fn forget_flows_to_new_peers(before: &[Peer], after: &[Peer]) {
    let known: BTreeSet<_> = before.iter().map(|peer| peer.subnet).collect();
    let new: Vec<_> = after.iter().map(|peer| peer.subnet).filter(|subnet| !known.contains(subnet)).collect();
    if new.is_empty() {
        return;
    }
    let forget = move || conntrack::forget_udp_flows(&|flow| new.iter().any(|it| it.contains(&flow.server.ip())));
    if let Err(cause) = blocking(forget).await {
        warn!("UDP flows to a new node's pods may get no answer until they pause: {cause}");
    }
}

async fn delete_devices(host: &Host, keep: &[&str]) -> Result<(), Error> {
    for link in host.links.iter().filter(|link| link.is_ours && !keep.contains(&link.name.as_str())) {
        links::delete(&link.name).await?;
    }
    Ok(())
}

/// Deletes this node's routes, but for those of the families of `keep`.
async fn delete_routes(netlink: &Handle, host: &Host, keep: &[IpNet]) -> Result<(), Error> {
    for route in host.routes.iter().filter(|route| route.is_ours) {
        if !keep.iter().any(|subnet| subnet.addr().is_ipv4() == route.destination.addr().is_ipv4()) {
            let deleted = routes::delete(netlink, route.destination).await;
            deleted.context(format!("delete the route to {}", route.destination))?;
        }
    }
    Ok(())
}
