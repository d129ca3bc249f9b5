//! Decides which ports of the box a LoadBalancer gets. It never gets one on which the host listens.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use coracle_kubelet::spec::PodExt;

use super::Engine;
use crate::control::Event;
use crate::key::Kind;
use crate::spec::{ServiceType, Spec};
use crate::store::{Allocation, Edit, Grant, State};
use crate::{host, view};

/// The kernel tells nobody when a program begins to listen.
const CHECK_EVERY: Duration = Duration::from_secs(30);

/// `is_taken` says that another Service has the port.
fn grant(before: Option<Grant>, host_listens: bool, pod_has_it: bool, is_taken: bool) -> Option<Grant> {
    match before {
        Some(Grant::Denied) => before,
        None if host_listens => Some(Grant::Denied),
        None if is_taken => None,
        _ if host_listens || pod_has_it => Some(Grant::Yielded),
        _ => Some(Grant::Open),
    }
}

impl Engine {
    pub(super) fn check_balancers(&mut self, now: Instant) {
        let all = self.store.of_kind(Kind::Service).filter_map(|record| match (&*record.spec, &record.state) {
            (Spec::Service(service), State::Service(allocation)) => Some((record, service, allocation)),
            _ => None,
        });
        let balancers: Vec<_> = all.filter(|(_, service, _)| service.kind == ServiceType::LoadBalancer).collect();
        if balancers.is_empty() {
            return;
        }
        self.check_balancers_at = Some(now + CHECK_EVERY);
        let live = self.sightings.values().filter(|sighting| sighting.is_live());
        let declared = live.flat_map(|it| it.pod.containers()).flat_map(|container| container.ports.iter().flatten());
        let of_pods: BTreeSet<_> =
            declared.filter_map(|it| Some(format!("{}/{}", it.host_port?, it.protocol.as_ref()?))).collect();
        let granted = balancers.iter().flat_map(|(.., allocation)| &allocation.balancer_ports);
        let mut taken: BTreeSet<_> =
            granted.filter(|(_, it)| **it != Grant::Denied).map(|(id, _)| id.clone()).collect();
        let mut edit = Edit::default();
        for (record, service, before) in balancers {
            let mut balancer_ports = BTreeMap::new();
            for port in &service.ports {
                let id = port.id();
                let host_listens = host::listens_on(port.port, &port.protocol);
                let had = before.balancer_ports.get(&id).copied();
                if let Some(grant) = grant(had, host_listens, of_pods.contains(&id), taken.contains(&id)) {
                    taken.extend((grant != Grant::Denied).then(|| id.clone()));
                    balancer_ports.insert(id, grant);
                }
            }
            if balancer_ports != before.balancer_ports {
                let allocation = Allocation { balancer_ports, ..before.clone() };
                if let Some(message) = view::closed_ports(service, &allocation) {
                    self.tell(record, Event { is_warning: true, reason: "PortTaken", message });
                }
                edit.set(record.with_state(State::Service(allocation)));
            }
        }
        self.dirty.extend(edit.records.keys().cloned());
        self.save(edit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_the_host_had_first_stays_its_own_through_a_boot() {
        let after =
            |listens: &[bool]| listens.iter().fold(None, |before, listens| grant(before, *listens, false, false));
        assert_eq!(after(&[true, false]), Some(Grant::Denied));
        assert_eq!(after(&[false, true]), Some(Grant::Yielded));
        assert_eq!(after(&[false, true, false]), Some(Grant::Open));
        assert_eq!(grant(None, false, false, true), None);
    }
}
