//! The log writer: one read from each container that has output, in turn, so that a flood starves nobody.

mod format;
pub mod log;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::fs::MemfdFlags;
use rustix::io::{Errno, FdFlags};
use serde::{Deserialize, Serialize};

use self::log::Log;
use self::source::Source;
use super::port::Port;
use super::protocol::{Answer, Notice, Order};
use super::wire;

const STREAMS: [&str; 2] = ["stdout", "stderr"];
const READ_SIZE: usize = 16 << 10;
/// The largest pipe that a container can ask for holds this many reads.
const LAST_READS: usize = (1 << 20) / READ_SIZE;
const TICK: Duration = Duration::from_secs(1);

/// One container.
struct Feed {
    id: String,
    log: Option<Log>,
    sources: [Source; 2],
    /// Held so that the container's input does not end while the daemon is away.
    input: Option<OwnedFd>,
}

/// A feed as it crosses an upgrade, with its outputs and input as inherited descriptors.
#[derive(Serialize, Deserialize)]
struct Saved {
    id: String,
    log: Option<PathBuf>,
    fds: [Option<RawFd>; 3],
    pending: [Vec<u8>; 2],
}

struct Writer {
    port: Port,
    events: Rc<OwnedFd>,
    /// A source's event key is twice its feed's number, plus its stream.
    feeds: BTreeMap<u64, Feed>,
    next_number: u64,
    /// The feeds that the next tick must look at.
    active: BTreeSet<u64>,
    records: Vec<u8>,
}

pub fn run(port: Port, inherited: Option<RawFd>) -> io::Result<()> {
    let events = Rc::new(port.events()?);
    let (feeds, active) = Default::default();
    let mut writer = Writer { port, events: events.clone(), feeds, next_number: 0, active, records: Vec::new() };
    if let Some(state) = inherited {
        writer.resume(state)?;
    }
    let mut next_tick = Instant::now();
    loop {
        if !writer.active.is_empty() && Instant::now() >= next_tick {
            writer.tick();
            next_tick = Instant::now() + TICK;
        }
        let timeout = Timespec::try_from(next_tick.saturating_duration_since(Instant::now())).unwrap_or_default();
        let mut ready = [MaybeUninit::uninit(); 64];
        let ready = match epoll::wait(&*events, &mut ready, (!writer.active.is_empty()).then_some(&timeout)) {
            Err(Errno::INTR) => continue,
            result => result?.0,
        };
        for event in ready.iter() {
            if !Port::owns(event) {
                writer.pump(event.data.u64() / 2, (event.data.u64() % 2) as usize, false);
                continue;
            }
            match writer.port.serve(&events, event) {
                Some((Order::Quit, _)) => return Ok(()),
                Some((order, fds)) => writer.obey(order, fds),
                None => {}
            }
        }
    }
}

impl Writer {
    fn number(&self, id: &str) -> Option<u64> {
        self.feeds.iter().find(|(_, feed)| feed.id == id).map(|(number, _)| *number)
    }

    fn feed(&mut self, id: &str) -> io::Result<&mut Feed> {
        let feed = self.feeds.values_mut().find(|feed| feed.id == id);
        feed.ok_or_else(|| io::Error::other("the container's output has ended"))
    }

    fn add(&mut self, id: String, log: Option<PathBuf>, [out, err, input]: [Option<OwnedFd>; 3]) -> io::Result<u64> {
        self.next_number += 1;
        let source = |stream, output| Source::new(self.events.clone(), self.next_number * 2 + stream, output);
        let feed = Feed { id, log: log.map(Log::new), sources: [source(0, out)?, source(1, err)?], input };
        self.feeds.insert(self.next_number, feed);
        self.active.insert(self.next_number);
        Ok(self.next_number)
    }

    /// Moves one read's worth of a stream, or with `last` all that is left of it.
    fn pump(&mut self, number: u64, stream: usize, last: bool) {
        let Some(feed) = self.feeds.get_mut(&number) else { return };
        let source = &mut feed.sources[stream];
        let prefix = format::prefix(STREAMS[stream]);
        let mut buffer = [0; READ_SIZE];
        let mut write = |records: &mut Vec<u8>| {
            if let Some(Err(error)) = feed.log.as_mut().filter(|_| !records.is_empty()).map(|log| log.append(records)) {
                self.port.tell(&Notice::Warning(error.to_string()));
            }
            records.clear();
        };
        for _ in 0..if last { LAST_READS * 4 } else { usize::from(!source.stalled) } {
            let read = source.read(&mut buffer);
            if read.is_empty() {
                break;
            }
            format::lines(&mut self.records, &prefix, &mut source.pending, read);
            write(&mut self.records);
        }
        if last || source.output.is_none() {
            source.end();
            format::rest(&mut self.records, &prefix, &mut source.pending);
            write(&mut self.records);
        }
        source.deliver();
        self.active.insert(number);
        if feed.input.is_none() && feed.sources.iter().all(Source::is_over) {
            self.feeds.remove(&number);
        }
    }

