//! Shows a record as a cluster would show the object: with its metadata, its allocations and its status.

use std::net::IpAddr;

use coracle_kubelet::sources::MANIFEST;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::control::Rollout;
use crate::control::job::JobRun;
use crate::control::rollout::Summary;
use crate::json::place;
use crate::key::Kind;
use crate::pods;
use crate::spec::{Service, ServiceType, Spec};
use crate::store::{Allocation, Grant, Origin, Record, State, Store};

/// On a claim: the folder that holds its data.
const FOLDER: &str = "coracle.io/folder";

/// What only the running node knows.
pub struct Live<'a> {
    pub store: &'a Store,
    pub summary: Summary,
    /// How many pods of the template with this hash are ready.
    pub ready: &'a dyn Fn(&str) -> usize,
    pub node_ips: &'a [IpAddr],
}

fn time(at: Timestamp) -> Value {
    json!(Timestamp::from_second(at.as_second()).unwrap_or(at))
}

fn condition(kind: &str, holds: bool, reason: &str, message: &str) -> Value {
    json!({"type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": message})
}

pub fn object(record: &Record, live: &Live) -> Value {
    let mut object = record.manifest.value();
    let metadata = &mut object["metadata"];
    metadata["uid"] = record.uid.as_str().into();
    metadata["creationTimestamp"] = time(record.created);
    metadata["generation"] = record.generation.into();
    record.origin.file().into_iter().for_each(|file| metadata["annotations"][MANIFEST] = file.into());
    if let Origin::Owned { by } = &record.origin
        && let Some(owner) = live.store.get(by).filter(|_| by.kind == Kind::CronJob)
    {
        metadata["ownerReferences"] = json!([pods::reference(by.kind, (by.name.clone(), owner.uid.clone()))]);
    }
    match (&record.state, &*record.spec) {
        (State::Rollout(rollout), _) => workload(&mut object, record, rollout, live.summary),
        (State::Job(run), Spec::Job(job)) => {
            object["spec"]["completions"] = json!(job.completions);
            object["status"] = job_status(run, (live.ready)(&job.template.hash));
        }
        (State::Cron(run), _) => {
            let is_active = |job: &&Record| matches!(&job.state, State::Job(run) if run.end.is_none());
            let jobs = live.store.of_kind(Kind::Job).filter(|job| job.is_owned_by(&record.key)).filter(is_active);
            let active: Vec<_> = jobs.map(|job| json!({"kind": "Job", "name": job.key.name})).collect();
            object["status"] = json!({
                "active": active,
                "lastScheduleTime": run.last_schedule,
                "lastSuccessfulTime": run.last_success.map(time),
            });
        }
        (State::Service(allocation), Spec::Service(spec)) => service(&mut object, spec, allocation, live.node_ips),
        (State::Claim(_), _) => claim(&mut object, record, live.store),
        (State::Released, _) => object["status"] = json!({"phase": "Released"}),
        (_, Spec::Volume(_)) => {
            let claim =
                live.store.of_kind(Kind::PersistentVolumeClaim).find(|it| it.volume() == Some(&record.key.name));
            object["status"] = json!({"phase": if claim.is_some() { "Bound" } else { "Available" }});
            if let Some(claim) = claim {
                object["spec"]["claimRef"] = json!({"namespace": claim.key.namespace, "name": claim.key.name});
            }
        }
        _ if record.key.kind == Kind::Secret => secret(&mut object),
        _ if record.key.kind == Kind::Namespace => object["status"] = json!({"phase": "Active"}),
        _ => {}
    }
    for part in ["spec", "status"] {
        object.get_mut(part).and_then(Value::as_object_mut).into_iter().for_each(|it| it.retain(|_, it| !it.is_null()));
    }
    object
}

