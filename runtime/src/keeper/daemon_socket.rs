//! The keeper's end of the connection to the daemon. The listening socket is its standard input.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::net::SocketFlags;
use rustix::stdio::stdin;

use super::Role;
use crate::error::Context;
use crate::protocol::{self, Notification, Request};
use crate::wire;

const LISTENER: u64 = u64::MAX;
const DAEMON: u64 = u64::MAX - 1;
/// How many warnings wait for a daemon that is away. The oldest give way.
const UNSENT_LIMIT: usize = 32;

pub struct DaemonSocket {
    role: Role,
    pub run_root: PathBuf,
    build: String,
    daemon: Option<OwnedFd>,
    unsent: RefCell<VecDeque<String>>,
}

impl DaemonSocket {
    pub fn new(role: Role, run_root: PathBuf, build: String) -> Self {
        Self { role, run_root, build, daemon: None, unsent: RefCell::default() }
    }

    /// A set of events that includes the socket's own.
    pub fn events(&self) -> io::Result<OwnedFd> {
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&events, stdin(), EventData::new_u64(LISTENER), EventFlags::IN)?;
        Ok(events)
    }

    pub fn owns(event: &Event) -> bool {
        event.data.u64() >= DAEMON
    }

    /// Acts on one of the socket's events, which may bring a request.
    pub fn serve(&mut self, events: &OwnedFd, event: &Event) -> Option<(Request, Vec<OwnedFd>)> {
        if event.data.u64() == LISTENER {
            // Only one daemon holds the runtime's lock, so a new connection replaces the old.
            let daemon = rustix::net::accept_with(stdin(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
            let daemon = self.report(daemon.context(|| "accept the daemon's connection"))?;
            self.disconnect(events);
            let added = epoll::add(events, &daemon, EventData::new_u64(DAEMON), EventFlags::IN);
            self.report(added.context(|| "watch the daemon's connection"))?;
            self.daemon = Some(daemon);
            self.notify(&Notification::Hello { protocol: protocol::VERSION, build: self.build.clone() });
            self.send_warnings();
            return None;
        }
        match wire::receive(self.daemon.as_ref()?) {
            Ok(request) => return Some(request),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                self.warn(format!("a request is unreadable: {error}"))
            }
            Err(_) => self.disconnect(events),
        }
        None
    }

    fn disconnect(&mut self, events: &OwnedFd) {
        if let Some(daemon) = self.daemon.take() {
            let _ = epoll::delete(events, daemon);
        }
    }

    /// Tells whether the notification went out. A daemon that is away, or behind with its reading, misses it.
    pub fn notify(&self, notification: &Notification) -> bool {
        self.daemon.as_ref().is_some_and(|daemon| wire::send(daemon, notification, &[]).is_ok())
    }

    /// The keeper has no log of its own. The daemon writes this to its log, now or when it next connects.
    pub fn warn(&self, text: String) {
        let mut unsent = self.unsent.borrow_mut();
        if unsent.len() == UNSENT_LIMIT {
            unsent.pop_front();
        }
        unsent.push_back(text);
        drop(unsent);
        self.send_warnings();
    }

    /// Warns of an error.
    pub fn report<T>(&self, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| self.warn(error.to_string())).ok()
    }

    /// Gives the cause of a fatal error to the daemon, which may be waiting to be accepted.
    pub fn report_exit(&mut self, cause: &io::Error) {
        if self.daemon.is_none() {
            self.daemon = rustix::net::accept_with(stdin(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok();
            self.notify(&Notification::Hello { protocol: protocol::VERSION, build: self.build.clone() });
        }
        self.warn(format!("exiting: {cause}"));
    }

    fn send_warnings(&self) {
        let mut unsent = self.unsent.borrow_mut();
        while unsent.front().is_some_and(|text| self.notify(&Notification::Warning(text.clone()))) {
            unsent.pop_front();
        }
    }

    /// Becomes `executable`, with the same process number and children. Returns only after a failure.
    pub fn upgrade(&self, executable: Option<&OwnedFd>, build: &str, state: Option<RawFd>) {
        let state = state.map(|fd| fd.to_string());
        let arguments = [self.role.name().as_bytes(), self.run_root.as_os_str().as_bytes(), build.as_bytes()];
        let arguments = arguments.into_iter().chain(state.as_ref().map(String::as_bytes));
        let arguments: Vec<_> = arguments.filter_map(|argument| CString::new(argument).ok()).collect();
        let path = std::env::var("PATH").ok().and_then(|path| CString::new(format!("PATH={path}")).ok());
        let Err(cause) = nix::unistd::fexecve(executable.map_or(-1, AsRawFd::as_raw_fd), &arguments, path.as_slice());
        self.warn(format!("cannot execute the new binary: {cause}"));
    }
}
