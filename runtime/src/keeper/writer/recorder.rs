//! Moves one read into a log, in steps that the next writer can finish if this one is killed between any two.

use std::io;

use super::journal::{Entry, Journal};
use super::log::Log;
use super::partial::PartialLine;

/// Fills a buffer, and returns the count.
type Read<'a> = &'a mut dyn FnMut(&mut [u8]) -> usize;

pub struct Recorder {
    journal: &'static mut Journal,
    records: Vec<u8>,
}

impl Recorder {
    pub fn new(journal: &'static mut Journal) -> Self {
        Self { journal, records: Vec::new() }
    }

    /// Frees the memory that a burst of output has taken.
    pub fn shrink(&mut self) {
        self.records = Vec::new();
    }

    /// Lets `read` fill a buffer, and logs the lines that this completes. Without `read`, the stream has ended.
    pub fn record(
        &mut self,
        log: &mut Log,
        partial: &mut PartialLine,
        prefix: &str,
        read: Option<Read>,
    ) -> io::Result<()> {
        let entry = Entry {
            position: log.position(),
            log: &log.path,
            partial_file: &partial.path,
            partial: partial.get(),
            prefix,
            ending: read.is_none(),
        };
        let buffer = self.journal.begin(&entry);
        let count = read.map_or(0, |read| read(buffer));
        self.records.clear();
        let rest = entry.format(&buffer[..count], &mut self.records);
        let written = log.append(&self.records).and(partial.set(rest));
        self.journal.commit();
        written
    }

    /// Writes what a killed writer had read and not yet written.
    pub fn recover(&mut self) -> io::Result<()> {
        let Some((entry, read)) = self.journal.unfinished() else { return Ok(()) };
        let mut records = Vec::new();
        let rest = entry.format(read, &mut records);
        let mut log = Log::new(entry.log.into());
        let now = log.position();
        let done = if now.inode == entry.position.inode { now.size.saturating_sub(entry.position.size) } else { 0 };
        let missing = usize::try_from(done).ok().and_then(|done| records.get(done..)).unwrap_or_default();
        let written = log.append(missing).and(PartialLine::load(entry.partial_file.into()).set(rest));
        self.journal.commit();
        written
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_kill_after_any_byte_loses_and_repeats_nothing() {
        let wanted = "t F one\nt F two\nt F three\n";
        for written in "t F one\n".len()..=wanted.len() {
            let folder = tempfile::tempdir().unwrap();
            let [log_path, partial_file, journal] = ["log", "partial", "journal"].map(|name| folder.path().join(name));
            let mut log = Log::new(log_path.clone());
            let mut partial = PartialLine::load(partial_file.clone());
            let mut killed = Recorder::new(Journal::open(&journal).unwrap());
            killed.record(&mut log, &mut partial, "t ", Some(&mut |mut to| to.write(b"one\ntw").unwrap())).unwrap();
            let position = log.position();
            let entry = Entry {
                log: &log_path,
                position,
                partial_file: &partial_file,
                partial: b"tw",
                prefix: "t ",
                ending: false,
            };
            killed.journal.begin(&entry).write_all(b"o\nthree\nf\0").unwrap();
            log.append(&wanted.as_bytes()[position.size as usize..written]).unwrap();

            let mut next = Recorder::new(Journal::open(&journal).unwrap());
            next.recover().unwrap();
            next.recover().unwrap();
            next.record(&mut log, &mut PartialLine::load(partial_file.clone()), "t ", None).unwrap();
            assert_eq!(fs::read_to_string(&log_path).unwrap(), format!("{wanted}t P f\0\n"), "{written}");
            assert_eq!(PartialLine::load(partial_file).get(), b"");
        }
    }

    #[test]
    fn a_damaged_journal_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        for content in [vec![], vec![0xfe; 100_000], [&1_u32.to_ne_bytes()[..], &[0xfe; 100_000]].concat()] {
            fs::write(&path, content).unwrap();
            let mut recorder = Recorder::new(Journal::open(&path).unwrap());
            let _ = recorder.recover();
            assert!(recorder.journal.unfinished().is_none());
        }
    }
}
