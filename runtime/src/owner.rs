//! One process at a time owns the runtime. One that only serves the socket gives way to a node.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener as BlockingListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use tokio::net::UnixListener;

use crate::Error;
use crate::error::{Context, remove_tree};

pub const HAND_OVER: &str = "hand-over.sock";
/// How long an owner gets that has agreed to give way.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long any other owner gets. It may have been killed a moment ago, or be about to offer the hand-over.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Takes the lock, which is held for as long as the file is open.
pub async fn acquire_lock(run_root: &Path, take_over: bool) -> Result<File, Error> {
    let path = run_root.join("lock");
    let mut deadline = Instant::now() + LOCK_TIMEOUT;
    let mut asked = false;
    loop {
        fs::create_dir_all(run_root).context(|| format!("create {}", run_root.display()))?;
        let file = File::options().append(true).create(true).mode(0o600).open(&path);
        let mut file = file.context(|| format!("open {}", path.display()))?;
        match file.try_lock() {
            // An owner that dismantles the runtime removes the file as well.
            Ok(()) if file.metadata()?.nlink() > 0 => {
                file.set_len(0)?;
                write!(file, "{}", std::process::id())?;
                return Ok(file);
            }
            Ok(()) => continue,
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) => {}
        }
        if take_over && !asked && UnixStream::connect(run_root.join(HAND_OVER)).is_ok() {
            deadline = Instant::now() + HAND_OVER_TIMEOUT;
            asked = true;
        }
        if Instant::now() >= deadline {
            return Err(Error::Owned {
                pid: fs::read_to_string(&path).ok().and_then(|pid| pid.parse().ok()).unwrap_or(0),
            });
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// The socket at `path` if systemd has passed it in.
fn inherited(path: &Path) -> Option<BlockingListener> {
    const FIRST: RawFd = 3;
    let variable = |name| std::env::var(name).ok()?.parse::<RawFd>().ok();
    let count = variable("LISTEN_FDS").filter(|_| variable("LISTEN_PID") == Some(std::process::id() as RawFd))?;
    let is_ours = |fd: &RawFd| {
        nix::sys::socket::getsockname::<nix::sys::socket::UnixAddr>(*fd)
            .is_ok_and(|address| address.path() == Some(path))
    };
    // SAFETY: systemd opened the descriptor for this process, and the lock lets the runtime be opened only once.
    let listener = unsafe { BlockingListener::from_raw_fd((FIRST..FIRST.saturating_add(count)).find(is_ours)?) };
    rustix::io::fcntl_setfd(&listener, rustix::io::FdFlags::CLOEXEC).ok()?;
    path.exists().then_some(listener)
}

/// Listens at `path`, for root only.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let bind = || {
        // The socket takes no connection before it has its mode, and gets its name only when it listens.
        let draft = path.with_extension("new");
        let family = rustix::net::AddressFamily::UNIX;
        remove_tree(&draft)?;
        if path.is_dir() {
            remove_tree(path)?;
        }
        let socket =
            rustix::net::socket_with(family, rustix::net::SocketType::STREAM, rustix::net::SocketFlags::CLOEXEC, None)?;
        rustix::net::bind(&socket, &rustix::net::SocketAddrUnix::new(&draft)?)?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o600))?;
        rustix::net::listen(&socket, 128)?;
        fs::rename(draft, path).map(|()| BlockingListener::from(socket))
    };
    let listener = inherited(path).map_or_else(bind, Ok).context(|| format!("listen on {}", path.display()))?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}
