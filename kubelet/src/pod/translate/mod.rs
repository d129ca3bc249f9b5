//! From a pod's spec to what CRI is asked for.

mod container;
mod dns;
mod env;
mod env_file;
mod hosts;
mod sandbox;
mod security;

use std::collections::BTreeMap;

use coracle_proto::cri::label;
use k8s_openapi::api::core::v1::Pod;

use crate::spec::PodExt;
pub use container::container;
pub use dns::wants_cluster_names;
pub use env::{Surroundings, environment};
pub use hosts::hosts_file;
pub use sandbox::{Placement, sandbox, sandbox_resources};
pub use security::{container_security, id_mapping};

// Annotations on a container, which tell of it when its pod's spec is gone.
pub const HASH: &str = "io.kubernetes.container.hash";
pub const ROUND: &str = "coracle.io/round";
pub const MESSAGE_PATH: &str = "io.kubernetes.container.terminationMessagePath";
pub const MESSAGE_POLICY: &str = "io.kubernetes.container.terminationMessagePolicy";
pub const PRE_STOP: &str = "io.kubernetes.container.preStopHandler";
pub const PORTS: &str = "io.kubernetes.container.ports";
pub const GRACE: &str = "io.kubernetes.pod.terminationGracePeriod";

fn pod_labels(pod: &Pod) -> BTreeMap<String, String> {
    let labels = [(label::POD_NAME, pod.name()), (label::POD_NAMESPACE, pod.namespace()), (label::POD_UID, pod.uid())];
    labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}
