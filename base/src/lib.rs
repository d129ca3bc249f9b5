//! What all of coracle shares and no crate offers. It knows nothing of pods, images or containers but their ids.

pub mod id;
pub mod logging;
pub mod metrics;
pub mod mount;
pub mod proxy;
pub mod quantity;
pub mod rate_limit;
mod service_log;
pub mod state_file;
pub mod task;
pub mod tls;
pub mod tree;
pub mod yaml;
