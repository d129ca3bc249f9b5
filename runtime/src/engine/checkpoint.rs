//! The daemon's side of a checkpoint: the container's description. A worker does the rest.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use coracle_proto::Status;
use coracle_proto::cri::CheckpointContainerRequest;
use serde_json::json;

use super::inventory::Inventory;
use super::{annotations, container, sandbox};
use crate::error::{Context, blocking, remove_tree, status};
use crate::folders::Folders;
use crate::keeper::KeeperClient;
use crate::launch::Launch;
use crate::protocol::{Checkpoint, Job};
use crate::{checkpoint, process, sys, worker};

/// For a request that gives none. It is the kubelet's default for any call.
const DEFAULT_SECONDS: u32 = 120;

pub struct Checkpointer {
    pub folders: Folders,
    pub inventory: Arc<Inventory>,
    pub reaper: Arc<KeeperClient>,
}

fn find_criu() -> Option<PathBuf> {
    let path = std::env::var("PATH").unwrap_or_default();
    let folders = path.split(':').chain(checkpoint::PATH.split(':')).filter(|folder| folder.starts_with('/'));
    folders.map(|folder| Path::new(folder).join("criu")).find(|program| program.is_file())
}

/// Writes the files that say what the container is.
fn describe(job: &Checkpoint, pod: &sandbox::Record, record: &container::Record, pid: i32) -> io::Result<()> {
    let mut launch = Launch::load(&job.folder)?;
    launch.annotations.extend(annotations::of_container(pod, record));
    let status = &record.status;
    let own = status.metadata.clone().unwrap_or_default();
    let image = status.image.as_ref().map(|image| &image.image);
    let time = |at: i64| jiff::Timestamp::from_nanosecond(at.into()).unwrap_or_default().to_string();
    let config = json!({
        "id": status.id,
        "name": format!("{}_{}", own.name, pod.name()),
        "rootfsImage": image,
        "rootfsImageName": image,
        "rootfsImageRef": status.image_ref,
        "runtime": launch.handler.as_ref().map_or(Path::new("coracle"), |handler| &handler.path),
        "createdTime": time(status.created_at),
        "checkpointedTime": time(sys::now()),
        "restored": false,
    });
    let cri_status = json!({
        "id": status.id,
        "metadata": {"name": own.name, "attempt": own.attempt},
        "state": status.state,
        "created_at": status.created_at,
        "started_at": status.started_at,
        "image": {"image": image},
        "image_ref": status.image_ref,
        "labels": status.labels,
        "annotations": status.annotations,
        "log_path": status.log_path,
    });
    let files = [
        ("config.dump", config),
        ("spec.dump", worker::oci::config(&launch, Path::new("rootfs"), launch.bind_mounts(), None)?),
        ("status.dump", cri_status),
        (
            "status",
            json!({"Version": "v1", "Pid": pid, "CreatedAt": status.created_at, "StartedAt": status.started_at}),
        ),
    ];
    DirBuilder::new().mode(0o700).create(&job.scratch).context(|| format!("create {}", job.scratch.display()))?;
    files.iter().try_for_each(|(name, content)| process::store(&job.scratch.join(name), content))
}

impl Checkpointer {
    /// A call that is given up, or runs out of time, leaves no archive. The container runs on in any case.
    pub async fn checkpoint(&self, request: CheckpointContainerRequest) -> Result<(), Status> {
        let container = self.inventory.containers.get(&request.container_id)?;
        let pid = container.running()?.started.pid;
        let pod = self.inventory.sandboxes.get(&container.sandbox_id)?.record().clone();
        if pod.gvisor {
            return Err(Status::failed_precondition("CRIU cannot checkpoint a container that runs in gVisor"));
        }
        let criu = find_criu().ok_or_else(|| {
            Status::failed_precondition("a checkpoint needs CRIU, and the program criu is not installed on this node")
        })?;
        if !request.location.starts_with('/') {
            return Err(Status::invalid_argument(format!("the location {:?} is not absolute", request.location)));
        }
        let seconds = match request.timeout {
            ..0 => return Err(Status::invalid_argument("the timeout is negative")),
            0 => DEFAULT_SECONDS,
            seconds => seconds.try_into().unwrap_or(u32::MAX),
        };
        let record = container.record().clone();
        let job = Checkpoint {
            folder: self.folders.run_of(&container.id),
            // What a power cut leaves there is removed at the next start, and no pod's storage limit counts it.
            scratch: self.folders.trash().join(format!("checkpoint-{}", sys::now())),
            location: request.location.into(),
            log: record.status.log_path.as_str().into(),
            criu,
            seconds,
        };
        let reaper = self.reaper.clone();
        // A task, so that the scratch folder reaches the worker that removes it.
        let begun = task::spawn(async move {
            let scratch = job.scratch.clone();
            let begun = async {
                let job = blocking(move || describe(&job, &pod, &record, pid).map(|()| job)).await?;
                reaper.start_worker(&Job::Checkpoint(job), &[]).await
            };
            begun.await.inspect_err(|_| drop(remove_tree(&scratch)))
        });
        let taken = async { begun.await.map_err(io::Error::other)??.reply().await };
        match tokio::time::timeout(Duration::from_secs(seconds.into()), taken).await {
            Ok(taken) => taken.map(drop).map_err(status),
            Err(_) => Err(Status::deadline_exceeded(format!("the checkpoint did not finish in {seconds} seconds"))),
        }
    }
}
