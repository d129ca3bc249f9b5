//! A bearer token that opens the metrics and nothing else, for a box that has no API server to ask.

use std::path::Path;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use ring::digest::{SHA256, digest};

/// A shorter one could be guessed.
const SHORTEST: usize = 16;

/// Whether the request bears the token that `file` holds now.
pub async fn is_shown(file: &Path, headers: &HeaderMap) -> bool {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, shown)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else { return false };
    let text = tokio::fs::read_to_string(file).await.unwrap_or_default();
    let token = text.trim_start_matches('\u{feff}').trim();
    if token.len() < SHORTEST {
        tracing::debug!("{} holds no token of {SHORTEST} characters or more", file.display());
        return false;
    }
    // The time that a comparison of digests takes tells nothing of the token.
    digest(&SHA256, token.as_bytes()).as_ref() == digest(&SHA256, shown.trim().as_bytes()).as_ref()
}
