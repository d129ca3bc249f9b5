//! The pod-resources socket, from which monitoring agents and network plugins learn who holds which device, CPU
//! and memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coracle_base::task;
use coracle_proto::Status;
use coracle_proto::plugins::Empty;
use coracle_proto::plugins::device::{Device, NumaNode};
use coracle_proto::plugins::pod_resources::*;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::Devices;
use super::claims::Claim;
use super::socket::listen;
use crate::pod_table::Pods;
use crate::resources::{NodeSet, Pinning};
use crate::spec::{PodExt, Role, StatusExt};

struct Lister {
    devices: Devices,
    pods: Pods,
    pinning: Arc<Pinning>,
}

/// It blocks.
pub(super) fn serve(socket: &Path, devices: Devices, pods: Pods, pinning: Arc<Pinning>) -> Result<()> {
    task::spawn(coracle_proto::grpc::serve(
        listen(socket)?,
        vec![lister_routes(Arc::new(Lister { devices, pods, pinning }))],
    ));
    Ok(())
}

/// As upstream, each device has an entry of its own.
fn entries(devices: Vec<(String, Device)>) -> Vec<ContainerDevices> {
    let entry = |(resource_name, it): (_, Device)| ContainerDevices {
        resource_name,
        device_ids: vec![it.id],
        topology: it.topology,
    };
    devices.into_iter().map(entry).collect()
}

fn memory(nodes: NodeSet, bytes: &BTreeMap<String, u64>) -> Vec<ContainerMemory> {
    let entry = |(kind, size): (&String, &u64)| ContainerMemory {
        memory_type: kind.clone(),
        size: *size,
        topology: Some(TopologyInfo { nodes: nodes.ids().map(|id| NumaNode { id }).collect() }),
    };
    bytes.iter().filter(|(_, size)| **size > 0).map(entry).collect()
}

fn dynamic(claim: Claim) -> DynamicResource {
    let mut claim_resources = Vec::new();
    for (driver, devices) in claim.drivers {
        claim_resources.extend(devices.into_iter().map(|device| ClaimResource {
            cdi_devices: device.cdi_devices.into_iter().map(|name| CdiDevice { name }).collect(),
            driver_name: driver.clone(),
            pool_name: device.pool,
            device_name: device.device,
            share_id: device.share_id,
        }));
    }
    DynamicResource { claim_name: claim.name, claim_namespace: claim.namespace, claim_resources }
}

impl Lister {
    fn container(&self, pod: &Pod, container: &Container) -> ContainerResources {
        let cpus = self.pinning.exclusive_cpus(&pod.pod_uid(), &container.name);
        let block = self.pinning.memory(&pod.pod_uid(), &container.name);
        ContainerResources {
            name: container.name.clone(),
            devices: entries(self.devices.plugins.held_by(&pod.pod_uid(), &container.name)),
            cpu_ids: cpus.into_iter().flatten().map(i64::from).collect(),
            memory: block.map(|(nodes, bytes)| memory(nodes, &bytes)).unwrap_or_default(),
            dynamic_resources: self
                .devices
                .claims
                .held_by(&pod.pod_uid(), container)
                .into_iter()
                .map(dynamic)
                .collect(),
        }
    }

    fn pod(&self, pod: &Pod) -> PodResources {
        let lasting = pod.members().into_iter().filter(|member| matches!(member.role, Role::Sidecar | Role::Main));
        let containers = lasting.map(|member| self.container(pod, &member.container)).collect();
        PodResources { name: pod.name().to_owned(), namespace: pod.namespace().to_owned(), containers }
    }
}

#[async_trait::async_trait]
impl PodResourcesLister for Lister {
    async fn list(&self, _: Empty) -> Result<ListPodResourcesResponse, Status> {
        let active = self.pods.list().into_iter().filter(|entry| !entry.status.is_terminal());
        Ok(ListPodResourcesResponse { pod_resources: active.map(|entry| self.pod(&entry.pod)).collect() })
    }

    async fn get_allocatable_resources(&self, _: Empty) -> Result<AllocatableResourcesResponse, Status> {
        let devices = entries(self.devices.plugins.allocatable());
        let cpu_ids = self.pinning.assignable_cpus().into_iter().flatten().copied().map(i64::from).collect();
        let nodes = self.pinning.assignable_memory().unwrap_or_default();
        let memory = nodes.iter().flat_map(|(node, bytes)| memory(*node, bytes)).collect();
        Ok(AllocatableResourcesResponse { devices, cpu_ids, memory })
    }

    async fn get(&self, request: GetPodResourcesRequest) -> Result<GetPodResourcesResponse, Status> {
        let GetPodResourcesRequest { pod_name, pod_namespace } = request;
        match self.pods.find(&pod_namespace, &pod_name) {
            Some(entry) => Ok(GetPodResourcesResponse { pod_resources: Some(self.pod(&entry.pod)) }),
            None => Err(Status::unknown(format!("pod {pod_name} in namespace {pod_namespace} not found"))),
        }
    }
}
