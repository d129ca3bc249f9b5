//! Names of sets and chains. `nft list` prints them as they are, and `nft -f` must be able to read that back.

use std::fmt::Debug;
use std::net::IpAddr;

const READABLE_BYTES: usize = 64;
const DIGEST_BYTES: usize = 12;

/// A user's text, cut to `bytes`, with nothing in it that means something to `nft`.
pub(super) fn plain(text: &str, bytes: usize) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() || "/-.".contains(letter) { letter } else { '_' };
    text.chars().map(plain).take(bytes).collect()
}

/// It begins with `text`, and differs wherever `text` or `detail` does. It must not begin a name.
pub fn name_for(text: &str, detail: &dyn Debug) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, format!("{text:?} {detail:?}").as_bytes());
    format!("{}-{}", plain(text, READABLE_BYTES), hex::encode(&digest.as_ref()[..DIGEST_BYTES]))
}

/// It must not begin a name.
pub fn address_name(address: IpAddr) -> String {
    plain(&address.to_string(), READABLE_BYTES)
}
