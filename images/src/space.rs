//! How much of its disk the store may fill. The last part is left to the pods, their logs and the node's own records.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::fstatvfs;

/// One part in this many is kept free, up to the two amounts below.
const SPARE_SHARE: u64 = 20;
const MOST_SPARE_BYTES: u64 = 256 << 20;
const MOST_SPARE_INODES: u64 = 10_000;
/// The disk is asked again after this much was written.
const CHECK_STEP_BYTES: u64 = 1 << 20;

/// The bytes that images may still take on the disk of `file`.
pub fn usable_bytes(file: impl AsFd) -> io::Result<u64> {
    let disk = fstatvfs(file)?;
    // Some file systems state no size, or no number of inodes.
    if disk.f_files > 0 && disk.f_favail < (disk.f_files / SPARE_SHARE).min(MOST_SPARE_INODES) {
        return Ok(0);
    }
    if disk.f_blocks == 0 {
        return Ok(u64::MAX);
    }
    let spare = (disk.f_blocks.saturating_mul(disk.f_frsize) / SPARE_SHARE).min(MOST_SPARE_BYTES);
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize).saturating_sub(spare))
}

pub fn require(file: impl AsFd, bytes: u64) -> io::Result<()> {
    let usable = usable_bytes(file)?;
    if bytes <= usable {
        return Ok(());
    }
    let cause = format!("no space left on device: {bytes} more bytes are needed, and images may take {usable}");
    Err(io::Error::new(io::ErrorKind::StorageFull, cause))
}

/// Stops one writer short of the spare room, with few questions to the disk.
#[derive(Default)]
pub struct SpaceCheck {
    unchecked_bytes: u64,
}

impl SpaceCheck {
    pub fn before_writing(&mut self, file: impl AsFd, bytes: u64) -> io::Result<()> {
        self.unchecked_bytes = self.unchecked_bytes.saturating_add(bytes);
        if self.unchecked_bytes < CHECK_STEP_BYTES {
            return Ok(());
        }
        self.unchecked_bytes = 0;
        require(file, bytes)
    }
}
