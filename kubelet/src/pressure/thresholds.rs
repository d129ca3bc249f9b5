//! Which conditions the node reports, and which thresholds call for an eviction.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::signals::{Reading, Readings, Resource, Signal};
use crate::config::{Config, Threshold};
use crate::node::Pressure;

/// How long the node goes without a look when nothing is near its threshold.
pub const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// The least time between two looks, however often the kernel calls.
pub const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// The growth in bytes a second that the timer allows for when it has seen none. Kernel events cover faster starts.
const ASSUMED_GROWTH: f64 = (256 << 20) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub signal: Signal,
    threshold: Threshold,
    /// What must be free beyond the threshold before a shortage is over.
    reclaim: Option<Threshold>,
    /// How long a soft threshold may be crossed. A hard one has none.
    pub grace: Option<Duration>,
}

impl Rule {
    pub fn level(&self, reading: &Reading) -> i64 {
        self.threshold.of(reading.capacity)
    }

    /// Whether a shortage that has begun goes on.
    pub fn is_unresolved(&self, readings: &Readings) -> bool {
        readings.get(&self.signal).is_some_and(|reading| {
            reading.available
                < self.level(reading).saturating_add(self.reclaim.map_or(0, |more| more.of(reading.capacity)))
        })
    }
}

struct Watched {
    rule: Rule,
    crossed_since: Option<Instant>,
    is_due: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Evaluation {
    pub pressure: Pressure,
    /// Most urgent first.
    pub due: Vec<Rule>,
}

pub struct Thresholds {
    watched: Vec<Watched>,
    transition: Duration,
    last_short: BTreeMap<Resource, Instant>,
    /// The least distance to a memory threshold at the last look.
    last_headroom: Option<(Instant, i64)>,
}

impl Thresholds {
    pub fn new(config: &Config) -> Self {
        let is_enforced_on_pods = config.enforce_node_allocatable.iter().any(|what| what == "pods");
        let mut watched = Vec::new();
        for signal in Signal::ALL {
            for (thresholds, is_soft) in [(&config.eviction_hard, false), (&config.eviction_soft, true)] {
                let inherits = signal == Signal::PodMemory
                    && is_enforced_on_pods
                    && !is_soft
                    && !thresholds.contains_key(signal.name());
                let name = if inherits { Signal::Memory.name() } else { signal.name() };
                let Some(&threshold) = thresholds.get(name).filter(|threshold| threshold.of(i64::MAX) > 0) else {
                    continue;
                };
                let grace = config.eviction_soft_grace_period.get(name).copied().filter(|_| is_soft);
                let rule =
                    Rule { signal, threshold, reclaim: config.eviction_minimum_reclaim.get(name).copied(), grace };
                watched.push(Watched { rule, crossed_since: None, is_due: false });
            }
        }
        Self {
            watched,
            transition: config.eviction_pressure_transition_period,
            last_short: BTreeMap::new(),
            last_headroom: None,
        }
    }

    pub fn evaluate(&mut self, readings: &Readings, now: Instant) -> Evaluation {
        let mut due = Vec::new();
        for Watched { rule, crossed_since, is_due } in &mut self.watched {
            let is_below = readings.get(&rule.signal).is_some_and(|reading| reading.available < rule.level(reading));
            let is_crossed = is_below || *is_due && rule.is_unresolved(readings);
            *crossed_since = is_crossed.then(|| crossed_since.unwrap_or(now));
            *is_due = crossed_since.is_some_and(|since| now - since >= rule.grace.unwrap_or_default());
            self.last_short.extend(is_crossed.then_some((rule.signal.resource(), now)));
            due.extend(is_due.then_some(*rule));
        }
        let is_short =
            |resource| self.last_short.get(&resource).is_some_and(|at| *at == now || now - *at < self.transition);
        let disk = is_short(Resource::Disk) || is_short(Resource::Inodes);
        Evaluation {
            pressure: Pressure { memory: is_short(Resource::Memory), disk, pids: is_short(Resource::Pids) },
            due,
        }
    }

    /// For each memory threshold that is not yet crossed, its signal and the bytes left before it is.
    pub fn memory_headroom(&self, readings: &Readings) -> Vec<(Signal, i64)> {
        let rules =
            self.watched.iter().map(|watched| watched.rule).filter(|rule| rule.signal.resource() == Resource::Memory);
        let left =
            rules.filter_map(|rule| readings.get(&rule.signal).map(|it| (rule.signal, it.available - rule.level(it))));
        left.filter(|(_, bytes)| *bytes >= 0).collect()
    }

