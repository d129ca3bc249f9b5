//! Where a pod's files are. Log shippers and storage drivers rely on these paths.

use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::Pod;

use crate::config::Config;
use crate::spec::PodExt;

/// Unit tests get a folder that nobody can make, so that they leave the machine's own alone.
pub const LOG_LINKS: &str = if cfg!(test) { "/proc/none" } else { "/var/log/containers" };
/// The longest name of a file.
const NAME_LIMIT: usize = 255;
/// So much of a pod's name fits in a link's beside the longest namespace, container name and id.
const NAME_IN_LINK: usize = 58;

pub fn all_pods(config: &Config) -> PathBuf {
    config.root_dir.join("pods")
}

pub fn pod(config: &Config, uid: &str) -> PathBuf {
    all_pods(config).join(uid)
}

/// The pod's name is cut where the folder's would be too long. The UID tells such folders apart.
pub fn logs(config: &Config, pod: &Pod) -> PathBuf {
    let room = NAME_LIMIT.saturating_sub(pod.namespace().len() + pod.uid().len() + 2);
    let name = cut(pod.name(), room);
    config.pod_logs_dir.join(format!("{}_{name}_{}", pod.namespace(), pod.uid()))
}

/// The pod's name is cut where the link's would be too long, so that each container still has a link of its own.
pub fn log_link(pod: &Pod, container: &str, id: &str) -> PathBuf {
    let rest = format!("_{}_{container}-{id}.log", pod.namespace());
    Path::new(LOG_LINKS).join(format!("{}{rest}", cut(pod.name(), NAME_LIMIT.saturating_sub(rest.len()))))
}

fn cut(name: &str, length: usize) -> &str {
    &name[..name.floor_char_boundary(length)]
}

/// Removes the links whose log is gone, of one pod or of all. A link's name holds its container's id, which is no longer
/// known if the container went while the node was stopped.
pub fn remove_dead_log_links(config: &Config, of: Option<&Pod>) {
    let name = of.map(|pod| format!("{}_", pod.name())).unwrap_or_default();
    let prefix = &name.as_bytes()[..name.len().min(NAME_IN_LINK)];
    let folder = of.map_or_else(|| config.pod_logs_dir.clone(), |pod| logs(config, pod));
    let entries = std::fs::read_dir(LOG_LINKS).into_iter().flatten().flatten();
    for link in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix)).map(|it| it.path()) {
        if std::fs::read_link(&link).is_ok_and(|log| log.starts_with(&folder) && !log.exists()) {
            let _ = std::fs::remove_file(link);
        }
    }
}

pub fn termination_message(config: &Config, uid: &str, container: &str, attempt: u32) -> PathBuf {
    pod(config, uid).join("containers").join(container).join(attempt.to_string())
}

/// Holds the id of the container's run from before it starts until its postStart hook has succeeded.
pub fn pending_post_start(config: &Config, uid: &str, container: &str) -> PathBuf {
    pod(config, uid).join("containers").join(container).join("post-start-pending")
}

/// The last status of a static pod that ran to its end.
pub fn final_status(config: &Config, uid: &str) -> PathBuf {
    pod(config, uid).join("final-status.json")
}
