//! The way to the API server.
//!
//! `Connections` is the transport behind a `Client`; it gives each request the deadline of its `Purpose`, and waits
//! out a 429. A `Route` says where it leads, and `Servers` fails over. `watch` follows objects.

mod address;
mod backoff;
mod connections;
mod dial;
mod purpose;
mod route;
mod servers;
mod watch;

use http::Method;
pub use kube::Client;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::address::Address;
pub use self::backoff::Backoff;
pub use self::connections::Connections;
pub use self::dial::{Login, Stream};
pub use self::purpose::Purpose;
pub use self::route::{Credentials, Route};
pub use self::servers::Servers;
pub use self::watch::{Event, Query, Versioned, watch, watch_query};

pub const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";

pub async fn get<T: DeserializeOwned>(client: &Client, purpose: Purpose, path: &str) -> kube::Result<T> {
    let request = http::Request::get(path).extension(purpose).body(Vec::new());
    client.request(request.map_err(kube::Error::HttpError)?).await
}

pub async fn post<T: DeserializeOwned>(
    client: &Client,
    purpose: Purpose,
    path: &str,
    object: &impl Serialize,
) -> kube::Result<T> {
    client.request(with_body(Method::POST, purpose, path, "application/json", object)?).await
}

pub async fn patch<T: DeserializeOwned>(
    client: &Client,
    purpose: Purpose,
    path: &str,
    content_type: &str,
    patch: &impl Serialize,
) -> kube::Result<T> {
    client.request(with_body(Method::PATCH, purpose, path, content_type, patch)?).await
}

fn with_body(
    method: Method,
    purpose: Purpose,
    path: &str,
    content_type: &str,
    body: &impl Serialize,
) -> kube::Result<http::Request<Vec<u8>>> {
    let request = http::Request::builder().method(method).uri(path).extension(purpose);
    let body = serde_json::to_vec(body).map_err(kube::Error::SerdeError)?;
    request.header(http::header::CONTENT_TYPE, content_type).body(body).map_err(kube::Error::HttpError)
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
