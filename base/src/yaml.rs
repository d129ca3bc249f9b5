//! YAML and JSON, read as Kubernetes reads them.

use std::collections::HashMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::Spanned;

/// The largest file or download that is read.
pub const SIZE_LIMIT: usize = 10 << 20;

/// The documents of a file, without the empty ones. A fault names its line.
///
/// The parser's budget bounds the rest: 64 levels of nesting, 250,000 nodes and 50,000 aliases.
pub fn documents(bytes: &[u8]) -> anyhow::Result<Vec<Value>> {
    Ok(parse::<Value>(bytes)?.into_iter().filter(|document| !document.is_null()).collect())
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<Vec<T>> {
    ensure!(bytes.len() <= SIZE_LIMIT, "it is larger than the limit of {} MiB", SIZE_LIMIT >> 20);
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        // One anchor that many containers share is ordinary in manifests.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    serde_saphyr::from_slice_multiple_with_options(bytes, options).map_err(explain)
}

/// The parser names a limit that was passed only by its own type.
fn explain(error: serde_saphyr::Error) -> anyhow::Error {
    // Beneath an alias, nothing but the text is left of the cause.
    let text = error.to_string();
    let limit = match text.strip_prefix("budget breached: ").and_then(|breach| breach.split(' ').next()) {
        Some("Depth") => "64 levels of nesting",
        Some("Nodes") => "250000 nodes, with aliases expanded",
        Some("Aliases" | "Anchors") => "50000 aliases or anchors",
        Some("MergeKeys") => "10000 merge keys",
        Some("Documents") => "1024 documents",
        _ => return anyhow!(text),
    };
    anyhow!("it is past the limit of {limit} at line {}", error.location().map_or(1, |location| location.line()))
}

/// Where the fields of a file's documents are.
pub struct Lines(Vec<Spanned<Outline>>);

impl Lines {
    pub fn of(bytes: &[u8]) -> Self {
        Self(parse(bytes).unwrap_or_default())
    }

    /// The line of a field such as `spec.containers[0].name`, or of as much of it as is there.
    pub fn find(&self, document: usize, field: &str) -> Option<u64> {
        let mut node = self.0.get(document)?;
        for part in field.split(['.', '[', ']']).filter(|part| !part.is_empty()) {
            let Some(child) = node.value.0.get(part) else { break };
            node = child;
        }
        Some(node.referenced.line())
    }
}

/// A node's children, by key or by index.
#[derive(Default)]
struct Outline(HashMap<String, Spanned<Outline>>);

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! leaves {
    ($($visit:ident($($kind:ty)?))*) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    leaves!(visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str) visit_unit() visit_none());

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.0.insert(self.0.len().to_string(), item);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0.insert(key, value);
        }
        Ok(self)
    }
}

/// A file's bytes, cut just past the limit so that [`documents`] refuses a huge one cheaply.
pub fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let want = vec![json!({"mode": 420, "flag": true, "text": "a\nb\n"})];
        for text in [
            "mode: 0644\nflag: yes\ntext: |\n  a\n  b\n",
            "mode: 0644\r\nflag: on\r\ntext: |\r\n  a\r\n  b\r\n",
            "\u{feff}# note\n---\nmode: 420 # note\nflag: true\ntext: \"a\\nb\\n\"\n---\n# nothing\n",
            "{\n\t\"mode\": 420,\n\t\"flag\": true,\n\t\"text\": \"a\\nb\\n\"\n}",
            "<<: &base {mode: 0644, flag: true}\ntext: \"a\\nb\\n\"",
        ] {
            assert_eq!(documents(text.as_bytes()).unwrap(), want, "{text:?}");
        }
    }

    #[test]
    fn a_fault_names_its_line() {
        assert!(documents(b"a: 1\nb: 2\na: 3\n").unwrap_err().to_string().contains("line 3"));
    }

    #[test]
    fn input_past_a_limit_is_refused() {
        let mut bomb = "a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned();
        for level in 1..12 {
            bomb += &format!("a{level}: &a{level} [{}]\n", vec![format!("*a{}", level - 1); 8].join(", "));
        }
        for (text, limit) in [
            (bomb, "limit of 250000 nodes"),
            ("[".repeat(65) + &"]".repeat(65), "limit of 64 levels"),
            ("#".repeat(SIZE_LIMIT + 1), "limit of 10 MiB"),
            ("- &a 1\n".to_owned() + &"- *a\n".repeat(50_001), "limit of 50000 aliases"),
            ("- <<: {}\n".repeat(10_001), "limit of 10000 merge keys"),
            ("---\n1\n".repeat(1025), "limit of 1024 documents"),
        ] {
            let fault = documents(text.as_bytes()).unwrap_err().to_string();
            assert!(fault.contains(limit), "{limit}: {fault}");
        }
    }
}
