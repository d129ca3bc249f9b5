//! Content digests, and the image IDs that are made of them.

use std::fmt;
use std::io::{self, Read, Write};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// `sha256:` or `sha512:` and lower-case hex, so it is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn parse(text: &str) -> Option<Self> {
        let (algorithm, hex) = text.split_once(':')?;
        let known = matches!((algorithm, hex.len()), ("sha256", 64) | ("sha512", 128));
        (known && is_hex(hex)).then(|| Self(text.to_owned()))
    }

    pub fn of(data: &[u8]) -> Self {
        let mut hashing = Hashing::new(());
        hashing.update(data);
        hashing.digest()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn algorithm(&self) -> &str {
        &self.0[..6]
    }

    pub fn hex(&self) -> &str {
        &self.0[7..]
    }

    pub fn verify(&self, data: &[u8]) -> Result<()> {
        let mut hashing = Hashing::like(self, ());
        hashing.update(data);
        self.expect(&hashing.digest())
    }

    pub fn expect(&self, got: &Self) -> Result<()> {
        if self == got {
            return Ok(());
        }
        Err(Error::Mismatch(format!("the content has the digest {got}, and {self} was expected")))
    }
}

/// An image's ID, which is the digest of its configuration.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ImageId(Digest);

impl ImageId {
    pub fn of(configuration: &[u8]) -> Self {
        Self(Digest::of(configuration))
    }

    pub fn parse(text: &str) -> Option<Self> {
        Digest::parse(text).map(Self)
    }

    pub fn digest(&self) -> &Digest {
        &self.0
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("{text:.140?} is not a SHA-256 or SHA-512 digest"))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hashes and counts what is read or written through it.
pub struct Hashing<T> {
    pub inner: T,
    pub bytes: u64,
    context: Context,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self::with(&SHA256, inner)
    }

    /// Uses the algorithm of `digest`.
    pub fn like(digest: &Digest, inner: T) -> Self {
        Self::with(if digest.algorithm() == "sha512" { &SHA512 } else { &SHA256 }, inner)
    }

    fn with(algorithm: &'static Algorithm, inner: T) -> Self {
        Self { inner, bytes: 0, context: Context::new(algorithm) }
    }

    pub fn update(&mut self, data: &[u8]) {
        self.context.update(data);
        self.bytes += data.len() as u64;
    }

    pub fn digest(&self) -> Digest {
        let sum = self.context.clone().finish();
        Digest(format!("sha{}:{}", sum.as_ref().len() * 8, hex::encode(sum)))
    }
}

impl<T: Read> Read for Hashing<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.update(&buffer[..count]);
        Ok(count)
    }
}

impl<T: Write> Write for Hashing<T> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(data)?;
        self.update(&data[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
