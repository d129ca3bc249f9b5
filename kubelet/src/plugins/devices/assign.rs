//! Gives devices to containers, and remembers who has which.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_base::id::PodUid;
use coracle_base::quantity::Amount;
use coracle_base::task;
use coracle_proto::plugins::device::{
    AllocateRequest, ContainerAllocateRequest, ContainerAllocateResponse, ContainerPreferredAllocationRequest, Device,
    DevicePlugin, PreStartContainerRequest, PreferredAllocationRequest,
};
use k8s_openapi::api::core::v1::{Container, Pod};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::locality::narrow;
use super::{DevicePlugins, Provider, TIMEOUT, host, is_healthy};
use crate::plugins::socket::call;
use crate::resources::NodeSet;
use crate::spec::{PodExt, Role};

/// A pod's devices: by container, then by resource.
pub type PodDevices = BTreeMap<String, BTreeMap<String, Assignment>>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    ids: Vec<String>,
    /// The boot in which the plugin answered; empty until it has. What it set up may not outlast a boot.
    boot_id: String,
    /// The plugin's ContainerAllocateResponse, in base64.
    answer: String,
    /// Whether the answer was given to this process.
    #[serde(skip)]
    is_fresh: bool,
}

/// Other pods hold the devices that a container asks for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TooFewDevices(String);

/// Picks `count` devices: the pod's own reusable ones first, then those that the plugin prefers, then any that are free.
fn choose(count: usize, reusable: &[String], preferred: &[String], free: &[String]) -> Option<Vec<String>> {
    let mut seen = BTreeSet::new();
    let is_free: BTreeSet<&String> = free.iter().collect();
    let ranked = reusable.iter().chain(preferred.iter().filter(|id| is_free.contains(id))).chain(free);
    let chosen: Vec<String> = ranked.filter(|id| seen.insert(*id)).take(count).cloned().collect();
    (chosen.len() == count).then_some(chosen)
}

/// The devices of init containers that have ended by the time `container` starts, and that no other container took.
fn reusable(pod: &Pod, held: &PodDevices, container: &str, resource: &str) -> Vec<String> {
    let mut reusable = BTreeSet::new();
    for member in
        pod.members().iter().take_while(|member| member.name() != container).filter(|it| it.role == Role::Init)
    {
        for id in held.get(member.name()).and_then(|held| held.get(resource)).iter().flat_map(|held| &held.ids) {
            reusable.insert(id);
        }
    }
    // Later containers count too: they have their devices already when one of this container's is replaced.
    for member in pod.members().iter().filter(|member| member.role != Role::Init && member.name() != container) {
        for id in held.get(member.name()).and_then(|held| held.get(resource)).iter().flat_map(|held| &held.ids) {
            reusable.remove(id);
        }
    }
    reusable.into_iter().cloned().collect()
}

/// Of the `healthy` devices: those that the container has or can take from its pod, and those that nobody holds.
fn candidates(
    pods: &BTreeMap<PodUid, PodDevices>,
    pod: &Pod,
    container: &str,
    resource: &str,
    mut healthy: Vec<String>,
) -> (Vec<String>, Vec<String>) {
    let mut own = Vec::new();
    if let Some(held) = pods.get(&pod.pod_uid()) {
        own.extend(held.get(container).and_then(|held| held.get(resource)).iter().flat_map(|held| held.ids.clone()));
        own.extend(reusable(pod, held, container, resource));
    }
    let mut unseen: BTreeSet<&String> = healthy.iter().collect();
    own.retain(|id| unseen.remove(id));
    let held = pods.values().flat_map(PodDevices::values).filter_map(|held| held.get(resource));
    let held: BTreeSet<&String> = held.flat_map(|held| &held.ids).collect();
    healthy.retain(|id| !held.contains(id));
    (own, healthy)
}

fn none_healthy(resource: &str) -> String {
    format!("no healthy devices present; cannot allocate unhealthy devices {resource}")
}

fn too_few(resource: &str, count: usize, available: usize) -> String {
    format!("requested number of devices unavailable for {resource}. Requested: {count}, Available: {available}")
}

