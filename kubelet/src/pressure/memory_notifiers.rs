//! The kernel's notices that memory is running short.

use std::collections::BTreeMap;
use std::sync::Arc;

use coracle_runtime::cgroups::MemoryWatch;
use futures::future::select_all;

use super::signals::{Readings, Signal, SignalReader};

/// A level is set again once the file cache has moved it by this much, or by a quarter of the headroom if that is more.
const LEVEL_TOLERANCE: i64 = 4 << 20;

#[derive(Default)]
pub struct MemoryNotifiers(BTreeMap<Signal, Notifier>);

struct Notifier {
    /// The cgroup's usage at which cgroup v1 calls.
    level: i64,
    watch: Option<MemoryWatch>,
}

impl MemoryNotifiers {
    /// Sets each memory signal's notifier at the nearest of its thresholds.
    pub async fn set(&mut self, signals: &Arc<SignalReader>, readings: &Readings, headroom: &[(Signal, i64)]) {
        for (&signal, reading) in readings {
            let Some(left) = headroom.iter().filter(|(of, _)| *of == signal).map(|(_, left)| *left).min() else {
                continue;
            };
            let level = reading.capacity - reading.available + reading.reclaimable + left;
            let is_current = |notifier: &Notifier| {
                signals.tree.is_v2() || (notifier.level - level).abs() < LEVEL_TOLERANCE.max(left / 4)
            };
            if self.0.get(&signal).is_some_and(is_current) {
                continue;
            }
            let open = move |reader: &SignalReader| {
                Some(reader.tree.watch_memory(&reader.group(signal), level.try_into().ok()))
            };
            let opened = signals.blocking(open).await;
            if let Some(Err(error)) = opened.as_ref().filter(|_| !self.0.contains_key(&signal)) {
                tracing::warn!("{} is watched by a timer alone: {error}", signal.name());
            }
            self.0.insert(signal, Notifier { level, watch: opened.and_then(Result::ok) });
        }
    }

    pub async fn notified(&mut self) {
        let waits: Vec<_> =
            self.0.values_mut().filter_map(|notifier| Some(Box::pin(notifier.watch.as_mut()?.changed()))).collect();
        if waits.is_empty() { std::future::pending().await } else { select_all(waits).await.0 }
    }
}
