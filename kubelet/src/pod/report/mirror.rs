//! The object that stands for a static pod in the API server.

use coracle_cluster::api;
use serde_json::json;

use super::delete;
use crate::node::Node;
use crate::pod::desired::{Admission, DesiredPod, Mirror};
use crate::sources::MANIFEST;
use crate::spec::{MIRROR, PodExt};

/// Takes one step towards a mirror of this version of the pod. Returns whether there is one.
pub async fn keep(client: &api::Client, node: &Node, desired: &DesiredPod) -> kube::Result<bool> {
    match &desired.mirror {
        // The pod's namesake keeps its mirror until it has stopped.
        _ if desired.admission == Admission::Pending => {}
        Mirror::Unknown => {}
        Mirror::Absent => create(client, node, desired).await?,
        Mirror::Present(mirror) if desired.published().is_some() && mirror.metadata.deletion_timestamp.is_none() => {
            return Ok(true);
        }
        Mirror::Present(mirror) => delete(client, mirror).await?,
    }
    Ok(false)
}

async fn create(client: &api::Client, node: &Node, desired: &DesiredPod) -> kube::Result<()> {
    let pod = &desired.pod;
    let mut facts = node.facts();
    let Ok(node) = facts.wait_for(|facts| facts.uid.is_some()).await.map(|facts| facts.clone()) else { return Ok(()) };
    let mut annotations = pod.metadata.annotations.clone().unwrap_or_default();
    annotations.remove(MANIFEST);
    annotations.insert(MIRROR.to_owned(), pod.uid().to_owned());
    let mirror = json!({
        "metadata": {
            "name": pod.name(),
            "labels": pod.metadata.labels,
            "annotations": annotations,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": true}],
        },
        "spec": pod.spec,
    });
    match api::post::<serde::de::IgnoredAny>(
        client,
        api::Purpose::Ordinary,
        &format!("/api/v1/namespaces/{}/pods", pod.namespace()),
        &mirror,
    )
    .await
    {
        Err(error) if api::status(&error) != Some(409) => Err(error),
        _ => Ok(()),
    }
}
