//! Every Service, and which parts of the table a change to one of them touches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use coracle_base::id::SandboxId;
use tracing::warn;

use super::flows::{self, Serving};
use super::frontend::{Callers, Claim, Frontend, Role, claims};
use super::rules::{self, Host};
use super::sets::{self, Group};
use super::{TABLE, routes};
use crate::model::{Backends, Name};
use crate::netfilter::{Changes, Data, Family, FollowUp, Model, Table, Value};
use crate::pod::Protocol;
use crate::{bridge_filter, series};

/// A part of the table that several Services or pods may need. It is there while any does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Shared {
    /// The rule that draws one of so many endpoints.
    Draw(Group, Callers, u32),
    ClusterIp(IpAddr),
    Hairpin(IpAddr),
    Pod(IpAddr),
}

#[derive(Default)]
pub struct ServiceState {
    host: Host,
    services: BTreeMap<Name, Backends>,
    /// The first claim of a frontend is the one that holds.
    claims: BTreeSet<(Frontend, Role, Name)>,
    users: BTreeMap<Shared, u32>,
    pods: BTreeMap<SandboxId, Vec<IpAddr>>,
    has_had_cni_pods: bool,
    /// Whether the bridges are due to be made to filter.
    has_new_bridges: bool,
    /// The built-in bridge is made for the first pod.
    has_first_pod: bool,
    changed_udp: BTreeSet<Frontend>,
}

/// What one change touches.
#[derive(Default)]
struct Parts {
    frontends: BTreeSet<Frontend>,
    shared: BTreeSet<Shared>,
}

fn needs(backends: &Backends) -> BTreeSet<Shared> {
    let mut needs: BTreeSet<_> = backends.service.cluster_ips.iter().copied().map(Shared::ClusterIp).collect();
    let endpoints = backends.slices.iter().flat_map(|slice| &slice.endpoints);
    needs.extend(endpoints.filter(|endpoint| endpoint.local).map(|endpoint| Shared::Hairpin(endpoint.address)));
    for claim in claims(backends) {
        let route = claim.route();
        needs.extend(route.lists().map(|(callers, to)| Shared::Draw(claim.frontend.group(), callers, to.len() as u32)));
    }
    needs
}

impl ServiceState {
    pub fn get(&self, name: &Name) -> Option<&Backends> {
        self.services.get(name)
    }

    pub fn has_pod(&self, id: &SandboxId) -> bool {
        self.pods.contains_key(id)
    }

    pub fn set(&mut self, name: Name, backends: Option<Backends>, changes: Option<&mut Changes>) {
        let claimed = |backends: Option<&Backends>| -> Vec<_> {
            backends.into_iter().flat_map(claims).map(|claim| (claim.frontend, claim.role, name.clone())).collect()
        };
        let old_claims = claimed(self.services.get(&name));
        let new_claims = claimed(backends.as_ref());
        let old_needs = self.services.get(&name).map(needs).unwrap_or_default();
        let new_needs = backends.as_ref().map(needs).unwrap_or_default();
        let frontends: BTreeSet<_> = old_claims.iter().chain(&new_claims).map(|(frontend, ..)| *frontend).collect();
        self.changed_udp.extend(frontends.iter().filter(|frontend| frontend.protocol == Protocol::Udp));
        let parts = self.with_siblings(Parts { frontends, shared: &old_needs ^ &new_needs });
        self.change(&parts, changes, |state| {
            old_claims.iter().for_each(|claim| _ = state.claims.remove(claim));
            state.claims.extend(new_claims);
            state.count_users(&old_needs, &new_needs);
            match backends {
                Some(backends) => state.services.insert(name, backends),
                None => state.services.remove(&name),
            };
        });
    }

    pub fn set_pod(&mut self, id: &SandboxId, addresses: &[IpAddr], is_on_cni: bool, changes: Option<&mut Changes>) {
        let needs =
            |addresses: &[IpAddr]| addresses.iter().flat_map(|it| [Shared::Pod(*it), Shared::Hairpin(*it)]).collect();
        let old: BTreeSet<_> = needs(&self.pods.remove(id).unwrap_or_default());
        let new: BTreeSet<_> = needs(addresses);
        if !addresses.is_empty() {
            self.has_first_pod |= self.pods.is_empty();
            self.pods.insert(id.clone(), addresses.into());
        }
        self.has_new_bridges |= is_on_cni && !self.has_had_cni_pods;
        self.has_had_cni_pods |= is_on_cni;
        self.change(&Parts { shared: &old ^ &new, ..Parts::default() }, changes, |state| state.count_users(&old, &new));
    }

    pub fn set_host(&mut self, change: impl FnOnce(&mut Host), changes: Option<&mut Changes>) {
        let before = self.frame();
        change(&mut self.host);
        if let Some(changes) = changes {
            changes.record(before, self.frame());
        }
    }

    /// A Service's frontends share its sets of clients, so one that may gain or lose a frontend is rendered whole.
    fn with_siblings(&self, mut parts: Parts) -> Parts {
        let mut unvisited = Vec::from_iter(parts.frontends.iter().copied());
        let mut visited = BTreeSet::new();
        while let Some(frontend) = unvisited.pop() {
            for backends in
                self.claimants(frontend).filter(|name| visited.insert(*name)).filter_map(|name| self.get(name))
            {
                if backends.service.affinity_seconds.is_some() {
                    let siblings = claims(backends).into_iter().map(|claim| claim.frontend);
                    unvisited.extend(siblings.filter(|sibling| parts.frontends.insert(*sibling)));
                }
            }
        }
        parts
    }

