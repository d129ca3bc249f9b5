//! The command line, and the wiring that builds each part of the node from its configuration.

mod cli;
mod host;
mod settings;
mod wiring;

use std::process::ExitCode;

fn main() -> ExitCode {
    // The keeper and its children fork, so they must begin before any thread does.
    coracle_runtime::helper_process().or_else(coracle_net::names::server_process).unwrap_or_else(cli::main)
}
