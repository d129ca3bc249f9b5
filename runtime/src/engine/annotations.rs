//! The OCI annotations by which containerd says where a container belongs. Plugins and `checkpointctl` read them.

use std::collections::BTreeMap;

use super::{container, sandbox};
use crate::launch::annotation;

pub fn of_container(pod: &sandbox::Record, record: &container::Record) -> BTreeMap<String, String> {
    let names = pod.status.metadata.clone().unwrap_or_default();
    let all = [
        (annotation::CONTAINER_TYPE, "container".into()),
        (annotation::SANDBOX_ID, pod.status.id.clone()),
        ("io.kubernetes.cri.sandbox-name", names.name),
        ("io.kubernetes.cri.sandbox-namespace", names.namespace),
        ("io.kubernetes.cri.sandbox-uid", names.uid),
        ("io.kubernetes.cri.container-name", record.status.metadata.clone().unwrap_or_default().name),
        ("io.kubernetes.cri.image-name", record.status.image.clone().unwrap_or_default().image),
    ];
    all.into_iter().map(|(key, value)| (key.into(), value)).collect()
}
