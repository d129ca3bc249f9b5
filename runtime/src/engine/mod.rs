//! Sandboxes and containers, and what happens to them.
//!
//! `sandbox` and `container` are what is known of each, `inventory` lists them and `records` stores them. Each other
//! file does one thing to them, with the handles that it needs for that. `service` puts CRI's calls on top.

mod annotations;
mod boot_gvisor;
mod checkpoint;
mod container;
mod create;
mod events;
mod exec;
mod exit;
pub mod formats;
mod inventory;
mod pipes;
mod plugins;
mod prepare;
mod records;
mod recover;
mod run_sandbox;
mod sandbox;
mod sandbox_files;
mod settings;
mod start;
mod stdio;
mod stop;
mod stop_sandbox;
mod stream_ends;
mod table;
mod update;
mod usage;

pub use checkpoint::Checkpointer;
pub use container::Container;
pub use create::ContainerCreator;
pub use exec::Executor;
pub use exit::ExitWatcher;
pub use inventory::Inventory;
pub use plugins::{PluginServer, Plugins};
pub use prepare::prepare_folders;
pub use records::Records;
pub use recover::Recovery;
pub use run_sandbox::SandboxRunner;
pub use sandbox::Sandbox;
pub use settings::{BUILT_IN, Settings};
pub use start::ContainerStarter;
pub use stdio::{Stdio, follow_writer};
pub use stop::ContainerRemover;
pub use stop_sandbox::SandboxRemover;
pub use table::Owner;
pub use usage::{CpuRate, Measurement};
