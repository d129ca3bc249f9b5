//! The kernel's notices that memory is running short.

use std::collections::BTreeMap;
use std::sync::Arc;

use coracle_runtime::cgroups::MemoryWatch;
use futures::future::select_all;

use super::Guard;
use super::signals::{Readings, Signal};

/// A level is set again once the file cache has moved it by this much, or by a quarter of the headroom if that is more.
const DRIFT: i64 = 4 << 20;

#[derive(Default)]
pub struct Alarms(BTreeMap<Signal, Alarm>);

struct Alarm {
    /// The cgroup's usage at which cgroup v1 calls.
    level: i64,
    watch: Option<MemoryWatch>,
}

impl Alarms {
    /// Sets each memory signal's alarm at the nearest of its thresholds.
    pub async fn set(&mut self, guard: &Arc<Guard>, readings: &Readings, headroom: &[(Signal, i64)]) {
        for (&signal, reading) in readings {
            let Some(left) = headroom.iter().filter(|(of, _)| *of == signal).map(|(_, left)| *left).min() else {
                continue;
            };
            let level = reading.capacity - reading.available + reading.reclaimable + left;
            let stands =
                |alarm: &Alarm| guard.sensors.tree.is_v2() || (alarm.level - level).abs() < DRIFT.max(left / 4);
            if self.0.get(&signal).is_some_and(stands) {
                continue;
            }
            let open = move |sensors: &super::Sensors| {
                Some(sensors.tree.watch_memory(&sensors.group(signal), level.try_into().ok()))
            };
            let opened = guard.sensing(open).await;
            if let Some(Err(error)) = opened.as_ref().filter(|_| !self.0.contains_key(&signal)) {
                tracing::warn!("{} is watched by a timer alone: {error}", signal.name());
            }
            self.0.insert(signal, Alarm { level, watch: opened.and_then(Result::ok) });
        }
    }

    pub async fn rung(&mut self) {
        let waits: Vec<_> =
            self.0.values_mut().filter_map(|alarm| Some(Box::pin(alarm.watch.as_mut()?.changed()))).collect();
        if waits.is_empty() { std::future::pending().await } else { select_all(waits).await.0 }
    }
}
