//! The kubelet and the command line.

mod api;
mod cli;
mod config;
mod credentials;
mod downward;
mod events;
mod host;
mod identity;
mod logs;
mod metrics;
mod node;
mod objects;
mod plugins;
mod pod;
mod pressure;
mod quantity;
mod resources;
mod server;
mod spec;
mod state_file;
mod volumes;
mod wiring;
mod yaml;

fn main() -> anyhow::Result<std::process::ExitCode> {
    if let Some(code) = coracle_runtime::helper_process() {
        return Ok(code);
    }
    let _ = rustls::crypto::ring::default_provider().install_default();
    tokio::runtime::Runtime::new()?.block_on(cli::run()).map(|()| std::process::ExitCode::SUCCESS)
}
