//! Small files that must be whole after a power cut. All calls block.

use std::fs::{DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    data: T,
}

/// The newest version of any of these files. A format that changes takes the next number, and this rises with it.
pub const NEWEST_VERSION: u32 = 1;

/// Fails if a later release wrote the file, whose content this one would lose. Any other content passes.
pub fn check_version(path: &Path) -> io::Result<()> {
    #[derive(Deserialize)]
    struct Head {
        version: u64,
    }
    match std::fs::read_to_string(path).map(|text| serde_json::from_str(&text)) {
        Ok(Ok(Head { version })) if version > NEWEST_VERSION.into() => Err(io::Error::other(format!(
            "{} has format version {version}, and this coracle reads only up to version {NEWEST_VERSION}; \
             install the newer release again",
            path.display()
        ))),
        _ => Ok(()),
    }
}

/// [`check_version`] of each file in `folder`, and in its folders down to `depth`.
pub fn check_versions(folder: &Path, depth: u8) -> io::Result<()> {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        let in_use = path.extension().is_none_or(|ending| ending != "damaged" && ending != "new");
        match entry.file_type() {
            Ok(kind) if kind.is_dir() && depth > 0 => check_versions(&path, depth - 1)?,
            Ok(kind) if kind.is_file() && in_use => check_version(&path)?,
            _ => {}
        }
    }
    Ok(())
}

/// Replaces `path` in one step, readable by root alone. A file that already says the same is not written.
pub fn save<T: Serialize>(path: &Path, version: u32, data: &T) -> io::Result<()> {
    debug_assert!(version <= NEWEST_VERSION);
    check_version(path)?;
    replace(path, &serde_json::to_vec(&Envelope { version, data })?, 0o600)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display())))
}

/// Like [`save`], for a file whose content and mode are not ours to choose.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    if std::fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    let folder = std::path::absolute(path)?.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let draft = path.with_added_extension("new");
    let mut file = take_draft(&draft)?;
    let written = file
        .set_permissions(Permissions::from_mode(mode))
        .and_then(|()| file.write_all(bytes))
        .and_then(|()| file.sync_all())
        .and_then(|()| std::fs::rename(&draft, path));
    if written.is_err() {
        let _ = std::fs::remove_file(&draft);
    }
    file.unlock()?;
    written.and_then(|()| File::open(folder)?.sync_all())
}

/// Each file has one draft, so that those which crashes leave do not pile up. Its writers take turns by its lock.
fn take_draft(path: &Path) -> io::Result<File> {
    loop {
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        file.lock()?;
        let inode = file.metadata()?.ino();
        if path.metadata().is_ok_and(|named| named.ino() == inode) {
            return file.set_len(0).map(|()| file);
        }
    }
}

/// Removes `path` if it is there, and a draft of it that a crash has left.
pub fn remove(path: &Path) -> io::Result<()> {
    [&path.with_added_extension("new"), path]
        .into_iter()
        .filter(|file| file.exists())
        .try_for_each(std::fs::remove_file)
}

/// What `path` holds, if it exists. A file that cannot be understood is renamed to `*.damaged` and counts as absent.
/// One of a newer version stays as it is.
pub fn load<T: DeserializeOwned>(path: &Path, version: u32) -> Option<T> {
    // As text, like the API server's answers: a parser of pods from bytes would be a second large one.
    let fault = match std::fs::read_to_string(path).map(|text| serde_json::from_str::<Envelope<T>>(&text)) {
        Ok(Ok(envelope)) if envelope.version == version => return Some(envelope.data),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Ok(Ok(envelope)) => format!("it has format version {}, not {version}", envelope.version),
        Ok(Err(error)) => error.to_string(),
        Err(error) => error.to_string(),
    };
    if let Err(newer) = check_version(path) {
        tracing::warn!("{newer}");
        return None;
    }
    let aside = path.with_added_extension("damaged");
    match std::fs::rename(path, &aside) {
        Ok(()) => tracing::warn!("{} is damaged ({fault}); it is set aside as {}", path.display(), aside.display()),
        Err(error) => tracing::warn!("{} is damaged ({fault}) and cannot be set aside: {error}", path.display()),
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_saved_is_loaded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/state.json");
        assert_eq!(load::<Vec<u8>>(&path, 1), None);
        save(&path, 1, &vec![7]).unwrap();
        assert_eq!(load(&path, 1), Some(vec![7]));
    }

    #[test]
    fn writers_share_one_draft_and_use_up_what_a_crash_left() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("state.json");
        std::fs::write(path.with_added_extension("new"), [b'x'; 999]).unwrap();
        std::thread::scope(|threads| {
            for length in 1..5 {
                threads.spawn(move || {
                    for round in 0..10 {
                        save(path, 1, &vec![round; length * 9]).unwrap();
                        assert!(load::<Vec<u8>>(path, 1).is_some());
                    }
                });
            }
        });
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_newer_file_is_named_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.json");
        let text = r#"{"version": 2, "shape": "new"}"#;
        std::fs::write(&path, text).unwrap();
        assert!(check_versions(folder.path(), 0).unwrap_err().to_string().contains("state.json has format version 2"));
        assert!(load::<u8>(&path, 1).is_none() && save(&path, 1, &7).is_err());
        assert_eq!(std::fs::read_to_string(path).unwrap(), text);
    }

    #[test]
    fn a_damaged_file_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.json");
        for text in ["", "{\"version\": 1, \"da", "{\"version\": 1, \"data\": -7}"] {
            std::fs::write(&path, text).unwrap();
            assert_eq!(load::<u8>(&path, 1), None);
            assert_eq!(std::fs::read_to_string(folder.path().join("state.json.damaged")).unwrap(), text);
            assert!(!path.exists());
        }
    }
}
