//! `/metrics/resource`, which metrics-server reads.

use coracle_base::metrics::{Text, kind_of};

use super::snapshot::{Snapshot, Usage};
use crate::spec::PodExt;

type Figure = (&'static str, &'static str, fn(&Usage) -> f64);

const FIGURES: [Figure; 3] = [
    ("cpu_usage_seconds_total", "CPU time used, in core-seconds.", |usage| usage.stats.cpu_usage_ns as f64 / 1e9),
    ("memory_working_set_bytes", "Memory in use, less the inactive file cache.", |usage| {
        usage.stats.memory_working_set as f64
    }),
    ("swap_usage_bytes", "Swap in use.", |usage| usage.stats.swap_usage as f64),
];
const STARTED: Figure =
    ("start_time_seconds", "When it started, in Unix time.", |usage| usage.started.as_millisecond() as f64 / 1e3);

pub fn write(snapshot: &Snapshot) -> Text {
    let mut pods = Vec::new();
    let mut containers = Vec::new();
    for pod in &snapshot.pods {
        let labels = [("namespace", pod.pod.namespace()), ("pod", pod.pod.name())];
        // A pod and its successor of the same name must not give one series twice.
        if pods.iter().any(|(other, _)| *other == labels) {
            continue;
        }
        pods.push((labels.to_vec(), &pod.usage));
        containers.extend(
            pod.containers.iter().map(|one| ([&[("container", one.name.as_str())], &labels[..]].concat(), &one.usage)),
        );
    }
    let mut text = Text::default();
    for (level, groups) in [("node", vec![(vec![], &snapshot.node)]), ("pod", pods), ("container", containers)] {
        for (name, help, figure) in FIGURES.into_iter().chain((level == "container").then_some(STARTED)) {
            let name = format!("{level}_{name}");
            text.family(&name, kind_of(&name), help);
            for (labels, usage) in &groups {
                text.sample(&name, labels, figure(usage), Some(snapshot.at.as_millisecond()));
            }
        }
        if level == "container" {
            let name = "container_swap_limit_bytes";
            text.family(name, "gauge", "The swap that it may use.");
            for (labels, limit) in groups.iter().filter_map(|(labels, usage)| Some((labels, usage.stats.swap_limit?))) {
                text.sample(name, labels, limit, Some(snapshot.at.as_millisecond()));
            }
        }
    }
    text
}
