//! A sandbox's life: namespaces, the pod network and, only if the pod shares its processes, a PID 1.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};

use coracle_net::{Dns, PodNetwork};
use coracle_proto::Status;
use coracle_proto::cri::{self, ContainerEventType, NamespaceMode, NamespaceOption, PodSandboxConfig, PodSandboxState};
use futures::future::join_all;
use tokio::sync::RwLock;

use super::sandbox_files::{self, Files, id_map, own_ids};
use super::table::Owned;
use super::{Engine, new_id};
use crate::cgroups::{Group, Leaf, Limits, devices};
use crate::fault::{Context, blocking, refusal, status};
use crate::folders::Kind;
use crate::keeper::protocol::{Answer, Job, SandboxPlan};
use crate::launch::apparmor;
use crate::process::Handle;
use crate::{locked, sys};

#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    pub status: cri::PodSandboxStatus,
    #[prost(string, tag = "2")]
    pub hostname: String,
    #[prost(string, tag = "3")]
    pub log_directory: String,
    #[prost(string, tag = "4")]
    pub cgroup_parent: String,
    #[prost(bool, tag = "5")]
    pub privileged: bool,
    /// Where its PID 1 is, or would be.
    #[prost(message, required, tag = "6")]
    pub leaf: Leaf,
    /// False until RunPodSandbox has succeeded.
    #[prost(bool, tag = "7")]
    pub made: bool,
}

impl Record {
    pub fn namespaces(&self) -> NamespaceOption {
        self.status.linux.as_ref().and_then(|linux| linux.namespaces.as_ref()?.options.clone()).unwrap_or_default()
    }

    pub fn name(&self) -> String {
        let pod = self.status.metadata.clone().unwrap_or_default();
        format!("{}_{}_{}_{}", pod.name, pod.namespace, pod.uid, pod.attempt)
    }

    pub fn mark_stopped(&mut self) {
        self.status.set_state(PodSandboxState::NotReady);
        self.status.network = Some(Default::default());
    }
}

pub struct Sandbox {
    pub id: String,
    /// Its label, which the kubelet selects by at every step, to be read without the lock.
    pod_uid: Option<String>,
    record: Mutex<Record>,
    pub(super) files: Files,
    /// Shared while a container is created or started, exclusive while the sandbox stops. True once all is released.
    pub(super) gate: RwLock<bool>,
    pub(super) init: Mutex<Option<Arc<Handle>>>,
    pub cpu: crate::service::CpuRate,
}

impl Owned for Sandbox {
    fn owners(&self) -> impl Iterator<Item = &String> {
        self.pod_uid.iter()
    }
}

impl Sandbox {
    pub(super) fn new(record: Record, folders: &crate::folders::Folders) -> Arc<Self> {
        let id = record.status.id.clone();
        let pod_uid = record.status.labels.get(cri::label::POD_UID).cloned();
        let files = Files::of(folders, &id);
        let record = Mutex::new(record);
        Arc::new(Self {
            id,
            pod_uid,
            record,
            files,
            gate: RwLock::default(),
            init: Mutex::default(),
            cpu: Default::default(),
        })
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        locked(&self.record)
    }

    pub fn check_ready(&self) -> Result<(), Status> {
        match self.record().status.state() {
            PodSandboxState::Ready => Ok(()),
            PodSandboxState::NotReady => {
                Err(Status::failed_precondition(format!("sandbox {} is not running", self.id)))
            }
        }
    }

    /// `None` on the host's network.
    pub fn network_namespace(&self) -> Option<std::path::PathBuf> {
        self.files.pins(&self.record().namespaces()).net
    }

    pub fn init_pid(&self) -> Option<i32> {
        locked(&self.init).as_ref().map(|init| init.started.pid)
    }
}

fn pod_network(id: &str, config: &PodSandboxConfig, netns: std::path::PathBuf) -> io::Result<PodNetwork> {
    let port = |number: i32| u16::try_from(number).map_err(|_| refusal(format!("{number} is not a port")));
    let mut ports = Vec::new();
    for mapping in config.port_mappings.iter().filter(|mapping| mapping.host_port != 0) {
        let host_ip = Some(&mapping.host_ip).filter(|ip| !ip.is_empty()).map(|ip| ip.parse());
        ports.push(coracle_net::PortMapping {
            protocol: match mapping.protocol() {
                cri::Protocol::Tcp => coracle_net::Protocol::Tcp,
                cri::Protocol::Udp => coracle_net::Protocol::Udp,
                cri::Protocol::Sctp => coracle_net::Protocol::Sctp,
            },
            host_port: port(mapping.host_port)?,
            container_port: port(mapping.container_port)?,
            host_ip: host_ip
                .transpose()
                .map_err(|_| refusal(format!("the host IP {:?} is invalid", mapping.host_ip)))?,
        });
    }
    let pod = config.metadata.clone().unwrap_or_default();
    let dns = config.dns_config.clone().unwrap_or_default();
    Ok(PodNetwork {
        id: id.into(),
        name: pod.name,
        namespace: pod.namespace,
        uid: pod.uid.into(),
        netns,
        ports,
        annotations: config.annotations.clone(),
        dns: Dns { servers: dns.servers, searches: dns.searches, options: dns.options },
        cgroup: config.linux.as_ref().map(|linux| linux.cgroup_parent.clone()).unwrap_or_default(),
    })
}