    /// Reports growth, and drops the clients that have run out of time.
    fn tick(&mut self) {
        self.records = Vec::new();
        for number in std::mem::take(&mut self.active) {
            let Some(feed) = self.feeds.get_mut(&number) else { continue };
            if let Some(size) = feed.log.as_ref().and_then(Log::size).filter(|size| *size > 0) {
                self.port.tell(&Notice::Grown { id: feed.id.clone(), size });
            }
            let stalled = feed.sources.each_ref().map(|source| source.stalled);
            (0..2).filter(|stream| stalled[*stream]).for_each(|stream| self.pump(number, stream, false));
        }
    }

    fn obey(&mut self, order: Order, fds: Vec<OwnedFd>) {
        let mut fds = fds.into_iter();
        let first = fds.next();
        let result = match order {
            Order::Watch { id, log } => {
                if let Some(number) = self.number(&id) {
                    // A new daemon has not heard of this log's size.
                    self.active.insert(number);
                } else if let Some(Err(error)) = first.map(|out| self.add(id, log, [Some(out), fds.next(), fds.next()]))
                {
                    self.port.tell(&Notice::Warning(format!("cannot follow a container's output: {error}")));
                }
                return;
            }
            Order::CloseInput { id } => return self.feed(&id).into_iter().for_each(|feed| feed.input = None),
            Order::Upgrade { build } => return self.upgrade(first, &build),
            Order::Fork | Order::Quit => return,
            Order::Reopen { id } => {
                self.feed(&id).ok().and_then(|feed| feed.log.as_mut()).map_or(Ok(()), Log::reopen).map(|()| None)
            }
            Order::Finish { id } => {
                self.feed(&id).into_iter().for_each(|feed| feed.input = None);
                self.number(&id)
                    .into_iter()
                    .for_each(|number| (0..2).for_each(|stream| self.pump(number, stream, true)));
                Ok(None)
            }
            Order::Attach { id } => self.feed(&id).and_then(|feed| {
                feed.sources.iter_mut().zip(fds).try_for_each(|(source, pipe)| source.attach(pipe))?;
                let terminal = feed.sources[0].output.as_ref().filter(|output| rustix::termios::isatty(output));
                terminal.map(OwnedFd::try_clone).transpose()
            }),
        };
        let Some(socket) = first else { return };
        let _ = match result {
            Ok(terminal) => wire::send(socket, &Answer::Done, terminal.as_ref().map(AsFd::as_fd).as_slice()),
            Err(error) => wire::send(socket, &Answer::Failed(error.to_string()), &[]),
        };
    }

    fn upgrade(&self, executable: Option<OwnedFd>, build: &str) {
        let pass_on = |fd: &Option<OwnedFd>| {
            fd.as_ref().filter(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty()).is_ok()).map(AsRawFd::as_raw_fd)
        };
        let save = |feed: &Feed| Saved {
            id: feed.id.clone(),
            log: feed.log.as_ref().map(|log| log.path.clone()),
            fds: [&feed.sources[0].output, &feed.sources[1].output, &feed.input].map(pass_on),
            pending: feed.sources.each_ref().map(|source| source.pending.clone()),
        };
        let state = || -> io::Result<File> {
            let mut state = File::from(rustix::fs::memfd_create(c"feeds", MemfdFlags::empty())?);
            state.write_all(&serde_json::to_vec(&self.feeds.values().map(save).collect::<Vec<_>>())?)?;
            state.rewind()?;
            Ok(state)
        };
        match state() {
            Ok(state) => self.port.upgrade(executable.as_ref(), build, Some(state.as_raw_fd())),
            Err(error) => drop(self.port.tell(&Notice::Warning(format!("cannot save its state: {error}")))),
        }
    }

    /// If this fails the writer exits, and the daemon starts a fresh one on the same pipes.
    fn resume(&mut self, state: RawFd) -> io::Result<()> {
        // SAFETY: the previous program left these descriptors open for this one, and names each of them once.
        let own = |fd| unsafe { OwnedFd::from_raw_fd(fd) };
        let saved: Vec<Saved> = serde_json::from_slice(io::read_to_string(File::from(own(state)))?.as_bytes())?;
        for Saved { id, log, fds, pending } in saved {
            let fds = fds.map(|fd| fd.map(own));
            fds.iter().flatten().try_for_each(|fd| rustix::io::fcntl_setfd(fd, FdFlags::CLOEXEC))?;
            let number = self.add(id, log, fds)?;
            let sources = self.feeds.get_mut(&number).into_iter().flat_map(|feed| &mut feed.sources);
            sources.zip(pending).for_each(|(source, pending)| source.pending = pending);
        }
        Ok(())
    }
}