fn workload(object: &mut Value, record: &Record, rollout: &Rollout, summary: Summary) {
    let Summary { wanted, updated, ready, available, .. } = summary;
    let newest = rollout.revisions.last();
    if let Some(newest) = newest {
        let mut template = newest.template.pod.value();
        if let Some(volumes) = template["spec"].get_mut("volumes").and_then(Value::as_array_mut) {
            volumes.retain(|volume| newest.template.own_claims.iter().all(|own| volume["name"] != *own));
        }
        object["spec"]["template"] = template;
        object["metadata"]["annotations"]["deployment.kubernetes.io/revision"] = newest.number.to_string().into();
    }
    let pods = rollout.pods.len();
    object["status"] = if record.key.kind == Kind::DaemonSet {
        json!({"desiredNumberScheduled": wanted, "currentNumberScheduled": pods, "updatedNumberScheduled": updated,
            "numberReady": ready, "numberAvailable": available})
    } else {
        object["spec"]["replicas"] = rollout.replicas.into();
        json!({"replicas": pods, "updatedReplicas": updated, "readyReplicas": ready, "availableReplicas": available})
    };
    let progressing = match &rollout.report {
        Some(report) if rollout.is_undone => condition("Progressing", false, "RolledBack", report),
        Some(report) => condition("Progressing", false, "ProgressDeadlineExceeded", report),
        None if summary.is_complete => condition("Progressing", true, "NewReplicaSetAvailable", ""),
        None => condition("Progressing", true, "ReplicaSetUpdated", ""),
    };
    let is_available = available >= wanted;
    let reason = if is_available { "MinimumReplicasAvailable" } else { "MinimumReplicasUnavailable" };
    object["status"]["observedGeneration"] = record.generation.into();
    object["status"]["conditions"] = json!([condition("Available", is_available, reason, ""), progressing]);
}

/// A Deployment's revisions, as the ReplicaSets that they would be.
pub fn replica_sets(record: &Record, live: &Live) -> Vec<Value> {
    let State::Rollout(rollout) = &record.state else { return Vec::new() };
    let owner = pods::reference(Kind::Deployment, (record.key.name.clone(), record.uid.clone()));
    let mut sets = Vec::new();
    for revision in &rollout.revisions {
        let hash = &revision.template.hash;
        let (name, uid) = pods::replica_set(record, hash);
        let mut template = revision.template.pod.value();
        *place(&mut template, &["metadata", "labels", "pod-template-hash"]) = hash.as_str().into();
        let count = rollout.count(revision);
        let metadata = json!({"name": name, "namespace": record.key.namespace, "uid": uid, "ownerReferences": [owner],
            "labels": template["metadata"]["labels"], "creationTimestamp": time(revision.created),
            "annotations": {"deployment.kubernetes.io/revision": revision.number.to_string()}});
        let selector = json!({"matchLabels": template["metadata"]["labels"]});
        sets.push(json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata,
            "spec": {"replicas": count, "selector": selector, "template": template},
            "status": {"replicas": count, "readyReplicas": (live.ready)(hash)}}));
    }
    sets
}

fn job_status(run: &JobRun, ready: usize) -> Value {
    let mut status = json!({"active": run.active().count(), "ready": ready, "succeeded": run.succeeded,
        "failed": run.failed, "startTime": run.started.map(time)});
    if let Some(end) = &run.end {
        let mut outcome = match &end.failure {
            Some((reason, message)) => condition("Failed", true, reason, message),
            None => condition("Complete", true, "CompletionsReached", "Reached expected number of succeeded pods"),
        };
        outcome["lastTransitionTime"] = time(end.at);
        status["conditions"] = json!([outcome]);
        status["completionTime"] = json!(end.failure.is_none().then(|| time(end.at)));
    }
    status
}

/// The `spec` of a Service, with what it has been given.
pub fn service_spec(spec: &mut Value, service: &Service, allocation: &Allocation) {
    if matches!(spec["type"].as_str(), None | Some("")) {
        spec["type"] = "ClusterIP".into();
    }
    if let Some(first) = allocation.cluster_ips.first() {
        spec["clusterIP"] = json!(first);
        spec["clusterIPs"] = json!(allocation.cluster_ips);
    }
    for (index, port) in service.ports.iter().enumerate() {
        let Some(shown) = spec["ports"].get_mut(index) else { continue };
        shown["protocol"] = port.protocol.as_str().into();
        shown["targetPort"] = port.target_port.clone();
        allocation.node_ports.get(&port.id()).into_iter().for_each(|number| shown["nodePort"] = (*number).into());
    }
}

