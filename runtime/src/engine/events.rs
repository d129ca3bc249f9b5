//! GetContainerEvents.

use std::sync::Mutex;

use coracle_proto::cri::ContainerEventResponse;
use coracle_proto::{Status, grpc};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::locked;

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

    /// `event` runs under the lock, so that no event carries an older state than the one before it.
    pub fn publish(&self, event: impl FnOnce() -> ContainerEventResponse) {
        let mut subscribers = locked(&self.0);
        if !subscribers.is_empty() {
            let event = Box::new(event());
            subscribers.retain(|subscriber| subscriber.try_send(event.clone()).is_ok());
        }
    }
}
