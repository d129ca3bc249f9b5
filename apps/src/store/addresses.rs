//! Gives Services their cluster addresses and node ports. A Service keeps what it has.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;

use super::{Allocation, Edit, State, Store};
use crate::json;
use crate::key::{Key, Kind};
use crate::spec::{Service, ServiceType, Spec};

const FIRST_NODE_PORT: u16 = 30000;
const NODE_PORTS: u16 = 2768;
/// As upstream does, the node chooses above the lowest numbers, which manifests like to name.
const LOW_NODE_PORTS: u16 = 86;
const LOW_ADDRESSES: u128 = 16;

/// Who holds what.
#[derive(Default)]
struct Taken<'a> {
    addresses: BTreeMap<IpAddr, &'a Key>,
    node_ports: BTreeMap<u16, &'a Key>,
}

impl Edit {
    /// Completes the Services of this edit. `host_listens` is asked with a port and its protocol.
    pub fn allocate(
        &mut self,
        store: &Store,
        ranges: &[IpNet],
        host_listens: &dyn Fn(u16, &str) -> bool,
    ) -> Result<()> {
        let own = self.records.iter().filter(|(key, _)| key.kind == Kind::Service);
        let own: Vec<_> = own.filter_map(|(_, record)| record.clone()).collect();
        let mut services = Vec::new();
        for record in &own {
            if let (Spec::Service(service), State::Service(before)) = (&*record.spec, &record.state) {
                services.push((
                    record,
                    service,
                    kept(service, before, ranges).with_context(|| record.key.to_string())?,
                ));
            }
        }
        if services.is_empty() {
            return Ok(());
        }
        let mut taken = Taken::default();
        let others = store.of_kind(Kind::Service).filter(|other| !self.records.contains_key(&other.key));
        for (key, allocation) in others.filter_map(|other| Some((&other.key, other.allocation()?))) {
            taken.addresses.extend(allocation.cluster_ips.iter().map(|address| (*address, key)));
            taken.node_ports.extend(allocation.node_ports.values().map(|port| (*port, key)));
        }
        // What is asked for by number, or held already, comes before any free choice.
        for (record, _, allocation) in &services {
            taken.claim(&record.key, allocation)?;
        }
        for (record, service, mut allocation) in services {
            taken
                .fill(&record.key, service, &mut allocation, ranges, host_listens)
                .with_context(|| record.key.to_string())?;
            self.set(record.with_state(State::Service(allocation)));
        }
        Ok(())
    }
}

/// The ranges of the Service's families, in its order.
fn ranges_of(service: &Service, ranges: &[IpNet]) -> Result<Vec<IpNet>> {
    let mut families: Vec<bool> = service.cluster_ips.iter().map(IpAddr::is_ipv6).collect();
    let offered = ranges.iter().map(|range| range.addr().is_ipv6());
    families.extend(&service.families);
    families.extend(offered.take(if service.wants_both_families { 2 } else { families.is_empty().into() }));
    let mut chosen = Vec::new();
    for is_ipv6 in families {
        match ranges.iter().find(|range| range.addr().is_ipv6() == is_ipv6) {
            Some(range) if chosen.contains(range) => {}
            Some(range) => chosen.push(*range),
            None if service.wants_both_families && !service.needs_both_families => {}
            None => {
                bail!("spec.ipFamilies: applications.serviceRanges has no IPv{} range", if is_ipv6 { 6 } else { 4 })
            }
        }
    }
    let is_enough = !service.needs_both_families || chosen.len() == 2;
    ensure!(is_enough, "spec.ipFamilyPolicy: applications.serviceRanges has only one family");
    Ok(chosen)
}