impl Engine {
    fn describe_sandbox(&self, config: &PodSandboxConfig, handler: String) -> io::Result<Record> {
        let id = new_id()?;
        let linux = config.linux.clone().unwrap_or_default();
        let security = linux.security_context.unwrap_or_default();
        let options = security.namespace_options.unwrap_or_default();
        sandbox_files::check_ids(&options)?;
        sandbox_files::check_names(config)?;
        apparmor::refuse_selinux(security.selinux_options.as_ref())?;
        if self.handler(&handler)?.is_some() && own_ids(&options).is_some() {
            return Err(refusal(format!("the runtime handler {handler:?} cannot run a pod in a user namespace")));
        }
        let pins = Files::of(&self.folders, &id).pins(&options);
        linux.sysctls.keys().try_for_each(|name| sandbox_files::check_sysctl(name, &pins))?;
        let own_name = Some(config.hostname.clone()).filter(|name| !name.is_empty());
        Ok(Record {
            hostname: own_name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into()),
            log_directory: config.log_directory.clone(),
            leaf: Leaf::new(*locked(&self.driver), &linux.cgroup_parent, &id)?,
            cgroup_parent: linux.cgroup_parent,
            privileged: security.privileged,
            made: false,
            status: cri::PodSandboxStatus {
                id,
                metadata: Some(config.metadata.clone().ok_or_else(|| refusal("the sandbox has no metadata"))?),
                state: PodSandboxState::Ready.into(),
                created_at: sys::now(),
                network: Some(Default::default()),
                linux: Some(cri::LinuxPodSandboxStatus { namespaces: Some(cri::Namespace { options: Some(options) }) }),
                labels: config.labels.clone(),
                annotations: config.annotations.clone(),
                runtime_handler: handler,
            },
        })
    }

    pub async fn run_sandbox(self: Arc<Self>, config: PodSandboxConfig, handler: String) -> Result<String, Status> {
        let record = self.describe_sandbox(&config, handler).map_err(status)?;
        self.sandboxes.reserve(record.name(), &record.status.id)?;
        self.writer.warm();
        let sandbox = Sandbox::new(record, &self.folders);
        if let Err(error) = self.make_sandbox(&sandbox, config).await {
            let undone = self.undo_sandbox(&sandbox).await;
            self.sandboxes.remove(&sandbox.id);
            if let Err(error) = undone {
                // Listed as stopped, it gets another try when the kubelet collects it.
                tracing::warn!("cannot undo the failed sandbox {}: {error}", sandbox.id);
                sandbox.record().mark_stopped();
                self.sandboxes.insert(&sandbox.id, sandbox.clone());
            }
            return Err(status(error));
        }
        self.sandboxes.insert(&sandbox.id, sandbox.clone());
        self.watch_init(&sandbox);
        self.announce(&sandbox, &sandbox.id, ContainerEventType::Created);
        self.announce(&sandbox, &sandbox.id, ContainerEventType::Started);
        Ok(sandbox.id.clone())
    }

    async fn make_sandbox(&self, sandbox: &Arc<Sandbox>, config: PodSandboxConfig) -> io::Result<()> {
        let record = sandbox.record().clone();
        let options = record.namespaces();
        let pins = sandbox.files.pins(&options);
        let network = pins.net.clone().map(|netns| pod_network(&sandbox.id, &config, netns)).transpose()?;
        let sysctls = Vec::from_iter(config.linux.iter().flat_map(|linux| linux.sysctls.clone()));
        std::fs::create_dir(&sandbox.files.run).context(|| format!("create {}", sandbox.files.run.display()))?;
        self.archive.note(Kind::Sandbox, &sandbox.id, &record)?;

        let shares_pids = options.pid() == NamespaceMode::Pod;
        let plan = SandboxPlan {
            folder: sandbox.files.run.clone(),
            pins: pins.clone(),
            hostname: record.hostname.clone(),
            id_maps: own_ids(&options).map(|ids| [id_map(&ids.uids), id_map(&ids.gids)]),
            init_group: shares_pids.then(|| record.leaf.path.clone()),
        };
        let connected = async {
            let worker = self.reaper.work(&Job::Sandbox(plan), &[]).await?;
            if let (Answer::NeedsGroup { pid }, true) = (worker.answer().await?.0, shares_pids) {
                let group = record.leaf.create(pid, false).await?;
                blocking(move || confine_init(&group)).await?;
            }
            worker.send(&Job::Proceed, &[]).await?;
            if let (Answer::Started { process, .. }, mut fds) = worker.answer().await? {
                *locked(&sandbox.init) = fds.pop().map(|fd| Handle::new(process, fd)).transpose()?.map(Arc::new);
            }
            let Some(network) = &network else { return Ok(Vec::new()) };
            self.network
                .attach(network)
                .await
                .map_err(|error| io::Error::other(error.to_string()))
                .context(|| "set up the pod's network")
        };
        let owner = sandbox.clone();
        let hostname = record.hostname.clone();
        let (addresses, files) =
            tokio::join!(connected, blocking(move || owner.files.create(&config, &hostname, &options)));
        let mut addresses = files.and(addresses)?.into_iter().map(|ip| ip.to_string());
        // After the network, whose interfaces they may name.
        if !sysctls.is_empty() {
            self.reaper.work(&Job::Tune { pins, sysctls }, &[]).await?.answer().await?;
        }

        let mut record = sandbox.record();
        let ip = addresses.next().unwrap_or_default();
        record.status.network =
            Some(cri::PodSandboxNetworkStatus { ip, additional_ips: addresses.map(|ip| cri::PodIp { ip }).collect() });
        record.made = true;
        self.archive.keep(Kind::Sandbox, &sandbox.id, &*record)
    }

    /// The death of a pod's PID 1 takes its containers along, and the sandbox with them.
    pub(super) fn watch_init(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        let Some(init) = locked(&sandbox.init).clone() else { return };
        let engine = self.clone();
        let sandbox = sandbox.clone();
        tokio::spawn(async move {
            init.exited().await;
            let _gate = sandbox.gate.read().await;
            if sandbox.check_ready().is_ok() {
                sandbox.record().status.set_state(PodSandboxState::NotReady);
                engine.announce(&sandbox, &sandbox.id, ContainerEventType::Stopped);
            }
        });
    }

    async fn release_sandbox(&self, sandbox: &Arc<Sandbox>) -> io::Result<()> {
        let record = sandbox.record().clone();
        if record.namespaces().pid() == NamespaceMode::Pod && !record.leaf.path.is_empty() {
            let init = locked(&sandbox.init).take();
            init.iter().try_for_each(|init| sys::signal(init.as_fd(), libc::SIGKILL))?;
            record.leaf.remove().await?;
        }
        let detached = self.network.detach(&sandbox.id.as_str().into()).await;
        detached.map_err(|error| io::Error::other(error.to_string())).context(|| "take down the pod's network")?;
        let sandbox = sandbox.clone();
        blocking(move || sandbox.files.unmount()).await
    }

    pub(super) async fn undo_sandbox(&self, sandbox: &Arc<Sandbox>) -> io::Result<()> {
        self.release_sandbox(sandbox).await?;
        self.archive.discard(Kind::Sandbox, &sandbox.id).await
    }

    pub async fn stop_sandbox(&self, sandbox: &Arc<Sandbox>) -> Result<(), Status> {
        let mut released = sandbox.gate.write().await;
        if *released {
            return Ok(());
        }
        let containers = self.containers_of(&sandbox.id);
        join_all(containers.iter().map(|container| self.stop_container(container, 0)))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        // Noted first, so that a daemon killed halfway does not find a ready sandbox with no network.
        let changed = {
            let mut record = sandbox.record();
            let was_ready = record.status.state() == PodSandboxState::Ready;
            record.status.set_state(PodSandboxState::NotReady);
            crate::fault::unless_missing(self.archive.note(Kind::Sandbox, &sandbox.id, &*record)).map_err(status)?;
            was_ready
        };
        let result = self.release_sandbox(sandbox).await;
        if result.is_ok() {
            *released = true;
            sandbox.record().mark_stopped();
        }
        if changed {
            self.announce(sandbox, &sandbox.id, ContainerEventType::Stopped);
        }
        result.map_err(status)
    }

    pub async fn remove_sandbox(&self, sandbox: &Arc<Sandbox>) -> Result<(), Status> {
        self.stop_sandbox(sandbox).await?;
        let _gate = sandbox.gate.write().await;
        for container in self.containers_of(&sandbox.id) {
            self.remove_container(&container).await?;
        }
        self.archive.discard(Kind::Sandbox, &sandbox.id).await.map_err(status)?;
        if self.sandboxes.remove(&sandbox.id) {
            self.announce(sandbox, &sandbox.id, ContainerEventType::Deleted);
        }
        Ok(())
    }
}

fn confine_init(group: &Group) -> io::Result<()> {
    Limits::default().apply(group)?;
    devices::restrict(group, &devices::defaults())
}
