//! The Services as the kernel has them, whether or not a daemon runs.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use super::TABLE;
use super::frontend::{Callers, Frontend, Place};
use super::sets::Group;
use crate::netfilter::{Data, Family, Value};
use crate::pod::Protocol;

/// One address and port of a Service.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    /// As `namespace/name`.
    pub service: String,
    /// The unspecified address stands for the host's own.
    pub address: SocketAddr,
    pub protocol: Protocol,
    /// Whether callers are refused, since no node has an endpoint.
    pub refuses: bool,
    pub endpoints: Vec<SocketAddr>,
    /// For callers that are neither pods nor the host, under `externalTrafficPolicy: Local`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_endpoints: Option<Vec<SocketAddr>>,
}

fn frontend(group: Group, key: &[Value]) -> Option<Frontend> {
    let (place, rest) = match key {
        [Value::Address(address), rest @ ..] => (Place::Address(*address), rest),
        _ => (Place::Host(group.family), key),
    };
    let [Value::Protocol(number), Value::Port(port), ..] = *rest else { return None };
    let protocol = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter().find(|it| *it as u8 == number)?;
    Some(Frontend { place, protocol, port })
}

/// In the order of their Services' names. It blocks.
pub fn list() -> io::Result<Vec<Listed>> {
    let mut all = BTreeMap::new();
    for group in Group::all() {
        for (set, refuses) in [(group.served(), false), (group.refused(), true)] {
            for (key, _, data) in set.read(TABLE)? {
                let (Some(frontend), Data::Comment(service)) = (frontend(group, &key), data) else { continue };
                let address = match frontend.place {
                    Place::Address(address) => address,
                    Place::Host(Family::Ipv4) => IpAddr::from([0; 4]),
                    Place::Host(Family::Ipv6) => IpAddr::from([0; 16]),
                };
                let address = SocketAddr::new(address, frontend.port);
                let protocol = frontend.protocol;
                all.insert(
                    frontend,
                    Listed { service, address, protocol, refuses, endpoints: vec![], local_endpoints: None },
                );
            }
        }
        for (key, ..) in group.local_only().read(TABLE)? {
            if let Some(listed) = frontend(group, &key).and_then(|frontend| all.get_mut(&frontend)) {
                listed.local_endpoints = Some(Vec::new());
            }
        }
        for callers in [Callers::Any, Callers::External] {
            for (key, value, _) in group.endpoints(callers, 1).read(TABLE)? {
                let listed = frontend(group, &key).and_then(|frontend| all.get_mut(&frontend));
                let (Some(listed), [Value::Address(address), Value::Port(port)]) = (listed, &value[..]) else {
                    continue;
                };
                let endpoints = match callers {
                    Callers::Any => &mut listed.endpoints,
                    Callers::External => listed.local_endpoints.get_or_insert_default(),
                };
                endpoints.push(SocketAddr::new(*address, *port));
            }
        }
    }
    let mut all = Vec::from_iter(all.into_values());
    for listed in &mut all {
        listed.endpoints.sort();
        listed.local_endpoints.iter_mut().for_each(|endpoints| endpoints.sort());
    }
    all.sort_by(|a, b| a.service.cmp(&b.service));
    Ok(all)
}
