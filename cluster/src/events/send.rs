//! Writes events to the API server, one at a time.

use std::sync::Arc;
use std::time::Duration;

use coracle_base::rate_limit::RateLimit;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::de::IgnoredAny;
use serde_json::json;

use super::Event;
use super::correlate::Series;
use super::outbox::{Outbox, QueuedEvent};
use crate::api::{self, Purpose};

/// An event waits this long, so that the status that people wait for reaches the API server first.
const HEAD_START: Duration = Duration::from_millis(250);
/// In a burst there are more statuses, so it waits this much longer for each event behind it, up to `BURST` of them.
const FOR_EACH_OTHER: Duration = Duration::from_millis(40);
const BURST: usize = 100;
const TRIES: u32 = 12;
const RETRY: Duration = Duration::from_secs(10);

pub async fn run(client: kube::Client, node: Arc<str>, outbox: Arc<Outbox>, per_second: u32, burst: u32) {
    let rate_limit = RateLimit::per_second(per_second, burst);
    loop {
        let QueuedEvent { event, series, recorded, behind } = outbox.next().await;
        let head_start = HEAD_START + FOR_EACH_OTHER * behind.min(BURST) as u32;
        tokio::time::sleep_until((recorded + head_start).into()).await;
        rate_limit.wait().await;
        for attempt in 1..=TRIES {
            match write(&client, &node, &event, &series).await {
                Ok(()) => break,
                Err(kube::Error::Api(refusal)) if refusal.code < 500 && refusal.code != 429 => {
                    tracing::debug!("the API server refused an event: {}", refusal.message);
                    break;
                }
                Err(error) => tracing::debug!("cannot send an event: {error}"),
            }
            tokio::time::sleep(RETRY.min(Duration::from_secs(attempt.into()))).await;
        }
    }
}

async fn write(client: &kube::Client, node: &str, event: &Event, series: &Series) -> kube::Result<()> {
    let subject = &event.subject;
    let namespace = if subject.namespace.is_empty() { "default" } else { &subject.namespace };
    let prefix = &subject.name[..subject.name.floor_char_boundary(230)];
    let name = format!("{}.{:x}", prefix.trim_end_matches(['-', '.']), series.first.as_nanosecond());
    let message = format!("{}{}", if series.combined { "(combined from similar events): " } else { "" }, event.message);
    let mut object = json!(subject);
    if subject.kind == "Pod" {
        object["apiVersion"] = json!("v1");
    }
    let body = json!({
        "metadata": {"name": name, "namespace": namespace},
        "involvedObject": object,
        "type": event.kind,
        "reason": event.reason,
        "message": message,
        "count": series.count,
        "firstTimestamp": Time(series.first),
        "lastTimestamp": Time(event.at),
        "source": {"component": "kubelet", "host": node},
        "reportingComponent": "kubelet",
        "reportingInstance": node,
    });
    let events = format!("/api/v1/namespaces/{namespace}/events");
    if series.count > 1 {
        match api::patch::<IgnoredAny>(
            client,
            Purpose::Event,
            &format!("{events}/{name}"),
            "application/merge-patch+json",
            &body,
        )
        .await
        {
            Err(error) if api::status(&error) == Some(404) => {}
            outcome => return outcome.map(drop),
        }
    }
    api::post::<IgnoredAny>(client, Purpose::Event, &events, &body).await.map(drop)
}
