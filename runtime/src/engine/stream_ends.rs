//! A container's standard streams: named pipes in its folder, or a terminal. These functions block.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::fs::{CWD, FileType, Mode, OFlags};

use crate::error::unless_missing;

#[derive(Clone, Copy)]
pub struct StdioMode {
    pub tty: bool,
    pub stdin: bool,
    pub stdin_once: bool,
}

pub const INPUT: &str = "stdin";
const OUTPUTS: [&str; 2] = ["stdout", "stderr"];

/// The ends that the daemon holds beside the log writer, so that either may die without loss.
#[derive(Default)]
pub struct StreamEnds {
    /// Both pipes, or the terminal. Empty for a terminal that only the writer has.
    pub outputs: Vec<OwnedFd>,
    /// Keeps an input open that is to end after the first attach.
    pub input: Mutex<Option<Arc<OwnedFd>>>,
}

pub fn open(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, flags | OFlags::CLOEXEC | OFlags::NOFOLLOW, Mode::empty())?)
}

/// Opened for both reading and writing, a pipe never blocks the opening and never raises SIGPIPE.
fn make_pipe(path: &Path) -> io::Result<OwnedFd> {
    unless_missing(std::fs::remove_file(path))?;
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(0o600), 0)?;
    open(path, OFlags::RDWR)
}

impl StreamEnds {
    pub fn terminal(terminal: OwnedFd) -> Self {
        Self { outputs: vec![terminal], ..Self::default() }
    }

    pub fn open(folder: &Path, mode: StdioMode) -> io::Result<Self> {
        if mode.tty {
            return Ok(Self::default());
        }
        let outputs = OUTPUTS.iter().map(|name| open(&folder.join(name), OFlags::RDONLY | OFlags::NONBLOCK));
        let input = mode.stdin_once.then(|| open(&folder.join(INPUT), OFlags::RDWR).ok()).flatten();
        Ok(Self { outputs: outputs.collect::<io::Result<_>>()?, input: Mutex::new(input.map(Arc::new)) })
    }
}

/// Makes the streams: what the daemon holds, and the container's three ends. A terminal comes later.
pub fn create(folder: &Path, mode: StdioMode) -> io::Result<(Option<StreamEnds>, [OwnedFd; 3])> {
    let null = || open(Path::new("/dev/null"), OFlags::RDWR);
    if mode.tty {
        return Ok((None, [null()?, null()?, null()?]));
    }
    let output = make_pipe(&folder.join(OUTPUTS[0]))?;
    let errors = make_pipe(&folder.join(OUTPUTS[1]))?;
    let input = if mode.stdin { make_pipe(&folder.join(INPUT))? } else { null()? };
    let held = StreamEnds::open(folder, mode)?;
    let input = if mode.stdin && mode.stdin_once { open(&folder.join(INPUT), OFlags::RDONLY)? } else { input };
    Ok((Some(held), [input, output, errors]))
}
