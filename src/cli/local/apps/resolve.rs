//! Finds the pods behind a word such as `deployment/front`, for `logs`, `exec` and their like.

use anyhow::{Context, Result, bail, ensure};
use coracle_apps::Kind;
use coracle_apps::api::Request;
use serde_json::Value;

use super::ask;
use super::targets::kind_of;
use crate::cli::local::client::{self, items, text};

/// The best pod comes first: a ready one, and then the newest. None for a word that names a pod.
pub async fn pods_of(word: &str, namespace: Option<&str>) -> Result<Option<Vec<Value>>> {
    let Some((kind, name)) = word.split_once('/') else { return Ok(None) };
    let kind = kind_of(kind)?;
    let mut pods = client::pods(namespace).await?;
    match kind {
        Kind::Pod => return Ok(None),
        Kind::Service => {
            let request = Request::Get { kind, namespace: namespace.map(str::to_owned), name: Some(name.to_owned()) };
            let services: Vec<Value> = ask(&request).await?;
            pods.retain(|pod| services.iter().any(|service| selects(service, pod)));
        }
        _ if kind.is_workload() => pods.retain(|pod| is_owned(pod, kind, name)),
        _ => bail!("a {} has no pods", kind.name()),
    }
    let first = pods.first().with_context(|| format!("{word} is not found, or has no pod"))?;
    let is_alone = pods.iter().all(|pod| pod["metadata"]["namespace"] == first["metadata"]["namespace"]);
    ensure!(is_alone, "{word} is in several namespaces; give --namespace");
    pods.sort_by_cached_key(|pod| {
        let is_ready =
            items(&pod["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True");
        std::cmp::Reverse((is_ready, text(&pod["metadata"]["creationTimestamp"]).to_owned()))
    });
    Ok(Some(pods))
}

fn selects(service: &Value, pod: &Value) -> bool {
    let has = |(label, value): (&String, &Value)| pod["metadata"]["labels"][label] == *value;
    service["metadata"]["namespace"] == pod["metadata"]["namespace"]
        && service["spec"]["selector"].as_object().is_some_and(|wanted| !wanted.is_empty() && wanted.iter().all(has))
}

/// By the pod alone, so that it also works on a cluster's node.
fn is_owned(pod: &Value, kind: Kind, name: &str) -> bool {
    let owner = &pod["metadata"]["ownerReferences"][0];
    let parts = text(&owner["name"]).rsplit_once('-').filter(|(stem, _)| *stem == name);
    match kind {
        Kind::Deployment => parts.is_some_and(|(_, hash)| pod["metadata"]["labels"]["pod-template-hash"] == hash),
        Kind::CronJob => owner["kind"] == "Job" && parts.is_some_and(|(_, minute)| minute.parse::<u64>().is_ok()),
        _ => owner["kind"] == kind.name() && owner["name"] == name,
    }
}
