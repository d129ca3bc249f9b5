//! The kubelet and the command line.

mod api;
mod config;
mod credentials;
mod host;
mod identity;
mod logs;
mod metrics;
mod node;
mod objects;
mod plugins;
mod pressure;
mod server;
mod volumes;

fn main() {}
