//! A packed layer on disk, which one side appends to while the other unpacks it.
//!
//! The file lets a pull resume after a restart, and lets a slow disk and a slow link each go at its own pace with
//! little in memory.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use crate::error::{At, Result, blocking};
use crate::space;

struct Spool {
    file: File,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    length: u64,
    abandoned: bool,
}

impl Spool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it makes the reader fail, so that a cancelled pull stops unpacking.
pub struct Writer {
    spool: Arc<Spool>,
    path: Arc<Path>,
}

pub struct Reader {
    spool: Arc<Spool>,
    position: u64,
    size: u64,
}

/// Opens the spool of a blob of `size` bytes, with whatever an earlier attempt has left in it.
pub fn open(path: &Path, size: u64) -> Result<(Writer, Reader)> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path).at(path)?;
    let state = Mutex::new(State { length: file.metadata().at(path)?.len().min(size), abandoned: false });
    let spool = Arc::new(Spool { file, state, changed: Condvar::new() });
    Ok((Writer { spool: spool.clone(), path: path.into() }, Reader { spool, position: 0, size }))
}

impl Writer {
    pub fn length(&self) -> u64 {
        self.spool.state().length
    }

    pub async fn append(&self, chunk: Bytes) -> Result<()> {
        let spool = self.spool.clone();
        let path = self.path.clone();
        let offset = self.length();
        blocking(move || {
            space::require(&spool.file, chunk.len() as u64).at(&path)?;
            spool.file.write_all_at(&chunk, offset).at(&path)?;
            spool.state().length += chunk.len() as u64;
            spool.changed.notify_one();
            Ok(())
        })
        .await
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.spool.state().abandoned = true;
        self.spool.changed.notify_one();
    }
}

impl Reader {
    /// Tells later whether the writer went away, in which case a failure says nothing about the data.
    pub fn abandoned(&self) -> impl Fn() -> bool + use<> {
        let spool = self.spool.clone();
        move || spool.state().abandoned
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position == self.size {
            return Ok(0);
        }
        let is_waiting = |state: &mut State| state.length == self.position && !state.abandoned;
        let state =
            self.spool.changed.wait_while(self.spool.state(), is_waiting).unwrap_or_else(PoisonError::into_inner);
        if state.abandoned {
            return Err(io::Error::other("the download has stopped"));
        }
        let ready = (state.length - self.position).min(buffer.len() as u64) as usize;
        drop(state);
        let count = self.spool.file.read_at(&mut buffer[..ready], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}
