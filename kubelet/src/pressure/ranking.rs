//! Which pod goes first, and what it is told.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::signals::Resource;
use crate::resources;
use crate::spec::PodExt;

/// A pod, with what it uses of the resource that is short.
pub struct Candidate {
    pub pod: Arc<Pod>,
    pub usage: i64,
}

/// What eviction does with the pods of manifests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaticPods {
    /// None is evicted, as upstream.
    Spared,
    /// One is evicted only if it passes its own limit or causes the shortage.
    EvictedIfAtFault,
    /// They are ranked like any others.
    Ranked,
}

impl StaticPods {
    /// `setting` is `evictStaticPods`.
    pub fn of(setting: Option<bool>, is_standalone: bool) -> Self {
        match setting {
            Some(true) => Self::Ranked,
            None if is_standalone => Self::EvictedIfAtFault,
            Some(false) | None => Self::Spared,
        }
    }

    pub(super) fn spares(self, pod: &Pod) -> bool {
        if self == Self::Spared { resources::is_critical(pod) } else { resources::has_critical_priority(pod) }
    }
}

impl Candidate {
    fn excess(&self, resource: Resource) -> i64 {
        let request = resources::requests(&self.pod).get(resource.name()).map_or(0, |request| request.whole());
        self.usage.saturating_sub(request)
    }
}

/// The least use above its request for which a pod can be held to cause a shortage under the threshold `level`.
/// Without it, any small pod would be stopped at the moment when something else crosses the threshold.
pub fn least_at_fault(resource: Resource, level: i64) -> i64 {
    let most = match resource {
        Resource::Memory | Resource::Disk => 16 << 20,
        Resource::Inodes => 1000,
        Resource::Pids => 100,
    };
    (level / 10).clamp(1, most)
}

/// The pod that is furthest above its request, if stopping all that are well above theirs would end the shortage.
pub fn at_fault(mut candidates: Vec<Candidate>, resource: Resource, level: i64, available: i64) -> Option<Arc<Pod>> {
    candidates.retain(|candidate| candidate.excess(resource) >= least_at_fault(resource, level));
    let afterwards = candidates.iter().map(|candidate| candidate.usage).fold(available, i64::saturating_add);
    let worst = candidates.into_iter().max_by_key(|candidate| candidate.excess(resource))?;
    (available < level && level <= afterwards).then_some(worst.pod)
}

/// Pods above their request go before the others; then the lowest priority; then the largest excess.
/// Inodes and PIDs cannot be requested, so for them priority comes first.
pub fn first_to_evict(candidates: Vec<Candidate>, resource: Resource) -> Option<Arc<Pod>> {
    let rank = |candidate: &Candidate| {
        let excess = candidate.excess(resource);
        let is_within = excess <= 0 && matches!(resource, Resource::Memory | Resource::Disk);
        (is_within, resources::priority(&candidate.pod), Reverse(excess))
    };
    candidates.into_iter().min_by_key(rank).map(|it| it.pod)
}

/// The evicted pod's status message. `usage` is by container.
pub fn message(pod: &Pod, resource: Resource, level: i64, available: i64, usage: &BTreeMap<String, i64>) -> String {
    let name = resource.name();
    let level = resource.show(level);
    let available = resource.show(available);
    let mut message =
        format!("The node was low on resource: {name}. Threshold quantity: {level}, available: {available}. ");
    for container in pod.containers().filter(|_| matches!(resource, Resource::Memory | Resource::Disk)) {
        let request = resources::request(&container.resources, name).whole();
        if let Some(&used) = usage.get(&container.name).filter(|used| **used > request) {
            let container = &container.name;
            let used = resource.show(used);
            let request = resource.show(request);
            message += &format!(
                "Container {container} was using {used}, request is {request}, has larger consumption of {name}. "
            );
        }
    }
    message
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn order(resource: Resource) -> Vec<String> {
        let mut left = vec![
            ("within", 0, 100, 90),
            ("important", 10, 1, 50),
            ("a-little", 0, 80, 85),
            ("a-lot", 0, 10, 40),
            ("critical", 2_000_000_000, 1, 999),
        ];
        let mut order = Vec::new();
        loop {
            let candidates = left.iter().map(|&(name, priority, request, usage)| {
                let container = json!({"name": "c", "resources": {"requests": {"memory": request.to_string()}}});
                let pod =
                    json!({"metadata": {"name": name}, "spec": {"priority": priority, "containers": [container]}});
                Candidate { pod: Arc::new(serde_json::from_value(pod).unwrap()), usage }
            });
            let Some(pod) =
                first_to_evict(candidates.filter(|it| !StaticPods::Spared.spares(&it.pod)).collect(), resource)
            else {
                return order;
            };
            left.retain(|(name, ..)| *name != pod.name());
            order.push(pod.name().to_owned());
        }
    }

    #[test]
    fn excess_then_priority_decide_and_critical_pods_stay() {
        assert_eq!(order(Resource::Memory), ["a-lot", "a-little", "important", "within"]);
        assert_eq!(order(Resource::Pids), ["within", "a-little", "a-lot", "important"]);
    }

    #[test]
    fn a_pod_is_at_fault_only_if_stopping_pods_can_end_the_shortage() {
        // Each pod's request and usage, what is available under a threshold of 100, and the pod to stop.
        for (pods, available, expected) in [
            (&[(0, 20), (0, 500)][..], 0, Some("1")),
            (&[(0, 60), (0, 50)], 0, Some("0")),
            (&[(0, 60), (0, 30)], 0, None),
            (&[(0, 9)], 99, None),
            (&[(900, 800), (0, 50)], 60, Some("1")),
            (&[(900, 800), (0, 50)], 10, None),
            (&[(0, 500)], 100, None),
        ] {
            let candidate = |(index, (request, usage)): (usize, &(i64, i64))| {
                let mut pod = crate::spec::pod(&format!(
                    "containers: [{{name: c, resources: {{requests: {{memory: '{request}'}}}}}}]"
                ));
                pod.metadata.name = Some(index.to_string());
                Candidate { pod: Arc::new(pod), usage: *usage }
            };
            let found = at_fault(pods.iter().enumerate().map(candidate).collect(), Resource::Memory, 100, available);
            assert_eq!(found.as_ref().map(|pod| pod.name()), expected, "{pods:?} {available}");
        }
    }

    #[test]
    fn a_static_pod_is_spared_in_a_cluster_or_by_the_setting() {
        for (fields, spared) in
            [("", false), ("priority: 2000000000", true), ("priorityClassName: system-node-critical", true)]
        {
            let mut pod = crate::spec::pod(&format!("containers: [], {fields}"));
            pod.metadata.annotations = Some([(crate::spec::SOURCE.into(), "file".into())].into());
            let policies = [(None, false), (Some(false), true), (None, true), (Some(true), false)];
            let found = policies.map(|(setting, is_standalone)| StaticPods::of(setting, is_standalone).spares(&pod));
            assert_eq!(found, [true, true, spared, spared], "{fields}");
        }
    }
}
