//! Removes the node's files. Each goes by its name, and nothing is deleted through a mount or a link.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coracle_kubelet::config::Config;
use coracle_kubelet::pod::folders;
use coracle_kubelet::volumes::{self, remove_tree};

use super::Failures;
use crate::wiring::STATE;

/// In the state folder, which may be a disk that holds other things too. The flags go last: a second try needs them.
const STATE_ENTRIES: [&str; 14] = [
    "containers",
    "sandboxes",
    "trash",
    "net",
    "manifest-pods",
    "offline",
    "offline-objects",
    "claims.json",
    "cpus.json",
    "devices.json",
    "memory.json",
    "last-good-config.json",
    "last-good-settings.json",
    "last-flags.json",
];

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

/// The UID in the name of a pod's log folder, `namespace_name_uid`.
fn uid_in(name: &str) -> Option<&str> {
    let [_, _, uid] = name.split('_').collect::<Vec<_>>()[..] else { return None };
    Some(uid)
}

/// Whether it is a UID as the API server or this node makes them: 32 hex digits, with or without dashes.
fn is_uid(name: &str) -> bool {
    let digits = name.replace('-', "");
    digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub fn remove_pod(config: &Config, uid: &str) -> Result<()> {
    // A sandbox that was made by hand may have any text for a UID, and has no folders.
    if matches!(uid, "" | "." | "..") || uid.contains('/') {
        return Ok(());
    }
    volumes::tear_down_without_drivers(&config.root_dir, &uid.into())?;
    remove_tree(&folders::pod(config, uid))?;
    for (_, logs) in entries(&config.pod_logs_dir).filter(|(name, _)| uid_in(name) == Some(uid)) {
        let leads_here = |link: &PathBuf| fs::read_link(link).is_ok_and(|target| target.starts_with(&logs));
        let mut links = entries(Path::new(folders::LOG_LINKS)).map(|(_, link)| link).filter(leads_here);
        links.try_for_each(|link| remove_tree(&link))?;
        remove_tree(&logs)?;
    }
    volumes::unmount_shared_tmpfs(&config.root_dir)
}

/// The `known` pods, those that never got a sandbox, and the sockets at which plugins called the node.
pub fn remove_all_pods(config: &Config, mut known: BTreeSet<String>, failures: &mut Failures) {
    let with_logs = entries(&config.pod_logs_dir).filter_map(|(name, _)| uid_in(&name).map(String::from));
    known.extend(with_logs.filter(|uid| is_uid(uid)));
    // A manifest may choose its pod's UID.
    let pods = entries(&folders::all_pods(config)).filter(|(name, path)| is_uid(name) || path.join("volumes").is_dir());
    known.extend(pods.map(|(name, _)| name));
    for uid in known {
        failures.note(remove_pod(config, &uid));
    }
    for folder in socket_folders(config) {
        failures.note(remove_tree(&folder.join("kubelet.sock")));
    }
    // One that holds a plugin's or a user's files is not empty, and stays.
    let inner = ["pods", "plugins", "plugins_registry"].map(|name| config.root_dir.join(name));
    let logs = [config.pod_logs_dir.clone(), folders::LOG_LINKS.into()];
    socket_folders(config).iter().chain(&inner).chain(&logs).for_each(|folder| drop(fs::remove_dir(folder)));
}

fn socket_folders(config: &Config) -> [PathBuf; 2] {
    [config.root_dir.join("pod-resources"), Config::default().root_dir.join("device-plugins")]
}

pub fn remove_state(config: &Config, keep_images: bool) -> Result<()> {
    let state = Path::new(STATE);
    // Images that stay must stay private.
    let images = if keep_images { &[][..] } else { &["images", "image-pulls.json"] };
    for name in images.iter().copied().chain(STATE_ENTRIES) {
        remove_tree(&state.join(name).with_added_extension("damaged"))?;
        remove_tree(&state.join(name).with_added_extension("new"))?;
        remove_tree(&state.join(name))?;
    }
    for folder in [&state.join("import"), state, &config.root_dir, &Config::default().root_dir, Path::new("/run/netns")]
    {
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pods_name_is_taken_for_one() {
        let uid = "0b1c7a52-6f0e-4d0a-9c55-0123456789ab";
        assert_eq!(uid_in(&format!("default_web_{uid}")), Some(uid));
        assert!(is_uid(uid) && is_uid(&uid.replace('-', "")));
        assert_eq!(["syslog", "a_b", "a_b_c_d"].map(uid_in), [None; 3]);
        assert_eq!(["", "..", "lost+found", "backup", "2026"].map(is_uid), [false; 5]);
    }
}
