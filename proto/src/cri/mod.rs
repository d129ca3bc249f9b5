//! CRI v1 of Kubernetes 1.34, without its Windows fields.

mod container;
mod extras;
mod image;
mod runtime;
mod sandbox;
mod security;
mod services;
mod stats;
mod stream;

use std::path::Path;
use std::sync::Arc;

use crate::grpc;
pub use container::*;
pub use extras::*;
pub use image::*;
pub use runtime::*;
pub use sandbox::*;
pub use security::*;
pub use services::*;
pub use stats::*;
pub use stream::*;

/// Labels that tie a sandbox or a container to its pod.
pub mod label {
    pub const POD_NAME: &str = "io.kubernetes.pod.name";
    pub const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
    pub const POD_UID: &str = "io.kubernetes.pod.uid";
    pub const CONTAINER_NAME: &str = "io.kubernetes.container.name";
}

/// A runtime, in this process or behind a socket.
#[derive(Clone)]
pub struct Cri {
    pub runtime: Arc<dyn RuntimeService>,
    pub images: Arc<dyn ImageService>,
    /// Present only for the built-in runtime in this process.
    pub extras: Option<Arc<dyn Extras>>,
}

impl Cri {
    /// The runtime behind these sockets. It is dialled at the first call, and again after a failure.
    pub fn remote(runtime_socket: &Path, image_socket: &Path) -> Self {
        Self {
            runtime: Arc::new(grpc::Client::new(runtime_socket)),
            images: Arc::new(grpc::Client::new(image_socket)),
            extras: None,
        }
    }
}
