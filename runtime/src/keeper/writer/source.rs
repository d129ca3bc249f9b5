//! One output of one container, and the clients attached to it.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// A client that takes nothing for this long is dropped, and the container goes on.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const CLIENT_LIMIT: usize = 32;

struct Client {
    pipe: OwnedFd,
    backlog: Vec<u8>,
    progressed: Instant,
}

/// While a client has a backlog, the output is not read and the event is that client's room instead.
pub struct Source {
    events: Rc<OwnedFd>,
    key: u64,
    /// `None` once it has ended.
    pub output: Option<OwnedFd>,
    clients: Vec<Client>,
    pub stalled: bool,
}

impl Source {
    pub fn new(events: Rc<OwnedFd>, key: u64, output: Option<OwnedFd>) -> io::Result<Self> {
        if let Some(output) = &output {
            rustix::io::ioctl_fionbio(output, true)?;
            epoll::add(&*events, output, EventData::new_u64(key), EventFlags::IN)?;
        }
        Ok(Self { events, key, output, clients: Vec::new(), stalled: false })
    }

    /// Reads what is there now, queues it for the clients, and returns its length.
    pub fn read(&mut self, buffer: &mut [u8]) -> usize {
        let count = match self.output.as_ref().map(|output| rustix::io::read(output, &mut *buffer)) {
            Some(Ok(count @ 1..)) => count,
            Some(Err(Errno::AGAIN | Errno::INTR)) | None => 0,
            // A terminal ends with EIO.
            Some(_) => {
                self.end();
                0
            }
        };
        for client in &mut self.clients {
            if client.backlog.is_empty() {
                client.progressed = Instant::now();
            }
            client.backlog.extend_from_slice(&buffer[..count]);
        }
        count
    }

    pub fn end(&mut self) {
        // The daemon holds the same open file, so closing ours would not take it out of the set.
        if let Some(output) = self.output.take() {
            let _ = epoll::delete(&*self.events, output);
        }
    }

    pub fn is_over(&self) -> bool {
        self.output.is_none() && self.clients.is_empty()
    }

    pub fn attach(&mut self, pipe: OwnedFd) -> io::Result<()> {
        let gone = |pipe| poll(&mut [PollFd::new(pipe, PollFlags::empty())], Some(&Timespec::default())) != Ok(0);
        let listening: Vec<_> = self.clients.iter().map(|it| !it.backlog.is_empty() || !gone(&it.pipe)).collect();
        let mut listening = listening.into_iter();
        self.clients.retain(|_| listening.next() == Some(true));
        if self.clients.len() >= CLIENT_LIMIT {
            return Err(io::Error::other(format!("{CLIENT_LIMIT} clients are attached already")));
        }
        if self.output.is_some() {
            rustix::io::ioctl_fionbio(&pipe, true)?;
            self.clients.push(Client { pipe, backlog: Vec::new(), progressed: Instant::now() });
        }
        Ok(())
    }

    /// Gives the clients what they will take, and decides what to wait for next.
    pub fn deliver(&mut self) {
        let events = &*self.events;
        let key = EventData::new_u64(self.key);
        let open = self.output.is_some();
        self.clients.retain_mut(|client| {
            if self.stalled {
                let _ = epoll::delete(events, &client.pipe);
            }
            match rustix::io::write(&client.pipe, &client.backlog) {
                Ok(count) => {
                    client.backlog.drain(..count);
                    client.progressed = Instant::now();
                }
                Err(Errno::AGAIN) if client.progressed.elapsed() < CLIENT_TIMEOUT => {}
                Err(_) => return false,
            }
            if client.backlog.is_empty() {
                open
            } else {
                epoll::add(events, &client.pipe, key, EventFlags::OUT).is_ok()
            }
        });
        let stalled = self.clients.iter().any(|client| !client.backlog.is_empty());
        if let Some(output) = self.output.as_ref().filter(|_| stalled != self.stalled) {
            let _ =
                if stalled { epoll::delete(events, output) } else { epoll::add(events, output, key, EventFlags::IN) };
        }
        self.stalled = stalled;
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.end();
    }
}
