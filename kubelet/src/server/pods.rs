//! `/pods` and `/runningpods`, and finding the pod that a request names.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_net::model::Name;
use coracle_proto::cri::{self, Cri, label};
use k8s_openapi::api::core::v1::{PodSpec, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::Serialize;
use serde_json::{Value, json};

use super::Server;
use super::reply::{self, Outcome, Refusal};
use super::route::Target;
use crate::pod_table::{Entry, Pods};
use crate::spec::PodExt;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct List<T> {
    kind: &'static str,
    api_version: &'static str,
    metadata: Value,
    items: Vec<T>,
}

fn pod_list<T: Serialize>(items: Vec<T>) -> Outcome {
    reply::json(&List { kind: "PodList", api_version: "v1", metadata: json!({}), items })
}

/// `with_removed` adds the pods that are being cleared away, each with a `deletionTimestamp`.
pub fn list(pods: &Pods, with_removed: bool) -> Outcome {
    #[derive(Serialize)]
    struct Item<'a> {
        metadata: &'a ObjectMeta,
        spec: &'a PodSpec,
        status: &'a PodStatus,
    }
    let mut entries = pods.list();
    for entry in entries.iter_mut().filter(|entry| entry.removed && with_removed) {
        let metadata = &mut std::sync::Arc::make_mut(&mut entry.pod).metadata;
        metadata.deletion_timestamp.get_or_insert(Time(jiff::Timestamp::now()));
    }
    let wanted = entries.iter().filter(|entry| with_removed || !entry.removed);
    pod_list(
        wanted
            .map(|entry| Item { metadata: &entry.pod.metadata, spec: entry.pod.spec(), status: &entry.status })
            .collect(),
    )
}

/// What the runtime runs, whether or not the kubelet wants it.
pub async fn running(cri: &Cri) -> Outcome {
    let mut pods = BTreeMap::new();
    for sandbox in ready_sandboxes(cri, BTreeMap::new()).await? {
        let cri::PodSandboxMetadata { name, namespace, uid, .. } = sandbox.metadata.unwrap_or_default();
        pods.insert(sandbox.id, (json!({"name": name, "namespace": namespace, "uid": uid}), Vec::new()));
    }
    for container in running_containers(cri, BTreeMap::new()).await? {
        if let Some((_, containers)) = pods.get_mut(&container.pod_sandbox_id) {
            let name = container.metadata.unwrap_or_default().name;
            let image = container.image.unwrap_or_default().image;
            containers.push(json!({"name": name, "image": image, "resources": {}}));
        }
    }
    let item = |(metadata, containers)| json!({"metadata": metadata, "spec": {"containers": containers}, "status": {}});
    pod_list(pods.into_values().map(item).collect())
}

pub fn history(server: &Server, entry: &Entry) -> Outcome {
    let timing = |(step, took): &(String, Duration)| json!({"step": step, "seconds": took.as_secs_f64()});
    let timings: Vec<_> = entry.history.timings.iter().map(timing).collect();
    let name = Name::new(entry.pod.namespace(), entry.pod.name());
    let policy = |(policy, types): (Name, _)| json!({"name": policy.name(), "policyTypes": types});
    let policies =
        server.network_policies.as_ref().map(|all| Vec::from_iter(all.selecting(&name).into_iter().map(policy)));
    reply::json(&json!({
        "obstacle": entry.history.blocked_by,
        "timings": timings,
        "events": server.events.recent(entry.pod.uid()),
        "networkPolicies": policies,
    }))
}

/// The API server knows a static pod by the UID of its mirror.
pub fn find(pods: &Pods, target: Target) -> Result<Entry, Refusal> {
    let has_uid =
        |entry: &Entry| target.uid.is_none_or(|uid| entry.pod.uid() == uid || entry.mirror_uid.as_deref() == Some(uid));
    let entry = pods.find(target.namespace, target.pod).filter(has_uid);
    entry.ok_or_else(|| Refusal::missing(format!("pod {:?} does not exist", target.pod)))
}

pub async fn container_id(cri: &Cri, entry: &Entry, name: &str) -> Result<String, Refusal> {
    let labels = [(label::POD_UID.into(), entry.pod.uid().into()), (label::CONTAINER_NAME.into(), name.into())];
    let newest = running_containers(cri, labels.into())
        .await?
        .into_iter()
        .max_by_key(|found| found.metadata.as_ref().map(|own| own.attempt));
    newest.map(|container| container.id).ok_or_else(|| Refusal::internal(format!("container not found ({name:?})")))
}

pub async fn sandbox_id(cri: &Cri, entry: &Entry) -> Result<String, Refusal> {
    let ready = ready_sandboxes(cri, [(label::POD_UID.into(), entry.pod.uid().into())].into()).await?;
    let newest = ready.into_iter().max_by_key(|found| found.metadata.as_ref().map(|own| own.attempt));
    newest
        .map(|sandbox| sandbox.id)
        .ok_or_else(|| Refusal::internal(format!("pod {} is not running", entry.pod.title())))
}

async fn running_containers(
    cri: &Cri,
    label_selector: BTreeMap<String, String>,
) -> Result<Vec<cri::Container>, Refusal> {
    let state = Some(cri::ContainerStateValue { state: cri::ContainerState::Running.into() });
    let filter = Some(cri::ContainerFilter { state, label_selector, ..Default::default() });
    Ok(cri.runtime.list_containers(cri::ListContainersRequest { filter }).await?.containers)
}

async fn ready_sandboxes(cri: &Cri, label_selector: BTreeMap<String, String>) -> Result<Vec<cri::PodSandbox>, Refusal> {
    let state = Some(cri::PodSandboxStateValue { state: cri::PodSandboxState::Ready.into() });
    let filter = Some(cri::PodSandboxFilter { state, label_selector, ..Default::default() });
    Ok(cri.runtime.list_pod_sandbox(cri::ListPodSandboxRequest { filter }).await?.items)
}
