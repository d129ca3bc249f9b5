//! Follows Services, EndpointSlices and ServiceCIDRs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use coracle_base::id::PodUid;
use coracle_base::task;
use coracle_net::Services;
use coracle_net::model::{Backends, Endpoint, Name, Service, Slice};
use futures::StreamExt;
use futures::stream::BoxStream;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::{info, warn};

use super::RIGHTS_ADVICE;
use super::health::Health;
use super::object::Object;
use super::offline::{FIRST_LIST_TIMEOUT, OfflineCopy, OfflineFolders};
pub use super::read_service::Viewpoint;
use super::read_service::{self, OwnedSlice};
use super::store::{self, Change, Items, Store, Watch};
use crate::api::{self, Client, Event};
use crate::series;

/// While an earlier process's rules hold, the offline copy waits this long, so that the local pods are probed first.
const TAKE_OVER_DELAY: Duration = Duration::from_secs(30);
const UPGRADE_CHECK: Duration = Duration::from_secs(600);

/// The pods that run on this node, as the node itself sees them.
pub type LocalPods = BTreeMap<PodUid, LocalPod>;

#[derive(PartialEq)]
pub struct LocalPod {
    pub addresses: Vec<IpAddr>,
    pub ready: bool,
}

pub struct Settings {
    pub viewpoint: watch::Receiver<Viewpoint>,
    /// Whether load balancers should stop sending to this node.
    pub is_leaving: watch::Receiver<bool>,
    pub node_port_ranges: Vec<IpNet>,
    /// Where the offline copy is kept, if one is wanted.
    pub offline: Option<OfflineFolders>,
    /// Read only while the node runs from that copy.
    pub local_pods: BoxStream<'static, LocalPods>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    services: Items<Service>,
    slices: Items<OwnedSlice>,
    ranges: Items<Vec<IpNet>>,
}

struct Follower {
    network: Services,
    health: Health,
    services: Store<Service>,
    slices: Store<OwnedSlice>,
    ranges: Store<Vec<IpNet>>,
    /// Each Service with each of its slices.
    ownership: BTreeSet<(Name, Name)>,
    copy: OfflineCopy,
    /// While the slices are those of the copy, whose local addresses were given before the last boot.
    local_pods: Option<LocalPods>,
}

fn watch_services(client: &Client) -> Watch {
    store::watch(client, "/api/v1/services", "spec.clusterIP!=None", "!service.kubernetes.io/service-proxy-name")
}

fn watch_slices(client: &Client) -> Watch {
    store::watch(client, "/apis/discovery.k8s.io/v1/endpointslices", "", "!service.kubernetes.io/headless")
}

/// Runs for good.
pub async fn follow(client: Client, network: Services, mut settings: Settings) {
    let mut follower = Follower {
        health: Health::start(network.status(), settings.is_leaving, settings.node_port_ranges),
        network,
        services: Store::new("Service"),
        slices: Store::new("EndpointSlice"),
        ranges: Store::new("ServiceCIDR"),
        ownership: BTreeSet::new(),
        copy: OfflineCopy::new(settings.offline.as_ref(), "network-services"),
        local_pods: None,
    };
    let mut viewpoint = settings.viewpoint.borrow_and_update().clone();
    let mut services = watch_services(&client);
    let mut slices = watch_slices(&client);
    let mut ranges = watch_ranges(client.clone());
    let delay = if follower.network.has_rules().await { TAKE_OVER_DELAY } else { FIRST_LIST_TIMEOUT };
    let mut late = std::pin::pin!(futures::stream::once(tokio::time::sleep(delay)));
    loop {
        tokio::select! {
            Some(told) = services.next() => match told {
                Ok(event) => follower.take_service(&event, &viewpoint),
                Err(_) => warn!("Services are not followed; {RIGHTS_ADVICE}"),
            },
            Some(told) = slices.next() => match told {
                Ok(event) => follower.take_slice(&event, &viewpoint),
                Err(_) => warn!("Services are not followed; {RIGHTS_ADVICE}"),
            },
            Some(told) = ranges.next() => if let Ok(event) = told {
                let changes = follower.ranges.take(&event, &|object| read_service::service_ranges(object).map(Some));
                follower.send_ranges(&changes);
            },
            Ok(()) = settings.viewpoint.changed() => {
                let before = std::mem::replace(&mut viewpoint, settings.viewpoint.borrow_and_update().clone());
                if before.addresses != viewpoint.addresses {
                    services = watch_services(&client);
                }
                if before.zone != viewpoint.zone {
                    slices = watch_slices(&client);
                }
            }
            Some(()) = late.next(), if !follower.is_listed() => {
                let local_pods = settings.local_pods.next().await.unwrap_or_default();
                Box::pin(follower.take_copy(local_pods)).await;
            }
            Some(pods) = settings.local_pods.next(), if follower.local_pods.is_some() => follower.set_local_pods(Some(pods)),
            () = follower.copy.due(), if follower.is_listed() => follower.save(),
        }
    }
}

/// A server before 1.33 has no ServiceCIDRs, and Services work without them. It is asked again only now and then.
fn watch_ranges(client: Client) -> Watch {
    let path = "/apis/networking.k8s.io/v1/servicecidrs";
    let once_served = async move {
        let first = format!("{path}?limit=1");
        let mut backoff = api::Backoff::default();
        while let Err(error) = api::get::<serde_json::Value>(&client, api::Purpose::Ordinary, &first).await {
            match api::status(&error) {
                Some(404) => tokio::time::sleep(UPGRADE_CHECK).await,
                None | Some(429 | 500..) => backoff.wait().await,
                Some(_) => break,
            }
        }
        store::watch(&client, path, "", "")
    };
    futures::stream::once(Box::pin(once_served)).flatten().boxed()
}

