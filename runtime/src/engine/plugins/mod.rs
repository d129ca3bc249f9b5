//! What NRI plugins are told of pods and containers, and what becomes of their answers.
//!
//! `serve` takes plugins in, `view` describes things to them, and `create` has them adjust a new container.

mod create;
mod serve;
mod view;

use std::io;
use std::sync::Arc;

use coracle_proto::cri::LinuxContainerResources;
use coracle_proto::nri::{self, Event, EventRequest};
use prost::Message;
use tokio::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard};

pub use self::create::NewContainer;
pub use self::serve::PluginServer;
use super::container::Container;
use super::inventory::Inventory;
use super::records::Records;
use super::sandbox::Sandbox;
use super::update::{note_request, update_limits};
use crate::error::blocking;
use crate::folders::Folders;
use crate::nri::{Changes, Plugin, resources};

pub struct Plugins {
    folders: Folders,
    inventory: Arc<Inventory>,
    records: Arc<Records>,
    /// By index. Held during an event, since plugins expect one at a time.
    all: Mutex<Vec<Arc<Plugin>>>,
    /// Exclusive while a plugin is told of all that exists.
    joining: RwLock<()>,
}

/// One event's hold on the plugins.
type Turn<'a> = MutexGuard<'a, Vec<Arc<Plugin>>>;

fn warn_of(result: io::Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error}");
    }
}

impl Plugins {
    pub fn new(folders: Folders, inventory: Arc<Inventory>, records: Arc<Records>) -> Self {
        Self { folders, inventory, records, all: Mutex::default(), joining: RwLock::default() }
    }

