//! Where a pod's files are. Log shippers and storage drivers rely on these paths.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::Pod;

use crate::config::Config;
use crate::spec::PodExt;

pub const LOG_LINKS: &str = "/var/log/containers";

pub fn all_pods(config: &Config) -> PathBuf {
    config.root_dir.join("pods")
}

pub fn pod(config: &Config, uid: &str) -> PathBuf {
    all_pods(config).join(uid)
}

pub fn logs(config: &Config, pod: &Pod) -> PathBuf {
    config.pod_logs_dir.join(format!("{}_{}_{}", pod.namespace(), pod.name(), pod.uid()))
}

pub fn log_link(pod: &Pod, container: &str, id: &str) -> PathBuf {
    let name = format!("{}_{}_{container}-{id}", pod.name(), pod.namespace());
    Path::new(LOG_LINKS).join(format!("{}.log", &name[..name.floor_char_boundary(251)]))
}

pub fn termination_message(config: &Config, uid: &str, container: &str, attempt: u32) -> PathBuf {
    pod(config, uid).join("containers").join(container).join(attempt.to_string())
}

/// The last status of a static pod that ran to its end.
pub fn final_status(config: &Config, uid: &str) -> PathBuf {
    pod(config, uid).join("final-status.json")
}
