//! A value that lives in memory and has a copy in a state file, such as who holds which device or CPU.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use coracle_base::{state_file, task};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Clone)]
pub struct SavedState<T>(Arc<Shared<T>>);

struct Shared<T> {
    file: PathBuf,
    format: u32,
    value: Mutex<T>,
    /// Held from copying the value to writing it, so that an older state never overwrites a newer one.
    writing: tokio::sync::Mutex<()>,
}

impl<T: Clone + Default + Serialize + DeserializeOwned + Send + 'static> SavedState<T> {
    /// It blocks.
    pub fn load(file: PathBuf, format: u32) -> Self {
        let value = Mutex::new(state_file::load(&file, format).unwrap_or_default());
        Self(Arc::new(Shared { file, format, value, writing: <_>::default() }))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The write begins at once, and goes on if the caller does not wait for it.
    pub fn save(&self) -> impl Future<Output = Result<()>> + use<T> {
        let state = self.clone();
        let writing = task::spawn(async move {
            let _writing = state.0.writing.lock().await;
            let value = state.lock().clone();
            let file = state.0.file.clone();
            let format = state.0.format;
            Ok(task::spawn_blocking(move || state_file::save(&file, format, &value)).await??)
        });
        async { writing.await? }
    }

    /// For a change that may be lost: a full disk must not hold a pod back. `consequence` goes to the log then.
    pub fn save_or_warn(&self, consequence: &'static str) -> tokio::task::JoinHandle<()> {
        let saving = self.save();
        task::spawn(async move {
            if let Err(error) = saving.await {
                tracing::warn!("{consequence}: {error:#}");
            }
        })
    }
}
