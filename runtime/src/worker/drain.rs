//! Reads a command's outputs once the daemon no longer does, so that no process blocks on them or dies of SIGPIPE.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

/// Enough for the message of a failed hook.
const KEPT_BYTES: usize = 1024;

/// Reads `outputs`, and drops each at its end, until `process` has exited or, without one, until none is left.
/// Returns the start of what it read.
pub fn drain(outputs: &mut Vec<OwnedFd>, process: Option<&OwnedFd>) -> io::Result<Vec<u8>> {
    let mut kept = Vec::new();
    let mut buffer = [0; 16 << 10];
    outputs.iter().try_for_each(|output| rustix::io::ioctl_fionbio(output, true))?;
    while process.is_some() || !outputs.is_empty() {
        let mut watched: Vec<_> =
            process.into_iter().chain(&*outputs).map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut watched, None))?;
        let exited = process.is_some() && !watched[0].revents().is_empty();
        outputs.retain(|output| match rustix::io::read(output, &mut buffer) {
            Ok(count) => {
                kept.extend_from_slice(&buffer[..count.min(KEPT_BYTES - kept.len())]);
                count > 0
            }
            Err(error) => matches!(error, Errno::AGAIN | Errno::INTR),
        });
        if exited {
            break;
        }
    }
    Ok(kept)
}
