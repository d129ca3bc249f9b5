//! GetContainerEvents.

use std::sync::Mutex;

use coracle_proto::cri::{ContainerEventResponse, ContainerEventType};
use coracle_proto::{Status, grpc};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{Engine, Sandbox};
use crate::{locked, sys};

const BACKLOG: usize = 4096;

#[derive(Default)]
pub struct Subscribers(Mutex<Vec<mpsc::Sender<Box<ContainerEventResponse>>>>);

impl Subscribers {
    /// The stream of a subscriber that falls behind ends with an error, so that it lists everything again.
    pub fn subscribe(&self) -> grpc::Stream<ContainerEventResponse> {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let mut subscribers = locked(&self.0);
        subscribers.retain(|subscriber| !subscriber.is_closed());
        subscribers.push(sender);
        let end = stream::once(async { Err(Status::unavailable("events were missed, or the runtime is stopping")) });
        ReceiverStream::new(receiver).map(|event| Ok(*event)).chain(end).boxed()
    }
}

impl Engine {
    /// `id` is the sandbox's own, or that of one of its containers.
    pub(super) fn announce(&self, sandbox: &Sandbox, id: &str, kind: ContainerEventType) {
        // Held throughout, so that no event carries an older state than the one before it.
        let mut subscribers = locked(&self.events.0);
        if subscribers.is_empty() {
            return;
        }
        let event = Box::new(ContainerEventResponse {
            container_id: id.into(),
            container_event_type: kind.into(),
            created_at: sys::now(),
            pod_sandbox_status: Some(sandbox.record().status.clone()),
            containers_statuses: self.containers_of(&sandbox.id).iter().map(|it| it.record().status.clone()).collect(),
        });
        subscribers.retain(|subscriber| subscriber.try_send(event.clone()).is_ok());
    }
}
