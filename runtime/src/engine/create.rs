//! Creating a container: everything is checked and decided, and nothing runs yet.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;

use coracle_base::id::ContainerId;
use coracle_images::Image;
use coracle_proto::Status;
use coracle_proto::cri::{self, ContainerConfig, ContainerEventType, ContainerState, NamespaceMode};
use coracle_proto::nri::Event;

use super::container::{Container, Record};
use super::inventory::Inventory;
use super::plugins::{NewContainer, Plugins};
use super::records::{Copies, Records};
use super::sandbox::Sandbox;
use super::sandbox_files::own_ids;
use super::settings::Settings;
use super::stop::ContainerRemover;
use crate::cgroups::Leaf;
use crate::error::{Context, blocking, invalid_request, status};
use crate::folders::{Folders, file, new_id};
use crate::keeper::KeeperClient;
use crate::launch::{self, Gvisor, Inputs, accounts, signals};
use crate::{process, sys};

pub struct ContainerCreator {
    pub folders: Folders,
    pub settings: Arc<Settings>,
    pub inventory: Arc<Inventory>,
    pub records: Arc<Records>,
    pub images: coracle_images::Store,
    pub accounts: accounts::Cache,
    pub remover: Arc<ContainerRemover>,
    pub plugins: Arc<Plugins>,
    pub reaper: Arc<KeeperClient>,
}

fn security(config: &ContainerConfig) -> Option<&cri::LinuxContainerSecurityContext> {
    config.linux.as_ref()?.security_context.as_ref()
}

/// The digest that goes with the name by which the image was asked for, else any, else its id.
fn reference(image: &Image, asked: &cri::ImageSpec) -> String {
    let named = coracle_images::Reference::parse(&asked.user_specified_image).ok();
    let start = named.map(|name| format!("{}/{}@", name.registry, name.repository));
    let matching = image.digests.iter().find(|digest| start.as_ref().is_some_and(|start| digest.starts_with(start)));
    matching.or(image.digests.first()).map_or_else(|| image.id.to_string(), String::clone)
}

impl ContainerCreator {
    pub async fn create_container(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        config: ContainerConfig,
    ) -> Result<ContainerId, Status> {
        let _lock = sandbox.operation_lock.read().await;
        sandbox.check_ready()?;
        let asked = config.image.as_ref().map_or("", |image| &image.image);
        let image =
            self.images.resolve(asked).ok_or_else(|| Status::not_found(format!("image {asked:?} not found")))?;
        let record = self.describe_container(&sandbox, &config, &image).map_err(status)?;
        let id = ContainerId::from(record.status.id.as_str());
        self.inventory.containers.reserve(record.name(), &id)?;

        let creator = self.clone();
        let owner = sandbox.clone();
        let created = async {
            let prepare = move || creator.prepare(&owner, &config, &image, record).map(|record| (record, config));
            let (record, config) = blocking(prepare).await?;
            let unlisted = self.plugins.hold_back_new().await;
            let driver = self.settings.driver();
            let new = NewContainer { sandbox: &sandbox, config: &config, record, driver, reaper: &self.reaper };
            let container = Container::new(self.plugins.create_container(new).await?);
            self.records.save(&container, Copies::ThisBoot).await.map(|()| (container, unlisted))
        };
        match created.await {
            Ok((container, _unlisted)) => {
                self.inventory.containers.insert(container.clone());
                self.inventory.announce_container(&container, ContainerEventType::Created);
                self.plugins.tell_of_container(Event::PostCreateContainer, &container).await;
                Ok(id)
            }
            Err(error) => {
                if let Err(error) = self.remover.remove_files(&id).await {
                    tracing::warn!("cannot undo the failed container {id}: {error}");
                }
                self.inventory.containers.remove(&id);
                Err(status(error))
            }
        }
    }

