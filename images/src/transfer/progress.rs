//! How far a transfer has come.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// How far the layers of one image have come, in packed bytes. Layers that the store has already are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

/// Is told of progress, with the name of the image. It is called often and from any thread.
pub type Report = Arc<dyn Fn(&str, Progress) + Send + Sync>;

/// Adds up the progress of an image's layers.
pub struct ProgressCounter {
    name: String,
    done: AtomicU64,
    total: u64,
    report: Report,
}

impl ProgressCounter {
    pub fn new(name: &str, total: u64, report: &Report) -> Self {
        report(name, Progress { done: 0, total });
        Self { name: name.to_owned(), done: AtomicU64::new(0), total, report: report.clone() }
    }

    pub fn bytes_left(&self) -> u64 {
        self.total.saturating_sub(self.done.load(Ordering::Relaxed))
    }

    pub fn advance(&self, bytes: u64) {
        let done = (self.done.fetch_add(bytes, Ordering::Relaxed) + bytes).min(self.total);
        (self.report)(&self.name, Progress { done, total: self.total });
    }
}

pub struct CountingReader<R>(pub R, pub Arc<ProgressCounter>);

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.advance(*count as u64))
    }
}
