//! The daemon's side of the server: starting it, taking it over from an earlier daemon, and starting it again.
//!
//! The daemon holds the sockets too. So questions wait in the kernel, and none is lost, while the process is replaced.

use std::fs;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use coracle_base::task;
use futures::future::BoxFuture;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::OnceCell;
use tracing::warn;

use super::link::{self, ADDRESSES, LINK, Sockets};
use super::server::{PROCESS, Settings};
use crate::bridge::links;
use crate::error::{Context, Error, blocking};
use crate::network::Network;

const PID_FILE: &str = "server.pid";
const RESTART_DELAY: Duration = Duration::from_millis(500);

/// Moves the process of this id out of the daemon's cgroup, with which it would end.
pub type Detach = fn(i32) -> BoxFuture<'static, ()>;

/// The name server of the built-in bridge. Its process starts when the first pod needs it.
#[derive(Clone)]
pub struct NameServer(Arc<Inner>);

struct Inner {
    network: Network,
    settings: Settings,
    detach: Detach,
    address: OnceCell<IpAddr>,
}

struct Process {
    handle: AsyncFd<OwnedFd>,
    /// Its [`Settings`].
    argument: String,
}

impl NameServer {
    pub fn new(network: Network, settings: Settings, detach: Detach) -> Self {
        Self(Arc::new(Inner { network, settings, detach, address: OnceCell::new() }))
    }

    /// Where it answers. None while pods get their network from CNI plugins, which need not lead to it.
    pub async fn address(&self) -> Result<Option<IpAddr>, Error> {
        let Some(subnets) = self.0.network.bridge_subnets().await else { return Ok(None) };
        let wanted = ADDRESSES[usize::from(subnets.iter().all(|subnet| subnet.addr().is_ipv6()))];
        let start = async || Box::pin(self.start(wanted)).await.map(|()| wanted);
        self.0.address.get_or_try_init(start).await.map(|address| Some(*address))
    }

    async fn start(&self, address: IpAddr) -> Result<(), Error> {
        let found = Process::find(&self.0.settings.folder);
        let taken = found.as_ref().and_then(|process| process.sockets().ok()).filter(|taken| taken.serve(address));
        let (sockets, mut process) = match (taken, found) {
            (Some(sockets), Some(process)) if process.argument == self.argument() => (sockets, process),
            (taken, found) => {
                let sockets = match taken {
                    Some(sockets) => sockets,
                    None => link::open(address).await?,
                };
                if let Some(outdated) = found {
                    outdated.end().await;
                }
                let process = self.spawn(&sockets).await?;
                (sockets, process)
            }
        };
        let server = self.clone();
        task::spawn(async move {
            loop {
                process.ended().await;
                tokio::time::sleep(RESTART_DELAY).await;
                match server.spawn(&sockets).await {
                    Ok(next) => process = next,
                    Err(cause) => warn!("pods can look up no name: {cause}"),
                }
            }
        });
        Ok(())
    }

    fn argument(&self) -> String {
        serde_json::to_string(&self.0.settings).unwrap_or_default()
    }

    async fn spawn(&self, sockets: &Sockets) -> Result<Process, Error> {
        let start = async {
            let mut command = Command::new("/proc/self/exe");
            command.arg0(PROCESS).arg(self.argument()).env_clear().current_dir("/");
            command.stdin(sockets.udp.try_clone()?).stdout(sockets.tcp.try_clone()?).stderr(Stdio::null());
            // SAFETY: setsid is safe to call between fork and exec.
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
            let folder = self.0.settings.folder.clone();
            let pid = blocking(move || {
                fs::create_dir_all(&folder)?;
                let pid = command.spawn()?.id().cast_signed();
                if let Err(cause) = fs::write(folder.join(PID_FILE), pid.to_string()) {
                    warn!("the next daemon will not find {PROCESS}, and start another: {cause}");
                }
                Ok(pid)
            });
            let pid = pid.await?;
            (self.0.detach)(pid).await;
            Ok(Process { handle: open(pid)?, argument: self.argument() })
        };
        start.await.context(format!("start {PROCESS}"))
    }
}

/// Ends the server that works from `folder`, if there is one, and removes its link.
pub async fn stop_server(folder: &Path) -> Result<(), Error> {
    if let Some(process) = Process::find(folder) {
        process.end().await;
    }
    links::delete(LINK).await
}

fn open(pid: i32) -> io::Result<AsyncFd<OwnedFd>> {
    let pid = Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidData)?;
    let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    // SAFETY: the registration owns the descriptor, which stays open and is never replaced.
    Ok(unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }?)
}

impl Process {
    fn find(folder: &Path) -> Option<Self> {
        let pid = fs::read_to_string(folder.join(PID_FILE)).ok()?.parse::<u32>().ok()?.try_into().ok()?;
        let handle = open(pid).ok()?;
        // The number may be another process's by now.
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        let (_, argument) = line.trim_end_matches('\0').split_once('\0').filter(|(name, _)| *name == PROCESS)?;
        Some(Self { handle, argument: argument.to_owned() })
    }

    fn sockets(&self) -> io::Result<Sockets> {
        let take = |number| rustix::process::pidfd_getfd(self.handle.get_ref(), number, PidfdGetfdFlags::empty());
        Ok(Sockets { udp: take(libc::STDIN_FILENO)?, tcp: take(libc::STDOUT_FILENO)? })
    }

    async fn end(self) {
        rustix::process::pidfd_send_signal(self.handle.get_ref(), Signal::KILL).ok();
        self.ended().await;
    }

    async fn ended(&self) {
        self.handle.readable().await.ok();
        // It is not this process's child if an earlier daemon started it.
        let own = WaitId::PidFd(self.handle.as_fd());
        rustix::process::waitid(own, WaitIdOptions::EXITED | WaitIdOptions::NOHANG).ok();
    }
}