impl DevicePlugins {
    /// Why the pod cannot have what it asks of `resource`, if that is a device and too few are free.
    pub fn shortage(&self, pod: &Pod, resource: &str) -> Option<String> {
        let count = usize::try_from(crate::resources::requests(pod).get(resource)?.whole()).ok()?;
        let is_device = self.resources().contains_key(resource);
        let healthy = is_device.then(|| self.healthy(resource))?;
        if healthy.is_empty() {
            return Some(none_healthy(resource));
        }
        let (_, free) = candidates(&self.state.lock().pods, pod, "", resource, healthy);
        (free.len() < count).then(|| too_few(resource, count, free.len()))
    }

    /// The container's limits that name devices.
    pub fn wanted_by(&self, container: &Container) -> Vec<(String, usize)> {
        let resources = self.resources();
        let limits = container.resources.iter().flat_map(|it| it.limits.iter().flatten());
        let counts = limits.map(|(name, count)| (name, Amount::of(count).whole().try_into().unwrap_or(0)));
        counts
            .filter(|(name, count)| *count > 0 && resources.contains_key(*name))
            .map(|(name, n)| (name.clone(), n))
            .collect()
    }

    fn assignment(&self, uid: &PodUid, container: &str, resource: &str) -> Option<Assignment> {
        self.state.lock().pods.get(uid)?.get(container)?.get(resource).cloned()
    }

    fn provider(&self, resource: &str) -> Provider {
        self.resources().get(resource).map(|entry| entry.provider.clone()).unwrap_or_default()
    }

    fn healthy(&self, resource: &str) -> Vec<String> {
        let resources = self.resources();
        resources
            .get(resource)
            .iter()
            .flat_map(|entry| &entry.devices)
            .filter(is_healthy)
            .map(|it| it.id.clone())
            .collect()
    }

    /// The healthy devices that the container has or can take from its pod, and those that nobody holds.
    pub(super) fn choices(&self, pod: &Pod, container: &str, resource: &str) -> (Vec<String>, Vec<String>) {
        let healthy = self.healthy(resource);
        candidates(&self.state.lock().pods, pod, container, resource, healthy)
    }

    /// Assigns what the container does not hold yet. So a pod from before a restart is admitted with its plugin away.
    pub async fn assign(&self, pod: &Pod, container: &Container, near: NodeSet) -> Result<()> {
        for (resource, count) in self.wanted_by(container) {
            if self.assignment(&pod.pod_uid(), &container.name, &resource).is_none() {
                let ids = self.reserve(pod, &container.name, &resource, count, near).await?;
                self.allocate(&pod.pod_uid(), &container.name, &resource, ids).await?;
            }
        }
        Ok(())
    }

    /// Takes devices from the nodes `near` as far as they go.
    async fn reserve(
        &self,
        pod: &Pod,
        container: &str,
        resource: &str,
        count: usize,
        near: NodeSet,
    ) -> Result<Vec<String>> {
        let aligned = self.near(resource, near);
        let candidates = |pods: &_, healthy| {
            let (own, free) = candidates(pods, pod, container, resource, healthy);
            narrow(count, own, free, &aligned)
        };
        let healthy = self.healthy(resource);
        ensure!(!healthy.is_empty(), none_healthy(resource));
        let (reusable, free) = candidates(&self.state.lock().pods, healthy);
        let mut preferred = Vec::new();
        if let Provider::Plugin(client, options) = self.provider(resource)
            && options.get_preferred_allocation_available
            && (reusable.len() + 1..=reusable.len() + free.len()).contains(&count)
        {
            let container_requests = vec![ContainerPreferredAllocationRequest {
                available_device_ids: [&reusable[..], &free].concat(),
                must_include_device_ids: reusable,
                allocation_size: count.try_into()?,
            }];
            let asked = client.get_preferred_allocation(PreferredAllocationRequest { container_requests });
            let answers = call("GetPreferredAllocation", TIMEOUT, asked).await?.container_responses;
            preferred = answers.into_iter().next().unwrap_or_default().device_ids;
        }
        // Another pod may have taken some meanwhile, so the choice and its entry are made under one lock.
        let healthy = self.healthy(resource);
        let mut state = self.state.lock();
        let (reusable, free) = candidates(&state.pods, healthy);
        let ids = choose(count, &reusable, &preferred, &free)
            .ok_or_else(|| TooFewDevices(too_few(resource, count, reusable.len() + free.len())))?;
        let held = state.pods.entry(pod.pod_uid()).or_default().entry(container.to_owned()).or_default();
        held.insert(resource.to_owned(), Assignment { ids: ids.clone(), ..Assignment::default() });
        Ok(ids)
    }

