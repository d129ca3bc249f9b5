//! The way to the API server.
//!
//! `Connections` is the transport behind a `Client`; `watch` follows objects; the calls here serve paths whose
//! typed models are not worth their code.

mod backoff;
mod connections;
mod dial;

use std::fmt::Debug;

use futures::StreamExt;
use futures::stream::BoxStream;
use http::Method;
pub use kube::Client;
use kube::runtime::watcher;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracing::{debug, info, warn};

pub use backoff::Backoff;
pub use connections::Connections;
pub use dial::Login;

pub const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";

/// Follows the objects that match `field_selector`, for ever. After a gap it lists again, from `Init` to `InitDone`.
pub fn watch<K>(api: kube::Api<K>, field_selector: &str) -> BoxStream<'static, watcher::Event<K>>
where
    K: kube::Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let what = format!("{} {field_selector}", api.resource_url());
    let events = watcher(api, watcher::Config::default().fields(field_selector)).boxed();
    futures::stream::unfold((events, Failures::new(what)), async |(mut events, mut failures)| {
        loop {
            match events.next().await? {
                Ok(event) => {
                    if !matches!(event, watcher::Event::Init) {
                        failures.end();
                    }
                    return Some((event, (events, failures)));
                }
                Err(cause) => failures.wait(&cause).await,
            }
        }
    })
    .boxed()
}

/// A run of failures of one watch: the first is logged, and each is followed by a longer wait.
struct Failures {
    what: String,
    backoff: Backoff,
    logged: bool,
}

impl Failures {
    fn new(what: String) -> Self {
        Self { what, backoff: Backoff::default(), logged: false }
    }

    async fn wait(&mut self, cause: &watcher::Error) {
        use watcher::Error::{InitialListFailed, WatchStartFailed};
        // The transport reports a server that is away, once for all its callers.
        let refused = matches!(cause, InitialListFailed(error) | WatchStartFailed(error) if !matches!(error, kube::Error::Service(_)));
        if refused && !std::mem::replace(&mut self.logged, true) {
            warn!("cannot watch {}: {cause}", self.what);
        } else {
            debug!("watch of {}: {cause}", self.what);
        }
        self.backoff.wait().await;
    }

    fn end(&mut self) {
        self.backoff.reset();
        if std::mem::take(&mut self.logged) {
            info!("watching {} again", self.what);
        }
    }
}

pub async fn get(client: &Client, path: &str) -> kube::Result<Value> {
    client.request(http::Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError)?).await
}

pub async fn post(client: &Client, path: &str, object: &Value) -> kube::Result<Value> {
    send(client, Method::POST, path, "application/json", object).await
}

pub async fn patch(client: &Client, path: &str, content_type: &str, patch: &Value) -> kube::Result<Value> {
    send(client, Method::PATCH, path, content_type, patch).await
}

async fn send(client: &Client, method: Method, path: &str, content_type: &str, body: &Value) -> kube::Result<Value> {
    let request = http::Request::builder().method(method).uri(path).header(http::header::CONTENT_TYPE, content_type);
    client.request(request.body(body.to_string().into_bytes()).map_err(kube::Error::HttpError)?).await
}

/// The HTTP status with which the server refused a request.
pub fn status(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

/// The server's own words, or the transport's.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        kube::Error::Service(cause) => cause.to_string(),
        other => other.to_string(),
    }
}
