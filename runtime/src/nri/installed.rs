//! The plugins that lie on the node, which the runtime starts. These functions block.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use coracle_proto::nri::RegisterRequest;
use tokio::process::{Child, Command};

use super::Options;
use super::plugin::check_id;
use crate::error::Context;
use crate::{folders, sys};

const SOCKET: i32 = 3;

pub struct Installed {
    pub id: RegisterRequest,
    pub config: String,
    /// It is killed when this is dropped.
    pub _process: Child,
}

/// The names of the executable files in the plugins' folder.
pub fn names(options: &Options) -> Vec<String> {
    let is_program = |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    let mut names = folders::names(&options.plugin_folder);
    names.retain(|name| fs::metadata(options.plugin_folder.join(name)).is_ok_and(is_program));
    names
}

fn config(options: &Options, names: [&str; 2]) -> io::Result<String> {
    for path in names.map(|name| options.config_folder.join(format!("{name}.conf"))) {
        match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => return found.context(|| format!("read {}", path.display())),
        }
    }
    Ok(String::new())
}

/// The plugin dies with the calling thread, which must therefore last as long as the daemon.
pub fn start(options: &Options, file_name: &str) -> io::Result<(Installed, tokio::net::UnixStream)> {
    let (index, name) = file_name.split_once('-').ok_or_else(|| io::Error::other("it is not named like 10-logger"))?;
    let id = RegisterRequest { name: name.into(), index: index.into() };
    check_id(&id).map_err(io::Error::other)?;
    let config = config(options, [file_name, name])?;
    let (ours, theirs) = UnixStream::pair()?;
    // dup2 leaves a descriptor that has the number already as it is, to be closed by the exec.
    let theirs = rustix::io::fcntl_dupfd_cloexec(theirs, SOCKET + 1)?;
    let mut command = Command::new(options.plugin_folder.join(file_name));
    command.env_clear().env("NRI_PLUGIN_NAME", name).env("NRI_PLUGIN_IDX", index);
    command.env("NRI_PLUGIN_SOCKET", SOCKET.to_string()).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: both are plain system calls, and the descriptor that is replaced is not used before the exec.
    unsafe {
        command.pre_exec(move || {
            sys::check(libc::dup2(theirs.as_raw_fd(), SOCKET))?;
            Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
        })
    };
    let process = command.spawn()?;
    ours.set_nonblocking(true)?;
    Ok((Installed { id, config, _process: process }, tokio::net::UnixStream::from_std(ours)?))
}
