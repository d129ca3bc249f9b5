//! The command line.

pub mod images;
mod runtime;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Serves the CRI socket alone
    Runtime(runtime::Arguments),
}

pub async fn run() -> anyhow::Result<()> {
    crate::host::init_logging(false);
    match Command::parse() {
        Command::Runtime(arguments) => runtime::run(arguments).await,
    }
}
