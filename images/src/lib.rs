//! The image store: pull, verify, unpack, import and export.
//!
//! [`Store`] is the one entry point, and several processes may have the same store open. Each of these modules uses
//! only those that follow it: `transfer` moves whole images between the store and a registry, an archive or
//! containerd; `registry` talks to registries; `source` reads blobs from any of the three; `store` holds what is on
//! disk; `layer` turns a tar stream into an overlayfs folder and back; `space` says what the disk has room for.

mod digest;
mod error;
mod layer;
mod limits;
mod manifest;
mod platform;
mod reference;
mod registry;
mod source;
mod space;
mod store;
mod transfer;

pub use digest::{Digest, ImageId};
pub use error::Error;
pub use manifest::Config;
pub use reference::Reference;
pub use registry::{Login, check_registries, is_same_server};
pub use store::{Image, Options, Removal, Store, Usage};
pub use transfer::{Exported, Progress, Report};
