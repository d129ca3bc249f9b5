//! Reads a log in order, from file to file. Everything here blocks.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::files::{Rotated, if_present};
use super::line::{Line, Stream};

const CHUNK: usize = 64 << 10;
/// Runtimes split lines at 16 KiB. A line longer than this is damage, and is left out.
const LINE_LIMIT: usize = 1 << 20;
/// A file is known by its first bytes, which hold a time in nanoseconds.
const HEAD: u64 = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub timestamps: bool,
    pub tail_lines: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub since: Option<Timestamp>,
    /// Both, if unset.
    pub stream: Option<Stream>,
}

pub struct Reader {
    path: PathBuf,
    input: Input,
    /// The newest rotated file that has been read, or that is older than where reading began.
    passed: Option<Rotated>,
    /// The start of a line whose end has not been read.
    pending: Vec<u8>,
    options: Options,
    mid_line: bool,
}

enum Input {
    Live(io::Take<File>),
    Rotated(Box<dyn Read + Send>),
}

impl Reader {
    /// Unless it is to `follow`, it reads only what the file has now.
    pub fn open(path: &Path, options: Options, follow: bool) -> io::Result<Self> {
        let (mut file, passed) = loop {
            let before = Rotated::list(path)?.pop();
            let file = File::open(path)?;
            if Rotated::list(path)?.pop() == before {
                break (file, before);
            }
        };
        let size = file.metadata()?.len();
        let start = options.tail_lines.map_or(Ok(0), |lines| start_of_tail(&file, size, lines))?;
        file.seek(SeekFrom::Start(start))?;
        let input = Input::Live(file.take(if follow { u64::MAX } else { size - start }));
        Ok(Self { path: path.to_owned(), input, passed, pending: Vec::new(), options, mid_line: false })
    }

    pub fn reached_limit(&self) -> bool {
        self.options.limit_bytes == Some(0)
    }

    /// More output, which may be empty, or `None` at the end of the current file.
    pub fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let input: &mut dyn Read = match &mut self.input {
            Input::Live(file) => file,
            Input::Rotated(file) => file,
        };
        if self.options.limit_bytes == Some(0) || input.take(CHUNK as u64).read_to_end(&mut self.pending)? == 0 {
            return Ok(None);
        }
        let whole = self.pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        let rest = self.pending.split_off(whole);
        let output = self.flush();
        if rest.len() <= LINE_LIMIT {
            self.pending = rest;
        }
        Ok(Some(output))
    }

    /// The output for what has been read, even if its last line has no end.
    pub fn flush(&mut self) -> Vec<u8> {
        let mut output = Vec::new();
        let options = &mut self.options;
        for line in std::mem::take(&mut self.pending).split_inclusive(|byte| *byte == b'\n').filter_map(Line::parse) {
            if options.since.is_some_and(|since| line.time < since)
                || options.stream.is_some_and(|only| only != line.stream)
            {
                continue;
            }
            if options.timestamps && !self.mid_line {
                output.extend_from_slice(format!("{:.9} ", line.time).as_bytes());
            }
            output.extend_from_slice(&line.text);
            self.mid_line = !line.text.ends_with(b"\n");
        }
        if let Some(left) = &mut options.limit_bytes {
            output.truncate((*left).min(output.len() as u64) as usize);
            *left -= output.len() as u64;
        }
        output
    }

    /// Like [`next`](Self::next), but goes on through later files. `None` means that there is no more for now.
    pub fn next_across_files(&mut self) -> io::Result<Option<Vec<u8>>> {
        if let Some(output) = self.next()? {
            return Ok(Some(output));
        }
        let mut head = Vec::new();
        if let Input::Live(file) = &mut self.input {
            let (own, Some(named)) = (file.get_ref().metadata()?, if_present(std::fs::metadata(&self.path))?) else {
                return Ok(None);
            };
            if own.ino() == named.ino() {
                // Someone has emptied it in place, as logrotate's copytruncate does.
                if own.len() < file.get_mut().stream_position()? {
                    file.get_mut().rewind()?;
                    self.pending.clear();
                }
                return Ok(None);
            }
            // The writer has moved on only now, and may have added to the old file since it was last read.
            if file.get_mut().stream_position()? < file.get_ref().metadata()?.len() {
                return self.next();
            }
            head.resize(own.len().min(HEAD) as usize, 0);
            file.get_ref().read_exact_at(&mut head, 0)?;
        }
        Ok(self.open_successor(&head)?.then(|| self.flush()))
    }

    /// A slow reader may be several rotations behind. `head` is the start of the live file that it has finished.
    fn open_successor(&mut self, head: &[u8]) -> io::Result<bool> {
        loop {
            let rotated = Rotated::list(&self.path)?;
            for next in rotated.iter().copied().filter(|rotated| Some(*rotated) > self.passed) {
                // Until there is a new live file, the newest rotated one may still be written to.
                if Some(&next) == rotated.last() && !self.path.exists() {
                    return Ok(false);
                }
                let Some(mut file) = next.open(&self.path)? else { continue };
                let mut start = Vec::new();
                file.by_ref().take(HEAD).read_to_end(&mut start)?;
                if start != head {
                    self.input = Input::Rotated(Box::new(io::Cursor::new(start).chain(file)));
                    self.passed = Some(next);
                    return Ok(true);
                }
            }
            let Some(live) = if_present(File::open(&self.path))? else { return Ok(false) };
            if Rotated::list(&self.path)?.last() == rotated.last() {
                self.input = Input::Live(live.take(u64::MAX));
                self.passed = rotated.last().copied();
                return Ok(true);
            }
        }
    }
}

/// Where the last `lines` whole lines begin.
fn start_of_tail(file: &File, size: u64, mut lines: u64) -> io::Result<u64> {
    let mut block = vec![0; CHUNK];
    let mut end = size;
    while end > 0 {
        let start = end.saturating_sub(CHUNK as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for (place, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            if lines == 0 {
                return Ok(start + place as u64 + 1);
            }
            lines -= 1;
        }
        end = start;
    }
    Ok(0)
}

/// The last `bytes` bytes of a log's last `lines` lines.
pub fn tail(path: &Path, lines: usize, bytes: usize) -> io::Result<String> {
    let mut reader = Reader::open(path, Options { tail_lines: Some(lines as u64), ..Options::default() }, false)?;
    let mut text = Vec::new();
    while let Some(output) = reader.next()? {
        text.extend(output);
        text.drain(..text.len().saturating_sub(bytes));
    }
    text.extend(reader.flush());
    Ok(String::from_utf8_lossy(&text[text.len().saturating_sub(bytes)..]).into_owned())
}
