//! What the kubelet wants of a runtime and CRI has no call for.

use futures::stream::BoxStream;
use tokio::sync::watch;
use tonic::Status;

use super::{ExecSyncRequest, ExecSyncResponse, PullImageRequest, PullImageResponse};

/// An annotation in an image's `spec`. The operator has brought the image, so it belongs to no pod's login.
pub const PRELOADED_ANNOTATION: &str = "coracle/preloaded";

/// A container's annotation: a JSON list of the mount paths of volumes that the kubelet writes for this pod alone, such
/// as a Secret's. The runtime may make mount points in them although they are read-only. Only the runtime can tell
/// where those are, since an image's links lead from `/var/run/secrets` into `/run/secrets`.
pub const GENERATED_VOLUMES: &str = "coracle.io/generated-volumes";

/// How far a pull has come, in bytes as the registry sends them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PullProgress {
    pub done: u64,
    pub total: u64,
}

/// A container's current log file has reached `size` bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogGrowth {
    pub container_id: String,
    pub size: u64,
}

#[async_trait::async_trait]
pub trait Extras: Send + Sync {
    /// `PullImage`, with reports on the way.
    async fn pull_with_progress(
        &self,
        request: PullImageRequest,
        progress: watch::Sender<PullProgress>,
    ) -> Result<PullImageResponse, Status>;

    /// `ExecSync` for a container's postStart hook, with no time limit. The command runs once and outlives the daemon.
    /// Each later call waits for that run, and returns its result.
    async fn exec_post_start(&self, request: ExecSyncRequest) -> Result<ExecSyncResponse, Status>;

    /// Removes what interrupted pulls keep for their next attempt. Returns the bytes that running pulls have written.
    async fn discard_unfinished_pulls(&self) -> Result<u64, Status>;

    /// Fails the pulls that run, and removes what they have written.
    async fn cancel_pulls(&self) -> Result<(), Status>;

    /// Changes whenever a pull is refused for lack of room, to the bytes that it lacked at least.
    fn pull_shortfalls(&self) -> watch::Receiver<u64>;

    /// Reports logs that have grown, at most once a second for each container.
    fn log_growth(&self) -> BoxStream<'static, LogGrowth>;
}
