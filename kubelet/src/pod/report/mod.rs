//! Tells the API server of one pod: its status, its mirror and its final deletion. No local step waits for this.

mod checkpoint;
mod delay;
mod eviction_queue;
mod mirror;
mod newer_fields;
mod patch;

use std::sync::Arc;

use coracle_cluster::api;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use tokio::sync::watch;
use tokio::time::Instant;

use self::delay::StatusDelay;
use self::eviction_queue::QueuePosition;
use super::desired::{Admission, DesiredPod};
use crate::node::Node;
use crate::spec::{PodExt, StatusExt};
pub use checkpoint::Checkpoint;
pub use delay::DelayedStatuses;
pub use eviction_queue::EvictionQueue;

/// Where a pod stands, by its worker's account.
#[derive(Clone, Default)]
pub struct ActualState {
    pub status: Arc<PodStatus>,
    /// Its volumes, devices and cgroup are given back.
    pub released: bool,
    /// If it has ended, that was not the node's doing.
    pub ended_by_itself: bool,
    /// What drivers say of the health of its devices, by their IDs in the status.
    pub health_messages: Vec<(String, String)>,
}

/// The last status that the API server took.
struct Sent {
    to: String,
    status: Arc<PodStatus>,
    /// The object's version afterwards, and a digest of the node's part of it.
    version: u64,
    digest: u64,
}

pub struct Reporter<'a> {
    client: api::Client,
    node: Node,
    checkpoint: &'a Checkpoint,
    sent: Option<Sent>,
    deleted: bool,
}

impl<'a> Reporter<'a> {
    pub fn new(client: api::Client, node: Node, checkpoint: &'a Checkpoint) -> Self {
        Self { client, node, checkpoint, sent: None, deleted: false }
    }

    /// Runs until it is dropped.
    pub async fn run(
        self,
        delayed: DelayedStatuses,
        queue: EvictionQueue,
        desired_changes: watch::Receiver<DesiredPod>,
        actual_changes: watch::Receiver<ActualState>,
    ) {
        let position = QueuePosition::default();
        tokio::join!(
            position.enqueue(queue, actual_changes.clone()),
            self.follow(&position, delayed, desired_changes, actual_changes)
        );
    }

    async fn follow(
        mut self,
        position: &QueuePosition,
        delayed: DelayedStatuses,
        mut desired_changes: watch::Receiver<DesiredPod>,
        mut actual_changes: watch::Receiver<ActualState>,
    ) {
        let mut delay = StatusDelay::new(delayed);
        let mut backoff = api::Backoff::default();
        let mut complained = false;
        loop {
            let desired = desired_changes.borrow_and_update().clone();
            let actual = actual_changes.borrow_and_update().clone();
            let held = delay.until(delay::is_transient(&desired.pod, &actual), Instant::now());
            let outcome = Box::pin(self.report(&desired, &actual, held.is_some(), position)).await;
            if actual.status.was_evicted() {
                position.leave();
            }
            let retry = outcome.is_err();
            if let Err(error) = outcome {
                let pod = desired.pod.title();
                let cause = api::describe(&error);
                // The transport logs a server that is away.
                if api::status(&error).is_some() && !std::mem::replace(&mut complained, true) {
                    tracing::warn!(pod, cause, "the API server refuses a pod's status or mirror");
                }
            }
            drop((desired, actual));
            if !retry {
                backoff.reset();
                complained = false;
            }
            tokio::select! {
                Ok(()) = desired_changes.changed() => {}
                Ok(()) = actual_changes.changed() => {}
                () = tokio::time::sleep_until(held.unwrap_or_else(Instant::now)), if held.is_some() => {}
                () = backoff.wait(), if retry => {}
                else => return,
            }
        }
    }

    async fn report(
        &mut self,
        desired: &DesiredPod,
        actual: &ActualState,
        held: bool,
        position: &QueuePosition,
    ) -> kube::Result<()> {
        if desired.removed || self.deleted {
            return Ok(());
        }
        if desired.pod.is_static() && !mirror::keep(&self.client, &self.node, desired).await? {
            return Ok(());
        }
        let undecided = desired.admission == Admission::Pending && !actual.status.is_terminal();
        let Some(object) = desired.published().filter(|_| !held && !undecided && actual.status.start_time.is_some())
        else {
            return Ok(());
        };
        if actual.status.is_terminal() {
            self.checkpoint.write(desired, actual).await;
        }
        if self.is_behind(object, &actual.status) {
            if actual.status.was_evicted() {
                position.wait_for_front().await;
            }
            self.send(object, desired, actual).await?;
        }
        if actual.released && object.metadata.deletion_timestamp.is_some() {
            delete(&self.client, object).await?;
            self.deleted = true;
        }
        Ok(())
    }

    /// The API server may drop fields that it is sent, so its copy is compared with what it made of the last patch.
    fn is_behind(&self, object: &Pod, status: &Arc<PodStatus>) -> bool {
        let theirs = || object.status.as_ref().map(patch::digest);
        match self.sent.as_ref().filter(|sent| sent.to == object.uid()) {
            Some(sent) => {
                !Arc::ptr_eq(&sent.status, status) || (version(object) > sent.version && theirs() != Some(sent.digest))
            }
            None => theirs() != Some(patch::digest(status)),
        }
    }

    async fn send(&mut self, object: &Pod, desired: &DesiredPod, actual: &ActualState) -> kube::Result<()> {
        let status = &actual.status;
        let sent = self.sent.as_ref().filter(|sent| sent.to == object.uid()).map(|sent| &*sent.status);
        let mut body = patch::patch(object.uid(), status, &[object.status.as_ref(), sent]);
        newer_fields::add(&mut body["status"], desired, actual);
        let path = format!("{}/status", path(object));
        let request = http::Request::patch(path).header(http::header::CONTENT_TYPE, api::STRATEGIC_PATCH);
        let request = request.body(body.to_string().into_bytes()).map_err(kube::Error::HttpError)?;
        let result: Pod = match self.client.request(request).await {
            Err(error) if api::status(&error) == Some(404) => return Ok(()),
            answer => answer?,
        };
        let digest = result.status.as_ref().map_or(0, patch::digest);
        self.sent =
            Some(Sent { to: object.uid().to_owned(), status: status.clone(), version: version(&result), digest });
        Ok(())
    }
}

fn version(pod: &Pod) -> u64 {
    pod.metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

fn path(pod: &Pod) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", pod.namespace(), pod.name())
}

/// Deletes this very pod at once, and not a later one of its name.
pub async fn delete(client: &api::Client, pod: &Pod) -> kube::Result<()> {
    let options = serde_json::json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}});
    let request = http::Request::delete(path(pod)).header(http::header::CONTENT_TYPE, "application/json");
    match client.request_text(request.body(options.to_string().into_bytes()).map_err(kube::Error::HttpError)?).await {
        Err(error) if !matches!(api::status(&error), Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}
