//! The built-in network: a bridge, a veth pair and an address for each pod, masquerade, host ports and
//! bandwidth limits.

mod firewall;
mod forwarding;
mod leases;
pub mod links;
mod other_nodes;
mod rules;
pub mod self_test;
mod shaping;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard};

use coracle_base::id::SandboxId;
use ipnet::IpNet;
use tracing::warn;

use self::firewall::Firewall;
pub use self::leases::Lease;
use self::leases::Leases;
use self::links::BRIDGE;
pub use self::other_nodes::{OtherNodes, Vxlan};
use crate::bandwidth::Bandwidth;
use crate::error::{Context, Error, blocking, locked};
use crate::netfilter::conntrack;
use crate::options::Options;
use crate::pod::{PodNetwork, Protocol};

const DEFAULT_MTU: u32 = 1500;

pub struct Bridge {
    /// The operator's, which no tunnel overrides.
    fixed_mtu: Option<u32>,
    mtu: AtomicU32,
    other_nodes: Mutex<OtherNodes>,
    no_masquerade: Vec<IpNet>,
    /// Lists the forwarding switches that were off before the bridge needed them.
    forwarding: PathBuf,
    leases: Mutex<Leases>,
    firewall: Firewall,
}

impl Bridge {
    pub fn new(options: &Options) -> Self {
        Self {
            fixed_mtu: options.mtu,
            mtu: options.mtu.unwrap_or(DEFAULT_MTU).into(),
            other_nodes: Mutex::default(),
            no_masquerade: [&options.no_masquerade[..], &options.cluster_subnets].concat(),
            forwarding: options.state_dir.join("forwarding-was-off"),
            leases: Mutex::new(Leases::new(BTreeMap::new())),
            firewall: Firewall::default(),
        }
    }

    /// Takes over the leases of an earlier process. Their rules may have been flushed while none ran.
    pub async fn recover(&self, leases: BTreeMap<SandboxId, Lease>) {
        let has_pods = !leases.is_empty();
        *self.leases() = Leases::new(leases);
        // After a reboot there is no bridge, and every lease is about to end.
        if has_pods
            && links::has_bridge()
            && let Err(cause) = self.write_rules().await
        {
            warn!("running pods may reach only this host and its pods: {cause}");
        }
    }

    /// Takes over what an earlier process knew of the cluster. It changes nothing in the kernel.
    pub fn assume(&self, other_nodes: OtherNodes, mtu: Option<u32>) {
        *locked(&self.other_nodes) = other_nodes;
        self.mtu.store(self.fixed_mtu.or(mtu).unwrap_or(DEFAULT_MTU), SeqCst);
    }

    /// A node of a cluster forwards even while it has no pod, as for a node port.
    pub async fn set_other_nodes(&self, other_nodes: OtherNodes) -> Result<(), Error> {
        let subnets = other_nodes.own_subnets.clone();
        *locked(&self.other_nodes) = other_nodes;
        self.write_rules().await?;
        self.enable_forwarding(subnets).await
    }

    /// Running pods follow too, since the bridge silently drops a packet that is too large for its receiver. The
    /// bridge itself takes the least MTU of its ports.
    pub async fn set_mtu(&self, mtu: Option<u32>) {
        let mtu = self.fixed_mtu.or(mtu).unwrap_or(DEFAULT_MTU);
        if self.mtu.swap(mtu, SeqCst) == mtu {
            return;
        }
        let pods = self.leases().namespaces();
        for (id, netns) in pods {
            // A pod that is still being connected looks at the MTU again.
            if links::index(&links::veth_name(&id)).is_ok()
                && let Err(cause) = links::set_pod_mtu(&id, &netns, mtu).await
            {
                warn!("sandbox {id} keeps its MTU, which should now be {mtu}: {cause}");
            }
        }
    }

    pub fn reserve(&self, pod: &PodNetwork, subnets: &[IpNet]) -> Result<Lease, Error> {
        self.leases().reserve(pod, subnets)
    }

    pub fn outside(&self, subnets: &[IpNet]) -> Vec<SandboxId> {
        self.leases().outside(subnets)
    }

    pub async fn connect(&self, pod: &PodNetwork, lease: &Lease) -> Result<(), Error> {
        let limits = Bandwidth::of(pod)?;
        let mtu = self.mtu.load(SeqCst);
        links::connect(pod, lease, mtu).await?;
        let latest = self.mtu.load(SeqCst);
        if latest != mtu {
            links::set_pod_mtu(&pod.id, &pod.netns, latest).await.context("change the pod's MTU")?;
        }
        shaping::limit(&pod.id, limits).await?;
        self.enable_forwarding(lease.addresses.clone()).await?;
        match self.write_rules().await {
            Err(cause) if lease.ports.is_empty() => {
                warn!("pod {} reaches only this host and its pods: {cause}", lease.pod)
            }
            written => written?,
        }
        forget_udp_flows(lease).await;
        Ok(())
    }

    pub async fn release(&self, id: &SandboxId) -> Result<(), Error> {
        let Some(lease) = self.leases().withdraw_ports(id) else { return Ok(()) };
        links::delete(&links::veth_name(id)).await?;
        links::delete(&links::queue_name(id)).await?;
        if !lease.ports.is_empty() {
            self.write_rules().await?;
            forget_udp_flows(&lease).await;
        }
        self.leases().remove(id);
        Ok(())
    }

    pub async fn dismantle(&self) -> Result<(), Error> {
        links::delete(BRIDGE).await?;
        let removed = self.firewall.remove().await;
        let changes = self.forwarding.clone();
        removed
            .and(blocking(move || forwarding::restore(&changes)).await)
            .context("remove the built-in network's rules")
    }

    async fn enable_forwarding(&self, families: Vec<IpNet>) -> Result<(), Error> {
        let changes = self.forwarding.clone();
        let enable = move || families.iter().try_for_each(|own| forwarding::enable(own.addr().is_ipv6(), &changes));
        blocking(enable).await.context("turn IP forwarding on")
    }

    async fn write_rules(&self) -> Result<(), Error> {
        let wanted = || rules::table(&self.leases().active(), &self.no_masquerade, &locked(&self.other_nodes));
        self.firewall
            .update(wanted)
            .await
            .context("write the nftables table inet coracle (it needs nf_tables with NAT)")
    }

    fn leases(&self) -> MutexGuard<'_, Leases> {
        locked(&self.leases)
    }
}

async fn forget_udp_flows(lease: &Lease) {
    let udp = lease.ports.iter().filter(|port| port.protocol == Protocol::Udp);
    let ports: Vec<_> = udp.map(|port| port.host_port).collect();
    if !ports.is_empty()
        && let Err(cause) = blocking(move || conntrack::forget_udp(&ports)).await
    {
        warn!("UDP flows to the host ports of pod {} keep their old destination until they pause: {cause}", lease.pod);
    }
}
