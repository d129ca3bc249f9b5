//! The pods that were on the node when this process began, and which of them nobody wants.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_base::id::PodUid;
use coracle_base::task;
use coracle_proto::Status;
use coracle_proto::cri::{self, RuntimeService, label};
use k8s_openapi::api::core::v1::{Container, Lifecycle, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Supervisor;
use crate::config::Config;
use crate::pod::{folders, translate};
use crate::resources::Cgroups;
use crate::sources::{MANIFEST, Source};
use crate::spec::PodExt;

/// On the pods of `coracle run`: the process that runs them.
pub const OWNER: &str = "coracle.io/owner";

#[derive(Default)]
pub struct Leftovers {
    /// By UID, with as much of each spec as it takes to stop the pod properly.
    pods: HashMap<PodUid, Pod>,
    /// Those of them that their source lists, or whose manifest cannot be read just now.
    wanted: HashSet<PodUid>,
    /// The UIDs of sandboxes that belong to someone else.
    foreign: HashSet<PodUid>,
    /// This is `coracle run`, which leaves the node's pods alone.
    is_run_command: bool,
}

/// This process, in words that no later one shares.
pub fn own_name() -> String {
    process_name(&std::process::id().to_string()).unwrap_or_default()
}

fn process_name(pid: &str) -> Option<String> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.parse::<u32>().ok()?)).ok()?;
    let start_time = stat.rsplit_once(") ")?.1.split(' ').nth(19)?;
    Some(format!("{pid}@{start_time}"))
}

fn is_alive(owner: &str) -> bool {
    owner.split_once('@').and_then(|(pid, _)| process_name(pid)).is_some_and(|name| name == owner)
}

fn placeholder(namespace: &str, name: &str, uid: &str) -> Pod {
    let [namespace, name, uid] = [namespace, name, uid].map(|text| Some(text.to_owned()));
    Pod {
        metadata: ObjectMeta { namespace, name, uid, ..ObjectMeta::default() },
        spec: Some(PodSpec::default()),
        status: None,
    }
}

