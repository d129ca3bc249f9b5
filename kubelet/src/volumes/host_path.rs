//! hostPath volumes.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::pod::{Location, ReadyVolume};
use super::usage::UsageSource;

pub(super) async fn set_up(path: PathBuf, kind: String) -> Result<ReadyVolume> {
    super::blocking(move || check(&path, &kind).map(|()| ReadyVolume::at(Location::Path(path), UsageSource::None)))
        .await
}

/// Checks that `path` is of the type that the pod asks for, and creates it if the type says so.
pub(super) fn check(path: &Path, kind: &str) -> Result<()> {
    let is_plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
    ensure!(is_plain, "invalid hostPath {path:?}: it must be absolute, and must not contain '..'");
    let (expected, matches): (&str, fn(&fs::FileType) -> bool) = match kind {
        "" => return Ok(()),
        "Directory" | "DirectoryOrCreate" => ("directory", fs::FileType::is_dir),
        "File" | "FileOrCreate" => ("file", fs::FileType::is_file),
        "Socket" => ("socket file", FileTypeExt::is_socket),
        "CharDevice" => ("character device", FileTypeExt::is_char_device),
        "BlockDevice" => ("block device", FileTypeExt::is_block_device),
        _ => bail!("{kind:?} is not a type of hostPath"),
    };
    if path.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        let created = match kind {
            "DirectoryOrCreate" => DirBuilder::new().recursive(true).mode(0o755).create(path),
            "FileOrCreate" => OpenOptions::new().append(true).create(true).mode(0o644).open(path).map(drop),
            _ => Ok(()),
        };
        created.with_context(|| format!("create {}", path.display()))?;
    }
    let is_expected = path.metadata().is_ok_and(|found| matches(&found.file_type()));
    ensure!(is_expected, "hostPath type check failed: {} is not a {expected}", path.display());
    Ok(())
}
