//! The files that `fileKeyRef` reads. No I/O.
//!
//! A value in single quotes is taken as it is, over any number of lines. That is the only form from Kubernetes 1.35 on.
//! A bare value is trimmed, and goes on after a line that ends in a backslash, as in 1.34.

use anyhow::{Context, Result, ensure};

/// The first value of `key`. An error names a line and none of its text, which may be secret.
pub fn value_of(text: &str, key: &str) -> Result<Option<String>> {
    let mut lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let assignment = line.split_once('=').filter(|(name, _)| !name.is_empty());
        let (name, rest) = assignment.with_context(|| format!("line {number} is not NAME='value'"))?;
        let mut more = lines.by_ref().map(|(line, _)| line);
        let value = match rest.trim_start().strip_prefix('\'') {
            Some(rest) => quoted(rest, &mut more),
            None => bare(rest, &mut more),
        };
        let value = value.with_context(|| format!("line {number}"))?;
        if name.trim_end() == key {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

fn quoted<'a>(mut line: &'a str, more: &mut impl Iterator<Item = &'a str>) -> Result<String> {
    let mut value = String::new();
    loop {
        if let Some((last, after)) = line.split_once('\'') {
            let after = after.trim_start();
            ensure!(after.is_empty() || after.starts_with('#'), "text follows the closing quote");
            return Ok(value + last);
        }
        value.extend([line, "\n"]);
        line = more.next().context("the quote is not closed")?;
    }
}

fn bare<'a>(mut line: &'a str, more: &mut impl Iterator<Item = &'a str>) -> Result<String> {
    let mut value = String::new();
    while let Some(part) = line.trim().strip_suffix('\\') {
        value.extend([part.trim_end(), " "]);
        let next = more.next().filter(|next| !next.trim().is_empty() && !next.trim().starts_with('#'));
        line = next.context("nothing follows the backslash")?;
    }
    Ok((value + line.trim()).trim_start().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_are_read_however_the_file_was_saved() {
        let text = "# note\nA='x=$y # z' # note\n\n  B='one\nC=two'\nC = three \\\n  four \nD=''\nE=\nA='again'";
        for text in [text.to_owned(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))] {
            let values = ["A", "B", "C", "D", "E", "F"].map(|key| value_of(&text, key).unwrap());
            let expected = [Some("x=$y # z"), Some("one\nC=two"), Some("three four"), Some(""), Some(""), None];
            assert_eq!(values.each_ref().map(Option::as_deref), expected);
        }
    }

    #[test]
    fn a_fault_names_its_line_and_not_its_text() {
        for (text, fault) in [
            ("\nsecret", "line 2 is not NAME='value'"),
            ("A='secret\n\n", "line 1: the quote is not closed"),
            ("A='sec'ret", "line 1: text follows the closing quote"),
            ("A=secret\\\n# note", "line 1: nothing follows the backslash"),
        ] {
            assert_eq!(format!("{:#}", value_of(text, "B").unwrap_err()), fault);
        }
    }

    #[test]
    fn any_quoted_value_comes_back_as_it_was_written() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut text =
                || String::from_iter((0..8).filter_map(|_| random.choice(['B', '=', '#', ' ', '\\', '\n', '"', 'é'])));
            let values = [text(), text()];
            let file = format!("A='{}'\nB='{}'", values[0], values[1]);
            assert_eq!(["A", "B"].map(|key| value_of(&file, key).unwrap().unwrap()), values);
        }
    }
}
