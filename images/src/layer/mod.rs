//! One layer: a tar stream on one side, an overlayfs folder on the other.

mod compression;
pub mod entries;
pub mod inherit;
pub mod pack;
mod sparse;
#[cfg(test)]
pub mod tests;
mod tree;
mod unpack;

use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::digest::{Digest, Hashing};
use crate::error::{Error, Result};
use crate::manifest::Descriptor;
pub use compression::{decompress, is_compressed};

/// Marks a folder as hiding the same folder of the layers below.
const OPAQUE_XATTR: &str = "trusted.overlay.opaque";
const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_ENTRY: &[u8] = b".wh..wh..opq";
const PAX_XATTR_PREFIX: &str = "SCHILY.xattr.";

/// What unpacking found out about a layer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub bytes: u64,
    pub inodes: u64,
    /// Folders that hold entries but have none of their own, so their owner and mode come from the layers below.
    pub implied: Vec<String>,
    /// The layer has an opaque marker at its top. As in overlayfs, that hides nothing.
    #[serde(rename = "hides_lower")]
    pub has_top_opaque_marker: bool,
}

/// Unpacks `packed` into the empty `folder`, and verifies it against both of its digests.
pub fn unpack(packed: impl Read + Send, blob: &Descriptor, diff_id: &Digest, folder: &Path) -> Result<Summary> {
    let fault = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof => {
            Error::Invalid(error.to_string())
        }
        _ => Error::File { path: folder.to_owned(), cause: error },
    };
    let mut packed = Hashing::like(&blob.digest, packed);
    let (summary, unpacked) = compression::read_ahead(&mut packed, |tar| {
        let mut tar = Hashing::like(diff_id, tar);
        Ok((unpack::unpack(&mut tar, folder)?, tar.digest()))
    })
    .map_err(fault)?;
    // `docker save` knows only the digest of the uncompressed stream, whatever form the member has.
    if blob.digest != *diff_id {
        blob.digest.expect(&packed.digest())?;
    }
    diff_id.expect(&unpacked)?;
    Ok(summary)
}

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}