/// What the manifest asks for, and of the rest what the Service had and may still have.
fn kept(service: &Service, before: &Allocation, ranges: &[IpNet]) -> Result<Allocation> {
    let mut allocation = Allocation::default();
    if !service.has_address() {
        return Ok(allocation);
    }
    for range in ranges_of(service, ranges)? {
        let is_inside = |address: &&IpAddr| range.contains(*address) && **address != range.network();
        let asked = service.cluster_ips.iter().find(|address| address.is_ipv6() == range.addr().is_ipv6());
        if let Some(outside) = asked.filter(|address| !is_inside(address)) {
            bail!("spec.clusterIP: {outside} is not in the Service range {range}");
        }
        allocation.cluster_ips.extend(asked.or(before.cluster_ips.iter().find(is_inside)));
    }
    for port in &service.ports {
        let id = port.id();
        let held = before.node_ports.get(&id).copied().filter(|_| service.has_node_ports);
        let held = held.filter(|held| service.ports.iter().all(|other| other.node_port != *held));
        let number = Some(port.node_port).filter(|asked| *asked != 0).or(held);
        let is_repeated = |other: &&_| !std::ptr::eq(*other, port);
        let mut others = service.ports.iter().filter(is_repeated).filter(|other| other.protocol == port.protocol);
        ensure!(others.all(|other| Some(other.node_port) != number), "nodePort {} is listed twice", port.node_port);
        allocation.node_ports.extend(number.map(|number| (id.clone(), number)));
        let grant = before.balancer_ports.get(&id).filter(|_| service.kind == ServiceType::LoadBalancer);
        allocation.balancer_ports.extend(grant.map(|grant| (id, *grant)));
    }
    Ok(allocation)
}

impl<'a> Taken<'a> {
    fn claim(&mut self, key: &'a Key, allocation: &Allocation) -> Result<()> {
        for address in &allocation.cluster_ips {
            if let Some(holder) = self.addresses.insert(*address, key).filter(|holder| *holder != key) {
                bail!("{key}: spec.clusterIP: {address} is taken by {}", holder.argument());
            }
        }
        for port in allocation.node_ports.values() {
            if let Some(holder) = self.node_ports.insert(*port, key).filter(|holder| *holder != key) {
                bail!("{key}: nodePort {port} is taken by {}", holder.argument());
            }
        }
        Ok(())
    }

    /// The search begins at a hash of the name, so a Service that is deleted and applied again gets the same numbers.
    fn fill(
        &mut self,
        key: &'a Key,
        service: &Service,
        allocation: &mut Allocation,
        ranges: &[IpNet],
        host_listens: &dyn Fn(u16, &str) -> bool,
    ) -> Result<()> {
        if !service.has_address() {
            return Ok(());
        }
        let start = json::hash(&format!("{}/{}", key.namespace, key.name)) >> 64;
        let held = std::mem::take(&mut allocation.cluster_ips);
        for range in ranges_of(service, ranges)? {
            let size = 1u128 << (range.max_prefix_len() - range.prefix_len()).min(32);
            let low = if size > 4 * LOW_ADDRESSES { LOW_ADDRESSES } else { 1 };
            let count = size.saturating_sub(low + 1);
            let mut candidates = (0..count).map(|step| nth(range, low + (start + step) % count));
            let own = held.iter().copied().find(|address| range.contains(address));
            let address = own.or_else(|| candidates.find(|address| !self.addresses.contains_key(address)));
            let address = address.with_context(|| format!("the Service range {range} is full"))?;
            self.addresses.insert(address, key);
            allocation.cluster_ips.push(address);
        }
        for port in service.ports.iter().filter(|_| service.has_node_ports) {
            if allocation.node_ports.contains_key(&port.id()) {
                continue;
            }
            let count = u128::from(NODE_PORTS - LOW_NODE_PORTS);
            let mut candidates =
                (0..count).map(|step| FIRST_NODE_PORT + LOW_NODE_PORTS + ((start + step) % count) as u16);
            let is_free = |it: &u16| !self.node_ports.contains_key(it) && !host_listens(*it, &port.protocol);
            let number = candidates.find(is_free).context("every node port is taken")?;
            self.node_ports.insert(number, key);
            allocation.node_ports.insert(port.id(), number);
        }
        Ok(())
    }
}

fn nth(range: IpNet, offset: u128) -> IpAddr {
    match range.network() {
        IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() + offset as u32).into(),
        IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() + offset).into(),
    }
}
