//! Making a sandbox.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use coracle_base::id::SandboxId;
use coracle_base::task;
use coracle_net::{Dns, Network, PodNetwork};
use coracle_proto::Status;
use coracle_proto::cri::{self, ContainerEventType, NamespaceMode, PodSandboxConfig, PodSandboxState};

use super::boot_gvisor;
use super::inventory::Inventory;
use super::records::{Copies, Records};
use super::sandbox::{Record, Sandbox};
use super::sandbox_files::{self, Files, id_map, own_ids};
use super::settings::Settings;
use super::stop_sandbox::SandboxRemover;
use crate::cgroups::{Group, Leaf, Limits, devices};
use crate::error::{Context, blocking, invalid_request, status};
use crate::folders::{Folders, new_id};
use crate::keeper::KeeperClient;
use crate::launch::apparmor;
use crate::process::Handle;
use crate::protocol::{Job, Reply, SandboxPlan};
use crate::{gvisor, locked, sys};

pub struct SandboxRunner {
    pub folders: Folders,
    pub settings: Arc<Settings>,
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub reaper: Arc<KeeperClient>,
    pub network: Network,
    pub remover: Arc<SandboxRemover>,
}

impl SandboxRunner {
    fn describe_sandbox(&self, config: &PodSandboxConfig, handler: String, gvisor: bool) -> io::Result<Record> {
        let id: SandboxId = new_id()?;
        let linux = config.linux.clone().unwrap_or_default();
        let security = linux.security_context.unwrap_or_default();
        let options = security.namespace_options.unwrap_or_default();
        sandbox_files::check_ids(&options)?;
        sandbox_files::check_names(config)?;
        apparmor::refuse_selinux(security.selinux_options.as_ref())?;
        if self.settings.handler(&handler)?.is_some() && own_ids(&options).is_some() {
            return Err(invalid_request(format!(
                "the runtime handler {handler:?} cannot run a pod in a user namespace"
            )));
        }
        if gvisor {
            boot_gvisor::check(&options, !linux.sysctls.is_empty())?;
        }
        let pins = Files::of(&self.folders, &id).pins(&options);
        linux.sysctls.keys().try_for_each(|name| sandbox_files::check_sysctl(name, &pins))?;
        let own_name = Some(config.hostname.clone()).filter(|name| !name.is_empty());
        Ok(Record {
            hostname: own_name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into()),
            log_directory: config.log_directory.clone(),
            leaf: Leaf::new(self.settings.driver(), &linux.cgroup_parent, &id)?,
            cgroup_parent: linux.cgroup_parent,
            privileged: security.privileged,
            made: false,
            gvisor,
            resources: linux.resources.map(Box::new),
            overhead: linux.overhead.map(Box::new),
            status: cri::PodSandboxStatus {
                id: id.into(),
                metadata: Some(config.metadata.clone().ok_or_else(|| invalid_request("the sandbox has no metadata"))?),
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

    pub async fn run_sandbox(self: Arc<Self>, config: PodSandboxConfig, handler: String) -> Result<SandboxId, Status> {
        let gvisor = match self.settings.handler(&handler).map_err(status)? {
            Some(external) => blocking(move || gvisor::is_runsc(&external)).await.map_err(status)?,
            None => false,
        };
        let record = self.describe_sandbox(&config, handler, gvisor).map_err(status)?;
        self.inventory.sandboxes.reserve(record.name(), &record.status.id.as_str().into())?;
        let sandbox = Sandbox::new(record, &self.folders);
        let made = async {
            self.make_sandbox(&sandbox, config).await?;
            let _unlisted = self.remover.plugins.hold_back_new().await;
            self.remover.plugins.run_pod(&sandbox).await?;
            sandbox.record().made = true;
            self.records.save(&sandbox, Copies::Both).await?;
            self.inventory.sandboxes.insert(sandbox.clone());
            io::Result::Ok(())
        };
        if let Err(error) = made.await {
            let undone = self.remover.undo_sandbox(&sandbox).await;
            self.inventory.sandboxes.remove(&sandbox.id);
            if let Err(error) = undone {
                // Listed as stopped, it gets another try when the kubelet collects it.
                tracing::warn!("cannot undo the failed sandbox {}: {error}", sandbox.id);
                sandbox.record().mark_stopped();
                self.inventory.sandboxes.insert(sandbox.clone());
            }
            return Err(status(error));
        }
        watch_init(&self.inventory, &sandbox);
        self.inventory.announce_sandbox(&sandbox, ContainerEventType::Created);
        self.inventory.announce_sandbox(&sandbox, ContainerEventType::Started);
        Ok(sandbox.id.clone())
    }

    async fn make_sandbox(&self, sandbox: &Arc<Sandbox>, config: PodSandboxConfig) -> io::Result<()> {
        let record = sandbox.record().clone();
        let options = record.namespaces();
        let pins = sandbox.files.pins(&options);
        let network = pins.net.clone().map(|netns| pod_network(&sandbox.id, &config, netns)).transpose()?;
        let sysctls = Vec::from_iter(config.linux.iter().flat_map(|linux| linux.sysctls.clone()));
        let folder = sandbox.files.run.clone();
        blocking(move || std::fs::create_dir(&folder).context(|| format!("create {}", folder.display()))).await?;
        self.records.save(sandbox, Copies::ThisBoot).await?;

        let shares_pids = options.pid() == NamespaceMode::Pod && !record.gvisor;
        let plan = SandboxPlan {
            folder: sandbox.files.run.clone(),
            pins: pins.clone(),
            hostname: record.hostname.clone(),
            id_maps: own_ids(&options).map(|ids| [id_map(&ids.uids), id_map(&ids.gids)]),
            init_group: shares_pids.then(|| record.leaf.path.clone()),
        };
        let connected = async {
            let worker = self.reaper.start_worker(&Job::Sandbox(plan), &[]).await?;
            if let (Reply::NeedsGroup { pid }, true) = (worker.reply().await?.0, shares_pids) {
                let group = record.leaf.create(pid, false).await?;
                blocking(move || confine_init(&group)).await?;
            }
            worker.send(&Job::Proceed, &[]).await?;
            if let (Reply::Started { process, .. }, mut fds) = worker.reply().await? {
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
            self.reaper.start_worker(&Job::SetSysctls { pins, sysctls }, &[]).await?.reply().await?;
        }
        if let Some(handler) = self.settings.handler(&record.status.runtime_handler)?.filter(|_| record.gvisor) {
            Box::pin(boot_gvisor::boot(&self.reaper, sandbox, handler)).await?;
        }

        let ip = addresses.next().unwrap_or_default();
        sandbox.record().status.network =
            Some(cri::PodSandboxNetworkStatus { ip, additional_ips: addresses.map(|ip| cri::PodIp { ip }).collect() });
        Ok(())
    }
}

/// The death of a pod's PID 1 takes its containers along, and the sandbox with them.
pub(super) fn watch_init(inventory: &Arc<Inventory>, sandbox: &Arc<Sandbox>) {
    let Some(init) = locked(&sandbox.init).clone() else { return };
    let inventory = inventory.clone();
    let sandbox = sandbox.clone();
    task::spawn(async move {
        init.exited().await;
        let _lock = sandbox.operation_lock.read().await;
        if sandbox.check_ready().is_ok() {
            sandbox.record().status.set_state(PodSandboxState::NotReady);
            inventory.announce_sandbox(&sandbox, ContainerEventType::Stopped);
        }
    });
}

fn pod_network(id: &SandboxId, config: &PodSandboxConfig, netns: std::path::PathBuf) -> io::Result<PodNetwork> {
    let port = |number: i32| u16::try_from(number).map_err(|_| invalid_request(format!("{number} is not a port")));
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
                .map_err(|_| invalid_request(format!("the host IP {:?} is invalid", mapping.host_ip)))?,
        });
    }
    let pod = config.metadata.clone().unwrap_or_default();
    let dns = config.dns_config.clone().unwrap_or_default();
    Ok(PodNetwork {
        id: id.clone(),
        name: pod.name,
        namespace: pod.namespace,
        uid: pod.uid.into(),
        netns,
        ports,
        labels: pod_labels(&config.labels),
        annotations: config.annotations.clone(),
        dns: Dns { servers: dns.servers, searches: dns.searches, options: dns.options },
        cgroup: config.linux.as_ref().map(|linux| linux.cgroup_parent.clone()).unwrap_or_default(),
    })
}

/// A sandbox's labels, without those that the kubelet adds to the pod's own.
pub(super) fn pod_labels(labels: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let mut labels = labels.clone();
    labels.retain(|key, _| ![cri::label::POD_NAME, cri::label::POD_NAMESPACE, cri::label::POD_UID].contains(&&**key));
    labels
}

fn confine_init(group: &Group) -> io::Result<()> {
    Limits::default().apply(group)?;
    devices::restrict(group, &devices::defaults())
}