    /// To be held from the first event of a pod or a container until it is listed, so that no new plugin misses both.
    pub async fn hold_back_new(&self) -> RwLockReadGuard<'_, ()> {
        self.joining.read().await
    }

    /// `None` if no plugin wants the event.
    async fn turn(&self, event: Event) -> Option<Turn<'_>> {
        Some(self.all.lock().await).filter(|all| all.iter().any(|plugin| plugin.wants(event)))
    }

    pub async fn want(&self, event: Event) -> bool {
        self.turn(event).await.is_some()
    }

    async fn describe(&self, container: &Container) -> io::Result<EventRequest> {
        let sandbox = self.inventory.sandboxes.get(&container.sandbox_id).map_err(io::Error::other)?;
        let view = view::Of::container(&self.folders, &sandbox, container);
        let container = Some(blocking(move || Ok(view.read())).await?);
        Ok(EventRequest { pod: view::pod(&sandbox), container, resources: None })
    }

    /// A plugin can refuse only the events that come before the act. Any other failure is logged.
    async fn notify(turn: Turn<'_>, event: Event, request: &EventRequest) -> io::Result<()> {
        for plugin in turn.iter() {
            match plugin.notify(event, request).await {
                Err(refusal) if matches!(event, Event::RunPodSandbox | Event::StartContainer) => return Err(refusal),
                told => warn_of(told),
            }
        }
        Ok(())
    }

    pub async fn run_pod(&self, sandbox: &Sandbox) -> io::Result<()> {
        let told = self.pod_event(Event::RunPodSandbox, sandbox).await;
        if told.is_err() {
            // Those before the one that refused have heard of it.
            self.tell_of_pod(Event::StopPodSandbox, sandbox).await;
            self.tell_of_pod(Event::RemovePodSandbox, sandbox).await;
        }
        told
    }

    async fn pod_event(&self, event: Event, sandbox: &Sandbox) -> io::Result<()> {
        let Some(turn) = self.turn(event).await else { return Ok(()) };
        Box::pin(async {
            Self::notify(turn, event, &EventRequest { pod: view::pod(sandbox), ..Default::default() }).await
        })
        .await
    }

    pub async fn tell_of_pod(&self, event: Event, sandbox: &Sandbox) {
        warn_of(self.pod_event(event, sandbox).await);
    }

    /// The kubelet is about to change the pod's limits, or has.
    pub async fn update_pod(
        &self,
        sandbox: &Arc<Sandbox>,
        overhead: Option<LinuxContainerResources>,
        limits: Option<LinuxContainerResources>,
    ) -> io::Result<()> {
        if let Some(turn) = self.turn(Event::UpdatePodSandbox).await {
            let [overhead, resources] = [&overhead, &limits].map(|given| given.as_ref().map(resources::from_cri));
            let request = nri::UpdatePodRequest { pod: view::pod(sandbox), overhead, resources }.encode_to_vec();
            for plugin in turn.iter() {
                plugin.ask(Event::UpdatePodSandbox, request.clone()).await?;
            }
        }
        sandbox.record().overhead = overhead.map(Box::new);
        sandbox.record().resources = limits.map(Box::new);
        crate::error::unless_missing(self.records.save(sandbox, super::records::Copies::ThisBoot).await)?;
        self.tell_of_pod(Event::PostUpdatePodSandbox, sandbox).await;
        Ok(())
    }

    /// `pid` is that of a process which has yet to run the command.
    async fn container_event(&self, event: Event, container: &Container, pid: Option<i32>) -> io::Result<()> {
        let Some(turn) = self.turn(event).await else { return Ok(()) };
        Box::pin(async {
            let mut request = self.describe(container).await?;
            request.container.iter_mut().zip(pid).for_each(|(container, pid)| container.pid = pid.unsigned_abs());
            Self::notify(turn, event, &request).await
        })
        .await
    }

    pub async fn tell_of_container(&self, event: Event, container: &Container) {
        warn_of(self.container_event(event, container, None).await);
    }

    pub async fn start_container(&self, container: &Container, pid: i32) -> io::Result<()> {
        self.container_event(Event::StartContainer, container, Some(pid)).await
    }

    pub async fn stop_container(&self, container: &Container) {
        let Some(turn) = self.turn(Event::StopContainer).await else { return };
        warn_of(
            Box::pin(async {
                self.tell_of_stop(&turn, &self.describe(container).await?).await;
                io::Result::Ok(())
            })
            .await,
        );
    }

    async fn tell_of_stop(&self, turn: &Turn<'_>, request: &EventRequest) {
        let mut changes = Changes::default();
        for plugin in turn.iter() {
            let updates = plugin.ask(Event::StopContainer, request.encode_to_vec()).await;
            warn_of(updates.and_then(|it| changes.update(&plugin.name, Message::decode(&*it.unwrap_or_default())?)));
        }
        self.apply(changes.updates, Vec::new()).await;
    }

    /// Changes a container's limits as the kubelet has `asked`, and as the plugins then want.
    pub async fn update_container(&self, container: &Arc<Container>, asked: LinuxContainerResources) -> io::Result<()> {
        let _lock = container.operation_lock.lock().await;
        match self.turn(Event::UpdateContainer).await {
            None => update_limits(&self.records, container, asked.clone(), None).await?,
            Some(turn) => Box::pin(self.negotiate_update(turn, container, asked.clone())).await?,
        }
        note_request(&self.records, container, asked).await?;
        self.tell_of_container(Event::PostUpdateContainer, container).await;
        Ok(())
    }

    async fn negotiate_update(
        &self,
        turn: Turn<'_>,
        container: &Arc<Container>,
        asked: LinuxContainerResources,
    ) -> io::Result<()> {
        let mut request = self.describe(container).await?;
        let mut changes = Changes::default();
        let mut limits = resources::from_cri(&asked);
        let is_own = |update: &nri::Update| update.container_id == *container.id;
        for plugin in turn.iter() {
            request.resources = Some(limits.clone());
            let updates = plugin.ask(Event::UpdateContainer, request.encode_to_vec()).await?;
            changes.update(&plugin.name, Message::decode(&*updates.unwrap_or_default())?)?;
            if let Some(own) = changes.updates.iter().find(|update| is_own(update)) {
                // The kubelet's sum of memory and swap does not fit another memory limit.
                limits.memory.swap = limits.memory.swap.filter(|_| own.linux.resources.memory.limit.is_none());
                Changes::overlay(&mut limits, &own.linux.resources)?;
            }
        }
        let is_changed = changes.updates.extract_if(.., |update| is_own(update)).count() > 0;
        self.apply(changes.updates, changes.evictions).await;
        match is_changed {
            true => self.update_one(container, &limits).await,
            false => update_limits(&self.records, container, asked, None).await,
        }
    }

    async fn update_one(&self, container: &Arc<Container>, asked: &nri::Resources) -> io::Result<()> {
        if !asked.devices.is_empty() {
            return Err(io::Error::other("the devices of a container cannot be changed"));
        }
        // Resource policies name both classes in every update, and containerd applies the rest.
        let asked = nri::Resources { blockio_class: None, rdt_class: None, ..asked.clone() };
        let change = resources::to_cri(&asked, &container.record().resources())?;
        container.record().keep_requested_resources();
        update_limits(&self.records, container, change, asked.pids).await
    }

    /// Returns the updates that have failed and were not allowed to. A container that is gone needs none.
    async fn apply(&self, updates: Vec<nri::Update>, evictions: Vec<nri::Eviction>) -> Vec<nri::Update> {
        for nri::Eviction { container_id, reason } in evictions {
            if let Ok(container) = self.inventory.containers.get(&container_id) {
                tracing::info!("an NRI plugin evicts container {}: {reason:?}", container.id);
                container.killed.store(true, std::sync::atomic::Ordering::Relaxed);
                warn_of(container.running().map_or(Ok(()), |process| crate::sys::signal(&*process, libc::SIGKILL)));
            }
        }
        let mut failed = Vec::new();
        for update in updates {
            let Ok(container) = self.inventory.containers.get(&update.container_id) else { continue };
            if let Err(error) = self.update_one(&container, &update.linux.resources).await
                && !update.ignore_failure
            {
                tracing::warn!("cannot update container {} for an NRI plugin: {error}", container.id);
                failed.push(update);
            }
        }
        failed
    }
}
