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

pub fn is_spared(pod: &Pod, evict_static_pods: bool) -> bool {
    if evict_static_pods { resources::has_critical_priority(pod) } else { resources::is_critical(pod) }
}

/// Pods above their request go before the others; then the lowest priority; then the largest excess.
/// Inodes and PIDs cannot be requested, so for them priority comes first.
pub fn first_to_go(candidates: Vec<Candidate>, resource: Resource) -> Option<Arc<Pod>> {
    let rank = |Candidate { pod, usage }: &Candidate| {
        let excess =
            usage.saturating_sub(resources::requests(pod).get(resource.name()).map_or(0, |request| request.whole()));
        let is_within = excess <= 0 && matches!(resource, Resource::Memory | Resource::Disk);
        (is_within, resources::priority(pod), Reverse(excess))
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
            let Some(pod) = first_to_go(candidates.filter(|it| !is_spared(&it.pod, false)).collect(), resource) else {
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
    fn a_static_pod_is_spared_unless_the_setting_says_otherwise() {
        for (fields, spared) in
            [("", false), ("priority: 2000000000", true), ("priorityClassName: system-node-critical", true)]
        {
            let mut pod = crate::spec::pod(&format!("containers: [], {fields}"));
            pod.metadata.annotations = Some([(crate::spec::SOURCE.into(), "file".into())].into());
            assert_eq!((is_spared(&pod, false), is_spared(&pod, true)), (true, spared), "{fields}");
        }
    }
}
