//! Mends the leases of the `host-local` address plugin, which syncs nothing.
//!
//! A lease is a file that is named for its address and holds its sandbox's ID. One that a power cut has emptied matches
//! no DEL, so its address would be lost for good.

use std::fs::{self, File};
use std::io;
use std::net::IpAddr;
use std::path::Path;

pub const DEFAULT_FOLDER: &str = "/var/lib/cni/networks";

/// `folder` holds one network's leases. Blocks.
pub fn free_empty_leases(folder: &Path) -> io::Result<()> {
    // The plugin holds this lock while a new lease is still empty.
    let lock = match File::open(folder.join("lock")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    lock.lock()?;
    for lease in fs::read_dir(folder)?.flatten() {
        if lease.file_name().to_str().is_some_and(|name| name.parse::<IpAddr>().is_ok())
            && lease.metadata().is_ok_and(|file| file.is_file() && file.len() == 0)
        {
            fs::remove_file(lease.path())?;
            tracing::warn!("{} is empty, as after a power cut; its address is freed", lease.path().display());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_empty_leases_go() {
        let folder = tempfile::tempdir().unwrap();
        let files = [("lock", ""), ("10.0.0.2", "id"), ("last_reserved_ip.0", ""), ("10.0.0.3", ""), ("fd00::2", "")];
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        free_empty_leases(folder.path()).unwrap();
        assert_eq!(files.map(|(name, _)| folder.path().join(name).exists()), [true, true, true, false, false]);
    }
}
