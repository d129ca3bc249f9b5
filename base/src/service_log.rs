//! Keeps the OpenRC service's log file bounded. OpenRC only redirects standard error, and a small box has no logrotate.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;

use rustix::stdio::{dup2_stderr, stderr};

const PATH: &str = "/var/log/coracle.log";
const SIZE_LIMIT: i64 = 5 << 20;

/// Decided once, so that the log stays bounded after someone has deleted or moved the file.
static IS_STDERR: LazyLock<bool> = LazyLock::new(|| {
    let (Ok(named), Ok(open)) = (fs::metadata(PATH), rustix::fs::fstat(stderr())) else { return false };
    named.is_file() && (named.dev(), named.ino()) == (open.st_dev, open.st_ino)
});

/// If standard error is that file and has reached the limit, makes it `coracle.log.1` and begins a new one.
pub fn rotate_if_full() {
    let Some(full) = IS_STDERR.then(|| rustix::fs::fstat(stderr()).ok()).flatten() else { return };
    if full.st_size >= SIZE_LIMIT && rotate(Path::new(PATH), full.st_mode).is_err() {
        // A full disk may have no room for a new file. There is nowhere to report a further failure.
        let _ = rustix::fs::ftruncate(stderr(), 0);
    }
}

fn rotate(path: &Path, mode: u32) -> io::Result<()> {
    if path.exists() {
        fs::rename(path, path.with_added_extension("1"))?;
    }
    Ok(dup2_stderr(File::options().append(true).create(true).mode(mode & 0o777).open(path)?)?)
}
