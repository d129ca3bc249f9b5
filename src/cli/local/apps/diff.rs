//! What a dry run shows of one object.

use coracle_base::yaml;
use serde_json::Value;
use similar::TextDiff;

use crate::cli::local::escaped;

/// Either side is null if the object is not there.
pub fn unified(mut before: Value, mut after: Value) -> String {
    if before["kind"] == "Secret" || after["kind"] == "Secret" {
        ["data", "stringData"].into_iter().for_each(|field| mask(field, &mut before, &mut after));
    }
    let [before, after] = [before, after].map(|side| if side.is_null() { String::new() } else { yaml::to_text(&side) });
    let diff = TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(&before, &after);
    diff.unified_diff().to_string().lines().map(|line| escaped(line) + "\n").collect()
}

/// A Secret's values are not for the screen, but it shows which of them change.
fn mask(field: &str, before: &mut Value, after: &mut Value) {
    let old = before[field].clone();
    let new = after[field].clone();
    for (side, changed) in [(before, "*** (before)"), (after, "*** (after)")] {
        for (name, value) in side.get_mut(field).and_then(Value::as_object_mut).into_iter().flatten() {
            *value = if old[name] == new[name] { "***" } else { changed }.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_secret_shows_which_keys_change_and_no_value() {
        let secret = |word| json!({"kind": "Secret", "stringData": {"same": "tulip", "word": word}});
        let shown = super::unified(secret("rose"), secret("lily"));
        let changed: Vec<_> = shown.lines().filter(|line| line.starts_with(['+', '-'])).collect();
        assert!(changed.len() == 2 && changed.iter().all(|line| line.contains("word")), "{shown}");
        assert!(!["tulip", "rose", "lily"].iter().any(|value| shown.contains(value)), "{shown}");
    }
}
