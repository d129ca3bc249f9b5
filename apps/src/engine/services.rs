//! Tells the network, the name server and the pods' variables of each Service and its endpoints, and of policies.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coracle_kubelet::spec::PodExt;
use coracle_net::model::{self, Backends, Name, NamedPort, ServicePort, Slice, TrafficPolicy};
use coracle_net::names::{self, Target};
use serde_json::Value;

use super::Engine;
use super::sightings::Sighting;
use crate::json::{items, text};
use crate::key::{Key, Kind};
use crate::spec::{Service, ServiceType, Spec, labels_of, protocol};
use crate::store::{Allocation, Edit, Grant, Record};
use crate::{host, view};

/// A pod is not kept from stopping for longer by rules that cannot be written.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(2);

/// One pod behind a Service, or one address that is written by hand.
pub struct Backend {
    pub addresses: Vec<IpAddr>,
    pub hostname: Option<String>,
    pub ports: Vec<NamedPort>,
    /// With no address of its own.
    pub state: model::Endpoint,
}

impl Engine {
    pub(super) fn service_changed(&mut self, key: &Key) {
        let spec = self.store.get(key).and_then(|record| {
            let Spec::Service(service) = &*record.spec else { return None };
            let mut spec = record.manifest.value()["spec"].take();
            view::service_spec(&mut spec, service, record.allocation()?);
            Some(spec)
        });
        self.handles.service_links.set_local(&key.namespace, &key.name, spec.as_ref());
        if spec.is_none_or(|spec| spec["type"] == "LoadBalancer") || self.check_balancers_at.is_some() {
            self.check_balancers_at = Some(Instant::now());
        }
        self.dirty.insert(key.clone());
    }

    pub(super) fn endpoints_changed(&mut self, namespace: &str) {
        let nearby = self.store.of_kind(Kind::Service).filter(|record| record.key.namespace == namespace);
        self.dirty.extend(nearby.map(|record| record.key.clone()));
    }

    /// Gives new addresses to the Services that the settings have left outside their range.
    pub(super) fn follow_service_ranges(&mut self) {
        let ranges = self.settings.service_ranges.clone();
        let is_outside = |address: &IpAddr| !ranges.iter().any(|range| range.contains(address));
        let stray = self
            .store
            .of_kind(Kind::Service)
            .filter(|it| it.allocation().is_some_and(|it| it.cluster_ips.iter().any(is_outside)));
        for record in stray.cloned().collect::<Vec<_>>() {
            let mut edit = Edit::of(record);
            match edit.allocate(&self.store, &ranges, &host::listens_on) {
                Ok(()) => self.save(edit),
                Err(error) => tracing::warn!("a Service keeps its old address: {error:#}"),
            }
        }
    }

    pub(super) fn services_are_synced(&self) {
        let exists = |namespace: &str, name: &str| self.store.get(&Key::new(Kind::Service, namespace, name)).is_some();
        if let Err(error) = self.handles.names.retain(&exists) {
            tracing::warn!("cannot remove the names of deleted Services: {error}");
        }
        self.handles.services.iter().for_each(|services| services.synced());
    }

    pub(super) fn policies_are_synced(&mut self) {
        if !std::mem::replace(&mut self.has_synced_policies, true) {
            self.handles.policies.iter().for_each(|policies| policies.synced());
        }
    }

    pub(super) fn await_services(&self) -> impl Future<Output = ()> + use<> {
        let services = self.handles.services.clone();
        async move {
            if let Some(services) = services {
                let _ = tokio::time::timeout(KERNEL_TIMEOUT, services.applied()).await;
            }
        }
    }

