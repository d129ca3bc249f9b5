//! Exec, attach and port-forward, over SPDY/3.1 and WebSocket.
//!
//! CRI answers each of them with a URL on [`Server`]. `handshake` picks the transport, `spdy` and `websocket` turn a
//! connection into channels, and `command` and `forward` join those to a process or a port.

mod channel;
mod command;
mod forward;
mod handshake;
mod server;
mod spdy;
#[cfg(test)]
mod tests;
mod websocket;

pub use server::Server;
