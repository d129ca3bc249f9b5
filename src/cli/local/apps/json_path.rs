//! `-o jsonpath=…`, with fields, indexes, `[*]`, filters by `==` and `!=`, `range` and quoted text.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::cli::local::client::items;

const DEEPEST_RANGE: usize = 8;

enum Part<'a> {
    Text(String),
    Path(&'a str),
    Range(&'a str, Vec<Part<'a>>),
}

pub fn fill(mut template: &str, object: &Value) -> Result<String> {
    let mut filled = String::new();
    write(&parse(&mut template, 0)?, object, &mut filled)?;
    Ok(filled)
}

/// Takes from `rest` up to the end of the range that is `depth` deep.
fn parse<'a>(rest: &mut &'a str, depth: usize) -> Result<Vec<Part<'a>>> {
    ensure!(depth <= DEEPEST_RANGE, "the jsonpath has more than {DEEPEST_RANGE} ranges inside one another");
    let mut parts = Vec::new();
    while let Some((text, opened)) = rest.split_once('{') {
        let (expression, after) = opened.split_once('}').context("the jsonpath lacks a closing brace")?;
        let expression = expression.trim();
        *rest = after;
        parts.push(Part::Text(text.to_owned()));
        parts.push(match expression.strip_prefix("range ") {
            Some(path) => Part::Range(path.trim(), parse(rest, depth + 1)?),
            None if expression == "end" && depth > 0 => return Ok(parts),
            None => quoted(expression).map_or(Part::Path(expression), Part::Text),
        });
    }
    ensure!(depth == 0, "the jsonpath has a range with no {{end}}");
    parts.push(Part::Text((*rest).to_owned()));
    Ok(parts)
}

fn quoted(text: &str) -> Option<String> {
    let single = text.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    serde_json::from_str(&single.map_or_else(|| text.to_owned(), |inner| format!("\"{inner}\""))).ok()
}

fn shown(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn write(parts: &[Part], object: &Value, filled: &mut String) -> Result<()> {
    for part in parts {
        match part {
            Part::Text(text) => *filled += text,
            Part::Path(path) => *filled += &follow(path, object)?.into_iter().map(shown).collect::<Vec<_>>().join(" "),
            Part::Range(path, inner) => {
                follow(path, object)?.into_iter().try_for_each(|it| write(inner, it, filled))?
            }
        }
    }
    Ok(())
}

fn follow<'a>(path: &str, object: &'a Value) -> Result<Vec<&'a Value>> {
    let unknown = || format!("the jsonpath {path:?} may have only fields, [0], [*] and [?(@.a==\"b\")]; use -o json");
    let escaped = path.replace("\\.", "\0");
    let mut rest = escaped.trim_start_matches(['$', '@']);
    let mut found = vec![object];
    while !rest.is_empty() {
        let step;
        (step, rest) = match rest.strip_prefix('.').filter(|field| !field.starts_with('.')) {
            Some(field) => field.split_at(field.find(['.', '[']).unwrap_or(field.len())),
            None if rest.starts_with('[') => rest.split_at(rest.find(']').with_context(unknown)? + 1),
            None => bail!(unknown()),
        };
        let mut next = Vec::new();
        for value in found {
            next.extend(children(&step.replace('\0', "."), value).with_context(unknown)?);
        }
        found = next;
    }
    Ok(found)
}

/// None for a step that is not understood.
fn children<'a>(step: &str, value: &'a Value) -> Option<Vec<&'a Value>> {
    let inner = step.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    if let Some(filter) = inner.and_then(|inner| inner.strip_prefix("?(")?.strip_suffix(')')) {
        let (path, wanted) = filter.split_once("==").or(filter.split_once("!="))?;
        let wanted = quoted(wanted.trim()).unwrap_or(wanted.trim().to_owned());
        let fits = |it: &&Value| shown(it).eq(&wanted) == filter.contains("==");
        let is_chosen = |item: &&Value| follow(path.trim(), item).is_ok_and(|found| found.iter().any(fits));
        return Some(items(value).iter().filter(is_chosen).collect());
    }
    Some(match (inner.unwrap_or(step), inner) {
        ("", None) => vec![value],
        ("*", _) => items(value).iter().chain(value.as_object().into_iter().flat_map(|map| map.values())).collect(),
        (field, None) => Vec::from_iter(value.get(field)),
        (inner, Some(_)) => Vec::from_iter(match inner.parse::<isize>() {
            Ok(index) if index < 0 => items(value).len().checked_add_signed(index).and_then(|at| value.get(at)),
            Ok(index) => value.get(index.unsigned_abs()),
            Err(_) => value.get(quoted(inner)?),
        }),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn templates_are_filled_as_kubectl_fills_them() {
        let object = serde_json::json!({"items": [{"a.b": 1, "name": "x"}, {"name": "y", "port": 80}]});
        for (template, want) in [
            (r#"{.items[*].name}: {.items[0].a\.b}{.none}{"\n"}"#, Some("x y: 1\n")),
            (r#"{range .items[*]}{.name}={.port}{'\t'}{end}."#, Some("x=\ty=80\t.")),
            (r#"{.items[?(@.name=="y")].port} {.items[?(@.port!=81)].name} {.items[-1].name}"#, Some("80 y y")),
            ("{.items[0]['a.b']}", Some("1")),
            ("{range .items[*]}", None),
            ("{..name}", None),
            ("{.items[0:1]}", None),
            ("{end}", None),
        ] {
            assert_eq!(super::fill(template, &object).ok().as_deref(), want, "{template}");
        }
    }
}
