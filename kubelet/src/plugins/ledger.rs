//! What plugins have handed out, in memory and in a state file.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use coracle_base::state_file;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Ledger<T>(Arc<Book<T>>);

struct Book<T> {
    file: PathBuf,
    format: u32,
    entries: Mutex<T>,
    /// Held from reading the entries to writing them, so that an older state never overwrites a newer one.
    writing: Mutex<()>,
}

impl<T: Clone + Default + Serialize + DeserializeOwned + Send + 'static> Ledger<T> {
    /// It blocks.
    pub fn load(file: PathBuf, format: u32) -> Self {
        let entries = Mutex::new(state_file::load(&file, format).unwrap_or_default());
        Self(Arc::new(Book { file, format, entries, writing: Mutex::default() }))
    }

    pub fn entries(&self) -> MutexGuard<'_, T> {
        self.0.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn save(&self) -> Result<()> {
        let ledger = Self(self.0.clone());
        let save = move || {
            let _held = ledger.0.writing.lock().unwrap_or_else(PoisonError::into_inner);
            let entries = ledger.entries().clone();
            state_file::save(&ledger.0.file, ledger.0.format, &entries)
        };
        Ok(tokio::task::spawn_blocking(save).await??)
    }
}
