//! Merges the pod sources, admits pods, and keeps one worker for each.

mod admitting;
mod changes;
mod leftovers;
mod mirrors;
mod resizing;
mod reviving;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use coracle_base::quantity::Amount;
use coracle_cluster::api;
use coracle_cluster::events::Recorder;
use coracle_proto::cri::RuntimeService;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use self::leftovers::Leftovers;
pub use self::leftovers::{OWNER, own_name};
use self::mirrors::Mirrors;
use super::report::{Crowd, Journal, Line, Reporter, Standing};
use super::wish::{Gate, Mirror, Wish};
use super::worker;
use super::worker::WorkerHandles;
use crate::admission::Claim;
use crate::config::Config;
use crate::node::Node;
use crate::plugins::Devices;
use crate::pod_table::{Endings, Entry, Pods};
use crate::resources::{Cgroups, Cpus};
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
    pub cpus: Arc<Cpus>,
    pub devices: Devices,
}

pub struct Supervisor {
    with: SupervisorHandles,
    for_workers: Arc<WorkerHandles>,
    pods: Pods,
    client: Option<api::Client>,
    offline: Option<OfflinePods>,
    /// By UID.
    slots: BTreeMap<String, Slot>,
    /// Those that have yet to list their pods.
    unheard: HashSet<Source>,
    mirrors: Mirrors,
    crowd: Crowd,
    evictions: Line,
    leftovers: Leftovers,
    workers: JoinSet<String>,
    /// What the Burstable class was last weighted for.
    burstable_cpu: Option<Amount>,
}

struct Slot {
    source: Source,
    /// As its source has it, which may be more than has been granted.
    wanted: Arc<Pod>,
    wish: watch::Sender<Wish>,
    nudge: Arc<Notify>,
    /// What it holds of the node, from its admission until it stops or is removed.
    claim: Option<Claim>,
    /// The pods that must stop before it starts.
    after: Vec<String>,
    arrived: Instant,
    /// The same pod, which came back while this one was being cleared away.
    successor: Option<Pod>,
}

impl Slot {
    fn removed(&self) -> bool {
        self.wish.borrow().removed
    }
}

impl Supervisor {
    /// Nothing is cleared away before the one of `sources` that it came from has listed its pods.
    pub fn new(
        with: SupervisorHandles,
        for_workers: WorkerHandles,
        pods: Pods,
        client: Option<api::Client>,
        offline: Option<OfflinePods>,
        sources: &[Source],
    ) -> Self {
        Self {
            with,
            for_workers: Arc::new(for_workers),
            mirrors: Mirrors::new(client.clone()),
            unheard: sources.iter().copied().collect(),
            slots: BTreeMap::new(),
            crowd: Crowd::default(),
            evictions: Line::default(),
            leftovers: Leftovers::default(),
            workers: JoinSet::new(),
            burstable_cpu: None,
            pods,
            client,
            offline,
        }
    }

