//! What can go wrong, in words that reach a pod's events.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_base::task;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("invalid image name {name:?}: {why}")]
    InvalidName { name: String, why: &'static str },
    #[error("{0}: not found")]
    NotFound(String),
    /// A registry wants another login.
    #[error("{0}")]
    Denied(String),
    /// A fault that may pass by itself.
    #[error("{cause}")]
    Unavailable { cause: String, retry_after: Option<Duration> },
    /// Content that differs from what its digest or size promises.
    #[error("{0}")]
    Mismatch(String),
    /// Content or settings that are malformed, unsupported or past a limit.
    #[error("{0}")]
    Invalid(String),
    /// An answer that no registry gives.
    #[error("unexpected answer {cause}")]
    UnexpectedStatus { status: u16, cause: String },
    /// The store's disk lacks at least `shortfall` bytes for an image.
    #[error("{cause}")]
    NoSpace { cause: String, shortfall: u64 },
    #[error("{}: it has format version {version}, which only a later release of coracle can read", path.display())]
    NewerFormat { path: PathBuf, version: u64 },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{object}: {cause}")]
    About { object: String, cause: Box<Error> },
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The fault itself, without the objects that it is about.
    pub fn root(&self) -> &Self {
        match self {
            Self::About { cause, .. } => cause.root(),
            other => other,
        }
    }

    pub(crate) fn about(self, object: impl ToString) -> Self {
        Self::About { object: object.to_string(), cause: Box::new(self) }
    }

    pub(crate) fn unavailable(cause: &dyn std::error::Error) -> Self {
        Self::Unavailable { cause: with_sources(cause), retry_after: None }
    }
}

/// HTTP clients keep the telling part, such as "connection refused", at the end of the chain.
pub(crate) fn with_sources(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let part = source.to_string();
        if !text.contains(&part) {
            text = format!("{text}: {part}");
        }
    }
    text
}

pub(crate) trait At<T> {
    /// Names the file that an I/O error is about.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::File { path: path.to_owned(), cause: cause.into() })
    }
}

/// Runs `work` off the async threads. It runs to its end even if the caller goes away.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    task::spawn_blocking(work).await.map_err(|error| Error::unavailable(&error))?
}