    /// How long to wait for the next look. On cgroup v2 no event says that usage has crossed a level, so the wait
    /// shrinks with the headroom, and with the speed at which that is used up.
    pub fn next_interval(&mut self, readings: &Readings, now: Instant) -> Duration {
        let headroom = self.memory_headroom(readings).into_iter().map(|(_, bytes)| bytes).min();
        let before = std::mem::replace(&mut self.last_headroom, headroom.map(|bytes| (now, bytes)));
        let mut seconds = headroom.map_or(f64::MAX, |bytes| (bytes as f64 / ASSUMED_GROWTH).max(1.0));
        if let Some((left, (then, had))) = headroom.zip(before).filter(|(left, (_, had))| left < had) {
            seconds = seconds.min(left as f64 * (now - then).as_secs_f64() / (had - left) as f64 / 2.0);
        }
        let graces = self
            .watched
            .iter()
            .filter(|it| !it.is_due)
            .filter_map(|it| it.rule.grace?.checked_sub(now - it.crossed_since?));
        graces
            .fold(Duration::from_secs_f64(seconds.min(LONGEST_INTERVAL.as_secs_f64())), Duration::min)
            .max(SHORTEST_INTERVAL)
    }
}

#[cfg(test)]
mod tests {
    use coracle_base::quantity::Amount;

    use super::*;

    fn thresholds(signal: Signal, level: i64) -> BTreeMap<String, Threshold> {
        [(signal.name().to_owned(), Threshold::Amount(Amount::from_whole(level)))].into()
    }

    fn readings(signal: Signal, available: i64) -> Readings {
        [(signal, Reading { available, capacity: 1 << 40, reclaimable: 0 })].into()
    }

    #[test]
    fn a_soft_threshold_waits_then_holds_until_the_minimum_is_reclaimed() {
        let mut config = Config::default();
        config.eviction_hard.clear();
        config.eviction_soft = thresholds(Signal::Pids, 100);
        config.eviction_soft_grace_period = [("pid.available".into(), Duration::from_secs(30))].into();
        config.eviction_minimum_reclaim = thresholds(Signal::Pids, 50);
        config.eviction_pressure_transition_period = Duration::from_secs(60);
        let mut thresholds = Thresholds::new(&config);
        let start = Instant::now();
        for (second, available, has_pressure, is_due) in [
            (0, 100, false, false),
            (10, 99, true, false),
            (20, 120, true, false),
            (30, 99, true, false),
            (59, 99, true, false),
            (60, 99, true, true),
            (70, 149, true, true),
            (80, 150, true, false),
            (129, 120, true, false),
            (130, 120, false, false),
        ] {
            let evaluation =
                thresholds.evaluate(&readings(Signal::Pids, available), start + Duration::from_secs(second));
            assert_eq!((evaluation.pressure.pids, !evaluation.due.is_empty()), (has_pressure, is_due), "at {second}");
        }
    }

    #[test]
    fn memory_comes_first_and_the_pods_cgroup_has_the_nodes_threshold() {
        let short =
            [Signal::ImageInodes, Signal::PodMemory, Signal::Pids].into_iter().flat_map(|signal| readings(signal, 0));
        let evaluation = Thresholds::new(&Config::default()).evaluate(&short.collect(), Instant::now());
        assert_eq!(
            evaluation.due.iter().map(|rule| rule.signal).collect::<Vec<_>>(),
            [Signal::PodMemory, Signal::ImageInodes]
        );
        assert_eq!(evaluation.pressure, Pressure { memory: true, disk: true, pids: false });
    }

    #[test]
    fn looks_come_faster_as_memory_runs_out() {
        let mut thresholds = Thresholds::new(&Config::default());
        let start = Instant::now();
        let waits = [(0, 8000), (1000, 1124), (2000, 1124), (3000, 150), (4000, 150)].map(|(ms, mebibytes)| {
            thresholds
                .next_interval(&readings(Signal::Memory, mebibytes << 20), start + Duration::from_millis(ms))
                .as_millis()
        });
        assert_eq!(waits, [10_000, 100, 4000, 100, 1000]);
    }
}
