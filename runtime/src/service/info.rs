//! Summaries for the list calls, and the verbose parts of the status calls.

use std::collections::BTreeMap;

use coracle_net::Network;
use coracle_proto::cri::{self, RuntimeCondition, RuntimeHandler, RuntimeHandlerFeatures};
use serde_json::{Value, json};

use crate::engine::{BUILT_IN, Container, Sandbox, Settings};
use crate::folders::Folders;
use crate::launch::Launch;
use crate::worker;

/// crictl shows each value as JSON.
fn entry(key: &str, value: Value) -> BTreeMap<String, String> {
    [(key.into(), value.to_string())].into()
}

pub fn sandbox_summary(sandbox: &Sandbox) -> cri::PodSandbox {
    let status = &sandbox.record().status;
    cri::PodSandbox {
        id: status.id.clone(),
        metadata: status.metadata.clone(),
        state: status.state,
        created_at: status.created_at,
        labels: status.labels.clone(),
        annotations: status.annotations.clone(),
        runtime_handler: status.runtime_handler.clone(),
    }
}

pub fn container_summary(container: &Container) -> cri::Container {
    let status = &container.record().status;
    cri::Container {
        id: status.id.clone(),
        pod_sandbox_id: container.sandbox_id.to_string(),
        metadata: status.metadata.clone(),
        // Image collection matches containers to images by these.
        image: status.image.clone().map(|image| cri::ImageSpec { image: status.image_id.clone(), ..image }),
        image_ref: status.image_id.clone(),
        image_id: status.image_id.clone(),
        state: status.state,
        created_at: status.created_at,
        labels: status.labels.clone(),
        annotations: status.annotations.clone(),
    }
}

pub fn of_sandbox(sandbox: &Sandbox) -> BTreeMap<String, String> {
    let record = sandbox.record().clone();
    let info = json!({
        "pid": sandbox.init_pid().unwrap_or(0),
        "hostname": record.hostname,
        "cgroupParent": record.cgroup_parent,
        "netNamespacePath": sandbox.network_namespace(),
    });
    entry("info", info)
}

/// Blocks.
pub fn of_container(folders: &Folders, container: &Container) -> BTreeMap<String, String> {
    let launch = Launch::load(&folders.run_of(&container.id)).ok();
    let spec =
        launch.and_then(|launch| worker::oci::config(&launch, &launch.data.join("upper"), Vec::new(), None).ok());
    let pid = container.running().map_or(0, |process| process.started.pid);
    let cgroup = container.record().leaf.path.clone();
    entry("info", json!({"sandboxID": container.sandbox_id, "pid": pid, "cgroup": cgroup, "runtimeSpec": spec}))
}

pub async fn of_runtime(
    settings: &Settings,
    folders: &Folders,
    network: &Network,
    verbose: bool,
) -> cri::StatusResponse {
    let condition = |kind: &str, fault: Option<(&str, String)>| {
        let (reason, message) = fault.clone().unwrap_or_default();
        RuntimeCondition { r#type: kind.into(), status: fault.is_none(), reason: reason.into(), message }
    };
    let network = network.ready().await.err().map(|cause| ("NetworkPluginNotReady", cause.to_string()));
    let built_in = BUILT_IN.into_iter().filter(|name| !settings.handlers.contains_key(*name)).map(|name| (name, true));
    let handlers = built_in.chain(settings.handlers.keys().map(|name| (name.as_str(), false)));
    let handlers = handlers.map(|(name, user_namespaces)| RuntimeHandler {
        name: name.into(),
        features: Some(RuntimeHandlerFeatures { recursive_read_only_mounts: true, user_namespaces }),
    });
    let config = || {
        let driver = format!("{:?}", settings.driver()).to_lowercase();

        entry(
            "config",
            json!({"rootDir": folders.data, "stateDir": folders.run, "cgroupDriver": driver, "runtimeHandlers": settings.handlers}),
        )
    };
    cri::StatusResponse {
        status: Some(cri::RuntimeStatus {
            conditions: vec![condition("RuntimeReady", None), condition("NetworkReady", network)],
        }),
        info: if verbose { config() } else { BTreeMap::new() },
        runtime_handlers: handlers.collect(),
        features: Some(cri::RuntimeFeatures { supplemental_groups_policy: true }),
    }
}
