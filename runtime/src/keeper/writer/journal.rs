//! The one read that the log writer has in hand, in a mapped file that outlives the process.
//!
//! The kernel copies a container's output straight into the mapping, so there is no moment at which the bytes exist
//! only in the writer's own memory. A new writer finishes the entry that a killed one left.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering, compiler_fence};

use nix::sys::mman::{MapFlags, ProtFlags, mmap};

use super::format::{self, LINE_LIMIT};
use super::log::Position;
use crate::error::Context;

pub const READ_SIZE: usize = 16 << 10;
/// Fills the buffer before a read, since a killed writer never learns the count. UTF-8 has no such byte.
const UNREAD: u8 = 0xff;
/// The values of `Journal::state`. A new layout of the file needs new ones.
const IDLE: u32 = 0;
const READING: u32 = 1;
const ENDING: u32 = 2;

#[repr(C)]
struct Bytes<const LIMIT: usize> {
    length: u32,
    bytes: [u8; LIMIT],
}

impl<const LIMIT: usize> Bytes<LIMIT> {
    fn set(&mut self, bytes: &[u8]) {
        let length = bytes.len().min(LIMIT);
        self.bytes[..length].copy_from_slice(&bytes[..length]);
        self.length = length as u32;
    }

    fn get(&self) -> &[u8] {
        self.bytes.get(..self.length as usize).unwrap_or_default()
    }
}

/// What a read belongs to.
pub struct Entry<'a> {
    pub log: &'a Path,
    /// Where the log ended before.
    pub position: Position,
    /// The file that keeps the stream's unfinished line, and that line before the read.
    pub partial_file: &'a Path,
    pub partial: &'a [u8],
    pub prefix: &'a str,
    /// The stream has ended, so the unfinished line is written out and nothing is read.
    pub ending: bool,
}

impl Entry<'_> {
    /// Appends the records for `read` to `records`, and returns the new unfinished line.
    pub fn format(&self, read: &[u8], records: &mut Vec<u8>) -> Vec<u8> {
        let mut partial = self.partial.to_vec();
        format::lines(records, self.prefix, &mut partial, read);
        if self.ending {
            format::rest(records, self.prefix, &mut partial);
        }
        partial
    }
}

/// Any bytes are a valid value.
#[repr(C)]
pub struct Journal {
    state: AtomicU32,
    inode: u64,
    size: u64,
    prefix: Bytes<64>,
    log: Bytes<4096>,
    partial_file: Bytes<4096>,
    buffer: [u8; READ_SIZE],
    partial: Bytes<LINE_LIMIT>,
}

impl Journal {
    const SIZE: NonZeroUsize = NonZeroUsize::new(size_of::<Self>()).expect("it has fields");

    /// Maps the file for the rest of the process's life. Only one writer runs at a time.
    pub fn open(path: &Path) -> io::Result<&'static mut Self> {
        let map = || -> io::Result<&'static mut Self> {
            let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
            // With its blocks allocated, a full file system cannot raise SIGBUS later.
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, Self::SIZE.get() as u64)?;
            let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            // SAFETY: the mapping is new, page-aligned, as large as `Self` and never unmapped.
            Ok(unsafe { mmap(None, Self::SIZE, access, MapFlags::MAP_SHARED, &file, 0)?.cast().as_mut() })
        };
        map().context(|| format!("map {}", path.display()))
    }

    /// One that ends with the process, for a host whose run folder is full.
    pub fn in_memory() -> &'static mut Self {
        // SAFETY: all zeroes is a valid value.
        Box::leak(Box::new(unsafe { std::mem::zeroed() }))
    }

    /// Returns the buffer to read into.
    pub fn begin(&mut self, entry: &Entry) -> &mut [u8] {
        self.inode = entry.position.inode;
        self.size = entry.position.size;
        self.prefix.set(entry.prefix.as_bytes());
        self.log.set(entry.log.as_os_str().as_bytes());
        self.partial_file.set(entry.partial_file.as_os_str().as_bytes());
        self.partial.set(entry.partial);
        self.buffer.fill(UNREAD);
        self.set_state(if entry.ending { ENDING } else { READING });
        &mut self.buffer
    }

    pub fn commit(&mut self) {
        self.set_state(IDLE);
    }

    /// A kill can come between any two instructions, so no write may be moved across this one.
    fn set_state(&mut self, state: u32) {
        compiler_fence(Ordering::SeqCst);
        self.state.store(state, Ordering::SeqCst);
        compiler_fence(Ordering::SeqCst);
    }

    /// The entry that was begun and not committed, with what had been read for it.
    pub fn unfinished(&self) -> Option<(Entry<'_>, &[u8])> {
        let state = self.state.load(Ordering::SeqCst);
        let entry = Entry {
            log: Path::new(OsStr::from_bytes(self.log.get())),
            position: Position { inode: self.inode, size: self.size },
            partial_file: Path::new(OsStr::from_bytes(self.partial_file.get())),
            partial: self.partial.get(),
            prefix: str::from_utf8(self.prefix.get()).ok()?,
            ending: state == ENDING,
        };
        let count = self.buffer.iter().rposition(|byte| *byte != UNREAD).map_or(0, |last| last + 1);
        [READING, ENDING].contains(&state).then_some((entry, &self.buffer[..count]))
    }
}