    async fn allocate(&self, uid: &PodUid, container: &str, resource: &str, ids: Vec<String>) -> Result<Assignment> {
        let mut answer = ContainerAllocateResponse::default();
        if let Provider::Plugin(client, _) = self.provider(resource) {
            let request =
                AllocateRequest { container_requests: vec![ContainerAllocateRequest { devices_ids: ids.clone() }] };
            let answers = call("Allocate", TIMEOUT, client.allocate(request)).await?.container_responses;
            answer = answers.into_iter().next().context("Allocate gave an empty answer")?;
        } else if matches!(self.provider(resource), Provider::Absent) {
            bail!("the device plugin for {resource} is gone");
        }
        let assignment = Assignment {
            ids,
            boot_id: self.boot_id.clone(),
            answer: BASE64_STANDARD.encode(answer.encode_to_vec()),
            is_fresh: true,
        };
        if let Some(held) = self.state.lock().pods.get_mut(uid).and_then(|held| held.get_mut(container)) {
            held.insert(resource.to_owned(), assignment.clone());
        }
        self.state.save().await.map(|()| assignment)
    }

    /// Keeps the container's healthy devices, and takes free ones for the others. Without enough, nothing changes.
    async fn replace_unhealthy(
        &self,
        pod: &Pod,
        container: &str,
        resource: &str,
        ids: Vec<String>,
    ) -> Result<Vec<String>> {
        let healthy = BTreeSet::from_iter(self.healthy(resource));
        let Some(unhealthy) = ids.iter().find(|id| !healthy.contains(*id)) else { return Ok(ids) };
        // The container's CPUs and memory may be aligned with the devices that it had.
        let near =
            self.locate(resource, &|id| ids.contains(id)).into_iter().fold(NodeSet::default(), |all, more| all | more);
        let replaced = self.reserve(pod, container, resource, ids.len(), near).await;
        let replaced = replaced.with_context(|| format!("device {unhealthy} of {resource} is not healthy"))?;
        tracing::warn!(
            pod = pod.title(),
            container,
            "device {unhealthy} of {resource} is not healthy, and is replaced"
        );
        Ok(replaced)
    }

    /// The pod has no sandbox, so the machine may have lost what the plugins set up for it, even under the same boot ID.
    /// What an earlier process was told is asked for again.
    pub async fn expire_old_answers(&self, uid: &PodUid) {
        let mut has_changed = false;
        for assignment in self
            .state
            .lock()
            .pods
            .get_mut(uid)
            .into_iter()
            .flat_map(PodDevices::values_mut)
            .flat_map(BTreeMap::values_mut)
        {
            if !assignment.is_fresh {
                has_changed |= !std::mem::take(&mut assignment.boot_id).is_empty();
            }
        }
        // A full disk need not hold the pod back: this process knows.
        if has_changed && let Err(error) = self.state.save().await {
            tracing::warn!("cannot record that the devices of pod {uid} are to be allocated again: {error:#}");
        }
    }

