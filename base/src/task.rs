//! tokio's two ways to start a task, with the work boxed.
//!
//! tokio compiles its task machinery anew for each future and closure that it is given, which came to a twenty-fifth of
//! the binary. Behind a box, it is compiled once for each type of result.

use std::pin::Pin;

use tokio::task::JoinHandle;

pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    let work: Pin<Box<dyn Future<Output = T> + Send>> = Box::pin(work);
    tokio::spawn(work)
}

pub fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let work: Box<dyn FnOnce() -> T + Send> = Box::new(work);
    tokio::task::spawn_blocking(work)
}
