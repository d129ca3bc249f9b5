//! Keeps the way to other nodes' pods right, for as long as pods get the bridge.

use std::time::Duration;

use tokio::sync::watch;
use tracing::{info, warn};

use super::{Inner, Network};
use crate::error::{Context, Error};
use crate::overlay::{Backend, Changes, Endpoint, Topology};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

impl Network {
    /// Whether a new pod would get the bridge, and not CNI plugins.
    pub async fn uses_bridge(&self) -> bool {
        self.backend().await.ok();
        *self.0.uses_bridge.borrow()
    }

    /// Returns once pods get the bridge. The kubelet's regular question whether the network is ready finds that out.
    pub async fn wait_for_bridge(&self) {
        self.0.uses_bridge.subscribe().wait_for(|uses_bridge| *uses_bridge).await.ok();
    }

    /// Follows `cluster` and the host, and tells `announced` what peers must know. Until `cluster` has a value, the
    /// peers are those that were last known. It returns when a CNI configuration appears.
    pub async fn connect_to_peers(
        &self,
        backend: Backend,
        mut cluster: watch::Receiver<Option<Topology>>,
        announced: watch::Sender<Vec<Endpoint>>,
    ) -> Result<(), Error> {
        let Inner { overlay, bridge, uses_bridge, .. } = &*self.0;
        let mut changes = Changes::subscribe().context("follow the host's links")?;
        let mut uses_bridge = uses_bridge.subscribe();
        let last_known = overlay.lock().await.last_topology();
        let mut pause = FIRST_RETRY;
        while self.uses_bridge().await {
            let topology = cluster.borrow_and_update().clone().or_else(|| last_known.clone());
            let mut needs_retry = false;
            if let Some(topology) = topology {
                let applied = overlay.lock().await.apply(backend, &topology, bridge).await;
                needs_retry = applied.needs_retry;
                if *announced.borrow() != applied.endpoints {
                    applied
                        .endpoints
                        .iter()
                        .for_each(|own| info!("other nodes reach pods by {backend} at {}", own.address));
                    announced.send_replace(applied.endpoints);
                }
            }
            if needs_retry {
                // A failed attempt may itself change the host.
                tokio::time::sleep(FIRST_RETRY).await;
            }
            tokio::select! {
                changed = changes.next() => changed.context("follow the host's links")?,
                Ok(()) = cluster.changed() => {}
                Ok(()) = uses_bridge.changed() => {}
                () = tokio::time::sleep(pause), if needs_retry => {}
            }
            pause = if needs_retry { LONGEST_RETRY.min(pause * 2) } else { FIRST_RETRY };
        }
        Ok(())
    }

    /// Undoes [`Self::connect_to_peers`], of this process or an earlier one.
    pub async fn disconnect_from_peers(&self) {
        let Inner { overlay, bridge, .. } = &*self.0;
        let mut overlay = overlay.lock().await;
        if !overlay.was_ever_used() {
            return;
        }
        let mut undone = overlay.stand_aside(bridge).await;
        if undone.is_ok() && matches!(self.current_chain().await, Err(Error::NoConfiguration(_))) {
            undone = overlay.remove().await;
            bridge.set_mtu(None).await;
        }
        if let Err(cause) = undone {
            warn!("a part of the way to other nodes' pods is left: {cause}");
        }
    }
}
