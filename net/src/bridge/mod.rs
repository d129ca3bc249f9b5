//! The built-in network: a bridge, a veth pair and an address for each pod, masquerade and host ports.

mod conntrack;
mod forwarding;
mod leases;
pub mod links;
mod netfilter;
pub mod nftables;
mod rules;
pub mod trial;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ipnet::IpNet;
use tokio::sync::Mutex;
use tracing::warn;

use crate::error::{Doing, blocking};
use crate::{Error, Options, PodNetwork, Protocol};
pub use leases::Lease;
use leases::Leases;

const BRIDGE: &str = "coracle0";

pub struct Bridge {
    mtu: u32,
    no_masquerade: Vec<IpNet>,
    /// Lists the forwarding switches that were off before the bridge needed them.
    forwarding: PathBuf,
    leases: Mutex<Leases>,
    /// The rules that the kernel has, if this process wrote them.
    rules: Arc<Mutex<Option<nftables::Table>>>,
}

impl Bridge {
    pub fn new(options: &Options, leases: BTreeMap<String, Lease>) -> Self {
        Self {
            mtu: options.mtu.unwrap_or(1500),
            no_masquerade: options.no_masquerade.clone(),
            forwarding: options.state_dir.join("forwarding-was-off"),
            leases: Mutex::new(Leases::new(leases)),
            rules: <_>::default(),
        }
    }

    pub async fn reserve(&self, pod: &PodNetwork, subnets: &[IpNet]) -> Result<Lease, Error> {
        self.leases.lock().await.reserve(pod, subnets)
    }

    pub async fn connect(&self, pod: &PodNetwork, lease: &Lease) -> Result<(), Error> {
        if pod.annotations.keys().any(|key| key.starts_with("kubernetes.io/") && key.ends_with("gress-bandwidth")) {
            warn!("pod {}: the built-in network does not limit bandwidth", lease.pod);
        }
        links::connect(pod, lease, self.mtu).await?;
        for address in &lease.addresses {
            forwarding::enable(address.addr().is_ipv6(), &self.forwarding).doing("turn IP forwarding on")?;
        }
        match self.write_rules(lease).await {
            Err(cause) if lease.ports.is_empty() => {
                warn!("pod {} reaches only this host and its pods: {cause}", lease.pod)
            }
            written => written?,
        }
        Ok(())
    }

    pub async fn release(&self, id: &str) -> Result<(), Error> {
        let Some(lease) = self.leases.lock().await.withdraw_ports(id) else { return Ok(()) };
        links::delete(&links::veth_name(id)).await?;
        if !lease.ports.is_empty() {
            self.write_rules(&lease).await?;
        }
        self.leases.lock().await.remove(id);
        Ok(())
    }

    /// Brings the kernel's rules up to date after `changed` came or went.
    async fn write_rules(&self, changed: &Lease) -> Result<(), Error> {
        let mut written = self.rules.clone().lock_owned().await;
        let table = rules::table(&self.leases.lock().await.active(), &self.no_masquerade);
        let udp: Vec<_> =
            changed.ports.iter().filter(|port| port.protocol == Protocol::Udp).map(|port| port.host_port).collect();
        let write = move || {
            // A firewall's reload flushes every table.
            if written.as_ref() != Some(&table) || !nftables::exists()? {
                table.replace()?;
                forwarding::route_localhost()?;
                *written = Some(table);
            }
            if let Err(cause) = conntrack::forget_udp(&udp) {
                warn!("UDP flows to host ports {udp:?} keep their old destination until they pause: {cause}");
            }
            Ok(())
        };
        blocking(write).await.doing("write the nftables table inet coracle (it needs nf_tables with NAT)")
    }

    pub async fn dismantle(&self) -> Result<(), Error> {
        links::delete(BRIDGE).await?;
        *self.rules.lock().await = None;
        let marks = self.forwarding.clone();
        blocking(move || nftables::delete().and(forwarding::restore(&marks)))
            .await
            .doing("remove the built-in network's rules")
    }
}
