//! The built-in network: a bridge, a veth pair and an address for each pod, masquerade and host ports.

mod firewall;
mod forwarding;
mod leases;
pub mod links;
mod rules;
pub mod self_test;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use coracle_base::id::SandboxId;
use ipnet::IpNet;
use tracing::warn;

use self::firewall::Firewall;
pub use self::leases::Lease;
use self::leases::Leases;
use self::links::BRIDGE;
use crate::error::{Context, Error, blocking};
use crate::netfilter::conntrack;
use crate::options::Options;
use crate::pod::{PodNetwork, Protocol};

pub struct Bridge {
    mtu: u32,
    no_masquerade: Vec<IpNet>,
    /// Lists the forwarding switches that were off before the bridge needed them.
    forwarding: PathBuf,
    leases: Mutex<Leases>,
    firewall: Firewall,
}

impl Bridge {
    pub fn new(options: &Options) -> Self {
        Self {
            mtu: options.mtu.unwrap_or(1500),
            no_masquerade: options.no_masquerade.clone(),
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

    pub fn reserve(&self, pod: &PodNetwork, subnets: &[IpNet]) -> Result<Lease, Error> {
        self.leases().reserve(pod, subnets)
    }

    pub async fn connect(&self, pod: &PodNetwork, lease: &Lease) -> Result<(), Error> {
        if pod.annotations.keys().any(|key| key.starts_with("kubernetes.io/") && key.ends_with("gress-bandwidth")) {
            warn!("pod {}: the built-in network does not limit bandwidth", lease.pod);
        }
        links::connect(pod, lease, self.mtu).await?;
        let addresses = lease.addresses.clone();
        let changes = self.forwarding.clone();
        let enable = move || addresses.iter().try_for_each(|own| forwarding::enable(own.addr().is_ipv6(), &changes));
        blocking(enable).await.context("turn IP forwarding on")?;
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

    async fn write_rules(&self) -> Result<(), Error> {
        let wanted = || rules::table(&self.leases().active(), &self.no_masquerade);
        self.firewall
            .update(wanted)
            .await
            .context("write the nftables table inet coracle (it needs nf_tables with NAT)")
    }

    fn leases(&self) -> MutexGuard<'_, Leases> {
        self.leases.lock().unwrap_or_else(PoisonError::into_inner)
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
