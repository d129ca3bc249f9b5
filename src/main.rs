//! The kubelet and the command line. `wiring` joins the parts; `pod` is where a pod's life happens.

mod admission;
mod api;
mod cli;
mod config;
mod credentials;
mod downward;
mod events;
mod footprint;
mod host;
mod identity;
mod logs;
mod metrics;
mod node;
mod objects;
mod plugins;
mod pod;
mod pressure;
mod probes;
mod resources;
mod server;
mod sources;
mod spec;
mod volumes;
mod wiring;

use std::process::ExitCode;

fn main() -> ExitCode {
    // The keeper and its children fork, so they must begin before any thread does.
    coracle_runtime::helper_process().unwrap_or_else(cli::main)
}
