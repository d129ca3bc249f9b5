//! What can go wrong, in words that reach a pod's events.

use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use coracle_base::task;
use ipnet::IpNet;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("no CNI configuration in {0}")]
    NoConfiguration(PathBuf),
    #[error("CNI configuration {file}: {cause}")]
    Configuration { file: PathBuf, cause: String },
    #[error("CNI plugin {plugin:?} is in none of {folders:?}")]
    NoPlugin { plugin: String, folders: Vec<PathBuf> },
    #[error("CNI plugin {plugin:?} failed ({command}): {cause}")]
    Plugin { plugin: String, command: &'static str, cause: String },
    /// What the latest attempt to detach a pod failed with.
    #[error("{0}")]
    NotDetached(String),
    #[error("CNI network {0:?} gave eth0 no address")]
    NoAddress(String),
    #[error("the built-in network waits for the node's podCIDR; or set network.subnets")]
    NoSubnet,
    #[error("every address of {0} is taken")]
    SubnetFull(IpNet),
    #[error("host port {port} is taken by pod {pod}")]
    PortTaken { port: u16, pod: String },
    #[error("the node has not yet read the NetworkPolicies, and starts no pod without them{0}")]
    PoliciesUnknown(String),
    #[error("NetworkPolicy {policy} selects this pod, and cannot be enforced: {cause}")]
    Unenforceable { policy: crate::model::Name, cause: String },
    #[error("{what}: {value:?} is not valid")]
    Invalid { what: &'static str, value: String },
    #[error("{}: it has format version {version}, which only a later release of coracle can read", path.display())]
    NewerFormat { path: PathBuf, version: u64 },
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
}

pub(crate) trait Context<T> {
    fn context(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error::System { action: action.into(), cause })
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    task::spawn_blocking(work).await?
}

/// Like [`blocking`], for work that has its own errors.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    blocking(|| Ok(work())).await.context("run a blocking call")?
}

pub(crate) fn locked<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}
