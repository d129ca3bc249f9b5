//! Pods and containers in NRI's form.

use std::path::PathBuf;

use coracle_proto::cri::ContainerState;
use coracle_proto::nri;

use crate::engine::annotations;
use crate::engine::container::{self, Container};
use crate::engine::sandbox::{self, Sandbox};
use crate::folders::Folders;
use crate::launch::{Launch, Mount};
use crate::nri::resources;
use crate::protocol::Pins;

fn namespaces(pins: &Pins) -> Vec<nri::Namespace> {
    let namespace = |(pin, name, _): (&PathBuf, &str, _)| nri::Namespace {
        kind: if name == "net" { "network" } else { name }.into(),
        path: pin.to_string_lossy().into(),
    };
    pins.each().map(namespace).collect()
}

pub fn pod(sandbox: &Sandbox) -> nri::PodSandbox {
    let record = sandbox.record().clone();
    let pins = sandbox.files.pins(&record.namespaces());
    let names = record.status.metadata.unwrap_or_default();
    let network = record.status.network.unwrap_or_default();
    let addresses = [network.ip].into_iter().chain(network.additional_ips.into_iter().map(|other| other.ip));
    let mut namespaces = namespaces(&pins);
    // A stopped pod has lost them.
    namespaces.retain(|namespace| std::path::Path::new(&namespace.path).exists());
    nri::PodSandbox {
        id: record.status.id,
        name: names.name,
        uid: names.uid,
        namespace: names.namespace,
        labels: record.status.labels,
        annotations: record.status.annotations,
        runtime_handler: record.status.runtime_handler,
        linux: nri::LinuxPodSandbox {
            pod_overhead: record.overhead.as_deref().map(resources::from_cri),
            pod_resources: record.resources.as_deref().map(resources::from_cri),
            cgroup_parent: record.cgroup_parent,
            cgroups_path: record.leaf.path,
            namespaces,
        },
        pid: sandbox.init_pid().unwrap_or(0).unsigned_abs(),
        ips: addresses.filter(|address| !address.is_empty()).collect(),
    }
}

/// What a container's view is made from.
pub struct Of {
    pub pod: sandbox::Record,
    pub record: container::Record,
    pub folder: PathBuf,
    pub pid: i32,
}

impl Of {
    pub fn container(folders: &Folders, sandbox: &Sandbox, container: &Container) -> Self {
        let pod = sandbox.record().clone();
        let record = container.record().clone();
        let pid = container.running().map_or(0, |process| process.started.pid);
        Self { pod, record, folder: folders.run_of(&container.id), pid }
    }

    /// The command, the environment and the mounts are known until the container has been cleaned up. Blocks.
    pub fn read(self) -> nri::Container {
        let launch = Launch::load(&self.folder).ok();
        let mut annotations = annotations::of_container(&self.pod, &self.record);
        let limits = self.record.resources();
        let status = self.record.status;
        let state = match status.state() {
            ContainerState::Created => nri::state::CREATED,
            ContainerState::Running => nri::state::RUNNING,
            ContainerState::Exited => nri::state::STOPPED,
            ContainerState::Unknown => nri::state::UNKNOWN,
        };
        annotations.extend(status.annotations);
        let pids = Some(self.record.pids_limit).filter(|limit| *limit != 0);
        let mut container = nri::Container {
            id: status.id,
            pod_sandbox_id: self.record.sandbox_id,
            name: status.metadata.unwrap_or_default().name,
            state,
            labels: status.labels,
            annotations,
            linux: nri::LinuxContainer {
                resources: nri::Resources { pids, ..resources::from_cri(&limits) },
                oom_score_adj: Some(limits.oom_score_adj),
                cgroups_path: self.record.leaf.path,
                ..Default::default()
            },
            pid: self.pid.unsigned_abs(),
            created_at: status.created_at,
            started_at: status.started_at,
            finished_at: status.finished_at,
            exit_code: status.exit_code,
            status_reason: status.reason,
            status_message: status.message,
            image: nri::Image {
                name: status.image.unwrap_or_default().image,
                digest: status.image_ref.split_once('@').unwrap_or_default().1.into(),
                config_digest: status.image_id,
            },
            ..Default::default()
        };
        launch.into_iter().for_each(|launch| add_launch(&mut container, launch));
        container
    }
}

fn add_launch(container: &mut nri::Container, launch: Launch) {
    let mounts = [launch.kernel_mounts(), launch.bind_mounts(), launch.device_mounts].into_iter().flatten();
    let mount = |Mount { destination, kind, source, options }| nri::Mount { destination, kind, source, options };
    container.mounts = mounts.map(mount).collect();
    container.annotations.extend(launch.annotations);
    for (stage, hooks) in container.hooks.stages() {
        for hook in launch.hooks.iter().filter(|hook| hook.stage == stage) {
            let timeout = hook.timeout;
            hooks.push(nri::Hook { path: hook.path.clone(), args: hook.args.clone(), env: hook.env.clone(), timeout });
        }
    }
    let own = ["mount"].into_iter().chain(launch.own_pids.then_some("pid"));
    container.linux.namespaces = namespaces(&launch.pins);
    container.linux.namespaces.extend(own.map(|kind| nri::Namespace { kind: kind.into(), path: String::new() }));
    container.linux.devices.extend(launch.nodes.into_iter().map(|node| nri::Device {
        path: node.path,
        kind: node.kind.into(),
        major: node.major.into(),
        minor: node.minor.into(),
        file_mode: Some(node.file_mode),
        uid: Some(node.uid),
        gid: Some(node.gid),
    }));
    let all = nri::DeviceRule { allow: launch.device_rules.is_none(), access: "rwm".into(), ..Default::default() };
    let allowed = launch.device_rules.into_iter().flatten().map(|rule| nri::DeviceRule {
        allow: true,
        kind: rule.kind.into(),
        major: rule.major.map(i64::from),
        minor: rule.minor.map(i64::from),
        access: rule.access,
    });
    container.linux.resources.devices = [all].into_iter().chain(allowed).collect();
    let process = launch.process;
    container.env = process.env.iter().map(|entry| String::from_utf8_lossy(entry.as_bytes()).into()).collect();
    container.rlimits = process.tuning.rlimits().collect();
    container.args = process.command;
    container.user = Some(nri::User { uid: process.uid, gid: process.gid, additional_gids: process.groups });
}