    pub(super) fn publish_policy(&self, key: &Key) {
        let Some(policies) = &self.handles.policies else { return };
        let manifest = self.store.get(key).map(|record| record.manifest.value());
        if key.kind == Kind::NetworkPolicy {
            let policy = manifest.map(|manifest| coracle_cluster::network::read_policy(&manifest).0.into());
            return policies.set_policy(Name::new(&key.namespace, &key.name), policy);
        }
        let mut labels = manifest.unwrap_or_default()["metadata"]["labels"].take();
        labels["kubernetes.io/metadata.name"] = key.name.as_str().into();
        policies.set_namespace(&key.name, Some(labels_of(&labels)));
    }

    pub(super) fn publish_service(&self, key: &Key) {
        let found = self.store.get(key).and_then(|record| match (&*record.spec, record.allocation()) {
            (Spec::Service(service), Some(allocation)) => Some((service, allocation, self.backends(record, service))),
            _ => None,
        });
        let named = match &found {
            Some((service, allocation, backends)) => {
                self.handles.names.set(&names_of(key, service, allocation, backends))
            }
            None => self.handles.names.remove(&key.namespace, &key.name),
        };
        if let Err(error) = named {
            tracing::warn!("cannot publish the name of {key}: {error}");
        }
        if let Some(services) = &self.handles.services {
            let routed = found.filter(|(service, ..)| service.has_address());
            if routed.is_some() {
                services.set_service_ranges(self.settings.service_ranges.clone());
            }
            let routes = routed.map(|(service, allocation, backends)| routes_of(service, allocation, &backends));
            services.set(Name::new(&key.namespace, &key.name), routes);
        }
    }

    pub(super) fn backends(&self, record: &Record, service: &Service) -> Vec<Backend> {
        let key = &record.key;
        if service.selector.is_empty() {
            return self.written_backends(key);
        }
        let nearby = self.sightings.values().filter(|it| it.is_live() && it.pod.namespace() == key.namespace);
        let selected = nearby.filter(|sighting| service.selects(sighting.pod.metadata.labels.as_ref()));
        selected.filter_map(|sighting| self.backend(key, service, sighting)).collect()
    }

    fn backend(&self, key: &Key, service: &Service, sighting: &Sighting) -> Option<Backend> {
        let Sighting { pod, seen, workload, .. } = sighting;
        let addresses: Vec<IpAddr> = seen.status.pod_ips.iter().flatten().filter_map(|it| it.ip.parse().ok()).collect();
        let uid = pod.pod_uid();
        let is_withheld =
            workload.as_ref().and_then(|key| self.running.get(key)).is_some_and(|it| it.withheld.contains(&uid));
        let serving = seen.ready_since.is_some() && !is_withheld;
        let terminating = sighting.is_leaving || self.draining.contains_key(&uid);
        let ready = service.publishes_unready || (serving && !terminating);
        let declared = || pod.containers().flat_map(|container| container.ports.iter().flatten());
        let ports = service.ports.iter().filter_map(|port| {
            let mut named = declared().filter(|it| it.name.as_deref().is_some_and(|name| port.target_port == name));
            let named = named.find(|it| it.protocol.as_ref() == Some(&port.protocol));
            let number = port.target_port.as_i64().or(named.map(|it| it.container_port.into()))?;
            Some(NamedPort {
                name: port.name.clone(),
                protocol: protocol(&port.protocol),
                port: number.try_into().ok()?,
            })
        });
        Some(Backend {
            state: model::Endpoint { serving, terminating, ..model::Endpoint::local(*addresses.first()?, ready) },
            addresses,
            hostname: pod.spec().hostname.clone().filter(|_| pod.spec().subdomain.as_ref() == Some(&key.name)),
            ports: ports.collect(),
        })
    }

