//! Stops and removes all that the built-in runtime runs.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use coracle_proto::cri::{self, RuntimeService};
use futures::future::try_join_all;

/// Returns the pods' UIDs.
pub async fn remove_all(runtime: &dyn RuntimeService, grace: u16) -> Result<BTreeSet<String>> {
    let mut first = Vec::new();
    let mut last = Vec::new();
    let mut uids = BTreeSet::new();
    for sandbox in runtime.list_pod_sandbox(Default::default()).await?.items {
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id: sandbox.id.clone(), verbose: false };
        let status = runtime.pod_sandbox_status(request).await?.status;
        let options = status.and_then(|status| status.linux?.namespaces?.options).unwrap_or_default();
        uids.extend(sandbox.metadata.as_ref().map(|metadata| metadata.uid.clone()));
        // A network add-on's agent is on the host's network, and CNI needs it to take the other pods down.
        if options.network() == cri::NamespaceMode::Node { &mut last } else { &mut first }.push(sandbox);
    }
    let containers = runtime.list_containers(Default::default()).await?.containers;
    for wave in [first, last] {
        try_join_all(wave.iter().map(|sandbox| remove(runtime, sandbox, &containers, grace))).await?;
    }
    Ok(uids)
}

async fn remove(
    runtime: &dyn RuntimeService,
    sandbox: &cri::PodSandbox,
    containers: &[cri::Container],
    grace: u16,
) -> Result<()> {
    let stop = |container: &cri::Container| {
        runtime.stop_container(cri::StopContainerRequest { container_id: container.id.clone(), timeout: grace.into() })
    };
    let removal = async {
        try_join_all(containers.iter().filter(|container| container.pod_sandbox_id == sandbox.id).map(stop)).await?;
        runtime.remove_pod_sandbox(cri::RemovePodSandboxRequest { pod_sandbox_id: sandbox.id.clone() }).await
    };
    let cri::PodSandboxMetadata { namespace, name, .. } = sandbox.metadata.clone().unwrap_or_default();
    let removed = removal.await.map(drop).map_err(|status| anyhow::anyhow!("{}", status.message()));
    removed.with_context(|| format!("cannot remove pod {namespace}/{name}"))
}