impl Follower {
    fn is_listed(&self) -> bool {
        self.services.is_listed && self.slices.is_listed
    }

    /// What comes of the copy itself, or of a list that is under way, is not written.
    fn note_change(&mut self) {
        if self.is_listed() {
            self.copy.note_change();
        }
    }

    fn take_service(&mut self, event: &Event<Object>, viewpoint: &Viewpoint) {
        for change in self.services.take(event, &|object| read_service::service(object, viewpoint)) {
            series::SERVICE_CHANGES.count(&[]);
            self.send(&change.name);
        }
        self.finish_list(event);
    }

    fn take_slice(&mut self, event: &Event<Object>, viewpoint: &Viewpoint) {
        let changes = self.slices.take(event, &|object| read_service::slice(object, viewpoint));
        if !changes.is_empty() {
            series::ENDPOINT_CHANGES.add(&[], changes.len() as u64);
            self.send_slices(changes);
            if let Event::Apply(object) = event {
                self.time_programming(object);
            }
        }
        self.finish_list(event);
    }

    fn finish_list(&mut self, event: &Event<Object>) {
        if matches!(event, Event::InitDone) && self.is_listed() {
            self.set_local_pods(None);
            self.note_change();
            self.network.synced();
        }
    }

    fn time_programming(&self, slice: &Object) {
        let changed_at =
            slice.metadata.annotations.changed_at.as_ref().and_then(|at| at.parse::<jiff::Timestamp>().ok());
        let Some(changed_at) = changed_at.filter(|_| self.is_listed()) else { return };
        let network = self.network.clone();
        task::spawn(async move {
            if network.applied().await.is_ok()
                && let Ok(took) = jiff::Timestamp::now().duration_since(changed_at).try_into()
            {
                series::PROGRAMMING_DURATION.observe(&[], took);
            }
        });
    }

    fn send_slices(&mut self, changes: Vec<Change<OwnedSlice>>) {
        let mut services = BTreeSet::new();
        for Change { name, before } in changes {
            if let Some(before) = before {
                self.ownership.remove(&(before.service.clone(), name.clone()));
                services.insert(before.service.clone());
            }
            if let Some(now) = self.slices.get(&name) {
                self.ownership.insert((now.service.clone(), name));
                services.insert(now.service.clone());
            }
        }
        services.iter().for_each(|service| self.send(service));
    }

    fn send_ranges(&mut self, changes: &[Change<Vec<IpNet>>]) {
        if !changes.is_empty() {
            self.network
                .set_service_ranges(self.ranges.items.values().flat_map(|ranges| ranges.iter().copied()).collect());
            self.note_change();
        }
    }

    fn send(&mut self, name: &Name) {
        let owned = self.ownership.range((name.clone(), Name::default())..).take_while(|(service, _)| service == name);
        let slices = owned.filter_map(|(_, slice)| self.slices.get(slice)).map(|owned| match &self.local_pods {
            Some(pods) => Arc::new(with_local_pods(&owned.slice, pods)),
            None => owned.slice.clone(),
        });
        let backends = self.services.get(name).map(|service| Backends { service, slices: slices.collect() });
        self.health.set(name, backends.as_ref());
        self.network.set(name.clone(), backends);
        self.note_change();
    }

    fn set_local_pods(&mut self, pods: Option<LocalPods>) {
        if self.local_pods != pods {
            self.local_pods = pods;
            let has_local_pod = |owned: &&Arc<OwnedSlice>| owned.slice.endpoints.iter().any(|it| it.pod.is_some());
            let services: BTreeSet<_> =
                self.slices.items.values().filter(has_local_pod).map(|it| it.service.clone()).collect();
            services.iter().for_each(|service| self.send(service));
        }
    }

    async fn take_copy(&mut self, local_pods: LocalPods) {
        if self.copy.is_outdated() && self.network.has_rules().await {
            return;
        }
        let Some(Saved { services, slices, ranges }) = self.copy.load().await else { return };
        info!("the API server has not listed the Services, so the offline copy counts until it does");
        self.local_pods = Some(local_pods);
        let changes = self.slices.fill_in(slices);
        self.send_slices(changes);
        self.services.fill_in(services).iter().for_each(|change| self.send(&change.name));
        let changes = self.ranges.fill_in(ranges);
        self.send_ranges(&changes);
        self.network.synced();
    }

    fn save(&mut self) {
        let services = self.services.items.clone();
        self.copy.save(Saved { services, slices: self.slices.items.clone(), ranges: self.ranges.items.clone() });
    }
}

/// Gives each local pod the address and the readiness that it has now, and leaves out one that has none.
pub(super) fn with_local_pods(slice: &Slice, pods: &LocalPods) -> Slice {
    let current = |endpoint: &Endpoint| {
        let Some(uid) = &endpoint.pod else { return Some(endpoint.clone()) };
        let pod = pods.get(uid)?;
        let address = *pod.addresses.iter().find(|address| address.is_ipv4() == endpoint.address.is_ipv4())?;
        // Ready while it does not serve: its Service publishes addresses that are not ready.
        let ready = endpoint.ready && !endpoint.serving || pod.ready && !endpoint.terminating;
        Some(Endpoint { address, ready, serving: pod.ready, ..endpoint.clone() })
    };
    Slice { ports: slice.ports.clone(), endpoints: slice.endpoints.iter().filter_map(current).collect() }
}
