//! The environment variables that lead a pod to the cluster's Services.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use coracle_base::task;
use coracle_cluster::api;
use coracle_cluster::api::Event;
use futures::StreamExt;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::offline::OfflinePods;
use crate::spec::PodExt;

const FILE: &str = "services.json";
/// How long a container waits for the first list of Services.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);

/// By namespace and name.
type Services = BTreeMap<String, BTreeMap<String, Address>>;

#[derive(Clone)]
pub struct ServiceLinks {
    client: Option<api::Client>,
    offline: Option<OfflinePods>,
    /// None until they have been listed.
    services: watch::Sender<Option<Services>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Service {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Address,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Address {
    #[serde(rename = "clusterIP")]
    ip: String,
    ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Port {
    name: String,
    protocol: String,
    port: u16,
}

impl k8s_openapi::Resource for Service {
    const API_VERSION: &str = "v1";
    const GROUP: &str = "";
    const KIND: &str = "Service";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "services";
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for Service {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl ServiceLinks {
    pub fn start(client: Option<api::Client>, offline: Option<OfflinePods>) -> Self {
        let links = Self { client, offline, services: watch::Sender::new(None) };
        if let Some(client) = links.client.clone() {
            task::spawn(links.clone().follow_services(client));
        }
        links
    }

    async fn follow_services(self, client: api::Client) {
        let mut events = api::watch(kube::Api::<Service>::all(client), "spec.clusterIP!=None");
        let mut listed = Services::new();
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(service) => note(&mut listed, service, true),
                Event::InitDone => drop(self.services.send_replace(Some(std::mem::take(&mut listed)))),
                Event::Apply(service) => {
                    self.services.send_modify(|all| note(all.get_or_insert_default(), service, true))
                }
                Event::Delete(service) => {
                    self.services.send_modify(|all| note(all.get_or_insert_default(), service, false))
                }
            }
            let all = self.offline.as_ref().filter(|_| listed.is_empty()).and_then(|_| self.services.borrow().clone());
            if let Some((copy, all)) = self.offline.as_ref().zip(all) {
                copy.save_beside(FILE, all).await;
            }
        }
    }

    /// Notes a Service of a box with no cluster by its `spec`, or that it is gone.
    pub fn set_local(&self, namespace: &str, name: &str, spec: Option<&serde_json::Value>) {
        let spec = spec.and_then(|spec| serde_json::from_str::<Address>(&spec.to_string()).ok());
        let spec = spec.filter(|spec| spec.ip != "None").unwrap_or_default();
        let metadata = ObjectMeta { namespace: Some(namespace.into()), name: Some(name.into()), ..<_>::default() };
        self.services.send_modify(|all| note(all.get_or_insert_default(), Service { metadata, spec }, true));
    }

    /// The variables that lead a pod to the API server and, unless it declines, to the Services of its namespace.
    pub async fn variables(&self, pod: &Pod) -> anyhow::Result<BTreeMap<String, String>> {
        // A static pod may be the API server itself.
        if self.client.is_some() && !pod.is_static() {
            let mut services = self.services.subscribe();
            let listed = tokio::time::timeout(FIRST_LIST_TIMEOUT, services.wait_for(Option::is_some)).await.is_ok();
            if !listed {
                let kept = OptionFuture::from(self.offline.as_ref().map(|copy| copy.load_beside(FILE))).await.flatten();
                let kept = kept.context("services have not yet been read at least once, cannot construct envvars")?;
                self.services.send_modify(|all| *all = all.take().or(Some(kept)));
            }
        }
        let services = self.services.borrow();
        let of = |namespace: &str| services.as_ref().and_then(|all| all.get(namespace)).into_iter().flatten();
        let own = of(pod.namespace()).filter(|_| pod.spec().enable_service_links != Some(false));
        let chosen: BTreeMap<_, _> = of("default").filter(|(name, _)| *name == "kubernetes").chain(own).collect();
        Ok(chosen.into_iter().flat_map(|(name, address)| variables(name, address)).collect())
    }
}

fn note(services: &mut Services, Service { metadata, spec }: Service, exists: bool) {
    let namespace = metadata.namespace.unwrap_or_default();
    let name = metadata.name.unwrap_or_default();
    if exists && !spec.ip.is_empty() && !spec.ports.is_empty() {
        services.entry(namespace).or_default().insert(name, spec);
    } else if services.get_mut(&namespace).is_some_and(|own| own.remove(&name).is_some() && own.is_empty()) {
        services.remove(&namespace);
    }
}

fn variables(name: &str, Address { ip, ports }: &Address) -> Vec<(String, String)> {
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let prefix = shout(name);
    let host = if ip.contains(':') { format!("[{ip}]") } else { ip.clone() };
    let mut all = vec![(format!("{prefix}_SERVICE_HOST"), ip.clone())];
    for (at, Port { name, protocol, port }) in ports.iter().enumerate() {
        let scheme = protocol.to_lowercase();
        let link = format!("{prefix}_PORT_{port}_{protocol}");
        let url = format!("{scheme}://{host}:{port}");
        if at == 0 {
            all.extend([(format!("{prefix}_SERVICE_PORT"), port.to_string()), (format!("{prefix}_PORT"), url.clone())]);
        }
        if !name.is_empty() {
            all.push((format!("{prefix}_SERVICE_PORT_{}", shout(name)), port.to_string()));
        }
        all.extend(
            [("", url), ("_PROTO", scheme), ("_PORT", port.to_string()), ("_ADDR", ip.clone())]
                .map(|(end, value)| (format!("{link}{end}"), value)),
        );
    }
    all
}
