//! Pipes and terminals, as the streams of a session.

use std::io;
use std::os::fd::OwnedFd;

use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use rustix::io::Errno;
use rustix::termios::Winsize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_util::io::StreamReader;

use crate::session::{Output, Resize};
use crate::sys;

/// What is read at most once a session is over, which is all that a pipe can hold.
const LAST_BYTES: usize = 1 << 20;

/// The reading end, then the writing end.
pub fn pipe_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?)
}

pub fn resizer(terminal: OwnedFd) -> Resize {
    Box::new(move |ws_col, ws_row| {
        let _ = rustix::termios::tcsetwinsize(&terminal, Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 });
    })
}

fn read_some(source: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(32 << 10);
    match rustix::io::read(source, rustix::buffer::spare_capacity(&mut bytes)) {
        // A terminal ends with EIO.
        Ok(_) | Err(Errno::IO) => Ok(bytes),
        Err(error) => Err(error.into()),
    }
}

/// Reads a pipe or a terminal to its end or, once `over` has come, for as long as something is there.
pub fn output(source: OwnedFd, over: BoxFuture<'static, ()>) -> io::Result<Output> {
    struct Reading {
        source: AsyncFd<OwnedFd>,
        over: Option<BoxFuture<'static, ()>>,
        allowance: usize,
    }
    rustix::io::ioctl_fionbio(&source, true)?;
    let reading = Reading { source: sys::watch(source, Interest::READABLE)?, over: Some(over), allowance: LAST_BYTES };
    let chunks = stream::try_unfold(reading, |mut reading| async move {
        let mut read = None;
        if let Some(over) = &mut reading.over {
            tokio::select! {
                biased;
                () = over => reading.over = None,
                bytes = reading.source.async_io(Interest::READABLE, read_some) => read = Some(bytes?),
            }
        }
        let bytes = read.unwrap_or_else(|| {
            let bytes = if reading.allowance == 0 {
                Vec::new()
            } else {
                read_some(reading.source.get_ref()).unwrap_or_default()
            };
            reading.allowance = reading.allowance.saturating_sub(bytes.len());
            bytes
        });
        io::Result::Ok((!bytes.is_empty()).then(|| (bytes::Bytes::from(bytes), reading)))
    });
    Ok(Box::new(StreamReader::new(chunks.fuse().boxed())))
}
