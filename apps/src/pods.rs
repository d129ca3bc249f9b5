//! Makes the pod of a replica, with the names, labels and defaults that it would have in a cluster.

use coracle_kubelet::sources::MANIFEST;
use coracle_kubelet::sources::manifest::{Rules, read_pod};
use coracle_kubelet::spec::{APPS, PodExt, SOURCE};
use k8s_openapi::api::core::v1::{EnvVar, LocalObjectReference, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use serde_json::Value;

use crate::control::Replica;
use crate::json::{self, items, text};
use crate::key::{Key, Kind};
use crate::store::{Record, Store};

/// On a workload's pod: its kind and name. Unlike an owner reference, the runtime keeps it while no daemon runs.
pub const WORKLOAD: &str = "coracle.io/workload";
const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

pub fn workload_of(pod: &Pod) -> Option<Key> {
    let (kind, name) = pod.annotation(WORKLOAD).filter(|_| pod.annotation(SOURCE) == Some(APPS))?.split_once('/')?;
    Some(Key::new(Kind::named(kind)?, pod.namespace(), name))
}

pub fn claims_of(pod: &Pod) -> impl Iterator<Item = Key> {
    let claims = pod.spec().volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref());
    claims.map(|claim| Key::new(Kind::PersistentVolumeClaim, pod.namespace(), &claim.claim_name))
}

/// The name and UID of the ReplicaSet that a Deployment's revision would be.
pub fn replica_set(record: &Record, hash: &str) -> (String, String) {
    (format!("{}-{hash}", record.key.name), json::uid(json::hash(&format!("{}/{hash}", record.uid))))
}

pub fn reference(kind: Kind, (name, uid): (String, String)) -> OwnerReference {
    let api_version = kind.api_version().to_owned();
    OwnerReference { api_version, kind: kind.name().into(), name, uid, controller: Some(true), ..<_>::default() }
}

pub fn build(record: &Record, replica: &Replica, store: &Store, node: &str) -> Option<Pod> {
    let key = &record.key;
    let template = record.template(&replica.hash)?;
    let mut written = template.pod.value();
    if key.kind == Kind::Pod {
        written["metadata"] = record.manifest.value()["metadata"].take();
    }
    let mut pod = read_pod(written, &mut Rules::default())?;
    let mut labels = pod.metadata.labels.take().unwrap_or_default();
    let mut annotations = pod.metadata.annotations.take().unwrap_or_default();
    // These are the node's own word on a pod.
    annotations
        .retain(|name, _| !name.starts_with("kubernetes.io/config.") && !name.starts_with("coracle.io/manifest"));
    annotations.insert(SOURCE.into(), APPS.into());
    annotations.insert(WORKLOAD.into(), format!("{}/{}", key.kind.name(), key.name));
    annotations.extend(record.origin.file().map(|file| (MANIFEST.to_owned(), file.to_owned())));
    let spec = pod.spec.get_or_insert_default();
    spec.node_name = Some(node.to_owned());
    let mut label = |name: &str, value: &str| drop(labels.insert(name.to_owned(), value.to_owned()));
    let mut owner = Some(reference(key.kind, (key.name.clone(), record.uid.clone())));
    match (key.kind, replica.ordinal) {
        (Kind::Pod, _) => owner = None,
        (Kind::Deployment, _) => {
            label("pod-template-hash", &replica.hash);
            owner = Some(reference(Kind::ReplicaSet, replica_set(record, &replica.hash)));
        }
        (Kind::DaemonSet, _) => label("controller-revision-hash", &replica.hash),
        (Kind::StatefulSet, Some(ordinal)) => {
            label("controller-revision-hash", &format!("{}-{}", key.name, replica.hash));
            label("statefulset.kubernetes.io/pod-name", &replica.name);
            label("apps.kubernetes.io/pod-index", &ordinal.to_string());
            spec.hostname = Some(replica.name.clone());
            let own = spec.volumes.iter_mut().flatten().filter(|volume| template.own_claims.contains(&volume.name));
            own.filter_map(|it| it.persistent_volume_claim.as_mut())
                .for_each(|it| it.claim_name += &format!("-{ordinal}"));
        }
        (Kind::Job, index) => {
            for prefix in ["", "batch.kubernetes.io/"] {
                label(&format!("{prefix}job-name"), &key.name);
                label(&format!("{prefix}controller-uid"), &record.uid);
            }
            if let Some(index) = index.map(|index| index.to_string()) {
                label(COMPLETION_INDEX, &index);
                spec.hostname = Some(format!("{}-{index}", key.name));
                tell_index(spec, &index);
                annotations.insert(COMPLETION_INDEX.into(), index);
            }
        }
        _ => {}
    }
    admit(spec, &key.namespace, store);
    pod.metadata = ObjectMeta {
        name: Some(replica.name.clone()),
        namespace: Some(key.namespace.clone()),
        uid: Some(replica.uid.to_string()),
        labels: Some(labels),
        annotations: Some(annotations),
        creation_timestamp: jiff::Timestamp::from_second(replica.created.as_second()).ok().map(Time),
        owner_references: owner.map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    let ended = replica.final_status.as_ref().map(|status| format!(r#"{{"status":{}}}"#, status.text()));
    pod.status = ended.and_then(|text| serde_json::from_str::<Pod>(&text).ok()?.status);
    Some(pod)
}

fn tell_index(spec: &mut PodSpec, index: &str) {
    let variable = EnvVar { name: "JOB_COMPLETION_INDEX".into(), value: Some(index.to_owned()), value_from: None };
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        let variables = container.env.get_or_insert_default();
        if variables.iter().all(|other| other.name != variable.name) {
            variables.push(variable.clone());
        }
    }
}

/// What the API server's admission adds: the account's pull secrets, and the priority of the pod's class.
fn admit(spec: &mut PodSpec, namespace: &str, store: &Store) {
    let manifest =
        |kind, name: &str| store.get(&Key::new(kind, namespace, name)).map_or(Value::Null, |it| it.manifest.value());
    let account = spec.service_account_name.take().filter(|name| !name.is_empty()).unwrap_or("default".into());
    if spec.image_pull_secrets.iter().flatten().next().is_none() {
        let account = manifest(Kind::ServiceAccount, &account);
        let secrets = items(&account["imagePullSecrets"]).iter();
        let secrets: Vec<_> = secrets.map(|it| LocalObjectReference { name: text(&it["name"]).into() }).collect();
        spec.image_pull_secrets = Some(secrets).filter(|secrets| !secrets.is_empty());
    }
    spec.service_account_name = Some(account);
    spec.priority = spec.priority.or(match spec.priority_class_name.as_deref() {
        Some("system-node-critical") => Some(2_000_001_000),
        Some("system-cluster-critical") => Some(2_000_000_000),
        Some(class) => manifest(Kind::PriorityClass, class)["value"].as_i64().and_then(|value| value.try_into().ok()),
        None => None,
    });
}
