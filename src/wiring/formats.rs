//! Refuses to start on what a later release has stored, before anything is touched.

use std::path::Path;

use anyhow::Result;
use coracle_base::state_file::{check_version, check_versions};
use coracle_kubelet::config::{Config, Flags};

use super::STATE;

pub fn check(flags: &Flags) -> Result<()> {
    let state = Path::new(STATE);
    check_versions(state, 0)?;
    check_versions(coracle_cluster::join::FOLDER.as_ref(), 0)?;
    check_versions(&state.join("net"), 0)?;
    check_versions(&state.join("offline"), 1)?;
    check_versions(&super::apps::state_folder(), 1)?;
    check_versions(&state.join("offline-objects"), 0)?;
    check_versions(&state.join(super::kubelet::MANIFEST_PODS), 0)?;
    // Settings move neither the images nor the records of containers and networks.
    coracle_runtime::Options::default().check_format()?;
    let root_dir = flags.path("root-dir").unwrap_or_else(|| Config::default().root_dir);
    for pod in std::fs::read_dir(root_dir.join("pods")).into_iter().flatten().flatten() {
        // A container can write to other files of this folder, such as its /etc/hosts.
        for name in ["id-range.json", "final-status.json"] {
            check_version(&pod.path().join(name))?;
        }
        check_versions(&pod.path().join("plugins/coracle"), 1)?;
    }
    Ok(())
}
