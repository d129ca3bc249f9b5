//! Merges the pod sources, admits pods, and keeps one worker for each.

mod admitting;
mod allocating;
mod changes;
mod debugging;
mod leftovers;
mod mirrors;
mod resizing;
mod restarting;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use coracle_base::id::PodUid;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_proto::cri::RuntimeService;
use coracle_runtime::cgroups::Limits;
use futures::StreamExt;
use futures::future::AbortHandle;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use self::admitting::Allocation;
use self::allocating::Allocator;
use self::leftovers::Leftovers;
pub use self::leftovers::{OWNER, own_name};
use self::mirrors::Mirrors;
use self::restarting::RestartBackoff;
use super::desired::{Admission, DesiredPod, Mirror};
use super::report::{ActualState, Checkpoint, DelayedStatuses, EvictionQueue, Reporter};
use super::worker;
use super::worker::WorkerHandles;
use crate::admission::Reservation;
use crate::config::Config;
use crate::node::Node;
use crate::plugins::Devices;
use crate::pod_table::{Entry, Pods, Request, Requests};
use crate::resources::{Cgroups, Pinning, Qos};
use crate::series;
use crate::sources::offline::OfflinePods;
use crate::sources::{Listing, Source, Update};
use crate::spec::{MIRROR, PodExt, SEEN};

/// What admitting pods, and finding those that are left over, takes.
pub struct SupervisorHandles {
    pub config: Arc<Config>,
    pub runtime: Arc<dyn RuntimeService>,
    pub node: Node,
    pub events: Recorder,
    pub cgroups: Cgroups,
    pub pinning: Arc<Pinning>,
    pub devices: Devices,
}

pub struct Supervisor {
    handles: SupervisorHandles,
    for_workers: Arc<WorkerHandles>,
    pods: Pods,
    client: Option<api::Client>,
    offline: Option<OfflinePods>,
    managed_pods: BTreeMap<PodUid, ManagedPod>,
    /// Those that have yet to list their pods.
    unsynced: HashSet<Source>,
    mirrors: Mirrors,
    delayed: DelayedStatuses,
    evictions: EvictionQueue,
    leftovers: Leftovers,
    workers: JoinSet<PodUid>,
    allocator: Allocator,
    /// They run within the supervisor's own task, so one that is aborted takes nothing more.
    allocations: FuturesUnordered<Allocation>,
    /// They outlast the worker of a pod that starts afresh.
    restart_backoffs: HashMap<PodUid, RestartBackoff>,
    /// What the cgroups of the classes were last given.
    class_limits: Vec<(Qos, Limits)>,
}

struct ManagedPod {
    source: Source,
    /// As its source has it, which may be more than has been granted.
    wanted: Arc<Pod>,
    desired: watch::Sender<DesiredPod>,
    runtime_changed: Arc<Notify>,
    /// What it holds of the node, from its admission until it stops or is removed.
    reservation: Option<Reservation>,
    /// The pods that must stop before it starts.
    after: Vec<PodUid>,
    /// While its CPUs and devices are being allocated.
    allocation: Option<AbortHandle>,
    arrived: Instant,
    /// The same pod, which came back while this one was being cleared away.
    successor: Option<Box<Pod>>,
}

impl ManagedPod {
    fn removed(&self) -> bool {
        self.desired.borrow().removed
    }
}

impl Supervisor {
    /// Nothing is cleared away before the one of `sources` that it came from has listed its pods.
    pub fn new(
        handles: SupervisorHandles,
        for_workers: WorkerHandles,
        pods: Pods,
        client: Option<api::Client>,
        offline: Option<OfflinePods>,
        sources: &[Source],
    ) -> Self {
        Self {
            allocator: Allocator {
                pinning: handles.pinning.clone(),
                devices: handles.devices.clone(),
                pods: pods.clone(),
            },
            allocations: FuturesUnordered::new(),
            restart_backoffs: HashMap::new(),
            handles,
            for_workers: Arc::new(for_workers),
            mirrors: Mirrors::new(client.clone()),
            unsynced: sources.iter().copied().collect(),
            managed_pods: BTreeMap::new(),
            delayed: DelayedStatuses::default(),
            evictions: EvictionQueue::default(),
            leftovers: Leftovers::default(),
            workers: JoinSet::new(),
            class_limits: Vec::new(),
            pods,
            client,
            offline,
        }
    }

