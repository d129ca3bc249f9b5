//! The pods that the API server has bound to this node.

use std::time::Duration;

use coracle_base::task;
use coracle_cluster::api;
use coracle_cluster::api::{Event, Query};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::mpsc;

use super::offline::OfflinePods;
use super::unknown_fields::ReadPod;
use super::{Listing, Source, Update};
use crate::spec::{MIRROR, PodExt, SOURCE};

/// How long the API server gets to answer before the offline copy is used, which may hold pods that it has deleted.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn follow(client: api::Client, node: String, offline: Option<OfflinePods>, updates: mpsc::Sender<Update>) {
    let query =
        Query { path: "/api/v1/pods".into(), fields: format!("spec.nodeName={node}"), labels: "", page_size: 500 };
    let mut events = api::watch_query(client, query);
    let listing = |pods, complete| Update::Listed(Listing { source: Source::Api, pods, spared: Vec::new(), complete });
    let mut listed = Vec::new();
    let mut answered = false;
    let mut timeout = std::pin::pin!(tokio::time::sleep(FIRST_LIST_TIMEOUT));
    loop {
        let update = tokio::select! {
            Some(told) = events.next() => match told {
                // The watch has logged the refusal, and goes on trying.
                Err(_) => continue,
                Ok(Event::Init) => {
                    listed.clear();
                    continue;
                }
                Ok(Event::InitApply(pod)) => {
                    listed.push(with_source(pod));
                    continue;
                }
                Ok(Event::InitDone) => listing(std::mem::take(&mut listed), true),
                Ok(Event::Apply(pod)) => Update::Changed(Box::new(with_source(pod))),
                Ok(Event::Delete(pod)) => Update::Deleted(Box::new(with_source(pod))),
            },
            () = &mut timeout, if !answered => listing(without_the_server(offline.clone()).await, false),
        };
        answered = true;
        if updates.send(update).await.is_err() {
            return;
        }
    }
}

async fn without_the_server(offline: Option<OfflinePods>) -> Vec<Pod> {
    let Some(copy) = offline else {
        tracing::warn!(
            "the API server has not answered, so the cluster's pods wait; with offlineStart: true in \
             /etc/coracle/config.yaml the node would start those that it last had"
        );
        return Vec::new();
    };
    let pods = task::spawn_blocking(move || copy.load()).await.unwrap_or_default();
    tracing::warn!(
        "the API server has not answered, so the node goes on with the {} pods that it last had",
        pods.len()
    );
    pods
}

fn with_source(ReadPod(mut pod): ReadPod) -> Pod {
    // Whatever a user has written there, only the node says where a pod came from.
    if pod.annotation(MIRROR).is_none() {
        pod.metadata.annotations.get_or_insert_default().insert(SOURCE.to_owned(), Source::Api.name().to_owned());
    }
    pod
}
