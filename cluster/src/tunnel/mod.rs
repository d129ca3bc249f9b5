//! Connections that the node opens so that the API server can call it, where nothing can reach the node.
//!
//! `remotedialer` is k3s's protocol and `konnectivity` is Kubernetes' own. Each only translates: `streams` carries the
//! bytes for both, `inbox` bounds what waits for a slow reader, and `destinations` decides what may be dialled.

mod destinations;
mod inbox;
pub mod konnectivity;
pub(crate) mod remotedialer;
mod streams;

use std::time::Duration;

use tracing::warn;

pub use self::destinations::{Allowed, Destinations};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// Logs why a tunnel is down, but once for an outage however long it lasts.
#[derive(Default)]
pub(crate) struct Outage(Option<String>);

impl Outage {
    pub fn note(&mut self, server: &crate::api::Address, cause: &anyhow::Error) {
        // rustls adds a link to its manual when a peer just hangs up.
        let cause = format!("{cause:#}");
        let cause = cause.split(": https://docs.rs/").next().unwrap_or_default();
        let gist = cause.replace(|c: char| c.is_ascii_digit(), "");
        if self.0.replace(gist.clone()) != Some(gist) {
            warn!("the tunnel to {server} is down, and is tried again until it is back: {cause}");
        }
    }

    pub fn end(&mut self) {
        self.0 = None;
    }
}
