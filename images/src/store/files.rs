//! Versioned records, atomic writes and locks.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use coracle_base::tree;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result};

const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    data: T,
}

#[derive(Deserialize)]
struct Version {
    version: u64,
}

#[derive(PartialEq)]
pub enum Sync {
    Now,
    /// The caller syncs the whole file system before anything depends on the file.
    Later,
}

pub fn encode(data: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(&Versioned { version: FORMAT_VERSION, data }).map_err(|error| Error::Invalid(error.to_string()))
}

/// `Error::Invalid` means that the file is there and damaged.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(error) if is_damage(&error) => return Err(Error::Invalid(error.to_string())),
        read => read.at(path)?,
    };
    let damaged = |error: serde_json::Error| Error::Invalid(error.to_string());
    match serde_json::from_slice::<Version>(&bytes).map_err(damaged)?.version {
        FORMAT_VERSION => serde_json::from_slice(&bytes).map(|file: Versioned<T>| Some(file.data)).map_err(damaged),
        version if version > FORMAT_VERSION => Err(Error::NewerFormat { path: path.to_owned(), version }),
        version => Err(Error::Invalid(format!("there is no format version {version}"))),
    }
}

/// Whether a second read would fail too. A lack of memory or descriptors says nothing about the file.
fn is_damage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::ISDIR | Errno::LOOP | Errno::IO | Errno::BADMSG | Errno::UCLEAN))
}

/// Like [`load`], but a damaged file is renamed and counts as missing.
pub fn load_or_set_aside<T: DeserializeOwned>(path: &Path, aside: &Path) -> Result<Option<T>> {
    match load(path) {
        Err(Error::Invalid(cause)) => {
            let file = path.display();
            let kept_as = aside.display();
            tracing::warn!(%file, %kept_as, %cause, "setting a damaged file aside; its images will be fetched again");
            remove(aside)?;
            fs::rename(path, aside).at(path)?;
            Ok(None)
        }
        other => other,
    }
}

pub fn replace(path: &Path, data: &[u8], sync: Sync) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    // The name starts with the final one, so that a sweep takes both for the same thing.
    let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
    let mut file = tempfile::Builder::new().prefix(&prefix).suffix(".new").tempfile_in(folder).at(folder)?;
    file.write_all(data).at(path)?;
    if sync == Sync::Now {
        file.as_file().sync_all().at(path)?;
    }
    file.persist(path).at(path)?;
    if sync == Sync::Now {
        File::open(folder).and_then(|folder| folder.sync_all()).at(folder)?;
    }
    Ok(())
}

/// The names and paths in `folder`.
pub fn list(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    fs::read_dir(folder).at(folder)?.map(|entry| entry.map(named).at(folder)).collect()
}

/// Removes a file or a folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    tree::remove_tree(path).map_err(|error| io::Error::other(error.root_cause().to_string())).at(path)
}

/// Makes a folder for root alone. Anything else of that name is a leftover, and goes.
pub fn make_folder(path: &Path) -> Result<()> {
    if fs::metadata(path).is_ok_and(|found| !found.is_dir()) {
        remove(path)?;
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

/// An flock on a descriptor of its own, so that it works between threads as it does between processes.
pub struct Lock(File);

impl Lock {
    pub fn exclusive(path: &Path) -> Result<Self> {
        File::open(path).and_then(|file| file.lock().map(|()| Self(file))).at(path)
    }

    pub fn shared(path: &Path) -> Result<Self> {
        File::open(path).and_then(|file| file.lock_shared().map(|()| Self(file))).at(path)
    }

    pub fn try_exclusive(path: &Path) -> Result<Option<Self>> {
        let file = File::open(path).at(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).at(path),
        }
    }
}

impl Drop for Lock {
    /// Closing is not enough while a child, forked by another thread, still shares the descriptor.
    fn drop(&mut self) {
        self.0.unlock().ok();
    }
}
