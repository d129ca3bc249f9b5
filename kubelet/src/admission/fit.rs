//! Whether a pod's requests and host ports fit beside the others'.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use coracle_base::id::PodUid;
use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::Pod;

use crate::node::Facts;
use crate::resources::{self, Qos};
use crate::spec::{PodExt, Role};

/// What a pod takes of the node.
#[derive(Clone, Debug)]
pub struct Reservation {
    pub uid: PodUid,
    /// `namespace/name`.
    pub title: String,
    pub requests: BTreeMap<String, Amount>,
    pub qos: Qos,
    pub priority: i32,
    pub critical: bool,
    ports: BTreeSet<HostPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct HostPort {
    protocol: String,
    port: i32,
    /// None is every address.
    ip: Option<IpAddr>,
}

impl Reservation {
    pub fn of(pod: &Pod) -> Self {
        let members = pod.members();
        let lasting = members.iter().filter(|member| member.role != Role::Init);
        let ports = lasting.flat_map(|member| member.container.ports.iter().flatten()).filter_map(|port| {
            Some(HostPort {
                protocol: port.protocol.clone().unwrap_or_else(|| "TCP".to_owned()),
                port: port.host_port.filter(|port| *port > 0)?,
                ip: port.host_ip.as_deref().and_then(|ip| ip.parse().ok()).filter(|ip: &IpAddr| !ip.is_unspecified()),
            })
        });
        let mut requests = resources::requests(pod);
        requests.insert("pods".to_owned(), Amount::from_whole(1));
        Self {
            uid: pod.pod_uid(),
            title: pod.title(),
            requests,
            qos: Qos::of(pod),
            priority: resources::priority(pod),
            critical: resources::is_critical(pod),
            ports: BTreeSet::from_iter(ports),
        }
    }

    pub fn request(&self, name: &str) -> Amount {
        self.requests.get(name).copied().unwrap_or_default()
    }

    pub fn shares_a_port(&self, other: &Self) -> bool {
        self.shared_port(other).is_some()
    }

    /// A host port that both want, such as `80/TCP`.
    pub fn shared_port(&self, other: &Self) -> Option<String> {
        let shared = self.ports.iter().find(|ours| {
            // Of one port's entries, the one for every address sorts first.
            let on_every_address = HostPort { ip: None, ..HostPort::clone(ours) };
            let first = other.ports.range(&on_every_address..).next();
            let first = first.filter(|theirs| (theirs.port, &theirs.protocol) == (ours.port, &ours.protocol));
            first.is_some_and(|theirs| ours.ip.is_none() || theirs.ip.is_none() || other.ports.contains(ours))
        });
        shared.map(|shared| format!("{}/{}", shared.port, shared.protocol))
    }
}

pub struct Shortage {
    pub name: String,
    requested: Amount,
    used: Amount,
    capacity: Amount,
}

impl Shortage {
    pub fn missing(&self) -> Amount {
        self.requested + self.used - self.capacity
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [requested, used, capacity] = [self.requested, self.used, self.capacity]
            .map(|amount| if self.name == "cpu" { amount.milli() } else { amount.whole() });
        let name = &self.name;
        write!(
            f,
            "Node didn't have enough resource: {name}, requested: {requested}, used: {used}, capacity: {capacity}"
        )
    }
}

pub fn is_extended(resource: &str) -> bool {
    resource.contains('/')
}

/// What there is too little of, in upstream's order.
pub fn shortages(reservation: &Reservation, others: &[&Reservation], node: &Facts) -> Vec<Shortage> {
    let short = |(name, &requested): (&String, &Amount)| {
        // An extended resource that the node does not list belongs to the cluster.
        let capacity = node.allocatable.get(name).copied().or((!is_extended(name)).then_some(Amount::ZERO))?;
        let used = others.iter().map(|other| other.request(name)).sum();
        (requested > Amount::ZERO && requested + used > capacity).then(|| Shortage {
            name: name.clone(),
            requested,
            used,
            capacity,
        })
    };
    let mut found: Vec<_> = reservation.requests.iter().filter_map(short).collect();
    let first = ["pods", "cpu", "memory", "ephemeral-storage"];
    found.sort_by_key(|shortage| first.iter().position(|name| *name == shortage.name).unwrap_or(first.len()));
    found
}

/// A resize that has not been granted.
#[derive(Clone, Debug, PartialEq)]
pub struct PendingResize {
    /// It will never fit, whatever else leaves.
    pub infeasible: bool,
    pub message: String,
}

impl PendingResize {
    pub fn reason(&self) -> &'static str {
        if self.infeasible { "Infeasible" } else { "Deferred" }
    }
}

/// Whether a running pod may have the new requests in `reservation`.
pub fn resize(reservation: &Reservation, others: &[&Reservation], node: &Facts) -> Result<(), PendingResize> {
    let mut found = shortages(reservation, others, node);
    found.retain(|shortage| ["cpu", "memory"].contains(&shortage.name.as_str()));
    let infeasible = found.iter().find(|shortage| shortage.requested > shortage.capacity);
    match infeasible.or(found.first()) {
        Some(shortage) => Err(PendingResize { infeasible: infeasible.is_some(), message: shortage.to_string() }),
        None => Ok(()),
    }
}