impl Leftovers {
    pub async fn find(runtime: &dyn RuntimeService, is_run_command: bool) -> Self {
        let mut has_warned = false;
        loop {
            match Self::ask(runtime).await {
                Ok(found) => return Self { is_run_command, ..found },
                Err(_) if std::mem::replace(&mut has_warned, true) => {}
                Err(status) => tracing::warn!("pods wait for the container runtime: {}", status.message()),
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    async fn ask(runtime: &dyn RuntimeService) -> Result<Self, Status> {
        let mut found = Self::default();
        for sandbox in runtime.list_pod_sandbox(Default::default()).await?.items {
            let cri::PodSandboxMetadata { name, namespace, uid, .. } = sandbox.metadata.unwrap_or_default();
            let has_other_owner = sandbox.annotations.get(OWNER).is_some_and(|owner| is_alive(owner));
            if sandbox.labels.get(label::POD_UID) != Some(&uid)
                || uid.is_empty()
                || uid.contains(['/', '.'])
                || has_other_owner
            {
                found.foreign.insert(uid.into());
                continue;
            }
            let mut pod = placeholder(&namespace, &name, &uid);
            pod.metadata.annotations = Some(sandbox.annotations);
            found.pods.insert(uid.into(), pod);
        }
        for container in runtime.list_containers(Default::default()).await?.containers {
            let pod = container.labels.get(label::POD_UID).and_then(|uid| found.pods.get_mut(&uid.as_str().into()));
            let Some(spec) =
                pod.and_then(|pod| pod.spec.as_mut()).filter(|_| container.state() == cri::ContainerState::Running)
            else {
                continue;
            };
            let note = |key| container.annotations.get(key).map_or("", String::as_str);
            spec.termination_grace_period_seconds = note(translate::GRACE).parse().ok();
            spec.containers.push(Container {
                name: container.metadata.clone().unwrap_or_default().name,
                image: container.image.as_ref().map(|image| image.user_specified_image.clone()),
                ports: serde_json::from_str(note(translate::PORTS)).ok(),
                lifecycle: Some(Lifecycle {
                    pre_stop: serde_json::from_str(note(translate::PRE_STOP)).ok(),
                    ..Lifecycle::default()
                }),
                ..Container::default()
            });
        }
        Ok(found)
    }

    pub fn is_run_command(&self) -> bool {
        self.is_run_command
    }

    pub fn has(&self, uid: &PodUid) -> bool {
        self.pods.contains_key(uid)
    }

    /// The containers of a pod that were running when this process began.
    pub fn containers(&self, uid: &PodUid) -> &[Container] {
        self.pods.get(uid).map_or(&[], |pod| &pod.spec().containers)
    }

    /// Whether a pod of this `namespace/name` still runs, though its manifest cannot be read.
    pub fn has_named(&self, title: &str) -> bool {
        self.pods.values().any(|pod| pod.title() == title)
    }

    /// The pod of this UID that is on the node, if its manifest was edited while no daemon ran.
    pub fn take_if_replaced_by(&mut self, newer: &Pod) -> Option<Pod> {
        let uid = newer.pod_uid();
        self.pods.get(&uid).filter(|pod| pod.is_replaced_by(newer))?;
        self.pods.remove(&uid)
    }

    pub fn forget(&mut self, uid: &PodUid) {
        self.pods.remove(uid);
        self.wanted.remove(uid);
    }

    /// The pods that `source` no longer lists, and those whose source is no longer configured once all are heard.
    pub fn orphans(
        &mut self,
        source: Source,
        listed: &[Pod],
        spared: &[PathBuf],
        unsynced: &HashSet<Source>,
    ) -> Vec<Pod> {
        let uids: HashSet<&str> = listed.iter().map(PodExt::uid).collect();
        // The good part of a broken file may hold the pod's successor.
        let broken = |pod: &Pod| {
            pod.annotation(MANIFEST).is_some_and(|file| spared.iter().any(|path| path == Path::new(file)))
                && listed.iter().all(|other| other.title() != pod.title())
        };
        for (uid, pod) in self.pods.iter().filter(|(_, pod)| Source::of(pod) == source) {
            if uids.contains(uid.as_str()) || broken(pod) {
                self.wanted.insert(uid.clone());
            } else {
                self.wanted.remove(uid);
            }
        }
        let judged = |pod: &Pod| Source::of(pod) == source || (unsynced.is_empty() && !self.is_run_command);
        self.pods.extract_if(|uid, pod| judged(pod) && !self.wanted.contains(uid)).map(|(_, pod)| pod).collect()
    }
}

/// The pods that have a folder, logs or a cgroup on the node. It blocks.
fn pods_with_traces(config: &Config, cgroups: &Cgroups) -> Vec<Pod> {
    let names = |folder: &Path| -> Vec<String> {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    };
    let logged = names(&config.pod_logs_dir).into_iter().filter_map(|folder| {
        let [namespace, name, uid] = folder.split('_').collect::<Vec<_>>().try_into().ok()?;
        Some(placeholder(namespace, name, uid))
    });
    let nameless = names(&folders::all_pods(config)).into_iter().map(PodUid::from).chain(cgroups.pod_uids());
    logged.chain(nameless.map(|uid| placeholder("", "", &uid))).collect()
}

impl Supervisor {
    /// Once every source is heard: clears away the folders, logs, cgroups, CPUs and devices of pods that are gone.
    pub(super) async fn sweep(&mut self) {
        if self.leftovers.is_run_command {
            return;
        }
        let config = self.handles.config.clone();
        let cgroups = self.handles.cgroups.clone();
        let found = task::spawn_blocking(move || {
            folders::remove_dead_log_links(&config, None);
            pods_with_traces(&config, &cgroups)
        });
        for pod in found.await.unwrap_or_default() {
            let uid = &pod.pod_uid();
            if !uid.is_empty()
                && !uid.contains('.')
                && !self.leftovers.has(uid)
                && !self.leftovers.foreign.contains(uid)
            {
                self.adopt(pod);
            }
        }
        let kept: BTreeSet<PodUid> = self
            .managed_pods
            .keys()
            .chain(self.leftovers.pods.keys())
            .chain(&self.leftovers.foreign)
            .cloned()
            .collect();
        self.handles.pinning.retain(|uid| kept.contains(uid));
        self.handles.devices.retain(&kept);
    }
}