    /// Runs until it is dropped, which stops no container.
    pub async fn run(mut self, mut updates: mpsc::Receiver<Update>, mut endings: Endings) {
        let (mut news, _listener) = changes::listen(self.with.runtime.clone());
        self.leftovers = Leftovers::find(&*self.with.runtime, self.unheard.contains(&Source::Run)).await;
        let mut facts = self.with.node.facts();
        let mut table = self.pods.changes();
        let mut host_ips = facts.borrow().ips.clone();
        loop {
            // A round looks at every pod, so it takes in all that has come meanwhile.
            for _ in 0..updates.len() {
                updates.try_recv().into_iter().for_each(|update| self.apply(update));
            }
            table.mark_unchanged();
            let wake = self.admit().await;
            self.resize();
            self.revive();
            self.weigh().await;
            // News of a container concerns its worker alone.
            loop {
                tokio::select! {
                    Some(uid) = news.recv() => {
                        self.nudge(uid.as_deref());
                        continue;
                    }
                    Some(update) = updates.recv() => self.apply(update),
                    Some((uid, ending)) = endings.0.recv() => {
                        self.edit(&uid, |wish| wish.ending = Some(ending));
                    }
                    Some(ended) = self.workers.join_next() => match ended {
                        Ok(uid) => self.retire(&uid),
                        Err(error) => std::panic::resume_unwind(error.into_panic()),
                    },
                    Ok(()) = table.changed() => {}
                    Ok(()) = facts.changed() => {
                        if std::mem::replace(&mut host_ips, facts.borrow().ips.clone()) != host_ips {
                            self.nudge(None);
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
                    self.hand_out_mirrors();
                }
            }
            Update::Deleted(pod) if pod.annotation(MIRROR).is_some() => {
                self.mirrors.set(pod.title(), None);
                self.hand_out_mirrors();
            }
            Update::Deleted(pod) => {
                // Its last version has the grace period that the deletion asked for.
                let uid = pod.uid().to_owned();
                if self.slots.contains_key(&uid) {
                    self.put(Source::Api, *pod);
                    self.remove(&uid);
                }
            }
            Update::Listed(Listing { source, pods, spared, complete }) => {
                let listed: HashSet<&str> = pods.iter().map(PodExt::uid).collect();
                let unlisted =
                    self.slots.iter().filter(|(uid, slot)| slot.source == source && !listed.contains(uid.as_str()));
                for uid in unlisted.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
                    self.remove(&uid);
                }
                if complete {
                    self.unheard.remove(&source);
                    for orphan in self.leftovers.orphans(source, &listed, &spared, &self.unheard) {
                        self.adopt(orphan);
                    }
                }
                if source == Source::Api && complete {
                    self.mirrors.reset();
                    self.offline.iter().for_each(|copy| copy.retain(&listed));
                }
                pods.into_iter().for_each(|pod| self.put(source, pod));
                self.hand_out_mirrors();
                if self.unheard.is_empty() && !self.pods.table.borrow().synced {
                    self.sweep();
                    self.pods.edit(|table| table.synced = true);
                }
            }
        }
    }

    fn put(&mut self, source: Source, mut pod: Pod) {
        if pod.annotation(MIRROR).is_some() && source == Source::Api {
            return self.mirrors.set(pod.title(), Some(Arc::new(pod)));
        }
        let uid = pod.uid().to_owned();
        let seen = self.slots.get(&uid).and_then(|slot| slot.wanted.annotation(SEEN)).map(str::to_owned);
        let annotations = pod.metadata.annotations.get_or_insert_default();
        match seen {
            Some(seen) => drop(annotations.insert(SEEN.to_owned(), seen)),
            None => drop(annotations.entry(SEEN.to_owned()).or_insert_with(|| jiff::Timestamp::now().to_string())),
        }
        match self.slots.get_mut(&uid) {
            Some(slot) if slot.removed() => (slot.source, slot.successor) = (source, Some(pod)),
            Some(slot) if *slot.wanted == pod => {}
            Some(slot) => {
                // A clone has none of the spare capacity that parsing leaves.
                slot.wanted = Arc::new(pod.clone());
                let granted = resizing::with_sizes_of(&slot.wanted, &slot.wish.borrow().pod);
                self.edit(&uid, |wish| wish.pod = granted);
            }
            None => self.add(source, Arc::new(pod.clone()), false),
        }
    }

    fn add(&mut self, source: Source, wanted: Arc<Pod>, removed: bool) {
        let uid = wanted.uid().to_owned();
        let pod = resizing::as_last_granted(&wanted);
        let status = Arc::new(pod.status.clone().unwrap_or_default());
        let entry =
            Entry { pod: pod.clone(), status: status.clone(), mirror_uid: None, removed, history: Default::default() };
        self.pods.edit(|table| drop(table.entries.insert(uid.clone(), entry)));

        let journal = Journal::new(&pod, &self.with.config, self.offline.as_ref());
        let wish = Wish { pod, gate: Gate::Shut, removed, ending: None, pending_resize: None, mirror: Mirror::Unknown };
        let (wish, wishes) = watch::channel(wish);
        let (standing, standings) = watch::channel(Standing { status, released: false, natural: true });
        let nudge = Arc::new(Notify::new());
        let slot = Slot {
            source,
            wanted,
            wish,
            nudge: nudge.clone(),
            claim: None,
            after: Vec::new(),
            arrived: Instant::now(),
            successor: None,
        };
        self.slots.insert(uid.clone(), slot);

        let with = self.for_workers.clone();
        let pods = self.pods.clone();
        let client = self.client.clone();
        let crowd = self.crowd.clone();
        let evictions = self.evictions.clone();
        self.workers.spawn(async move {
            let reporter = client.map(|client| Reporter::new(client, with.node.clone(), &journal));
            let reporting = futures::future::OptionFuture::from(
                reporter.map(|reporter| reporter.run(crowd, evictions, wishes.clone(), standings.clone())),
            );
            let beside = async {
                tokio::join!(reporting, journal.follow(wishes.clone(), standings.clone()));
                std::future::pending().await
            };
            tokio::select! {
                () = worker::run(with, pods, wishes.clone(), standing, &journal, &nudge) => {}
                () = beside => {}
            }
            journal.erase().await;
            uid
        });
    }

    /// Clears away a pod that no source wants.
    fn adopt(&mut self, orphan: Pod) {
        if !self.slots.contains_key(orphan.uid()) {
            tracing::info!(pod = orphan.title(), uid = orphan.uid(), "clearing away a pod that is no longer wanted");
            self.add(Source::of(&orphan), Arc::new(orphan), true);
        }
    }

    fn remove(&mut self, uid: &str) {
        if let Some(slot) = self.slots.get_mut(uid) {
            slot.successor = None;
        }
        self.edit(uid, |wish| wish.removed = true);
    }

    fn retire(&mut self, uid: &str) {
        let Some(slot) = self.slots.remove(uid) else { return };
        self.pods.edit(|table| drop(table.entries.remove(uid)));
        self.leftovers.forget(uid);
        series::forget_pod(slot.wanted.name(), uid);
        match slot.successor {
            Some(pod) => self.put(slot.source, pod),
            None => self.with.events.forget(uid),
        }
        if slot.wanted.is_static() {
            self.hand_out_mirrors();
        }
    }

    /// Changes what is wished of a pod, and its entry in the table with it.
    fn edit(&self, uid: &str, edit: impl FnOnce(&mut Wish)) {
        let Some(slot) = self.slots.get(uid) else { return };
        slot.wish.send_modify(edit);
        let wish = slot.wish.borrow().clone();
        self.pods.edit(|table| {
            if let Some(entry) = table.entries.get_mut(uid) {
                entry.mirror_uid =
                    wish.published().filter(|_| wish.pod.is_static()).map(|mirror| mirror.uid().to_owned());
                (entry.pod, entry.removed) = (wish.pod, wish.removed);
            }
        });
    }

    /// Has one worker look at the runtime again, or all of them.
    fn nudge(&self, uid: Option<&str>) {
        match uid {
            Some(uid) => self.slots.get(uid).into_iter().for_each(|slot| slot.nudge.notify_one()),
            None => self.slots.values().for_each(|slot| slot.nudge.notify_one()),
        }
    }
}
