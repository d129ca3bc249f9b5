//! Where each address and port of a Service leads. No I/O.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::model::{Backends, Endpoint, ServicePort, TrafficPolicy};
use crate::netfilter::Family;
use crate::pod::Protocol;

/// What a client calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub place: Place,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Address(IpAddr),
    /// The host's own addresses.
    Host(Family),
}

impl Place {
    pub fn family(self) -> Family {
        match self {
            Self::Address(address) => Family::of(address),
            Self::Host(family) => family,
        }
    }
}

/// Why a Service has a frontend. If two claim the same, the earlier role has it: anyone may write any external address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    ClusterIp,
    NodePort,
    BalancerPort,
    BalancerIp,
    ExternalIp,
}

pub struct Claim<'a> {
    pub frontend: Frontend,
    pub role: Role,
    cluster_ip: Frontend,
    port: &'a ServicePort,
    backends: &'a Backends,
}

/// What becomes of a new connection to a frontend.
pub struct Route {
    /// With no endpoint on any node, a caller is refused. Otherwise one that has none here is dropped.
    pub has_endpoints: bool,
    pub endpoints: Vec<SocketAddr>,
    /// For callers that are neither pods nor the host, if those get others.
    pub local_endpoints: Option<Vec<SocketAddr>>,
    pub masquerades_all: bool,
    /// Who may call, if not everyone.
    pub sources: Option<Vec<IpNet>>,
    pub affinity: Option<Affinity>,
}

pub struct Affinity {
    /// The frontend that stands for all those of one Service port.
    pub cluster_ip: Frontend,
    pub seconds: u32,
}

/// Which callers a list of endpoints is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Callers {
    Any,
    /// Under `externalTrafficPolicy: Local`, those that are neither pods nor the host.
    External,
}

impl Route {
    /// Those that are not empty.
    pub fn lists(&self) -> impl Iterator<Item = (Callers, &[SocketAddr])> {
        let local = self.local_endpoints.as_deref().unwrap_or_default();
        [(Callers::Any, &self.endpoints[..]), (Callers::External, local)].into_iter().filter(|(_, to)| !to.is_empty())
    }
}

/// A Service serves only the families in which it has a cluster address.
pub fn claims(backends: &Backends) -> Vec<Claim<'_>> {
    let service = &backends.service;
    let mut claims = Vec::new();
    for (cluster_ip, port) in service.cluster_ips.iter().flat_map(|ip| service.ports.iter().map(move |port| (ip, port)))
    {
        let family = Family::of(*cluster_ip);
        let cluster_ip = Frontend { place: Place::Address(*cluster_ip), protocol: port.protocol, port: port.port };
        let mut claim = |role, place, number| {
            let frontend = Frontend { place, port: number, ..cluster_ip };
            claims.push(Claim { frontend, role, cluster_ip, port, backends });
        };
        claim(Role::ClusterIp, cluster_ip.place, port.port);
        for (role, number) in [(Role::NodePort, port.node_port), (Role::BalancerPort, port.balancer_port)] {
            number.into_iter().for_each(|number| claim(role, Place::Host(family), number));
        }
        for (role, addresses) in [(Role::BalancerIp, &service.balancer_ips), (Role::ExternalIp, &service.external_ips)]
        {
            for address in addresses.iter().filter(|address| Family::of(**address) == family) {
                claim(role, Place::Address(*address), port.port);
            }
        }
    }
    claims
}

type Candidate<'a> = (&'a Endpoint, SocketAddr);

impl<'a> Claim<'a> {
    fn candidates(&self) -> Vec<Candidate<'a>> {
        let mut candidates = Vec::new();
        for slice in &self.backends.slices {
            let target = slice.ports.iter().find(|it| it.name == self.port.name && it.protocol == self.port.protocol);
            let Some(target) = target else { continue };
            let of_family = slice.endpoints.iter().filter(|it| Family::of(it.address) == self.frontend.place.family());
            candidates.extend(of_family.map(|endpoint| (endpoint, SocketAddr::new(endpoint.address, target.port))));
        }
        candidates
    }

    /// The endpoints that may keep the flows that they have.
    pub fn serving(&self) -> Vec<SocketAddr> {
        chosen(&self.candidates(), |endpoint| endpoint.ready || endpoint.serving)
    }

    pub fn route(&self) -> Route {
        let service = &self.backends.service;
        let candidates = self.candidates();
        let anywhere = or_terminating(nearest_ready(&candidates), &candidates);
        let here = || {
            let local: Vec<_> = candidates.iter().copied().filter(|(endpoint, _)| endpoint.local).collect();
            or_terminating(chosen(&local, |endpoint| endpoint.ready), &local)
        };
        let is_internal = self.role == Role::ClusterIp;
        let policy = if is_internal { service.internal_policy } else { service.external_policy };
        let is_local = policy == TrafficPolicy::Local;
        let is_restricted =
            matches!(self.role, Role::BalancerIp | Role::BalancerPort) && !service.source_ranges.is_empty();
        Route {
            has_endpoints: !anywhere.is_empty(),
            local_endpoints: (is_local && !is_internal).then(here),
            endpoints: if is_local && is_internal { here() } else { anywhere },
            masquerades_all: !is_local && !is_internal,
            sources: is_restricted.then(|| service.source_ranges.clone()),
            affinity: service.affinity_seconds.map(|seconds| Affinity { cluster_ip: self.cluster_ip, seconds }),
        }
    }
}

/// An endpoint that is moving between slices is in both, and counts once.
fn chosen(candidates: &[Candidate], is_chosen: impl Fn(&Endpoint) -> bool) -> Vec<SocketAddr> {
    let mut chosen: Vec<_> = candidates.iter().filter(|(endpoint, _)| is_chosen(endpoint)).map(|(_, to)| *to).collect();
    chosen.sort();
    chosen.dedup();
    chosen
}

fn or_terminating(ready: Vec<SocketAddr>, candidates: &[Candidate]) -> Vec<SocketAddr> {
    if ready.is_empty() { chosen(candidates, |endpoint| endpoint.serving && endpoint.terminating) } else { ready }
}

/// A kind of hint counts only if every ready endpoint has one, and one of them names this node.
fn nearest_ready(candidates: &[Candidate]) -> Vec<SocketAddr> {
    let hints: [fn(&Endpoint) -> Option<bool>; 2] = [|it| it.for_this_node, |it| it.for_this_zone];
    let ready = || candidates.iter().map(|(endpoint, _)| *endpoint).filter(|endpoint| endpoint.ready);
    let usable =
        hints.into_iter().find(|hint| ready().all(|it| hint(it).is_some()) && ready().any(|it| hint(it) == Some(true)));
    chosen(candidates, |endpoint| endpoint.ready && usable.is_none_or(|hint| hint(endpoint) == Some(true)))
}
