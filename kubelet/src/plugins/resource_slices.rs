//! Removes the ResourceSlices of DRA drivers that have left the node.

use std::time::Duration;

use super::claims::API_VERSIONS;
use super::registry::{Drivers, Protocol};
use crate::objects::Server;

/// A DRA driver that is back within this keeps its ResourceSlices.
const SLICE_GRACE: Duration = Duration::from_secs(30);

/// Deletes this node's ResourceSlices of DRA drivers that are gone, so that no pod is sent to their devices.
pub(super) async fn delete_stale(drivers: Drivers, server: Server, node: String) {
    let mut changes = drivers.0.subscribe();
    let mut cleared_for = None;
    loop {
        while tokio::time::timeout(SLICE_GRACE, changes.changed()).await.is_ok() {}
        let names: Vec<String> = drivers.all(Protocol::Dra).into_keys().collect();
        if cleared_for.as_ref() != Some(&names) {
            let others: String = names.iter().map(|name| format!(",spec.driver!={name}")).collect();
            let selector: String =
                form_urlencoded::byte_serialize(format!("spec.nodeName={node}{others}").as_bytes()).collect();
            match server.delete_newest(&API_VERSIONS, &format!("/resourceslices?fieldSelector={selector}")).await {
                Ok(()) => cleared_for = Some(names),
                Err(error) => {
                    tracing::debug!("cannot delete the ResourceSlices of departed drivers: {error:#}");
                    continue;
                }
            }
        }
        let _ = changes.changed().await;
    }
}
