//! Takes back what pods were given. A plugin that keeps failing delays a pod's deletion, but cannot prevent it.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use coracle_base::id::SandboxId;
use coracle_base::task;
use futures::StreamExt;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Inner, Network};
use crate::error::{Error, locked, off_thread};
use crate::pod::PodNetwork;
use crate::record::{self, Attachment, Found};

/// How long a pod's deletion waits for its network to be undone.
const DETACH_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// How many pods are cleared at once after a reboot.
const CONCURRENT_DETACHES: usize = 4;

/// One sandbox's removal. A task of its own tries until it succeeds, whoever still waits for it.
#[derive(Clone)]
pub(super) struct Progress {
    deadline: Instant,
    /// What the latest attempt came to.
    outcome: watch::Receiver<Option<Result<(), String>>>,
}

impl Network {
    /// Takes back all that the pod was given. It succeeds for an unknown pod, and after its namespace is gone.
    ///
    /// It also succeeds once it has been tried for `DETACH_TIMEOUT`. The attempts then go on, also after a restart.
    pub async fn detach(&self, id: &SandboxId) -> Result<(), Error> {
        record::check_id(id)?;
        let Progress { deadline, mut outcome } =
            locked(&self.0.detaching).entry(id.clone()).or_insert_with(|| self.start_detach(id.clone())).clone();
        match tokio::time::timeout_at(deadline, outcome.wait_for(Option::is_some))
            .await
            .map(|seen| seen.map(|it| it.clone()))
        {
            Ok(Ok(Some(Ok(())))) => Ok(()),
            Ok(Ok(Some(Err(cause)))) if Instant::now() < deadline => Err(Error::NotDetached(cause)),
            _ => {
                warn!("sandbox {id} goes before its network is undone; the node keeps trying");
                Ok(())
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn expire_detach_deadlines(&self) {
        locked(&self.0.detaching).values_mut().for_each(|progress| progress.deadline = Instant::now());
    }

    fn start_detach(&self, id: SandboxId) -> Progress {
        let (sender, outcome) = watch::channel(None);
        let network = Arc::downgrade(&self.0);
        task::spawn(async move {
            let mut pause = FIRST_RETRY;
            while let Some(network) = network.upgrade().map(Network) {
                let Err(cause) = network.undo(&id).await else {
                    locked(&network.0.detaching).remove(&id);
                    if let Some(Err(_)) = sender.send_replace(Some(Ok(()))) {
                        info!("the network of sandbox {id} is undone at last");
                    }
                    return;
                };
                drop(network);
                warn!("cannot undo the network of sandbox {id}, trying again in {pause:?}: {cause}");
                sender.send_replace(Some(Err(cause.to_string())));
                tokio::time::sleep(pause).await;
                pause = LONGEST_RETRY.min(pause * 2);
            }
        });
        Progress { deadline: Instant::now() + DETACH_TIMEOUT, outcome }
    }

    /// One attempt.
    pub(super) async fn undo(&self, id: &SandboxId) -> Result<(), Error> {
        record::check_id(id)?;
        let Inner { records, bridge, plugins, cni_calls, inherited, .. } = &*self.0;
        bridge.release(id).await?;
        self.forget(id);
        let reader = records.clone();
        let own = id.clone();
        let log = records.path(id, "log");
        match off_thread(move || reader.read(&own)).await? {
            Found::Nothing => return Ok(()),
            Found::Whole(Attachment::Bridge(_), _) => {}
            Found::Whole(Attachment::Cni { pod, chain }, result) => {
                let current = self.current_chain().await.ok();
                let _no_gc = cni_calls.read().await;
                plugins.delete(&chain, current.as_ref(), &pod, result, log).await?;
                if inherited.get().is_some_and(|inherited| inherited.contains(id)) {
                    chain.free_empty_leases().await;
                }
            }
            Found::Damaged => {
                warn!("{} is damaged; the pod is taken off the current network", records.path(id, "json").display());
                if let Ok(chain) = self.current_chain().await {
                    let chain = plugins.agree_on_version(chain).await?;
                    let pod = PodNetwork { id: id.clone(), ..<_>::default() };
                    let _no_gc = cni_calls.read().await;
                    if let Err(cause) = plugins.delete(&chain, None, &pod, None, log).await {
                        warn!("sandbox {id} may keep its address: {cause}");
                    }
                    chain.free_empty_leases().await;
                }
            }
        }
        records.remove(id).await
    }

    /// Detaches each pod that an earlier process attached, unless it is `live`. Then the plugins collect their garbage.
    pub async fn retain(&self, live: &HashSet<SandboxId>) {
        let dead: Vec<_> =
            self.0.inherited.get().into_iter().flatten().filter(|id| !live.contains(*id)).cloned().collect();
        // A failure is logged, and tried again, by the task that detaches.
        let detach = |id: SandboxId| async move { self.detach(&id).await.unwrap_or_default() };
        futures::stream::iter(dead).for_each_concurrent(CONCURRENT_DETACHES, detach).await;
        self.0.is_gc_due.store(true, Relaxed);
        locked(&self.0.live_at_start).extend(live.iter().cloned());
        self.collect_garbage().await;
    }

    /// Frees what plugins hold for sandboxes of which no record is left, as after a power cut.
    pub(super) async fn collect_garbage(&self) {
        let Inner { records, plugins, cni_calls, is_gc_due, detaching, live_at_start, .. } = &*self.0;
        let Some(chain) = self.current_chain().await.ok().filter(|chain| chain.has_status_and_gc()) else { return };
        let collect = async {
            let chain = plugins.agree_on_version(chain).await?;
            // To wait for a hung plugin here would hold up every other pod. The next check of readiness tries again.
            let Ok(_alone) = cni_calls.try_write() else { return Ok(()) };
            if !is_gc_due.swap(false, Relaxed) {
                return Ok(());
            }
            let reader = records.clone();
            let mut valid = off_thread(move || Ok(reader.ids())).await?;
            // A running pod keeps its address even if its record is lost.
            valid.extend(std::mem::take(&mut *locked(live_at_start)));
            valid.sort();
            valid.dedup();
            valid.retain(|id| !locked(detaching).contains_key(id));
            plugins.collect_garbage(&chain, &valid).await
        };
        if let Err::<(), Error>(cause) = collect.await {
            warn!("the network's plugins may still hold addresses of pods that are gone: {cause}");
        }
    }

    /// Detaches every pod, and removes the built-in bridge, its rules and its tunnels.
    pub async fn dismantle(&self) -> Result<(), Error> {
        let records = self.0.records.clone();
        let mut detached = Ok(());
        for id in off_thread(move || Ok(records.ids())).await? {
            detached = detached.and(self.undo(&id).await);
        }
        detached?;
        self.0.services.turn_off().await?;
        self.0.policies.turn_off().await?;
        self.0.overlay.lock().await.remove().await?;
        self.0.bridge.dismantle().await?;
        // Each stays if it holds anything else.
        for folder in [&self.0.records.0, &self.0.options.state_dir] {
            tokio::fs::remove_dir(folder).await.ok();
        }
        Ok(())
    }
}
