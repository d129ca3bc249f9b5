//! The sd_notify protocol.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use coracle_base::task;
use tracing::warn;

fn notify(state: &str) {
    let Ok(socket) = std::env::var("NOTIFY_SOCKET") else { return };
    let send = || {
        let address = socket
            .strip_prefix('@')
            .map_or_else(|| SocketAddr::from_pathname(&socket), SocketAddr::from_abstract_name)?;
        let sender = UnixDatagram::unbound()?;
        sender.set_nonblocking(true)?;
        sender.send_to_addr(state.as_bytes(), &address)
    };
    if let Err(cause) = send() {
        warn!("cannot tell systemd {state} on {socket}: {cause}");
    }
}

/// Tells the service manager, if there is one, that the node has started, and feeds its watchdog from then on.
pub fn notify_ready() {
    notify("READY=1");
    task::spawn(feed_watchdog());
}

/// Feeds the watchdog for as long as the async threads run.
async fn feed_watchdog() {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    let ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    let Some(limit) = number("WATCHDOG_USEC").filter(|limit| ours && *limit > 0) else { return };
    loop {
        notify("WATCHDOG=1");
        tokio::time::sleep(Duration::from_micros(limit / 3)).await;
    }
}
