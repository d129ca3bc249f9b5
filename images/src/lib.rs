//! The image store: pull, verify, unpack, import and export.
//!
//! [`Store`] is the one entry point, and several processes may have the same store open. `store` holds what is on
//! disk, `layer` turns a tar stream into an overlayfs folder and back, `registry` talks to registries, and
//! `transfer` moves whole images between the store and a registry, an archive or containerd.

mod digest;
mod error;
mod layer;
mod limits;
mod manifest;
mod platform;
mod reference;
mod registry;
mod store;
mod transfer;

pub use error::Error;
pub use manifest::Config;
pub use reference::Reference;
pub use registry::{Login, check_registries};
pub use store::{Image, Options, Store, Usage};
pub use transfer::{Exported, Progress, Report};
