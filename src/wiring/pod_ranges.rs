//! Moves pods whose addresses no longer fit the node. The kubelet makes new sandboxes, as after a boot, and volumes stay.

use std::time::Duration;

use anyhow::Result;
use coracle_kubelet::node::Node;
use coracle_net::Network;
use coracle_proto::cri::{ContainerFilter, Cri, ListContainersRequest, StopContainerRequest, StopPodSandboxRequest};
use futures::future::{join_all, try_join_all};
use tracing::warn;

const STOP_SECONDS: i64 = 10;
const RETRY: Duration = Duration::from_secs(2);

pub async fn stop_sandbox(cri: &Cri, id: String) -> Result<()> {
    let filter = Some(ContainerFilter { pod_sandbox_id: id.clone(), ..<_>::default() });
    let containers = cri.runtime.list_containers(ListContainersRequest { filter }).await?.containers;
    let stop = |container_id| cri.runtime.stop_container(StopContainerRequest { container_id, timeout: STOP_SECONDS });
    try_join_all(containers.into_iter().map(|container| stop(container.id))).await?;
    cri.runtime.stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: id }).await?;
    Ok(())
}

/// A Node that is deleted registers again with another range, and its old one may go to another node.
pub async fn follow(node: Node, network: Network, cri: Cri) {
    let mut facts = node.facts();
    let mut known = Vec::new();
    while let Ok(now) = facts.wait_for(|it| it.uid.is_some() && it.pod_ranges != known).await.map(|it| it.clone()) {
        known = now.pod_ranges.clone();
        // A sandbox that is still being made can be stopped only in a later round.
        while let outside @ [_, ..] = &network.outside_pod_cidr()[..] {
            warn!("the node's podCIDR has changed, so {} pods start again with new addresses", outside.len());
            let outcomes = join_all(outside.iter().map(|id| stop_sandbox(&cri, id.to_string()))).await;
            for cause in outcomes.into_iter().filter_map(Result::err) {
                warn!("cannot stop a pod of the old range: {cause:#}");
            }
            tokio::time::sleep(RETRY).await;
        }
        network.leave_old_ranges().await.unwrap_or_else(|cause| warn!("{cause}"));
    }
}
