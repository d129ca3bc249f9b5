//! gRPC on Unix sockets.
//!
//! [`service!`](crate::service) declares a service as a trait. [`Client`] implements every such trait, and
//! [`serve`] answers with any implementation. Messages cross tonic as plain bytes, so that its machinery is
//! compiled once and not for each method.

mod authority;
mod client;
mod codec;
mod server;
mod service;

pub use client::Client;
pub use server::{Routes, serve};

/// The answers of a streaming call.
pub type Stream<T> = futures::stream::BoxStream<'static, Result<T, tonic::Status>>;

/// What the expansion of [`service!`](crate::service) needs.
#[doc(hidden)]
pub mod private {
    pub use async_trait::async_trait;
    pub use bytes::Bytes;

    pub use super::codec::{decode, encode_one, encode_stream};
}

/// The largest message in either direction. Listing a full node's containers passes tonic's 4 MiB.
const MESSAGE_LIMIT: usize = 16 << 20;
