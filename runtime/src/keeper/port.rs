//! The keeper's end of the connection to the daemon. The listening socket is its standard input.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::net::SocketFlags;
use rustix::stdio::stdin;

use super::protocol::{self, Notice, Order};
use super::{Role, wire};

const LISTENER: u64 = u64::MAX;
const DAEMON: u64 = u64::MAX - 1;

pub struct Port {
    role: Role,
    pub run_root: PathBuf,
    build: String,
    daemon: Option<OwnedFd>,
}

impl Port {
    pub fn new(role: Role, run_root: PathBuf, build: String) -> Self {
        Self { role, run_root, build, daemon: None }
    }

    /// A set of events that includes the port's own.
    pub fn events(&self) -> io::Result<OwnedFd> {
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&events, stdin(), EventData::new_u64(LISTENER), EventFlags::IN)?;
        Ok(events)
    }

    pub fn owns(event: &Event) -> bool {
        event.data.u64() >= DAEMON
    }

    /// Acts on one of the port's events, which may bring an order.
    pub fn serve(&mut self, events: &OwnedFd, event: &Event) -> Option<(Order, Vec<OwnedFd>)> {
        if event.data.u64() == LISTENER {
            // Only one daemon holds the runtime's lock, so a new connection replaces the old.
            let daemon = rustix::net::accept_with(stdin(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok()?;
            self.hang_up(events);
            epoll::add(events, &daemon, EventData::new_u64(DAEMON), EventFlags::IN).ok()?;
            self.daemon = Some(daemon);
            self.tell(&Notice::Hello { protocol: protocol::VERSION, build: self.build.clone() });
            return None;
        }
        match wire::receive(self.daemon.as_ref()?) {
            Ok(order) => return Some(order),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::InvalidData) => {}
            Err(_) => self.hang_up(events),
        }
        None
    }

    fn hang_up(&mut self, events: &OwnedFd) {
        if let Some(daemon) = self.daemon.take() {
            let _ = epoll::delete(events, daemon);
        }
    }

    /// Tells whether the notice went out. A daemon that is away, or behind with its reading, misses it.
    pub fn tell(&self, notice: &Notice) -> bool {
        self.daemon.as_ref().is_some_and(|daemon| wire::send(daemon, notice, &[]).is_ok())
    }

    /// Becomes `executable`, with the same process number and children. Returns only after a failure.
    pub fn upgrade(&self, executable: Option<&OwnedFd>, build: &str, state: Option<RawFd>) {
        let state = state.map(|fd| fd.to_string());
        let arguments = [self.role.name().as_bytes(), self.run_root.as_os_str().as_bytes(), build.as_bytes()];
        let arguments = arguments.into_iter().chain(state.as_ref().map(String::as_bytes));
        let arguments: Vec<_> = arguments.filter_map(|argument| CString::new(argument).ok()).collect();
        let path = std::env::var("PATH").ok().and_then(|path| CString::new(format!("PATH={path}")).ok());
        let Err(cause) = nix::unistd::fexecve(executable.map_or(-1, AsRawFd::as_raw_fd), &arguments, path.as_slice());
        self.tell(&Notice::Warning(format!("cannot execute the new binary: {cause}")));
    }
}