    /// What the container gets with each of its resources. It tells the plugins that the container is about to start.
    pub async fn for_start(&self, pod: &Pod, container: &Container) -> Result<Vec<ContainerAllocateResponse>> {
        let mut answers = Vec::new();
        for (resource, count) in self.wanted_by(container) {
            let mut assignment = match self.assignment(&pod.pod_uid(), &container.name, &resource) {
                Some(assignment) => assignment,
                None => {
                    let ids = self.reserve(pod, &container.name, &resource, count, NodeSet::default()).await?;
                    Assignment { ids, ..<_>::default() }
                }
            };
            let provider = self.provider(&resource);
            if assignment.boot_id != self.boot_id || assignment.answer().is_err() {
                ensure!(!matches!(provider, Provider::Absent), "waiting for the device plugin for {resource}");
                let ids = self.replace_unhealthy(pod, &container.name, &resource, assignment.ids).await?;
                assignment = self.allocate(&pod.pod_uid(), &container.name, &resource, ids).await?;
            }
            answers.push(match provider {
                Provider::Host => task::spawn_blocking(move || host::grant(&assignment.ids)).await??,
                Provider::Plugin(client, options) if options.pre_start_required => {
                    let request = PreStartContainerRequest { devices_ids: assignment.ids.clone() };
                    call("PreStartContainer", TIMEOUT, client.pre_start_container(request)).await?;
                    assignment.answer()?
                }
                Provider::Plugin(..) | Provider::Absent => assignment.answer()?,
            });
        }
        Ok(answers)
    }

    /// The devices of one container, by resource.
    pub fn held_by(&self, uid: &PodUid, container: &str) -> Vec<(String, Device)> {
        let held = self.state.lock().pods.get(uid).and_then(|held| held.get(container)).cloned().unwrap_or_default();
        let resources = self.resources();
        let describe = |resource: &str, id: String| {
            let listed = resources.get(resource).and_then(|entry| entry.devices.iter().find(|device| device.id == id));
            (resource.to_owned(), listed.cloned().unwrap_or(Device { id, ..Device::default() }))
        };
        held.iter().flat_map(|(resource, held)| held.ids.iter().map(|id| describe(resource, id.clone()))).collect()
    }

    pub fn holders(&self) -> Vec<PodUid> {
        self.state.lock().pods.keys().cloned().collect()
    }

    pub fn release(&self, uid: &PodUid) {
        if self.state.lock().pods.remove(uid).is_some() {
            // A stale entry on disk is dropped at the next start.
            self.state.save_or_warn("cannot record that a pod has given up its devices");
            self.freed.send_replace(());
        }
    }
}

impl Assignment {
    fn answer(&self) -> Result<ContainerAllocateResponse> {
        Ok(ContainerAllocateResponse::decode(BASE64_STANDARD.decode(&self.answer)?.as_slice())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(text: &str) -> Vec<String> {
        text.chars().map(String::from).collect()
    }

    #[test]
    fn spare_devices_come_first_and_a_plugin_cannot_prefer_a_taken_one() {
        assert_eq!(choose(3, &ids("s"), &ids("xscc"), &ids("abc")), Some(ids("sca")));
        assert_eq!(choose(3, &ids(""), &ids("xa"), &ids("ab")), None);
    }

    #[test]
    fn a_container_keeps_only_its_healthy_devices() {
        let pod = crate::spec::pod("containers: [{name: one}, {name: two}]");
        let holding = |text| [("r".to_owned(), Assignment { ids: ids(text), ..Assignment::default() })].into();
        let held = [("one", "ab"), ("two", "c")].map(|(name, text)| (name.to_owned(), holding(text))).into();
        let pods = [(pod.pod_uid(), held)].into();
        assert_eq!(candidates(&pods, &pod, "one", "r", ids("bcd")), (ids("b"), ids("d")));
    }

    #[test]
    fn only_what_an_init_container_leaves_is_spare() {
        let pod = crate::spec::pod(
            "initContainers: [{name: init}, {name: side, restartPolicy: Always}], containers: [{name: one}, {name: two}]",
        );
        let holding = |text| [("r".to_owned(), Assignment { ids: ids(text), ..Assignment::default() })].into();
        let held =
            [("init", "abc"), ("side", "a"), ("one", "b")].map(|(name, text)| (name.to_owned(), holding(text))).into();
        assert_eq!(
            ["init", "side", "one", "two"].map(|name| reusable(&pod, &held, name, "r").concat()),
            ["", "ac", "bc", "c"]
        );
    }
}