/// Where the Service is reached from outside, if it is.
pub fn open_ports(service: &Service, allocation: &Allocation) -> String {
    let outside = service.ports.iter().filter_map(|port| match service.kind {
        ServiceType::LoadBalancer => Some(port.id()),
        _ => allocation.node_ports.get(&port.id()).map(|number| format!("{number}/{}", port.protocol)),
    });
    let outside = outside.collect::<Vec<_>>().join(", ");
    if outside.is_empty() { outside } else { format!("the box serves it on {outside}") }
}

/// Why ports of a LoadBalancer are not open.
pub fn closed_ports(service: &Service, allocation: &Allocation) -> Option<String> {
    let ports = service.ports.iter().filter(|_| service.kind == ServiceType::LoadBalancer).map(|port| port.id());
    let reasons = ports.filter_map(|id| match allocation.balancer_ports.get(&id) {
        Some(Grant::Open) => None,
        Some(Grant::Denied) => {
            Some(format!("port {id} stays closed, since the host listened on it; apply it again once that is free"))
        }
        Some(Grant::Yielded) => Some(format!("port {id} is closed while the host uses it")),
        None => Some(format!("port {id} is closed while another Service has it")),
    });
    Some(reasons.collect::<Vec<_>>().join("; ")).filter(|all| !all.is_empty())
}

fn service(object: &mut Value, service: &Service, allocation: &Allocation, node_ips: &[IpAddr]) {
    service_spec(&mut object["spec"], service, allocation);
    object["status"] = json!({"loadBalancer": {}});
    if allocation.balancer_ports.values().any(|grant| *grant == Grant::Open) {
        object["status"]["loadBalancer"]["ingress"] = node_ips.iter().map(|ip| json!({"ip": ip})).collect();
    }
    if let Some(why) = closed_ports(service, allocation) {
        object["status"]["conditions"] = json!([condition("LoadBalancerPortsOpen", false, "PortTaken", &why)]);
    }
}

/// The name of the volume that stands for a claim's folder.
pub fn volume_name(claim: &Record) -> String {
    format!("pvc-{}", claim.uid)
}

fn claim(object: &mut Value, record: &Record, store: &Store) {
    let volume = record.volume().map(|name| store.get(&crate::key::Key::new(Kind::PersistentVolume, "", name)));
    let mut capacity = object["spec"]["resources"]["requests"].clone();
    let phase = match (record.folder(), volume) {
        (Some(folder), _) => {
            object["metadata"]["annotations"][FOLDER] = folder.to_string_lossy().into();
            object["spec"]["volumeName"] = volume_name(record).into();
            if folder.is_dir() { "Bound" } else { "Lost" }
        }
        (_, Some(Some(volume))) => {
            object["spec"]["volumeName"] = volume.key.name.as_str().into();
            capacity = volume.manifest.value()["spec"]["capacity"].take();
            "Bound"
        }
        (_, Some(None)) => "Lost",
        (None, None) => "Pending",
    };
    let phase = if record.binding().is_some_and(|binding| binding.is_deleted) { "Terminating" } else { phase };
    object["status"] = json!({"phase": phase, "capacity": capacity, "accessModes": object["spec"]["accessModes"]});
}

fn secret(object: &mut Value) {
    let texts = object.as_object_mut().and_then(|fields| fields.remove("stringData")).unwrap_or_default();
    for (name, text) in texts.as_object().into_iter().flatten() {
        *place(object, &["data", name]) = json!(k8s_openapi::ByteString(crate::json::text(text).into()));
    }
    if object["type"].is_null() {
        object["type"] = "Opaque".into();
    }
}
