//! Tells the API server of one pod: its status, its mirror and its final deletion. No local step waits for this.

mod hold;
mod journal;
mod line;
mod mirror;
mod patch;

use std::sync::Arc;

use coracle_cluster::api;
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use tokio::sync::watch;
use tokio::time::Instant;

use self::hold::Hold;
use self::line::Place;
use super::wish::{Gate, Wish};
use crate::node::Node;
use crate::spec::{PodExt, StatusExt};
pub use hold::Crowd;
pub use journal::Journal;
pub use line::Line;

/// Where a pod stands, by its worker's account.
#[derive(Clone)]
pub struct Standing {
    pub status: Arc<PodStatus>,
    /// Its volumes, devices and cgroup are given back.
    pub released: bool,
    /// If it has ended, that was not the node's doing.
    pub natural: bool,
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
    journal: &'a Journal,
    sent: Option<Sent>,
    deleted: bool,
}

impl<'a> Reporter<'a> {
    pub fn new(client: api::Client, node: Node, journal: &'a Journal) -> Self {
        Self { client, node, journal, sent: None, deleted: false }
    }

    /// Runs until it is dropped.
    pub async fn run(
        self,
        crowd: Crowd,
        line: Line,
        wishes: watch::Receiver<Wish>,
        standings: watch::Receiver<Standing>,
    ) {
        let place = Place::default();
        tokio::join!(place.stand(line, standings.clone()), self.follow(&place, crowd, wishes, standings));
    }

    async fn follow(
        mut self,
        place: &Place,
        crowd: Crowd,
        mut wishes: watch::Receiver<Wish>,
        mut standings: watch::Receiver<Standing>,
    ) {
        let mut hold = Hold::new(crowd);
        let mut backoff = api::Backoff::default();
        let mut complained = false;
        loop {
            let wish = wishes.borrow_and_update().clone();
            let standing = standings.borrow_and_update().clone();
            let held = hold.until(hold::is_passing(&wish.pod, &standing), Instant::now());
            let outcome = Box::pin(self.report(&wish, &standing, held.is_some(), place)).await;
            if standing.status.was_evicted() {
                place.leave();
            }
            let retry = outcome.is_err();
            if let Err(error) = outcome {
                let pod = wish.pod.title();
                let cause = api::describe(&error);
                // The transport logs a server that is away.
                if api::status(&error).is_some() && !std::mem::replace(&mut complained, true) {
                    tracing::warn!(pod, cause, "the API server refuses a pod's status or mirror");
                }
            }
            drop((wish, standing));
            if !retry {
                backoff.reset();
                complained = false;
            }
            tokio::select! {
                Ok(()) = wishes.changed() => {}
                Ok(()) = standings.changed() => {}
                () = tokio::time::sleep_until(held.unwrap_or_else(Instant::now)), if held.is_some() => {}
                () = backoff.wait(), if retry => {}
                else => return,
            }
        }
    }

    async fn report(&mut self, wish: &Wish, standing: &Standing, held: bool, place: &Place) -> kube::Result<()> {
        if wish.removed || self.deleted {
            return Ok(());
        }
        if wish.pod.is_static() && !mirror::keep(&self.client, &self.node, wish).await? {
            return Ok(());
        }
        let undecided = wish.gate == Gate::Shut && !standing.status.is_terminal();
        let Some(object) = wish.published().filter(|_| !held && !undecided && standing.status.start_time.is_some())
        else {
            return Ok(());
        };
        if standing.status.is_terminal() {
            self.journal.write(wish, standing).await;
        }
        if self.is_behind(object, &standing.status) {
            if standing.status.was_evicted() {
                place.turn().await;
            }
            self.send(object, &standing.status).await?;
        }
        if standing.released && object.metadata.deletion_timestamp.is_some() {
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

    async fn send(&mut self, object: &Pod, status: &Arc<PodStatus>) -> kube::Result<()> {
        let sent = self.sent.as_ref().filter(|sent| sent.to == object.uid()).map(|sent| &*sent.status);
        let body = patch::patch(object.uid(), status, &[object.status.as_ref(), sent]);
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
