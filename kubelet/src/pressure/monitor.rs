//! The loop that reads the signals, reports the node's conditions, and starts a task for each shortage.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;
use tokio::task::JoinSet;

use super::evict::Evictor;
use super::images::ImageCollector;
use super::memory_notifiers::MemoryNotifiers;
use super::reclaim::Reclaimer;
use super::signals::{Resource, SignalReader};
use super::thresholds::{LONGEST_INTERVAL, Rule, SHORTEST_INTERVAL, Thresholds};
use crate::node::Node;

pub struct Monitor {
    pub thresholds: Thresholds,
    pub signals: Arc<SignalReader>,
    pub node: Node,
    pub evictor: Arc<Evictor>,
    pub reclaimer: Arc<Reclaimer>,
    pub images: Arc<ImageCollector>,
}

/// The rules of one group evict one pod at a time. A hard threshold does not wait out a soft one's grace.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    resource: Resource,
    is_soft: bool,
}

impl Group {
    fn of(rule: &Rule) -> Self {
        let resource = rule.signal.resource();
        Self { resource: if resource.is_on_disk() { Resource::Disk } else { resource }, is_soft: rule.grace.is_some() }
    }
}

impl Monitor {
    pub async fn run(mut self, mut pod_changes: watch::Receiver<()>) {
        let mut notifiers = MemoryNotifiers::default();
        let mut tasks = JoinSet::new();
        let mut busy = BTreeSet::new();
        loop {
            let readings = self.signals.read().await;
            let now = Instant::now();
            let evaluation = self.thresholds.evaluate(&readings, now);
            self.node.report(|reported| reported.pressure = evaluation.pressure);
            self.reclaimer.unrelieved.retain(&evaluation.due);
            for group in evaluation.due.iter().map(Group::of) {
                if busy.contains(&Group { is_soft: false, ..group }) || !busy.insert(group) {
                    continue;
                }
                let rules = evaluation.due.iter().copied().filter(|rule| Group::of(rule) == group).collect();
                let reclaimer = self.reclaimer.clone();
                tasks.spawn(async move {
                    reclaimer.reclaim_any(rules).await;
                    group
                });
            }
            self.images.wake_if_full(&readings);
            notifiers.set(&self.signals, &readings, &self.thresholds.memory_headroom(&readings)).await;
            pod_changes.mark_unchanged();
            let has_pods = !self.evictor.evictable().is_empty();
            let interval = self.thresholds.next_interval(&readings, now);
            tokio::select! {
                () = tokio::time::sleep(if has_pods { interval } else { LONGEST_INTERVAL }) => {}
                Ok(()) = pod_changes.changed(), if !has_pods => {}
                () = notifiers.notified() => {}
                Some(Ok(group)) = tasks.join_next() => {
                    busy.remove(&group);
                }
            }
            tokio::time::sleep_until((now + SHORTEST_INTERVAL).into()).await;
        }
    }
}
