//! Small JSON files that must be whole after a power cut. Both calls block.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    data: T,
}

/// Replaces `path` in one step, readable by root alone. A file that already says the same is not written.
pub fn save<T: Serialize>(path: &Path, version: u32, data: &T) -> io::Result<()> {
    replace(path, &serde_json::to_vec(&Envelope { version, data })?)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display())))
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if std::fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_data()?;
    draft.persist(path)?;
    File::open(folder)?.sync_all()
}

/// What `path` holds, if it exists. A file that cannot be understood is renamed to `*.damaged` and counts as absent.
pub fn load<T: DeserializeOwned>(path: &Path, version: u32) -> Option<T> {
    let fault = match std::fs::read(path).map(|bytes| serde_json::from_slice::<Envelope<T>>(&bytes)) {
        Ok(Ok(envelope)) if envelope.version == version => return Some(envelope.data),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Ok(Ok(envelope)) => format!("it has format version {}, not {version}", envelope.version),
        Ok(Err(error)) => error.to_string(),
        Err(error) => error.to_string(),
    };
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
    fn a_damaged_file_is_set_aside() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.json");
        for text in ["", "{\"version\": 1, \"da", "{\"version\": 2, \"data\": 7}"] {
            std::fs::write(&path, text).unwrap();
            assert_eq!(load::<u8>(&path, 1), None);
            assert_eq!(std::fs::read_to_string(folder.path().join("state.json.damaged")).unwrap(), text);
            assert!(!path.exists());
        }
    }
}