    /// Runs until it is dropped, which stops no container.
    pub async fn run(mut self, mut updates: mpsc::Receiver<Update>, mut requests: Requests) {
        let (mut changes, _listener) = changes::listen(self.handles.runtime.clone());
        self.leftovers = Leftovers::find(&*self.handles.runtime, self.unsynced.contains(&Source::Run)).await;
        let mut facts = self.handles.node.facts();
        let mut table = self.pods.changes();
        let mut health = self.handles.devices.health_changes();
        let mut host_ips = facts.borrow().ips.clone();
        loop {
            // A round looks at every pod, so it takes in all that has come meanwhile.
            for _ in 0..updates.len() {
                updates.try_recv().into_iter().for_each(|update| self.apply(update));
            }
            if self.unsynced.is_empty() && !self.pods.table.borrow().synced {
                self.sweep().await;
                self.pods.edit(|table| table.synced = true);
            }
            table.mark_unchanged();
            let wake = self.admit().into_iter().chain(self.restart_evicted(Instant::now())).min();
            self.retry_refused();
            self.resize();
            self.update_class_cgroups().await;
            // News of a container concerns its worker alone.
            loop {
                tokio::select! {
                    Some(uid) = changes.recv() => {
                        self.runtime_changed(uid.as_ref());
                        continue;
                    }
                    Ok(()) = health.changed() => {
                        self.handles.devices.users().iter().for_each(|uid| self.runtime_changed(Some(uid)));
                        continue;
                    }
                    Some(update) = updates.recv() => self.apply(update),
                    Some((uid, request)) = requests.0.recv() => match request {
                        Request::End(ending) => self.edit(&uid, |desired| desired.ending = Some(ending)),
                        Request::Debug(container) => self.add_ephemeral_container(&uid, *container),
                    },
                    Some(ended) = self.workers.join_next() => match ended {
                        Ok(uid) => self.remove_worker(&uid),
                        Err(error) => std::panic::resume_unwind(error.into_panic()),
                    },
                    Some(allocated) = self.allocations.next() => {
                        allocated.into_iter().for_each(|(uid, outcome)| self.finish_admission(&uid, outcome));
                    }
                    Ok(()) = table.changed() => {}
                    Ok(()) = facts.changed() => {
                        if std::mem::replace(&mut host_ips, facts.borrow().ips.clone()) != host_ips {
                            self.runtime_changed(None);
                        }
                    }
                    () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now).into()), if wake.is_some() => {}
                }
                break;
            }
        }
    }

    fn apply(&mut self, update: Update) {
        match update {
            Update::Changed(pod) => {
                let mirror = pod.annotation(MIRROR).is_some();
                self.put(Source::Api, *pod);
                if mirror {
                    self.sync_mirrors();
                }
            }
            Update::Deleted(pod) if pod.annotation(MIRROR).is_some() => {
                self.mirrors.set(pod.title(), None);
                self.sync_mirrors();
            }
            Update::Deleted(pod) => {
                // Its last version has the grace period that the deletion asked for.
                let uid = pod.pod_uid();
                if self.managed_pods.contains_key(&uid) {
                    self.put(Source::Api, *pod);
                    self.remove(&uid);
                }
            }
            Update::Put(source, pod) => self.put(source, *pod),
            Update::Removed(uid) => self.remove(&uid),
            Update::Listed(Listing { source, pods, spared, complete }) => {
                let listed: HashSet<&str> = pods.iter().map(PodExt::uid).collect();
                let unlisted = self
                    .managed_pods
                    .iter()
                    .filter(|(uid, managed)| managed.source == source && !listed.contains(uid.as_str()));
                for uid in unlisted.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
                    self.remove(&uid);
                }
                if complete {
                    self.unsynced.remove(&source);
                    for orphan in self.leftovers.orphans(source, &pods, &spared, &self.unsynced) {
                        self.adopt(orphan);
                    }
                }
                if source == Source::Api && complete {
                    self.mirrors.reset();
                    self.offline.iter().for_each(|copy| copy.retain(&listed));
                }
                pods.into_iter().for_each(|pod| self.put(source, pod));
                self.sync_mirrors();
            }
        }
    }

    fn put(&mut self, source: Source, mut pod: Pod) {
        if pod.annotation(MIRROR).is_some() && source == Source::Api {
            return self.mirrors.set(pod.title(), Some(Arc::new(pod)));
        }
        let uid = pod.pod_uid();
        let is_edited = |managed: &ManagedPod| managed.wanted.is_replaced_by(&pod);
        if self.managed_pods.get(&uid).is_some_and(is_edited) {
            self.remove(&uid);
            self.restart_backoffs.remove(&uid);
        } else if let Some(outdated) = self.leftovers.take_if_replaced_by(&pod) {
            self.adopt(outdated);
        }
        self.keep_ephemeral_containers(&mut pod);
        let seen = self.managed_pods.get(&uid).and_then(|managed| managed.wanted.annotation(SEEN)).map(str::to_owned);
        let annotations = pod.metadata.annotations.get_or_insert_default();
        match seen {
            Some(seen) => drop(annotations.insert(SEEN.to_owned(), seen)),
            None => drop(annotations.entry(SEEN.to_owned()).or_insert_with(|| jiff::Timestamp::now().to_string())),
        }
        match self.managed_pods.get_mut(&uid) {
            Some(managed) if managed.removed() => {
                managed.source = source;
                managed.successor = Some(Box::new(pod));
            }
            Some(managed) if *managed.wanted == pod => {}
            Some(managed) => {
                // A clone has none of the spare capacity that parsing leaves.
                managed.wanted = Arc::new(pod.clone());
                let granted = resizing::with_sizes_of(&managed.wanted, &managed.desired.borrow().pod);
                self.edit(&uid, |desired| desired.pod = granted);
            }
            None => self.add(source, Arc::new(pod.clone()), false),
        }
    }

    fn add(&mut self, source: Source, wanted: Arc<Pod>, removed: bool) {
        let uid = wanted.pod_uid();
        let pod = resizing::as_last_granted(&wanted);
        let status = Arc::new(pod.status.clone().unwrap_or_default());
        let entry =
            Entry { pod: pod.clone(), status: status.clone(), mirror_uid: None, removed, history: Default::default() };
        self.pods.edit(|table| drop(table.entries.insert(uid.clone(), entry)));

        let checkpoint = Checkpoint::new(&pod, &self.handles.config, self.offline.as_ref());
        let desired = DesiredPod {
            pod,
            admission: Admission::Pending,
            removed,
            ending: None,
            pending_resize: None,
            mirror: Mirror::Unknown,
        };
        let (desired, desired_changes) = watch::channel(desired);
        let (actual, actual_changes) =
            watch::channel(ActualState { status, ended_by_itself: true, ..ActualState::default() });
        let runtime_changed = Arc::new(Notify::new());
        let managed = ManagedPod {
            source,
            wanted,
            desired,
            runtime_changed: runtime_changed.clone(),
            reservation: None,
            after: Vec::new(),
            allocation: None,
            arrived: Instant::now(),
            successor: None,
        };
        self.managed_pods.insert(uid.clone(), managed);

        let handles = self.for_workers.clone();
        let pods = self.pods.clone();
        let client = self.client.clone();
        let delayed = self.delayed.clone();
        let evictions = self.evictions.clone();
        self.workers.spawn(async move {
            let reporter = client.map(|client| Reporter::new(client, handles.node.clone(), &checkpoint));
            let reporting = futures::future::OptionFuture::from(
                reporter
                    .map(|reporter| reporter.run(delayed, evictions, desired_changes.clone(), actual_changes.clone())),
            );
            let beside = async {
                tokio::join!(reporting, checkpoint.follow(desired_changes.clone(), actual_changes.clone()));
                std::future::pending().await
            };
            tokio::select! {
                () = worker::run(handles, pods, desired_changes.clone(), actual, &checkpoint, &runtime_changed) => {}
                () = beside => {}
            }
            checkpoint.erase().await;
            uid
        });
    }

    /// Clears away a pod that no source wants.
    fn adopt(&mut self, orphan: Pod) {
        if !self.managed_pods.contains_key(&orphan.pod_uid()) {
            tracing::info!(pod = orphan.title(), uid = orphan.uid(), "clearing away a pod that is no longer wanted");
            self.add(Source::of(&orphan), Arc::new(orphan), true);
        }
    }

    fn remove(&mut self, uid: &PodUid) {
        if let Some(managed) = self.managed_pods.get_mut(uid) {
            managed.successor = None;
        }
        self.edit(uid, |desired| desired.removed = true);
    }

    fn remove_worker(&mut self, uid: &PodUid) {
        let Some(managed) = self.managed_pods.remove(uid) else { return };
        self.pods.edit(|table| drop(table.entries.remove(uid)));
        self.leftovers.forget(uid);
        series::forget_pod(managed.wanted.name(), uid);
        match managed.successor {
            Some(pod) => self.put(managed.source, *pod),
            None => {
                self.handles.events.forget(uid);
                self.restart_backoffs.remove(uid);
            }
        }
        if managed.wanted.is_static() {
            self.sync_mirrors();
        }
    }

    /// Changes what is desired of a pod, and its entry in the table with it.
    fn edit(&self, uid: &PodUid, edit: impl FnOnce(&mut DesiredPod)) {
        let Some(managed) = self.managed_pods.get(uid) else { return };
        managed.desired.send_modify(edit);
        let desired = managed.desired.borrow().clone();
        self.pods.edit(|table| {
            if let Some(entry) = table.entries.get_mut(uid) {
                entry.mirror_uid =
                    desired.published().filter(|_| desired.pod.is_static()).map(|mirror| mirror.uid().to_owned());
                entry.pod = desired.pod;
                entry.removed = desired.removed;
            }
        });
    }

    /// Has one worker look at the runtime again, or all of them.
    fn runtime_changed(&self, uid: Option<&PodUid>) {
        match uid {
            Some(uid) => {
                self.managed_pods.get(uid).into_iter().for_each(|managed| managed.runtime_changed.notify_one())
            }
            None => self.managed_pods.values().for_each(|managed| managed.runtime_changed.notify_one()),
        }
    }
}
