//! One plugin: its registration, and the calls that tell it of events.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use coracle_proto::nri::{self, Event, EventRequest, RegisterRequest, ttrpc};
use coracle_proto::{Code, Status};
use prost::Message;
use tokio::sync::mpsc;

use super::connection::{Call, Connection, REQUEST_TIMEOUT};

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(5);
/// Leaves room for the method's name and the like.
const PART_LIMIT: usize = ttrpc::MESSAGE_LIMIT - 1024;

pub struct Plugin {
    pub id: RegisterRequest,
    /// Such as `10-logger`.
    pub name: String,
    events: i32,
    pub connection: Arc<Connection>,
}

pub(super) fn check_id(id: &RegisterRequest) -> Result<(), String> {
    let RegisterRequest { name, index } = id;
    if index.len() != 2 || !index.bytes().all(|digit| digit.is_ascii_digit()) {
        return Err(format!("invalid plugin index {index:?}, must be 2 digits"));
    }
    if name.is_empty() || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.+".contains(letter)) {
        return Err(format!("invalid plugin name {name:?}"));
    }
    Ok(())
}

/// The payloads of Synchronize, without their `more`. `objects` have the numbers of their fields.
fn parts(objects: Vec<(u8, Vec<u8>)>, limit: usize) -> Vec<Vec<u8>> {
    const LENGTH_DELIMITED: u8 = 2;
    let mut parts = Vec::new();
    let mut part = Vec::new();
    for (field, object) in objects {
        if !part.is_empty() && part.len() + 1 + object.len() > limit {
            parts.push(std::mem::take(&mut part));
        }
        part.push(field << 3 | LENGTH_DELIMITED);
        part.extend(object);
    }
    parts.push(part);
    parts
}

fn refused(method: &str, fault: &Status) -> io::Error {
    io::Error::other(format!("it failed {method}: {:?}", fault.message()))
}

impl Plugin {
    /// Awaits the registration. An `installed` plugin keeps the name of its file.
    pub async fn register(
        connection: Arc<Connection>,
        calls: &mut mpsc::Receiver<Call>,
        installed: Option<RegisterRequest>,
    ) -> io::Result<Self> {
        let call = tokio::time::timeout(REGISTRATION_TIMEOUT, calls.recv()).await;
        let call = call.map_err(|_| io::Error::other("it did not register in 5 seconds"))?;
        let call = call.ok_or_else(|| io::Error::other("it left before it registered"))?;
        let id = match (call.request.method.as_str(), installed) {
            ("RegisterPlugin", Some(id)) => Ok(id),
            ("RegisterPlugin", None) => {
                let id = RegisterRequest::decode(&*call.request.payload)?;
                check_id(&id).map(|()| id)
            }
            (other, _) => Err(format!("it called {other:?} before it registered")),
        };
        connection.answer(&call, id.as_ref().map(|_| Vec::new()).map_err(Status::invalid_argument)).await?;
        let id = id.map_err(io::Error::other)?;
        Ok(Self { name: format!("{}-{}", id.index, id.name), id, events: 0, connection })
    }

    pub async fn configure(&mut self, config: String) -> io::Result<()> {
        let request = nri::ConfigureRequest {
            config,
            runtime_name: "coracle".into(),
            runtime_version: env!("CARGO_PKG_VERSION").into(),
            registration_timeout_ms: REGISTRATION_TIMEOUT.as_millis() as i64,
            request_timeout_ms: REQUEST_TIMEOUT.as_millis() as i64,
            nri_version: nri::VERSION.into(),
        };
        let answer = self.connection.call("Configure", request.encode_to_vec()).await?;
        let answer = answer.map_err(|fault| refused("Configure", &fault))?;
        self.events = match nri::ConfigureResponse::decode(&*answer)?.events {
            0 => Event::ALL,
            events if events & !Event::ALL == 0 => events,
            events => return Err(io::Error::other(format!("it asks for unknown events, {events:#x}"))),
        };
        Ok(())
    }

    /// Tells it of all that exists, and returns the updates that it wants.
    pub async fn synchronize(
        &self,
        pods: &[nri::PodSandbox],
        containers: &[nri::Container],
    ) -> io::Result<Vec<nri::Update>> {
        const MORE: [u8; 2] = [3 << 3, 1];
        let pods = pods.iter().map(|pod| (1, pod.encode_length_delimited_to_vec()));
        let containers = containers.iter().map(|container| (2, container.encode_length_delimited_to_vec()));
        let mut parts = parts(pods.chain(containers).collect(), PART_LIMIT).into_iter();
        loop {
            let mut part = parts.next().unwrap_or_default();
            let more = parts.len() > 0;
            part.extend(MORE.iter().filter(|_| more));
            let answer = self.connection.call("Synchronize", part).await?;
            let answer = nri::SynchronizeResponse::decode(&*answer.map_err(|fault| refused("Synchronize", &fault))?)?;
            if !more {
                return Ok(answer.update);
            }
            if !answer.more || !answer.update.is_empty() {
                return Err(io::Error::other("it cannot take a Synchronize in parts"));
            }
        }
    }

    pub fn wants(&self, event: Event) -> bool {
        event.is_in(self.events) && !self.connection.closed.is_cancelled()
    }

    /// `None` if the plugin hangs or has died. It is then dropped.
    async fn call(&self, method: &str, payload: Vec<u8>) -> Option<Result<Vec<u8>, Status>> {
        let drop_plugin = |cause: &io::Error| {
            tracing::warn!("NRI plugin {} is dropped at {method}: {cause}", self.name);
            self.connection.closed.cancel();
        };
        self.connection.call(method, payload).await.inspect_err(drop_plugin).ok()
    }

    fn refusal(&self, event: Event, fault: &Status) -> io::Error {
        io::Error::other(format!("NRI plugin {} failed {event:?}: {}", self.name, fault.message().escape_debug()))
    }

    /// The answer, or `None` from a plugin that does not want the event or is dropped.
    pub async fn ask(&self, event: Event, payload: Vec<u8>) -> io::Result<Option<Vec<u8>>> {
        if !self.wants(event) {
            return Ok(None);
        }
        self.call(&format!("{event:?}"), payload).await.transpose().map_err(|fault| self.refusal(event, &fault))
    }

    /// For an event whose answer is empty.
    pub async fn notify(&self, event: Event, request: &EventRequest) -> io::Result<()> {
        if !self.wants(event) {
            return Ok(());
        }
        let mut answer = self.call(&format!("{event:?}"), request.encode_to_vec()).await;
        if matches!(&answer, Some(Err(fault)) if fault.code() == Code::Unimplemented) {
            let EventRequest { pod, container, .. } = request.clone();
            answer = self
                .call("StateChange", nri::StateChange { event: event as i32, pod, container }.encode_to_vec())
                .await;
        }
        answer.transpose().map(drop).map_err(|fault| self.refusal(event, &fault))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_keep_every_object_in_order_and_within_the_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let objects: Vec<_> =
                (0..random.usize(..30)).map(|_| (1, vec![random.u8(..); random.usize(..40)])).collect();
            let whole = parts(objects.clone(), usize::MAX);
            let split = parts(objects, 50);
            assert_eq!(whole, [split.concat()]);
            assert!(split.iter().all(|part| part.len() <= 50));
        }
    }
}
