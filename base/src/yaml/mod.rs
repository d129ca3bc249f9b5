//! The one reader of YAML and JSON files. It takes a file as the Go program that owns its format does.
//!
//! [`parse`] and [`parse_json`] give a [`Node`], which keeps what is written: lines, spellings and repeated keys.
//! [`Node::decode`] then fills a type by the rules of a [`Dialect`].
//!
//! ```
//! use coracle_base::yaml::{Dialect, parse};
//!
//! let document = parse(b"password: 0123\nuser:\n").unwrap().remove(0);
//! let login: std::collections::BTreeMap<String, String> = document.decode(Dialect::GoYaml).unwrap().value;
//! assert_eq!((&*login["password"], &*login["user"]), ("0123", ""));
//! ```

mod decode;
mod node;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

pub use self::decode::{Decoded, Dialect, FieldError};
pub use self::node::Node;
use self::node::{FromJson, FromYaml};

/// The largest file or download that is read.
pub const SIZE_LIMIT: usize = 10 << 20;

/// The documents of a YAML or JSON file, without the empty ones. A fault names its line.
///
/// The parser's budget bounds the rest: 64 levels of nesting, 250,000 nodes and 50,000 aliases.
pub fn parse(bytes: &[u8]) -> anyhow::Result<Vec<Node>> {
    let text = text_of(bytes)?;
    if text.trim_start().starts_with(['{', '[', '/'])
        && let Err(error) = serde_json::from_str::<serde::de::IgnoredAny>(&text)
    {
        refuse_comment(&text, &error)?;
    }
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        // One anchor that many containers share is ordinary in manifests.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false, max_total_scalar_bytes: 2 * SIZE_LIMIT },
    };
    let documents: Vec<Spanned<FromYaml>> =
        serde_saphyr::from_slice_multiple_with_options(text.as_bytes(), options).map_err(explain)?;
    Ok(documents.into_iter().map(|document| Node::of_yaml(document, &text)).filter(|node| !node.is_null()).collect())
}

/// A file that can only be JSON.
pub fn parse_json(bytes: &[u8]) -> anyhow::Result<Node> {
    let text = text_of(bytes)?;
    match serde_json::from_str(&text) {
        Ok(FromJson(node)) => Ok(node),
        Err(error) => refuse_comment(&text, &error).and(Err(error.into())),
    }
}

/// [`parse`], for a caller that has no type to fill. Of a repeated key the last counts.
pub fn documents(bytes: &[u8]) -> anyhow::Result<Vec<Value>> {
    Ok(parse(bytes)?.into_iter().map(Node::into_value).collect())
}

/// One document, for people.
pub fn to_text(value: &Value) -> String {
    serde_saphyr::to_string(value).unwrap_or_else(|_| format!("{value:#}\n"))
}

/// As in Go, a byte order mark selects UTF-16, which is what PowerShell's `>` writes.
fn text_of(bytes: &[u8]) -> anyhow::Result<std::borrow::Cow<'_, str>> {
    ensure!(bytes.len() <= SIZE_LIMIT, "it is larger than the limit of {} MiB", SIZE_LIMIT >> 20);
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    let line = || text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() + 1;
    ensure!(!malformed, "line {} is not {} text; save the file as UTF-8", line(), encoding.name());
    Ok(text)
}

/// YAML would take such a comment for a part of the next key.
fn refuse_comment(text: &str, error: &serde_json::Error) -> anyhow::Result<()> {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
    if rest.starts_with("//") || rest.starts_with("/*") {
        bail!("line {} has a comment, which JSON does not allow", error.line());
    }
    Ok(())
}

/// The parser names a limit that was passed only by its own type.
fn explain(error: serde_saphyr::Error) -> anyhow::Error {
    // Beneath an alias, nothing but the text is left of the cause.
    let text = error.to_string();
    let limit = match text.strip_prefix("budget breached: ").and_then(|breach| breach.split(' ').next()) {
        Some("Depth") => "64 levels of nesting",
        Some("Nodes") => "250000 nodes, with aliases expanded",
        Some("Aliases" | "Anchors") => "50000 aliases or anchors",
        Some("ScalarBytes") => "20 MiB of text, with aliases expanded",
        Some("MergeKeys") => "10000 merge keys",
        Some("Documents") => "1024 documents",
        _ => return anyhow!(text),
    };
    anyhow!("it is past the limit of {limit} at line {}", error.location().map_or(1, |location| location.line()))
}

/// A file's bytes, cut just past the limit so that [`parse`] refuses a huge one cheaply.
pub fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}
