//! I/O errors that name their object, and their way out as gRPC statuses.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use coracle_base::task;
use coracle_proto::Status;

pub trait Context<T> {
    /// Prefixes the error with "cannot `action`", and keeps its kind.
    fn context<D: Display>(self, action: impl FnOnce() -> D) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context<D: Display>(self, action: impl FnOnce() -> D) -> io::Result<T> {
        self.map_err(|error| described(error.into(), &action()))
    }
}

fn described(error: io::Error, action: &dyn Display) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action}: {error}"))
}

/// A request that cannot be honoured as it stands.
pub fn invalid_request(reason: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, reason.into())
}

pub fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Removes a file or a folder of any depth, if it exists. It fails at a mount point.
pub fn remove_tree(path: &std::path::Path) -> io::Result<()> {
    coracle_base::tree::remove_tree(path).map_err(|error| io::Error::other(format!("cannot {error:#}")))
}

/// A missing file must not become NotFound, which CRI's clients read as a missing container.
pub fn status(error: io::Error) -> Status {
    match error.kind() {
        ErrorKind::InvalidInput => Status::invalid_argument(error.to_string()),
        _ => Status::unknown(error.to_string()),
    }
}

/// Runs `work` off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    task::spawn_blocking(work).await.map_err(io::Error::other)?
}
