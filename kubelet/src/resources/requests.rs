//! A pod's requests, limits, class and rank.

use std::collections::BTreeMap;

use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::{Pod, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::spec::{APPS, PodExt, SOURCE, is_sidecar};

type Totals = BTreeMap<String, Amount>;
type List = Option<BTreeMap<String, Quantity>>;

/// The priority of `system-cluster-critical`.
const CRITICAL: i32 = 2_000_000_000;

/// In the order in which pods are given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Qos {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl Qos {
    pub fn of(pod: &Pod) -> Self {
        let pairs = |of| ["cpu", "memory"].map(|name| (request(of, name), limit(of, name)));
        let is_set = |pair: &(Amount, Amount)| *pair != (Amount::ZERO, Amount::ZERO);
        let mut all = pairs(&pod.spec().resources).to_vec();
        if !all.iter().any(is_set) {
            all = pod.containers().flat_map(|container| pairs(&container.resources)).collect();
        }
        if !all.iter().any(is_set) {
            Self::BestEffort
        } else if all.iter().all(|pair| is_set(pair) && pair.0 == pair.1) {
            Self::Guaranteed
        } else {
            Self::Burstable
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::BestEffort => "BestEffort",
            Self::Burstable => "Burstable",
            Self::Guaranteed => "Guaranteed",
        }
    }
}

pub fn priority(pod: &Pod) -> i32 {
    pod.spec().priority.unwrap_or(0)
}

/// No API server has turned a manifest's class into a priority.
pub fn has_critical_priority(pod: &Pod) -> bool {
    let class = pod.spec().priority_class_name.as_deref();
    priority(pod) >= CRITICAL || matches!(class, Some("system-node-critical" | "system-cluster-critical"))
}

/// Whether the pod is admitted under pressure and may preempt others.
pub fn is_critical(pod: &Pod) -> bool {
    (pod.is_static() && pod.annotation(SOURCE) != Some(APPS)) || priority(pod) >= CRITICAL
}

/// One request of a container or a pod; zero when unset.
pub fn request(of: &Option<ResourceRequirements>, name: &str) -> Amount {
    of.as_ref().and_then(|of| of.requests.as_ref()?.get(name)).map(Amount::of).unwrap_or_default()
}

/// One limit of a container or a pod; zero when unset.
pub fn limit(of: &Option<ResourceRequirements>, name: &str) -> Amount {
    of.as_ref().and_then(|of| of.limits.as_ref()?.get(name)).map(Amount::of).unwrap_or_default()
}

/// The most that the pod requests at any moment of its life, with its overhead.
pub fn requests(pod: &Pod) -> Totals {
    let mut totals = peak(pod, |of| &of.requests);
    add(&mut totals, &pod.spec().overhead);
    totals
}

/// Like [`requests`], for the limits that are set.
pub fn limits(pod: &Pod) -> Totals {
    let mut totals = peak(pod, |of| &of.limits);
    for (name, overhead) in pod.spec().overhead.iter().flatten() {
        if let Some(total) = totals.get_mut(name) {
            *total += Amount::of(overhead);
        }
    }
    totals
}

fn peak(pod: &Pod, pick: fn(&ResourceRequirements) -> &List) -> Totals {
    let mut lasting = Totals::new();
    let mut highest = Totals::new();
    let mut reach = |totals: Totals| {
        for (name, amount) in totals {
            highest.entry(name).and_modify(|most| *most = amount.max(*most)).or_insert(amount);
        }
    };
    let spec = pod.spec();
    for init in spec.init_containers.iter().flatten() {
        let mut during = lasting.clone();
        add(&mut during, init.resources.as_ref().map_or(&None, pick));
        if is_sidecar(init) {
            lasting = during;
        } else {
            reach(during);
        }
    }
    for container in &spec.containers {
        add(&mut lasting, container.resources.as_ref().map_or(&None, pick));
    }
    reach(lasting);
    let whole_pod = spec.resources.as_ref().map_or(&None, pick).iter().flatten();
    highest.extend(whole_pod.map(|(name, quantity)| (name.clone(), Amount::of(quantity))));
    highest
}

fn add(totals: &mut Totals, list: &List) {
    for (name, quantity) in list.iter().flatten() {
        *totals.entry(name.clone()).or_default() += Amount::of(quantity);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::pod;

    #[test]
    fn an_init_container_runs_beside_the_sidecars_before_it() {
        let cpu = |name: &str, cpu: u32, more: &str| {
            format!("{{name: {name}, resources: {{requests: {{cpu: {cpu}}}}}, {more}}}")
        };
        let sidecar = "restartPolicy: Always";
        let first = cpu("a", 1, sidecar);
        let setup = cpu("b", 10, "");
        let second = cpu("c", 2, sidecar);
        for (main, want) in [(4, 11_100), (20, 23_100)] {
            let main = cpu("d", main, "");
            let pod = pod(&format!(
                "overhead: {{cpu: 100m}}, initContainers: [{first}, {setup}, {second}], containers: [{main}]"
            ));
            assert_eq!(requests(&pod)["cpu"].milli(), want);
        }
    }

    #[test]
    fn the_class_follows_cpu_and_memory() {
        let full = "resources: {requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 1000m, memory: 1024Mi}}";
        for (spec, want) in [
            ("containers: [{name: a, resources: {limits: {x.test/y: 1}}}]".to_owned(), Qos::BestEffort),
            (format!("containers: [{{name: a, {full}}}]"), Qos::Guaranteed),
            (format!("containers: [{{name: a, {full}}}, {{name: b}}]"), Qos::Burstable),
            (format!("{full}, containers: [{{name: a}}]"), Qos::Guaranteed),
        ] {
            assert_eq!(Qos::of(&pod(&spec)), want, "{spec}");
        }
    }
}
