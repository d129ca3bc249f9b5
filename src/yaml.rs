//! YAML and JSON, read as Kubernetes reads them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;

/// The largest file or download that is read.
pub const SIZE_LIMIT: usize = 10 << 20;

/// The documents of a file, without the empty ones. A fault names its line.
///
/// The parser's budget bounds the rest: 64 levels of nesting, 250,000 nodes and 50,000 aliases.
pub fn documents(bytes: &[u8]) -> anyhow::Result<Vec<Value>> {
    ensure!(bytes.len() <= SIZE_LIMIT, "it is larger than the limit of {} MiB", SIZE_LIMIT >> 20);
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        // One anchor that many containers share is ordinary in manifests.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let documents: Vec<Value> =
        serde_saphyr::from_slice_multiple_with_options(bytes, options).map_err(|error| anyhow!("{error}"))?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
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
        for text in [bomb, "[".repeat(100) + &"]".repeat(100), "#".repeat(SIZE_LIMIT + 1)] {
            assert!(documents(text.as_bytes()).is_err());
        }
    }
}
