//! The keeper: two small single-threaded processes that outlive the daemon.
//!
//! The reaper forks a worker for each job and records exits. The log writer copies containers' output to their
//! logs and to attached clients. Neither knows Kubernetes. `client`, `spawn` and `idle_workers` are the daemon's side.

mod client;
mod daemon_socket;

mod idle_workers;
mod reaper;
mod role;
mod spawn;

mod writer;

use std::ffi::CString;
use std::path::PathBuf;
use std::process::ExitCode;

pub use client::{KeeperClient, WriterEvent, running_version};
pub use idle_workers::IdleWorkers;
pub use role::Role;
pub use spawn::{build, leave_daemons_group, plain_group};
pub use writer::log::open as open_log;

/// Runs this process as a half of the keeper, if it was started as one. Call it first in `main`, before any thread.
pub fn helper_process() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let name = arguments.next()?;
    let role = [Role::Reaper, Role::Writer].into_iter().find(|role| name == role.name())?;
    let run_root = PathBuf::from(arguments.next()?);
    let build = arguments.next()?.into_string().ok()?;
    let inherited = arguments.next().and_then(|fd| fd.to_str()?.parse().ok());

    let _ = rustix::thread::set_name(&CString::new(role.name()).ok()?);
    crate::sys::raise_file_limit();
    // Refused without CAP_SYS_RESOURCE.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-999");
    let mut daemon = daemon_socket::DaemonSocket::new(role, run_root, build);
    let result = match role {
        Role::Reaper => reaper::run(&mut daemon),
        Role::Writer => writer::run(&mut daemon, inherited),
    };
    if let Err(error) = &result {
        daemon.report_exit(error);
    }
    Some(if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
