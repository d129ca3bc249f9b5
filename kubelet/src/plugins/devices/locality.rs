//! Which NUMA nodes devices are near, as their plugins say.

use std::collections::BTreeSet;

use coracle_proto::plugins::device::Device;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::OwnedMutexGuard;

use super::DevicePlugins;
use crate::resources::{Containers, NodeSet, Supply, peak};
use crate::spec::{PodExt, Role};

/// Empty for a device that is no nearer to one node than to another.
fn nodes_of(device: &Device) -> NodeSet {
    let nodes = device.topology.iter().flat_map(|topology| &topology.nodes);
    nodes.fold(NodeSet::default(), |all, node| all | NodeSet::of(node.id))
}

/// Narrows a choice of `count` devices to the `aligned` ones. Returns those that must be taken, and those from which
/// the rest may come. If too few are aligned, all of those must be taken.
pub fn narrow(
    count: usize,
    mut own: Vec<String>,
    free: Vec<String>,
    aligned: &BTreeSet<String>,
) -> (Vec<String>, Vec<String>) {
    let (near, far): (Vec<_>, Vec<_>) = free.into_iter().partition(|id| aligned.contains(id));
    if own.len() + near.len() > count {
        return (own, near);
    }
    own.extend(near);
    (own, far)
}

impl DevicePlugins {
    /// The nodes of each device that `is_meant`.
    pub(super) fn locate(&self, resource: &str, is_meant: &dyn Fn(&String) -> bool) -> Vec<NodeSet> {
        let resources = self.resources();
        let devices = resources.get(resource).into_iter().flat_map(|entry| &entry.devices);
        devices.filter(|device| is_meant(&device.id)).map(nodes_of).collect()
    }

    pub(super) fn near(&self, resource: &str, nodes: NodeSet) -> BTreeSet<String> {
        let resources = self.resources();
        let devices = resources.get(resource).into_iter().flat_map(|entry| &entry.devices);
        devices.filter(|device| nodes_of(device).meets(nodes)).map(|device| device.id.clone()).collect()
    }

    /// The resources that the pod wants and whose plugins tell where their devices are.
    fn located_resources(&self, pod: &Pod) -> BTreeSet<String> {
        let wanted = pod.containers().flat_map(|container| self.wanted_by(container)).map(|(resource, _)| resource);
        wanted.filter(|resource| self.locate(resource, &|_| true).iter().any(|nodes| nodes.count() > 0)).collect()
    }

    /// Keeps other new pods from those resources, so that devices stay free from a hint until they are assigned.
    pub async fn take_turns(&self, pod: &Pod) -> Vec<OwnedMutexGuard<()>> {
        let mut turns = Vec::new();
        // All pods lock in the order of the names, so no two wait for each other.
        for resource in self.located_resources(pod) {
            let Some(turn) = self.resources().get(&resource).map(|entry| entry.turn.clone()) else { continue };
            turns.push(turn.lock_owned().await);
        }
        turns
    }

    /// What the containers want of each of those resources, and where it is to be had.
    pub fn supplies(&self, pod: &Pod, containers: Containers) -> Vec<Supply> {
        let members = &pod.members()[containers];
        let mut supplies = Vec::new();
        for resource in self.located_resources(pod) {
            let wanted = peak(&mut members.iter().map(|member| {
                let wanted = self.wanted_by(&member.container).into_iter().find(|(name, _)| *name == resource);
                (member.role == Role::Init, wanted.map_or(0, |(_, count)| count as u64))
            }));
            let Some(first) = members.first().filter(|_| wanted > 0) else { continue };
            let (own, free) = self.choices(pod, first.name(), &resource);
            let free = BTreeSet::from_iter(free);
            supplies.push(Supply {
                wanted: wanted as usize,
                all: self.locate(&resource, &|_| true),
                free: self.locate(&resource, &|id| free.contains(id)),
                own: self.locate(&resource, &|id| own.contains(id)),
            });
        }
        supplies
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_plugin_chooses_among_aligned_devices_or_must_take_them_all() {
        let ids = |text: &str| text.chars().map(String::from).collect::<Vec<_>>();
        for (count, aligned, must, may) in [(2, "cd", "o", "cd"), (3, "cd", "ocd", "ab"), (2, "", "o", "abcd")] {
            let narrowed = super::narrow(count, ids("o"), ids("abcd"), &ids(aligned).into_iter().collect());
            assert_eq!(narrowed, (ids(must), ids(may)));
        }
    }
}
