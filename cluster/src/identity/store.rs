//! `kubelet-<use>-current.pem`, a link to the newest of the dated files beside it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_base::{state_file, task};
use tracing::warn;

use super::pair::Pair;

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    prefix: String,
}

/// Like [`state_file::replace`], in a folder that others may look into.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let written = fs::create_dir_all(path.with_file_name("")).and_then(|()| state_file::replace(path, bytes, mode));
    written.with_context(|| format!("cannot write {}", path.display()))
}

impl Store {
    pub fn new(folder: &Path, purpose: &str) -> Self {
        Self { folder: folder.to_owned(), prefix: format!("kubelet-{purpose}-") }
    }

    pub fn current(&self) -> PathBuf {
        self.folder.join(format!("{}current.pem", self.prefix))
    }

    /// The current pair. A damaged one is set aside, and the one before it takes its place.
    pub fn load(&self) -> Option<Pair> {
        let cause = match fs::read(self.current()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            read => match read.map_err(anyhow::Error::from).and_then(Pair::parse) {
                Ok(pair) => return Some(pair),
                Err(cause) => cause,
            },
        };
        let file = self.current().canonicalize().unwrap_or(self.current());
        warn!("{} is damaged, and is set aside: {cause:#}", file.display());
        let _ = fs::rename(&file, file.with_added_extension("damaged"));
        let usable = |path: PathBuf| Some((Pair::parse(fs::read(&path).ok()?).ok()?, path));
        let (pair, path) = self.dated().filter_map(usable).max_by_key(|(pair, _)| pair.not_after)?;
        self.link(&path).ok().map(|()| pair)
    }

    /// Keeps `pair` and the one before it.
    pub fn save(&self, pair: &Pair) -> Result<()> {
        let file =
            self.folder.join(format!("{}{}.pem", self.prefix, jiff::Timestamp::now().strftime("%Y-%m-%d-%H-%M-%S")));
        let previous = fs::read_link(self.current()).unwrap_or_default();
        write(&file, &pair.pem, 0o600)?;
        self.link(&file).with_context(|| format!("cannot link {}", self.current().display()))?;
        for old in self.dated().filter(|old| *old != file && old.file_name() != previous.file_name()) {
            let _ = fs::remove_file(old);
        }
        Ok(())
    }

    pub async fn save_new(&self, pair: Pair) -> Result<Pair> {
        let store = self.clone();
        task::spawn_blocking(move || store.save(&pair).map(|()| pair)).await?
    }

    fn link(&self, file: &Path) -> std::io::Result<()> {
        let draft = self.folder.join(format!("{}updated.pem", self.prefix));
        let _ = fs::remove_file(&draft);
        std::os::unix::fs::symlink(file, &draft)?;
        fs::rename(draft, self.current())?;
        File::open(&self.folder)?.sync_all()
    }

    fn dated(&self) -> impl Iterator<Item = PathBuf> {
        let is_dated = |name: &str| {
            let date = name.strip_prefix(&self.prefix).and_then(|name| name.strip_suffix(".pem"));
            date.is_some_and(|date| date.len() == 19 && date.bytes().all(|c| c.is_ascii_digit() || c == b'-'))
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter(move |entry| is_dated(&entry.file_name().to_string_lossy())).map(|entry| entry.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(name: &str) -> Pair {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        Pair::parse((made.cert.pem() + &made.signing_key.serialize_pem()).into_bytes()).unwrap()
    }

    #[test]
    fn an_emptied_certificate_gives_way_to_the_one_before() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path(), "client");
        let old = folder.path().join("kubelet-client-2020-01-01-00-00-00.pem");
        assert!(store.load().is_none());
        write(&old, &pair("10.0.0.1").pem, 0o600).unwrap();
        store.link(&old).unwrap();
        store.save(&pair("new")).unwrap();
        assert!(store.load().unwrap().names.contains("new"));
        fs::write(store.current(), "").unwrap();
        assert!(store.load().unwrap().names.contains("10.0.0.1"));
        assert_eq!(fs::read_link(store.current()).unwrap(), old);
    }
}
