//! The pod-resources socket, from which monitoring agents and network plugins learn who holds which device.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coracle_base::id::PodUid;
use coracle_proto::Status;
use coracle_proto::plugins::Empty;
use coracle_proto::plugins::device::Device;
use coracle_proto::plugins::pod_resources::*;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::Devices;
use super::claims::Claim;
use super::socket::listen;
use crate::pod_table::Pods;
use crate::resources::Cpus;
use crate::spec::{PodExt, Role, StatusExt};

/// The CPUs that the static policy gives to containers. Both lists are empty under the policy `none`.
pub trait ExclusiveCpus: Send + Sync {
    fn allocatable(&self) -> Vec<i64>;
    fn held_by(&self, pod_uid: &PodUid, container: &str) -> Vec<i64>;
}

struct Lister {
    devices: Devices,
    pods: Pods,
    cpus: Arc<dyn ExclusiveCpus>,
}

/// It blocks.
impl ExclusiveCpus for Cpus {
    fn allocatable(&self) -> Vec<i64> {
        self.assignable().into_iter().map(i64::from).collect()
    }

    fn held_by(&self, pod_uid: &PodUid, container: &str) -> Vec<i64> {
        self.exclusive(pod_uid, container).into_iter().flatten().map(i64::from).collect()
    }
}

pub(super) fn serve(socket: &Path, devices: Devices, pods: Pods, cpus: Arc<dyn ExclusiveCpus>) -> Result<()> {
    tokio::spawn(coracle_proto::grpc::serve(
        listen(socket)?,
        vec![lister_routes(Arc::new(Lister { devices, pods, cpus }))],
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

fn dynamic(claim: Claim) -> DynamicResource {
    let mut claim_resources = Vec::new();
    for (driver, devices) in claim.drivers {
        claim_resources.extend(devices.into_iter().map(|device| ClaimResource {
            cdi_devices: device.cdi_devices.into_iter().map(|name| CdiDevice { name }).collect(),
            driver_name: driver.clone(),
            pool_name: device.pool,
            device_name: device.device,
        }));
    }
    DynamicResource { claim_name: claim.name, claim_namespace: claim.namespace, claim_resources }
}

impl Lister {
    fn container(&self, pod: &Pod, container: &Container) -> ContainerResources {
        ContainerResources {
            name: container.name.clone(),
            devices: entries(self.devices.plugins.held_by(&pod.pod_uid(), &container.name)),
            cpu_ids: self.cpus.held_by(&pod.pod_uid(), &container.name),
            memory: Vec::new(),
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
        Ok(AllocatableResourcesResponse { devices, cpu_ids: self.cpus.allocatable(), memory: Vec::new() })
    }

    async fn get(&self, request: GetPodResourcesRequest) -> Result<GetPodResourcesResponse, Status> {
        let GetPodResourcesRequest { pod_name, pod_namespace } = request;
        match self.pods.find(&pod_namespace, &pod_name) {
            Some(entry) => Ok(GetPodResourcesResponse { pod_resources: Some(self.pod(&entry.pod)) }),
            None => Err(Status::unknown(format!("pod {pod_name} in namespace {pod_namespace} not found"))),
        }
    }
}
