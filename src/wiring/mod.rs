//! Where the parts of the node are built and joined.

pub mod runtime;
mod storage;
