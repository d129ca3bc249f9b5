//! The version of a manifest's pod that is in force, and what an edit means for it.

use std::collections::HashMap;
use std::path::PathBuf;

use coracle_base::{state_file, task};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

use crate::sources::Source;
use crate::spec::{HASH, MANIFEST_HASH, PodExt};

const FORMAT: u32 = 1;
/// Annotations that say how a container is made, and so are a part of the spec.
const BINDING: [&str; 4] = [
    "container.apparmor.security.beta.kubernetes.io/",
    "cdi.k8s.io/",
    "kubernetes.io/ingress-bandwidth",
    "kubernetes.io/egress-bandwidth",
];

/// A source, and a pod's `namespace/name` in it.
pub type Key = (Source, String);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// As it is run. Its UID may be that of an earlier manifest, which differed only in labels and annotations.
    pub pod: Pod,
    /// That of the manifest that it now stands for.
    digest: String,
}

pub fn key(pod: &Pod) -> Key {
    (Source::of(pod), pod.title())
}

/// Changes with every edit of the pod's manifest.
pub fn digest(pod: &Pod) -> &str {
    pod.annotation(MANIFEST_HASH).unwrap_or(pod.uid())
}

impl Version {
    pub fn of(pod: Pod) -> Self {
        Self { digest: digest(&pod).to_owned(), pod }
    }

    /// `listed` as the same pod as this one, if its containers may stay.
    pub fn continued_by(&self, listed: &Pod) -> Option<Self> {
        let binding = |pod: &Pod| {
            let mut annotations = pod.metadata.annotations.clone().unwrap_or_default();
            annotations.retain(|key, _| BINDING.iter().any(|start| key.starts_with(start)));
            annotations
        };
        let stated_uid = |pod: &Pod| pod.annotation(MANIFEST_HASH).map(|_| pod.pod_uid());
        let is_same = digest(listed) == self.digest
            || (listed.spec == self.pod.spec
                && binding(listed) == binding(&self.pod)
                && stated_uid(listed) == stated_uid(&self.pod));
        let mut next = is_same.then(|| Self::of(listed.clone()))?;
        next.pod.metadata.uid.clone_from(&self.pod.metadata.uid);
        for key in [HASH, MANIFEST_HASH] {
            let kept = self.pod.annotation(key).map(|value| (key.to_owned(), value.to_owned()));
            next.pod.metadata.annotations.get_or_insert_default().extend(kept);
        }
        Some(next)
    }
}

/// A file for each version in force, so that it outlives the daemon, a reboot and the manifest that it came from.
#[derive(Clone)]
pub struct Versions(pub PathBuf);

impl Versions {
    /// It blocks.
    pub fn load(&self) -> HashMap<Key, Version> {
        let files = std::fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let files = files.filter(|path| path.extension().is_some_and(|ending| ending == "json"));
        let versions = files.filter_map(|path| state_file::load::<Version>(&path, FORMAT));
        versions.map(|version| (key(&version.pod), version)).collect()
    }

    /// Writes each, or removes it for None.
    pub async fn store(&self, changes: Vec<(Key, Option<Version>)>) {
        if changes.is_empty() {
            return;
        }
        let folder = self.0.clone();
        let write = move || {
            for ((source, title), version) in changes {
                // A pod's name may be longer than a file's.
                let name = ring::digest::digest(&ring::digest::SHA256, title.as_bytes());
                let file = folder.join(format!("{}-{}.json", source.name(), hex::encode(&name.as_ref()[..16])));
                let stored = match version {
                    Some(version) => state_file::save(&file, FORMAT, &version),
                    None => state_file::remove(&file),
                };
                if let Err(cause) = stored {
                    tracing::warn!(pod = title, "after a restart, an edit may replace this pod at once: {cause}");
                }
            }
        };
        task::spawn_blocking(write).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::manifest::Reader;

    fn read(metadata: &str, image: &str) -> Pod {
        let text = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: web, {metadata}}}, spec: {{containers: [{{name: a, image: {image}}}]}}}}"
        );
        let reader = Reader { node: "edge".into(), standalone: true };
        reader.read(text.as_bytes(), Source::File).contents.pods.remove(0)
    }

    #[test]
    fn only_labels_and_plain_annotations_may_change_under_running_containers() {
        let confined = "annotations: {container.apparmor.security.beta.kubernetes.io/a: runtime/default}";
        for (before, after, image, stays) in [
            ("", "labels: {tier: front}", "one", true),
            ("annotations: {note: a}", "", "one", true),
            ("uid: fixed", "uid: fixed, labels: {tier: front}", "one", true),
            ("uid: fixed", "uid: other", "one", false),
            ("", "uid: fixed", "one", false),
            ("", confined, "one", false),
            ("", "", "two", false),
        ] {
            let old = Version::of(read(before, "one"));
            let listed = read(after, image);
            let next = old.continued_by(&listed);
            assert_eq!(next.is_some(), stays, "{before} to {after}");
            if let Some(next) = next {
                assert!(next.pod.uid() == old.pod.uid() && !old.pod.is_replaced_by(&next.pod));
                assert_eq!(next.pod.metadata.labels, listed.metadata.labels);
            }
        }
    }
}
