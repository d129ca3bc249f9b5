//! What only the command line may ask: the node's events, and a container for `coracle debug`.

use bytes::Bytes;
use coracle_cluster::events::{Event, Recorder};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::EphemeralContainer;
use tokio::sync::broadcast::error::RecvError;

use super::pods;
use super::reply::{self, Outcome, Refusal, Request};
use super::route::Target;
use crate::pod_table::Pods;
use crate::spec::{PodExt, Role, StatusExt};

/// A line of JSON for each event that is remembered, and with `watch` for each that follows.
pub fn events(events: &Recorder, watch: bool) -> Outcome {
    let line = |event: &Event| serde_json::to_string(event).unwrap_or_default() + "\n";
    let (recent, later) = events.watch();
    let recent: String = recent.iter().map(|event| line(event)).collect();
    let later = stream::unfold(later, move |mut later| async move {
        loop {
            match later.recv().await {
                Ok(event) => return Some((line(&event), later)),
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return None,
            }
        }
    });
    // An empty line ends the past.
    let lines = stream::iter([recent + "\n"]).chain(later.take(if watch { usize::MAX } else { 0 }));
    Ok(reply::streamed("application/x-ndjson", lines.map(|line| Ok(Bytes::from(line))).boxed()))
}

pub async fn debug(table: &Pods, target: Target<'_>, request: Request) -> Outcome {
    let body = reply::body_of(request).await?;
    let container: EphemeralContainer =
        serde_json::from_str(&String::from_utf8_lossy(&body)).map_err(|cause| Refusal::bad(cause.to_string()))?;
    let entry = pods::find(table, target)?;
    let title = entry.pod.title();
    let members = entry.pod.members();
    let name = &container.name;
    let is_label = (1..=63).contains(&name.len())
        && name.trim_matches('-') == name
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    let is_target = |name: &&String| members.iter().any(|it| it.name() == *name && it.role != Role::Ephemeral);
    let fault = if !entry.pod.is_static() {
        format!("pod {title} belongs to the cluster: use kubectl debug")
    } else if entry.removed || entry.status.is_terminal() {
        format!("pod {title} has ended")
    } else if !is_label {
        format!("{name:?} is no container's name: that has up to 63 small letters, digits and inner dashes")
    } else if members.iter().any(|member| member.name() == name) {
        format!("pod {title} has a container {name:?} already")
    } else if let Some(unknown) = container.target_container_name.as_ref().filter(|name| !is_target(name)) {
        format!("pod {title} has no container {unknown:?}")
    } else {
        table.debug(&entry.pod.pod_uid(), container);
        return Ok(reply::text("ok"));
    };
    Err(Refusal::bad(fault))
}