    /// From the Endpoints of the Service's name, and from the EndpointSlices that name it.
    fn written_backends(&self, key: &Key) -> Vec<Backend> {
        let mut backends = Vec::new();
        let mut add = |address: &Value, hostname: &Value, ports: &Value| {
            let Ok(address) = text(address).parse() else { return };
            let ports = items(ports).iter().filter_map(|port| {
                let number = port["port"].as_u64()?.try_into().ok()?;
                Some(NamedPort {
                    name: text(&port["name"]).into(),
                    protocol: protocol(text(&port["protocol"])),
                    port: number,
                })
            });
            let state = model::Endpoint { local: false, ..model::Endpoint::local(address, true) };
            let hostname = hostname.as_str().map(str::to_owned);
            backends.push(Backend { addresses: vec![address], hostname, ports: ports.collect(), state });
        };
        let endpoints = self.store.get(&Key { kind: Kind::Endpoints, ..key.clone() });
        for subset in items(&endpoints.map(|record| record.manifest.value()).unwrap_or_default()["subsets"]) {
            items(&subset["addresses"]).iter().for_each(|it| add(&it["ip"], &it["hostname"], &subset["ports"]));
        }
        let slices = self.store.of_kind(Kind::EndpointSlice).filter(|slice| slice.key.namespace == key.namespace);
        let slices = slices.map(|slice| slice.manifest.value());
        for slice in slices.filter(|slice| slice["metadata"]["labels"]["kubernetes.io/service-name"] == *key.name) {
            let ready = items(&slice["endpoints"]).iter().filter(|it| it["conditions"]["ready"] != false);
            ready.for_each(|it| add(&it["addresses"][0], &it["hostname"], &slice["ports"]));
        }
        backends
    }
}

fn names_of(key: &Key, service: &Service, allocation: &Allocation, backends: &[Backend]) -> names::Service {
    let target = match &service.kind {
        ServiceType::Headless => Target::Headless,
        ServiceType::ExternalName(name) => Target::ExternalName(name.clone()),
        _ => Target::ClusterIps(allocation.cluster_ips.clone()),
    };
    let port = |name: &str, protocol, number| names::Port { name: name.to_owned(), protocol, number };
    let named = backends.iter().filter(|it| it.state.ready && (target == Target::Headless || it.hostname.is_some()));
    let endpoints = named.map(|backend| names::Endpoint {
        addresses: backend.addresses.clone(),
        hostname: backend.hostname.clone(),
        ports: backend.ports.iter().map(|it| port(&it.name, it.protocol, it.port)).collect(),
    });
    names::Service {
        namespace: key.namespace.clone(),
        name: key.name.clone(),
        ports: service.ports.iter().map(|it| port(&it.name, protocol(&it.protocol), it.port)).collect(),
        endpoints: endpoints.collect(),
        target,
    }
}

fn routes_of(service: &Service, allocation: &Allocation, backends: &[Backend]) -> Backends {
    let ports = service.ports.iter().map(|port| ServicePort {
        name: port.name.clone(),
        protocol: protocol(&port.protocol),
        port: port.port,
        node_port: allocation.node_ports.get(&port.id()).copied(),
        balancer_port: (allocation.balancer_ports.get(&port.id()) == Some(&Grant::Open)).then_some(port.port),
    });
    let mut slices: Vec<Slice> = Vec::new();
    for Backend { addresses, ports, state, .. } in backends {
        let endpoints = addresses.iter().map(|address| model::Endpoint { address: *address, ..state.clone() });
        match slices.iter_mut().find(|slice| slice.ports == *ports) {
            Some(slice) => slice.endpoints.extend(endpoints),
            None => slices.push(Slice { ports: ports.clone(), endpoints: endpoints.collect() }),
        }
    }
    let routed = model::Service {
        cluster_ips: allocation.cluster_ips.clone(),
        external_ips: service.external_ips.clone(),
        source_ranges: service.source_ranges.clone(),
        ports: ports.collect(),
        external_policy: if service.keeps_client_address { TrafficPolicy::Local } else { TrafficPolicy::Cluster },
        affinity_seconds: service.affinity_seconds,
        ..model::Service::default()
    };
    Backends { service: Arc::new(routed), slices: slices.into_iter().map(Arc::new).collect() }
}
