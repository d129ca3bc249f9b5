//! The plugins' say in a new container.

use std::io;

use coracle_base::id::ContainerId;
use coracle_proto::cri::ContainerConfig;
use coracle_proto::nri::{self, Adjustment, Event, EventRequest};
use prost::Message;

use super::{Plugins, Turn, view, warn_of};
use crate::cgroups::{Driver, Leaf};
use crate::engine::container::Record;
use crate::engine::sandbox::Sandbox;
use crate::engine::sandbox_files::check_sysctl;
use crate::error::{Context, blocking, invalid_request};
use crate::folders::{Folders, file, shared};
use crate::keeper::KeeperClient;
use crate::launch::{self, Launch};
use crate::nri::{Changes, removed, resources};
use crate::process;
use crate::protocol::Job;

/// A container that has its `launch.json`, and no stored record yet.
pub struct NewContainer<'a> {
    pub sandbox: &'a Sandbox,
    pub config: &'a ContainerConfig,
    pub record: Record,
    pub driver: Driver,
    pub reaper: &'a KeeperClient,
}

/// The container's group is removed with all that runs in it, so it is always one that is named for the container.
fn leaf_at(path: &str, driver: Driver, id: &str) -> io::Result<Leaf> {
    let parent = match path.split_once(':') {
        Some((slice, _)) if driver == Driver::Systemd => slice,
        _ => path.strip_suffix(id).filter(|parent| parent.ends_with('/')).unwrap_or(path),
    };
    Leaf::new(driver, parent, id)
}

/// Changes the record and the stored launch. Returns the job that sets the sysctls, if there are any. Blocks.
fn take(folders: &Folders, record: &mut Record, driver: Driver, asked: Adjustment) -> io::Result<Option<Job>> {
    let id = ContainerId::from(record.status.id.as_str());
    let folder = folders.run_of(&id);
    let mut launch = Launch::load(&folder)?;
    let linux = asked.linux.clone();
    Changes::edit_map(&mut record.status.annotations, &asked.annotations);
    launch::adjust(&mut launch, asked, &folders.run.join(shared::SECCOMP))?;
    let mut limits = record.resources();
    limits.oom_score_adj = launch.process.oom_score_adj;
    let change = resources::to_cri(&linux.resources, &limits)?;
    record.keep_requested_resources();
    record.set_resources(crate::engine::update::merged(limits, change)?);
    record.pids_limit = linux.resources.pids.unwrap_or(0);
    if !linux.cgroups_path.is_empty() && linux.cgroups_path != record.leaf.path {
        record.leaf = leaf_at(&linux.cgroups_path, driver, &id)?;
        launch.cgroup.clone_from(&record.leaf.path);
    }
    record.needs_release = launch.needs_release();
    for name in linux.sysctl.keys() {
        if record.gvisor || removed(name).is_some() {
            return Err(invalid_request(format!("this change of the sysctl {name:?} is not supported")));
        }
        check_sysctl(name, &launch.pins)?;
    }
    process::store(&folder.join(file::LAUNCH), &launch)?;
    let sysctls = Vec::from_iter(linux.sysctl);
    Ok((!sysctls.is_empty()).then_some(Job::SetSysctls { pins: launch.pins, sysctls }))
}

async fn collect(turn: &Turn<'_>, pod: &nri::PodSandbox, original: &nri::Container) -> io::Result<Changes> {
    let mut changes = Changes::default();
    for plugin in turn.iter().filter(|plugin| plugin.wants(Event::CreateContainer)) {
        let request = EventRequest { pod: pod.clone(), container: Some(changes.adjusted(original)?), resources: None };
        let answer = plugin.ask(Event::CreateContainer, request.encode_to_vec()).await?.unwrap_or_default();
        let nri::CreateResponse { adjust, update, evict } = Message::decode(&*answer)?;
        if update.iter().any(|update| update.container_id == original.id) {
            return Err(io::Error::other(format!(
                "plugin {:?} asked update of {:?} during creation",
                plugin.name, original.id
            )));
        }
        changes.adjust(&plugin.name, &original.id, adjust)?;
        changes.update(&plugin.name, nri::Updates { update, evict })?;
    }
    Ok(changes)
}

/// A validator that hangs has not agreed, so this creation fails. The next goes ahead without it.
async fn validate(
    turn: &Turn<'_>,
    pod: &nri::PodSandbox,
    original: &nri::Container,
    changes: &Changes,
) -> io::Result<()> {
    for plugin in turn.iter().filter(|plugin| plugin.wants(Event::ValidateContainerAdjustment)) {
        let request = nri::ValidateRequest {
            pod: pod.clone(),
            container: original.clone(),
            adjust: changes.adjustment.clone(),
            update: changes.updates.clone(),
            owners: changes.owners.clone(),
            plugins: turn.iter().map(|plugin| plugin.id.clone()).collect(),
        };
        let answer = plugin.ask(Event::ValidateContainerAdjustment, request.encode_to_vec()).await?;
        let answer =
            answer.ok_or_else(|| io::Error::other(format!("validator plugin {} did not answer", plugin.name)))?;
        let nri::ValidateResponse { reject, reason } = Message::decode(&*answer)?;
        if reject {
            let reason = reason.escape_debug();
            return Err(io::Error::other(format!(
                "validator {:?} rejected container adjustment, reason: {reason}",
                plugin.name
            )));
        }
    }
    Ok(())
}

impl Plugins {
    /// The container's record, with its launch, as the plugins want them.
    pub async fn create_container(&self, new: NewContainer<'_>) -> io::Result<Record> {
        let turn = self.all.lock().await;
        let events = [Event::CreateContainer, Event::ValidateContainerAdjustment];
        if !turn.iter().any(|plugin| events.iter().any(|event| plugin.wants(*event))) {
            return Ok(new.record);
        }
        Box::pin(self.negotiate_creation(turn, new)).await
    }

    async fn negotiate_creation(&self, turn: Turn<'_>, new: NewContainer<'_>) -> io::Result<Record> {
        let NewContainer { sandbox, config, mut record, driver, reaper } = new;
        let pod = view::pod(sandbox);
        let folder = self.folders.run_of(&ContainerId::from(record.status.id.as_str()));
        let of = view::Of { pod: sandbox.record().clone(), record: record.clone(), folder, pid: 0 };
        let mut original = blocking(move || Ok(of.read())).await?;
        original.state = nri::state::UNKNOWN;
        original.cdi_devices.clone_from(&config.cdi_devices);
        original.linux.seccomp_profile =
            config.linux.as_ref().and_then(|it| it.security_context.as_ref()?.seccomp.clone());
        let adjusted = async {
            let changes = collect(&turn, &pod, &original).await?;
            validate(&turn, &pod, &original, &changes).await?;
            let Changes { adjustment, updates, evictions, .. } = changes;
            let folders = self.folders.clone();
            let taken =
                blocking(move || take(&folders, &mut record, driver, adjustment).map(|job| (record, job))).await;
            let (record, sysctls) = taken.context(|| "adjust the container as the NRI plugins ask")?;
            if let Some(job) = sysctls {
                reaper.start_worker(&job, &[]).await?.reply().await?;
            }
            self.apply(updates, evictions).await;
            io::Result::Ok(record)
        };
        let adjusted = adjusted.await;
        if adjusted.is_err() {
            // Plugins may have set something aside for it.
            let request = EventRequest { pod, container: Some(original), resources: None };
            self.tell_of_stop(&turn, &request).await;
            warn_of(Self::notify(turn, Event::RemoveContainer, &request).await);
        }
        adjusted
    }
}