    fn count_users(&mut self, old: &BTreeSet<Shared>, new: &BTreeSet<Shared>) {
        new.iter().for_each(|part| *self.users.entry(*part).or_default() += 1);
        for part in old {
            match self.users.get_mut(part) {
                Some(users) if *users > 1 => *users -= 1,
                _ => drop(self.users.remove(part)),
            }
        }
    }

    fn change(&mut self, parts: &Parts, changes: Option<&mut Changes>, change: impl FnOnce(&mut Self)) {
        let Some(changes) = changes else { return change(self) };
        let before = self.render(Table::new(TABLE), parts);
        change(self);
        changes.record(before, self.render(Table::new(TABLE), parts));
    }

    fn claimants(&self, frontend: Frontend) -> impl Iterator<Item = &Name> {
        let from = (frontend, Role::ClusterIp, Name::default());
        self.claims.range(from..).take_while(move |(other, ..)| *other == frontend).map(|(.., name)| name)
    }

    /// The claim that holds on each of `frontends` that has one.
    fn holders(&self, frontends: &BTreeSet<Frontend>) -> Vec<(&Name, Claim<'_>)> {
        let names: BTreeSet<_> = frontends.iter().filter_map(|frontend| self.claimants(*frontend).next()).collect();
        let mut holders = Vec::new();
        for (name, backends) in names.into_iter().filter_map(|name| Some((name, self.get(name)?))) {
            let mut claims = claims(backends);
            claims.retain(|claim| {
                frontends.contains(&claim.frontend) && self.claimants(claim.frontend).next() == Some(name)
            });
            claims.sort_by_key(|claim| (claim.frontend, claim.role));
            claims.dedup_by_key(|claim| claim.frontend);
            holders.extend(claims.into_iter().map(|claim| (name, claim)));
        }
        holders
    }

    fn frame(&self) -> Table {
        let mut table = Table::new(TABLE);
        rules::add_frame(&mut table, &self.host);
        table
    }

    fn render(&self, mut table: Table, parts: &Parts) -> Table {
        for (name, claim) in self.holders(&parts.frontends) {
            rules::add_frontend(&mut table, claim.frontend, claim.role, name, &claim.route());
        }
        for part in &parts.shared {
            let (set, address, times): (fn(Family) -> _, _, _) = match *part {
                Shared::Draw(group, callers, _) => {
                    self.add_draw(&mut table, group, callers);
                    continue;
                }
                _ if !self.users.contains_key(part) => continue,
                Shared::ClusterIp(address) => (sets::cluster_ips, address, 1),
                Shared::Pod(address) => (sets::pods, address, 1),
                Shared::Hairpin(address) => (sets::hairpins, address, 2),
            };
            table.add_element(&set(Family::of(address)), &vec![Value::Address(address); times], Data::None);
        }
        table
    }

    fn add_draw(&self, table: &mut Table, group: Group, callers: Callers) {
        let in_use = self.users.range(Shared::Draw(group, callers, 0)..=Shared::Draw(group, callers, u32::MAX));
        let count = |(part, _): (&Shared, _)| if let Shared::Draw(.., count) = part { Some(*count) } else { None };
        rules::add_draw(table, group, callers, &in_use.filter_map(count).collect::<Vec<_>>());
    }

    fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.claims.iter().map(|(frontend, ..)| *frontend)
    }
}

impl Model for ServiceState {
    const TABLE: &str = TABLE;
    const YIELDS_TO_KUBE_PROXY: bool = true;

    fn needs_tables(&self) -> bool {
        !self.services.is_empty()
    }

    fn tables(&self) -> Vec<Table> {
        let mut shared: BTreeSet<_> = self.users.keys().copied().collect();
        shared.extend(
            Group::all().flat_map(|group| [Callers::Any, Callers::External].map(|it| Shared::Draw(group, it, 0))),
        );
        vec![self.render(self.frame(), &Parts { frontends: self.frontends().collect(), shared })]
    }

    fn follow_up(&mut self, is_replacement: bool) -> FollowUp {
        let mut udp = std::mem::take(&mut self.changed_udp);
        if is_replacement {
            udp.extend(self.frontends().filter(|frontend| frontend.protocol == Protocol::Udp));
        }
        let mut serving: Serving = udp.iter().map(|frontend| (*frontend, Vec::new())).collect();
        serving.extend(self.holders(&udp).iter().map(|(_, claim)| (claim.frontend, claim.serving())));
        let has_cni_pods = self.has_had_cni_pods || self.host.has_foreign_pods;
        let has_new_bridges = std::mem::take(&mut self.has_new_bridges) && self.needs_tables() || is_replacement;
        let are_routes_wanted = self.needs_tables();
        let are_routes_due = std::mem::take(&mut self.has_first_pod) || is_replacement || !are_routes_wanted;
        let routed = (self.host.routes_service_ranges && are_routes_due).then(|| self.host.service_ranges.clone());
        Box::new(move |took: Option<Duration>| {
            let Some(took) = took else { return series::SYNC_FAILURES.count(&[]) };
            series::SYNC_DURATION.observe(&[], took);
            series::LAST_SYNC.set(&[], SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
            if has_new_bridges && let Err(cause) = bridge_filter::enable(has_cni_pods) {
                warn!("a pod may get no answer from a Service whose endpoint is on the same bridge: {cause}");
            }
            if let Some(ranges) = routed
                && let Err(cause) = tokio::runtime::Handle::current().block_on(routes::set(&ranges, are_routes_wanted))
            {
                warn!("the host reaches Services only while it has a default route: {cause}");
            }
            flows::forget_stale(&serving);
        })
    }
}
