//! Whole images, on their way into or out of the store.
//!
//! `pull`, `import` and `containerd` each find an image's documents (`metadata`), and `ingest` stores the image.

mod archive;
mod containerd;
mod export;
mod folder;
mod import;
mod ingest;
mod layer_job;
mod metadata;
mod progress;
mod pull;
mod spool;
#[cfg(test)]
mod tests;

pub use export::Exported;
pub use progress::{Progress, Report};
