//! Which pods the runtime has news of: by its events or, where it offers none, by listing every second.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use coracle_base::id::PodUid;
use coracle_base::task;
use coracle_proto::cri::{self, RuntimeService, label};
use coracle_proto::{Code, Status};
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

const RELIST: Duration = Duration::from_secs(1);

/// A pod's UID, or None for every pod.
type Change = Option<PodUid>;

pub fn listen(runtime: Arc<dyn RuntimeService>) -> (mpsc::UnboundedReceiver<Change>, AbortOnDropHandle<()>) {
    let (changes, receiver) = mpsc::unbounded_channel();
    let task = task::spawn(async move {
        while !follow(&*runtime, &changes).await.is_err_and(|status| status.code() == Code::Unimplemented) {
            tokio::time::sleep(RELIST).await;
            let _ = changes.send(None);
        }
        let mut before = HashSet::new();
        loop {
            if let Ok(now) = list(&*runtime).await {
                now.symmetric_difference(&before).for_each(|(uid, ..)| drop(changes.send(Some(uid.as_str().into()))));
                before = now;
            }
            tokio::time::sleep(RELIST).await;
        }
    });
    (receiver, AbortOnDropHandle::new(task))
}

async fn follow(runtime: &dyn RuntimeService, changes: &mpsc::UnboundedSender<Change>) -> Result<(), Status> {
    let mut events = runtime.get_container_events(cri::GetEventsRequest {}).await?;
    // Anything may have happened while nobody listened.
    let _ = changes.send(None);
    while let Some(event) = events.next().await.transpose()? {
        let _ = changes
            .send(event.pod_sandbox_status.and_then(|sandbox| sandbox.metadata).map(|metadata| metadata.uid.into()));
    }
    Ok(())
}

/// The pod, id and state of every sandbox and container.
async fn list(runtime: &dyn RuntimeService) -> Result<HashSet<(String, String, i32)>, Status> {
    let sandboxes = runtime.list_pod_sandbox(Default::default()).await?.items;
    let containers = runtime.list_containers(Default::default()).await?.containers;
    let sandboxes = sandboxes.into_iter().map(|sandbox| (sandbox.labels, sandbox.id, sandbox.state));
    let all =
        sandboxes.chain(containers.into_iter().map(|container| (container.labels, container.id, container.state)));
    Ok(all.filter_map(|(mut labels, id, state)| Some((labels.remove(label::POD_UID)?, id, state))).collect())
}