    fn describe_container(&self, sandbox: &Sandbox, config: &ContainerConfig, image: &Image) -> io::Result<Record> {
        let id: ContainerId = new_id()?;
        let pod = sandbox.record().clone();
        if security(config).is_some_and(|asked| asked.privileged) && !pod.privileged {
            return Err(invalid_request("a privileged container needs a privileged sandbox"));
        }
        let options = security(config).and_then(|asked| asked.namespace_options.clone()).unwrap_or_default();
        if options.userns_options.is_some() && own_ids(&options) != own_ids(&pod.namespaces()) {
            return Err(invalid_request("the container's user namespace differs from its sandbox's"));
        }
        let pids_of = match options.pid() {
            NamespaceMode::Pod if pod.namespaces().pid() == NamespaceMode::Pod => sandbox.id.to_string(),
            NamespaceMode::Target => {
                let target =
                    self.inventory.containers.get(&options.target_id).ok().filter(|it| it.sandbox_id == sandbox.id);
                let target = target.filter(|target| target.state() == ContainerState::Running);
                target
                    .ok_or_else(|| {
                        invalid_request(format!("the target container {} does not run in this pod", options.target_id))
                    })?
                    .id
                    .to_string()
            }
            _ => String::new(),
        };
        let (stop_signal, named_signal) = signals::stop_signal(config.stop_signal, &image.config.stop_signal)?;
        let asked = config.image.clone().unwrap_or_default();
        let log = (!pod.log_directory.is_empty() && !config.log_path.is_empty())
            .then(|| Path::new(&pod.log_directory).join(config.log_path.trim_start_matches('/')));
        let resources = config.linux.as_ref().and_then(|linux| linux.resources.clone());
        let shown = image.tags.iter().find(|tag| tag.ends_with(&asked.user_specified_image)).or(image.tags.first());
        Ok(Record {
            sandbox_id: sandbox.id.to_string(),
            leaf: Leaf::new(self.settings.driver(), &pod.cgroup_parent, &id)?,
            stdin: config.stdin,
            stdin_once: config.stdin_once,
            tty: config.tty,
            stop_signal,
            pids_of,
            gvisor: pod.gvisor,
            status: cri::ContainerStatus {
                id: id.into(),
                metadata: Some(
                    config.metadata.clone().ok_or_else(|| invalid_request("the container has no metadata"))?,
                ),
                created_at: sys::now(),
                image_ref: reference(image, &asked),
                image_id: image.id.to_string(),
                image: Some(cri::ImageSpec { image: shown.unwrap_or(&asked.image).clone(), ..asked }),
                labels: config.labels.clone(),
                annotations: config.annotations.clone(),
                mounts: config.mounts.clone(),
                log_path: log.map(|path| path.to_string_lossy().into()).unwrap_or_default(),
                resources: Some(cri::ContainerResources {
                    linux: Some(resources.unwrap_or_default()),
                    requested: None,
                }),
                stop_signal: named_signal,
                ..Default::default()
            },
            ..Record::default()
        })
    }

    fn prepare(
        &self,
        sandbox: &Sandbox,
        config: &ContainerConfig,
        image: &Image,
        mut record: Record,
    ) -> io::Result<Record> {
        let id = ContainerId::from(record.status.id.as_str());
        let pod = sandbox.record().clone();
        let run = self.folders.run_of(&id);
        let data = self.folders.data_of(&id);
        [&run, &data]
            .into_iter()
            .try_for_each(|folder| fs::create_dir(folder).context(|| format!("create {}", folder.display())))?;
        let lease = |name: &str| {
            let image =
                self.images.resolve(name).ok_or_else(|| invalid_request(format!("image {name:?} not found")))?;
            self.images.lease(&image, &id).map_err(|error| io::Error::other(error.to_string()))
        };
        let namespaces = pod.namespaces();
        let asked = security(config).and_then(|asked| asked.namespace_options.as_ref()).map(|options| options.pid());
        let host_pids = match asked.unwrap_or(NamespaceMode::Pod) {
            NamespaceMode::Node => true,
            NamespaceMode::Pod => namespaces.pid() == NamespaceMode::Node,
            NamespaceMode::Container | NamespaceMode::Target => false,
        };
        let mut launch = launch::plan(Inputs {
            id: &id,
            config,
            image_id: image.id.as_str(),
            image: &image.config,
            lease: &lease,
            accounts: &self.accounts,
            folders: &self.folders,
            cgroup: &record.leaf.path,
            own_pids: !host_pids && record.pids_of.is_empty(),
            hostname: &pod.hostname,
            pins: sandbox.files.pins(&namespaces),
            ids: own_ids(&namespaces),
            pod_files: sandbox.files.shared(&namespaces),
            handler: self.settings.handler(&pod.status.runtime_handler)?,
        })?;
        if pod.gvisor {
            let pids_of = if launch.own_pids { id.to_string() } else { record.pids_of.clone() };
            let pids_of = Some(pids_of).filter(|owner| *owner != *sandbox.id);
            launch.gvisor = Some(Gvisor { pids_of, ..Gvisor::of_pod(&sandbox.id, &sandbox.files.run, &pod.hostname) });
        }
        process::store(&run.join(file::LAUNCH), &launch)?;
        if let Some(folder) = Path::new(&record.status.log_path).parent() {
            fs::create_dir_all(folder).context(|| format!("create {}", folder.display()))?;
        }

        record.needs_release = launch.needs_release();
        let launch::Process { uid, gid, groups, .. } = launch.process;
        let user = cri::LinuxContainerUser {
            uid: uid.into(),
            gid: gid.into(),
            supplemental_groups: groups.into_iter().map(i64::from).collect(),
        };
        record.status.user = Some(cri::ContainerUser { linux: Some(user) });

        Ok(record)
    }
}
