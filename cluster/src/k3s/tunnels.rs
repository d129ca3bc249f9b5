//! Follows the list of servers, and keeps a tunnel to each: any of them may be the one that is asked for a log.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use futures::StreamExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::Files;
use crate::api::{self, Address, Backoff, Client, Event, Route, Servers};
use crate::tunnel::remotedialer::Session;
use crate::tunnel::{Destinations, Outage};

/// A server that starts leaves the list and comes back a few times.
const SETTLE: Duration = Duration::from_secs(3);

pub struct ServerList {
    files: Files,
    /// It may be a name, a balancer or a forwarded port, and so the only way to servers whose own addresses are private.
    pub joined_at: Address,
    listed: watch::Sender<BTreeSet<Address>>,
    servers: Servers,
    /// The servers whose tunnels are up.
    up: watch::Sender<BTreeSet<Address>>,
    pub tunnel_ended: Notify,
}

impl ServerList {
    pub fn new(files: Files, joined_at: Address) -> Arc<Self> {
        let listed = files.servers();
        Arc::new(Self {
            servers: Servers::new([&joined_at].into_iter().chain(&listed).cloned()),
            listed: watch::Sender::new(listed),
            files,
            joined_at,
            up: watch::Sender::default(),
            tunnel_ended: Notify::new(),
        })
    }

    pub fn servers(&self) -> Servers {
        self.servers.clone()
    }

    pub async fn update(&self, listed: BTreeSet<Address>) {
        if listed.is_empty() || *self.listed.borrow() == listed {
            return;
        }
        self.servers.replace([&self.joined_at].into_iter().chain(&listed).cloned().collect());
        self.listed.send_replace(listed.clone());
        let files = self.files.clone();
        if let Ok(Err(cause)) = task::spawn_blocking(move || files.save_servers(&listed)).await {
            warn!("{cause:#}");
        }
    }

    /// The servers are the endpoints of the Service `kubernetes`.
    pub async fn follow(self: Arc<Self>, client: Client) {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("discovery.k8s.io", "v1", "EndpointSlice"));
        let slices = kube::Api::<DynamicObject>::namespaced_with(client, "default", &kind);
        let mut events = api::watch(slices, "metadata.name=kubernetes");
        while let Some(event) = events.next().await {
            if let Event::Apply(slice) | Event::InitApply(slice) = event {
                self.update(ready_endpoints(&slice.data)).await;
            }
        }
    }

    pub async fn keep_tunnels(self: Arc<Self>, route: Route, destinations: Destinations) {
        let mut listed = self.listed.subscribe();
        let mut tunnels = BTreeMap::new();
        loop {
            let mut wanted = listed.borrow_and_update().clone();
            wanted.insert(self.joined_at.clone());
            tunnels.retain(|server, _| wanted.contains(server));
            self.up.send_modify(|up| up.retain(|server| wanted.contains(server)));
            for server in wanted {
                let keep = self.clone().keep_tunnel(server.clone(), route.clone(), destinations.clone());
                tunnels.entry(server).or_insert_with(|| AbortOnDropHandle::new(task::spawn(keep)));
            }
            let _ = listed.changed().await;
            tokio::time::sleep(SETTLE).await;
        }
    }

    /// An address that is not a server's own is used only while no other works.
    async fn needed(&self, server: &Address) {
        let mut listed = self.listed.subscribe();
        let mut up = self.up.subscribe();
        let none_works = async {
            while up.wait_for(BTreeSet::is_empty).await.is_ok() {
                tokio::time::sleep(SETTLE).await;
                if up.borrow().is_empty() {
                    return;
                }
            }
        };
        tokio::select! {
            _ = listed.wait_for(|listed| listed.contains(server)) => {}
            () = none_works => {}
        }
    }

    async fn keep_tunnel(self: Arc<Self>, server: Address, route: Route, destinations: Destinations) {
        let mut backoff = Backoff::default();
        let mut outage = Outage::default();
        loop {
            self.needed(&server).await;
            let cause = match Session::open(&route, &server, "/v1-k3s/connect").await {
                Ok(session) => {
                    info!("the tunnel to {server} is up");
                    outage.end();
                    self.up.send_modify(|up| _ = up.insert(server.clone()));
                    let cause = session.serve(destinations.clone()).await;
                    self.up.send_modify(|up| _ = up.remove(&server));
                    self.tunnel_ended.notify_one();
                    cause
                }
                Err(cause) => cause,
            };
            outage.note(&server, &cause);
            backoff.wait().await;
        }
    }
}

fn ready_endpoints(slice: &Value) -> BTreeSet<Address> {
    let port = slice["ports"][0]["port"].as_u64().and_then(|port| port.try_into().ok()).unwrap_or(443);
    let ready = slice["endpoints"].as_array().into_iter().flatten().filter(|one| one["conditions"]["ready"] != false);
    let ips = ready.flat_map(|one| one["addresses"].as_array()).flatten();
    let ips = ips.filter_map(|ip| ip.as_str()?.parse::<IpAddr>().ok());
    ips.filter_map(|ip| SocketAddr::new(ip, port).to_string().parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_ready_endpoints_are_servers() {
        let slice = json!({"ports": [{"port": 6443}], "endpoints": [
            {"addresses": ["10.0.0.1"], "conditions": {"ready": true}},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": false}},
            {"addresses": ["fd00::3"]},
        ]});
        assert_eq!(json!(ready_endpoints(&slice)), json!(["10.0.0.1:6443", "[fd00::3]:6443"]));
    }
}
