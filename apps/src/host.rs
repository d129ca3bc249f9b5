//! What the box itself uses and has: listening ports, mounts and its clock.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use coracle_base::mount::is_mount_point;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpSocket;

/// Whether a program has this port on any address. A trial bind tells at once, while the kernel's lists of sockets take
/// milliseconds to read. With `SO_REUSEADDR` and no `listen`, the trial is in no server's way.
pub fn listens_on(port: u16, protocol: &str) -> bool {
    let try_bind = |address: SocketAddr| match protocol {
        "TCP" => {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)
        }
        "UDP" => UdpSocket::bind(address).map(drop),
        _ => Ok(()),
    };
    let anywhere = [(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()];
    anywhere.into_iter().any(|address| try_bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))
}

/// With the links resolved in as much of it as exists.
fn resolved(path: &Path) -> PathBuf {
    let through = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(through).unwrap_or_else(|| path.to_owned())
}

pub fn is_mounted(point: &Path) -> bool {
    is_mount_point(point).unwrap_or(false)
}

/// The mount that `path` lies on, unless that is the root.
pub fn mount_of(path: &Path) -> Option<PathBuf> {
    resolved(path).ancestors().find(|point| is_mounted(point)).map(Path::to_owned)
}

/// A mount that /etc/fstab puts above `path`, and that is not there.
pub fn missing_mount(path: &Path) -> Option<PathBuf> {
    let table = std::fs::read_to_string("/etc/fstab").ok()?;
    let path = resolved(path);
    let entries = table.lines().filter(|line| !line.trim_start().starts_with('#'));
    let points = entries.filter_map(|line| line.split_whitespace().nth(1)).map(|point| point.replace("\\040", " "));
    let mut points = points.filter(|point| point.starts_with('/')).map(|point| resolved(point.as_ref()));
    points.find(|point| point.parent().is_some() && path.starts_with(point) && !is_mounted(point))
}

/// Calls `was_set` whenever someone sets the wall clock, or the box wakes from sleep.
pub async fn watch_clock(was_set: impl Fn()) -> io::Result<()> {
    let timer = rustix::time::timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
    // SAFETY: the registration owns the descriptor, which stays open and is never replaced.
    let timer = unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?;
    let never = Itimerspec { it_interval: Timespec::default(), it_value: Timespec { tv_sec: 1 << 33, tv_nsec: 0 } };
    rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET, &never)?;
    loop {
        let mut ready = timer.readable().await?;
        // The read fails with ECANCELED, which is the news.
        let _ = rustix::io::read(&timer, &mut [0u8; 8]);
        ready.clear_ready();
        was_set();
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};

    #[test]
    fn a_port_is_the_hosts_while_a_program_listens_on_one_address() {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let ports = [(tcp.local_addr().unwrap().port(), "TCP"), (udp.local_addr().unwrap().port(), "UDP")];
        let taken = || ports.map(|(port, protocol)| super::listens_on(port, protocol));
        assert_eq!(taken(), [true; 2]);
        drop((tcp, udp));
        assert_eq!(taken(), [false; 2]);
    }
}
