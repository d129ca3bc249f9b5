//! Which records a name has, by version 1.1.0 of Kubernetes' DNS specification.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::service::{Endpoint, Port, Service, Target};
use super::wire::Data;
use super::zone::Zone;
use crate::pod::Protocol;

const SPECIFICATION: &str = "1.1.0";

#[derive(Debug, PartialEq)]
pub enum Found {
    /// Those of every type. A name that only has others beneath it has none.
    Records(Vec<Data>),
    NoSuchName,
    /// It is for the host's resolvers to say.
    Elsewhere,
}

pub struct Records {
    pub zone: Zone,
    /// In lower case, with no dot at the end.
    pub domain: String,
}

impl Records {
    pub fn of(&self, name: &str, pod_ranges: &[IpNet]) -> Found {
        if let Some(address) = reversed_address(name) {
            let pointers = self.pointers(address);
            // No other server knows a pod's address, and one behind a link that is down would keep the client waiting.
            let is_ours = pod_ranges.iter().any(|range| range.contains(&address));
            return match pointers.is_empty() {
                false => Found::Records(pointers),
                true if is_ours => Found::NoSuchName,
                true => Found::Elsewhere,
            };
        }
        match name.strip_suffix(&self.domain) {
            Some("") => Found::Records(vec![Data::Authority]),
            Some(rest) if rest.ends_with('.') => {
                let labels: Vec<_> = rest.split_terminator('.').collect();
                self.in_domain(&labels).map_or(Found::NoSuchName, Found::Records)
            }
            _ if self.is_own_name_with_search_domain(name) => Found::NoSuchName,
            _ => Found::Elsewhere,
        }
    }

    /// Under `ndots:5`, a client tries even a Service's full name with the host's search domains first. If that went to
    /// a resolver behind a link that is down, the client would wait, and musl would give up.
    fn is_own_name_with_search_domain(&self, name: &str) -> bool {
        name.split_once(&format!(".{}.", self.domain)).is_some_and(|(own, _)| {
            self.in_domain(&own.split('.').collect::<Vec<_>>()).is_some_and(|records| !records.is_empty())
        })
    }

    fn in_domain(&self, labels: &[&str]) -> Option<Vec<Data>> {
        match *labels {
            ["dns-version"] => Some(vec![Data::Text(SPECIFICATION)]),
            ["svc" | "pod"] => Some(Vec::new()),
            [namespace, "svc"] => self.zone.has_namespace(namespace).then(Vec::new),
            [dashed, _, "pod"] => {
                let address = dashed.replace('-', ".").parse().or_else(|_| dashed.replace('-', ":").parse());
                Some(vec![Data::Address(address.ok()?)])
            }
            [ref inner @ .., name, namespace, "svc"] => {
                let records = self.in_service(&self.zone.get(namespace, name)?, inner);
                (!records.is_empty()).then_some(records)
            }
            _ => None,
        }
    }

    fn in_service(&self, service: &Service, labels: &[&str]) -> Vec<Data> {
        match (labels, &service.target) {
            ([], Target::ExternalName(name)) => vec![Data::Alias(name.trim_end_matches('.').to_ascii_lowercase())],
            ([], _) => {
                let addresses = service.addresses().into_iter().map(Data::Address);
                addresses.chain(self.ports(service, &|_| true)).collect()
            }
            ([host], _) => {
                let addresses = service.endpoints.iter().flat_map(|endpoint| {
                    endpoint.addresses.iter().filter(move |address| host_label(endpoint, **address) == *host)
                });
                addresses.copied().map(Data::Address).collect()
            }
            ([name, protocol], _) => self.ports(service, &|port| {
                let own = match port.protocol {
                    Protocol::Tcp => "_tcp",
                    Protocol::Udp => "_udp",
                    Protocol::Sctp => "_sctp",
                };
                !port.name.is_empty() && name.strip_prefix('_') == Some(&port.name) && *protocol == own
            }),
            _ => Vec::new(),
        }
    }

    /// The SRV records of the `wanted` ports.
    fn ports(&self, service: &Service, wanted: &dyn Fn(&Port) -> bool) -> Vec<Data> {
        let mut records = Vec::new();
        let mut add = |host: String, ports: &[Port]| {
            let ports = ports.iter().filter(|port| wanted(port));
            records.extend(ports.map(|port| Data::Service { port: port.number, host: host.clone() }));
        };
        match service.target {
            Target::ClusterIps(_) => add(self.name_of(service), &service.ports),
            Target::Headless => {
                for endpoint in &service.endpoints {
                    // One host name stands for all of a pod's addresses.
                    let names = if endpoint.hostname.is_some() { 1 } else { usize::MAX };
                    for address in endpoint.addresses.iter().take(names) {
                        add(format!("{}.{}", host_label(endpoint, *address), self.name_of(service)), &endpoint.ports);
                    }
                }
            }
            Target::ExternalName(_) => {}
        }
        records
    }

    fn pointers(&self, address: IpAddr) -> Vec<Data> {
        let name = |service: Service| match &service.target {
            Target::ClusterIps(own) if own.contains(&address) => Some(self.name_of(&service)),
            _ => {
                let endpoint = service.endpoints.iter().find(|endpoint| endpoint.addresses.contains(&address))?;
                Some(format!("{}.{}", host_label(endpoint, address), self.name_of(&service)))
            }
        };
        self.zone.with_address(address).into_iter().filter_map(name).map(Data::Pointer).collect()
    }

    fn name_of(&self, service: &Service) -> String {
        format!("{}.{}.svc.{}", service.name, service.namespace, self.domain)
    }
}

fn host_label(endpoint: &Endpoint, address: IpAddr) -> String {
    endpoint.hostname.clone().unwrap_or_else(|| address.to_string().replace(['.', ':'], "-"))
}

/// The address that a name under `in-addr.arpa` or `ip6.arpa` stands for.
fn reversed_address(name: &str) -> Option<IpAddr> {
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        return Some(Ipv4Addr::from_bits(octets.parse::<Ipv4Addr>().ok()?.to_bits().swap_bytes()).into());
    }
    let digits: Vec<_> = name.strip_suffix(".ip6.arpa")?.rsplit('.').collect();
    let is_whole = digits.len() == 32 && digits.iter().all(|digit| digit.len() == 1);
    Some(Ipv6Addr::from_bits(u128::from_str_radix(&digits.concat(), 16).ok().filter(|_| is_whole)?).into())
}
