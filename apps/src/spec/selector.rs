//! Label selectors, as a manifest writes them and as `-l` takes them.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use coracle_kubelet::sources::manifest::Rules;
use coracle_net::model::{Labels, Requirement, Selector};
use serde_json::Value;

use crate::json::{items, text};

/// A map of labels.
pub fn labels_of(map: &Value) -> Labels {
    let pairs = map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value).to_owned()));
    pairs.collect::<BTreeMap<_, _>>().into()
}

/// From `matchLabels` and `matchExpressions`.
pub fn selector_of(written: &Value) -> Result<Selector> {
    let mut fields = written.as_object().into_iter().flatten().map(|(field, _)| field.as_str());
    if let Some(field) = fields.find(|field| !["matchLabels", "matchExpressions"].contains(field)) {
        bail!("has the field {field:?}, and may have only matchLabels and matchExpressions");
    }
    let equal = written["matchLabels"].as_object().into_iter().flatten();
    let mut all: Vec<_> = equal.map(|(key, value)| Requirement::In(key.clone(), vec![text(value).into()])).collect();
    for expression in items(&written["matchExpressions"]) {
        let key = text(&expression["key"]).to_owned();
        let values = items(&expression["values"]).iter().map(|value| text(value).to_owned()).collect();
        all.push(match text(&expression["operator"]) {
            "In" => Requirement::In(key, values),
            "NotIn" => Requirement::NotIn(key, values),
            "Exists" => Requirement::Exists(key),
            "DoesNotExist" => Requirement::DoesNotExist(key),
            other => bail!("the operator {other:?} is not one of In, NotIn, Exists, DoesNotExist"),
        });
    }
    Ok(Selector(all))
}

/// Such as `app=web,tier in (front, back),!canary`.
pub fn parse_selector(typed: &str) -> Result<Selector> {
    let mut in_list = false;
    let is_separator = |letter| {
        in_list = letter == '(' || (in_list && letter != ')');
        letter == ',' && !in_list
    };
    let parts = typed.split(is_separator).map(str::trim).filter(|_| !typed.trim().is_empty());
    Ok(Selector(parts.map(requirement).collect::<Result<_>>()?))
}

fn requirement(part: &str) -> Result<Requirement> {
    let word = |text: &str| {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_./".contains(letter);
        ensure!(text.trim().chars().all(is_allowed), "{part:?} is not a selector such as app=web");
        Ok(text.trim().to_owned())
    };
    let key = |text: &str| {
        ensure!(!text.trim().is_empty(), "the selector {part:?} names no label");
        word(text)
    };
    if let Some((head, list)) = part.strip_suffix(')').and_then(|rest| rest.split_once('(')) {
        let values = list.split(',').map(word).collect::<Result<_>>()?;
        return match head.trim().rsplit_once(' ') {
            Some((name, "in")) => Ok(Requirement::In(key(name)?, values)),
            Some((name, "notin")) => Ok(Requirement::NotIn(key(name)?, values)),
            _ => bail!("{part:?} is not a selector such as tier in (front, back)"),
        };
    }
    Ok(match (part.split_once("!="), part.split_once("==").or(part.split_once('=')), part.strip_prefix('!')) {
        (Some((name, value)), ..) => Requirement::NotIn(key(name)?, vec![word(value)?]),
        (_, Some((name, value)), _) => Requirement::In(key(name)?, vec![word(value)?]),
        (.., Some(name)) => Requirement::DoesNotExist(key(name)?),
        _ => Requirement::Exists(key(part)?),
    })
}

/// A misspelt field of a policy is a fault, since without it a rule would allow more than was meant.
pub(super) fn check_policy(object: &Value, rules: &mut Rules) {
    let spec = &object["spec"];
    only(spec, &["podSelector", "policyTypes", "ingress", "egress"], "spec", rules);
    check_selector(&spec["podSelector"], "spec.podSelector", rules);
    for kind in items(&spec["policyTypes"]) {
        rules.one_of(Some(text(kind)), &["Ingress", "Egress"], "spec", "policyTypes");
    }
    for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
        for (index, rule) in items(&spec[direction]).iter().enumerate() {
            let at = &format!("spec.{direction}[{index}]");
            only(rule, &[peers, "ports"], at, rules);
            for (index, port) in items(&rule["ports"]).iter().enumerate() {
                only(port, &["port", "endPort", "protocol"], &format!("{at}.ports[{index}]"), rules);
            }
            for (index, peer) in items(&rule[peers]).iter().enumerate() {
                let at = &format!("{at}.{peers}[{index}]");
                only(peer, &["podSelector", "namespaceSelector", "ipBlock"], at, rules);
                only(&peer["ipBlock"], &["cidr", "except"], &format!("{at}.ipBlock"), rules);
                check_selector(&peer["podSelector"], &format!("{at}.podSelector"), rules);
                check_selector(&peer["namespaceSelector"], &format!("{at}.namespaceSelector"), rules);
            }
        }
    }
    if let (_, Some(fault)) = coracle_cluster::network::read_policy(object) {
        rules.require(false, "spec", "", &fault.to_string());
    }
}

fn check_selector(written: &Value, at: &str, rules: &mut Rules) {
    if let Err(fault) = selector_of(written) {
        rules.require(false, at, "", &fault.to_string());
    }
}

fn only(object: &Value, known: &[&str], at: &str, rules: &mut Rules) {
    for (field, _) in object.as_object().into_iter().flatten() {
        rules.require(known.contains(&field.as_str()), at, field, "is not a known field");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn typed_selectors_choose_as_kubectls_do() {
        let labels = labels_of(&serde_json::json!({"app": "web", "tier": "front"}));
        for (typed, want) in [
            ("", Some(true)),
            ("app=web", Some(true)),
            ("app==web, tier!=back", Some(true)),
            ("tier in (back, front),!canary,app", Some(true)),
            ("tier notin (front)", Some(false)),
            ("app=", Some(false)),
            ("app=web,", None),
            ("tier in (front", None),
            ("=web", None),
        ] {
            assert_eq!(parse_selector(typed).ok().map(|selector| selector.matches(&labels)), want, "{typed}");
        }
    }
}
