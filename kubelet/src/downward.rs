//! What a pod may learn of itself, in its environment and its volumes.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, bail};
use coracle_base::quantity::Amount;
use k8s_openapi::api::core::v1::{Container, Pod, ResourceFieldSelector};

use crate::resources;
use crate::spec::{NEWER_FIELDS, PodExt, UNKNOWN_FIELDS, lookup};

/// The value of a `fieldRef` into the pod's metadata or spec.
pub fn field(pod: &Pod, path: &str) -> anyhow::Result<String> {
    let labels = &pod.metadata.labels;
    let annotations = &pod.metadata.annotations;
    Ok(match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => lookup(labels, key).unwrap_or_default().to_owned(),
        Some(("metadata.annotations", key)) => lookup(annotations, key).unwrap_or_default().to_owned(),
        _ => match path {
            "metadata.labels" => listed(labels),
            "metadata.annotations" => listed(annotations),
            "metadata.name" => pod.name().to_owned(),
            "metadata.namespace" => pod.namespace().to_owned(),
            "metadata.uid" => pod.uid().to_owned(),
            "spec.nodeName" => pod.spec().node_name.clone().unwrap_or_default(),
            "spec.serviceAccountName" => pod.spec().service_account_name.clone().unwrap_or_default(),
            _ => bail!("unsupported fieldPath: {path}"),
        },
    })
}

/// One `key="value"` a line, quoted as Go does.
fn listed(map: &Option<BTreeMap<String, String>>) -> String {
    let line = |(key, value): (&String, &String)| {
        let mut line = format!("{key}=\"");
        for letter in value.chars() {
            let named = "\"\\\x07\x08\x0c\n\r\t\x0b".find(letter).map(|at| char::from(b"\"\\abfnrtv"[at]));
            let _ = match named {
                Some(name) => write!(line, "\\{name}"),
                None if letter.is_ascii_control() => write!(line, "\\x{:02x}", u32::from(letter)),
                None if letter.is_control() || (letter.is_whitespace() && letter != ' ') => {
                    write!(line, "\\u{:04x}", u32::from(letter))
                }
                None => write!(line, "{letter}"),
            };
        }
        line + "\""
    };
    let shown = map.iter().flatten().filter(|(key, _)| ![NEWER_FIELDS, UNKNOWN_FIELDS].contains(&key.as_str()));
    shown.map(line).collect::<Vec<_>>().join("\n")
}

/// The value of a `resourceFieldRef`. It is about `own` unless it names a container, and an unset limit is the
/// pod's or else all that the node has to give.
pub fn resource(
    pod: &Pod,
    own: Option<&Container>,
    selector: &ResourceFieldSelector,
    allocatable: &BTreeMap<String, Amount>,
) -> anyhow::Result<String> {
    let container = match selector.container_name.as_deref().filter(|name| !name.is_empty()) {
        Some(name) => pod.containers().find(|container| container.name == name),
        None => own,
    }
    .with_context(|| format!("container {:?} not found", selector.container_name.as_deref().unwrap_or_default()))?;
    let (name, amount) = match selector.resource.split_once('.') {
        Some(("requests", name)) => (name, resources::request(&container.resources, name)),
        Some(("limits", name)) => {
            let set = [&container.resources, &pod.spec().resources].map(|of| resources::limit(of, name));
            let rest = allocatable.get(name).copied().filter(|_| !name.starts_with("hugepages-"));
            (name, set.into_iter().find(|limit| *limit > Amount::ZERO).or(rest).unwrap_or_default())
        }
        _ => bail!("unsupported container resource: {}", selector.resource),
    };
    let divisor = selector.divisor.as_ref().map(Amount::of).filter(|divisor| *divisor > Amount::ZERO);
    let units = |amount: Amount| if name == "cpu" { amount.milli() } else { amount.whole() }.unsigned_abs();
    Ok(units(amount).div_ceil(units(divisor.unwrap_or(Amount::from_whole(1)))).to_string())
}

/// Fills in variables, within a limit on all the text that results. A value may name an earlier one twice, so a spec
/// of thirty lines could otherwise ask for gigabytes.
pub struct Expander {
    what: &'static str,
    left: usize,
}

impl Expander {
    /// With the usual stack of 8 MiB, the kernel passes no more to a program.
    const LIMIT: usize = 2 << 20;

    /// `what` is named when the limit is passed.
    pub fn new(what: &'static str) -> Self {
        Self { what, left: Self::LIMIT }
    }

    /// Counts text that needs no expanding.
    pub fn count(&mut self, text: &[u8]) -> anyhow::Result<()> {
        let past = || format!("{} would be larger than the limit of {} MiB", self.what, Self::LIMIT >> 20);
        self.left = self.left.checked_sub(text.len()).with_context(past)?;
        Ok(())
    }

    /// Fills in `$(NAME)`. An unknown name stays as it is, and `$$` is one `$`.
    pub fn expand<'a>(&mut self, text: &str, value_of: impl Fn(&str) -> Option<&'a str>) -> anyhow::Result<String> {
        Ok(String::from_utf8(self.expand_bytes(text, |name| value_of(name).map(str::as_bytes))?)?)
    }

    /// Like [`expand`](Self::expand), with values that need not be text.
    pub fn expand_bytes<'a>(
        &mut self,
        text: &str,
        value_of: impl Fn(&str) -> Option<&'a [u8]>,
    ) -> anyhow::Result<Vec<u8>> {
        let mut done = Vec::new();
        let mut push = |part: &[u8]| self.count(part).map(|()| done.extend_from_slice(part));
        let mut rest = text;
        let mut closes = true;
        while let Some((before, after)) = rest.split_once('$') {
            push(before.as_bytes())?;
            let opened = after.strip_prefix('(').filter(|_| closes).map(|inside| inside.split_once(')'));
            closes &= opened != Some(None);
            if let Some((name, tail)) = opened.flatten() {
                push(value_of(name).unwrap_or(&rest.as_bytes()[before.len()..rest.len() - tail.len()]))?;
                rest = tail;
            } else {
                push(b"$")?;
                rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
        push(rest.as_bytes())?;
        Ok(done)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

    use super::*;
    use crate::spec::pod;

    #[test]
    fn references_are_filled_in_once() {
        for (text, want) in [
            ("$(A)", "$(B)"),
            ("x$(B)y$(B)", "xbyb"),
            ("$$(B) $$$(B) $$$$(B)", "$(B) $b $$(B)"),
            ("$(NONE) $B $() $", "$(NONE) $B $() $"),
            ("$(B $$ é$é", "$(B $ é$é"),
        ] {
            let value_of =
                |name: &str| [("A", "$(B)"), ("B", "b")].iter().find(|pair| pair.0 == name).map(|pair| pair.1);
            assert_eq!(Expander::new("it").expand(text, value_of).unwrap(), want);
        }
    }

    #[test]
    fn labels_are_listed_with_quoted_values() {
        let mut pod = pod("containers: []");
        pod.metadata.labels = Some([("b".into(), "say \"é\"\n\x01".into()), ("a".into(), String::new())].into());
        assert_eq!(field(&pod, "metadata.labels").unwrap(), "a=\"\"\nb=\"say \\\"é\\\"\\n\\x01\"");
        assert_eq!(field(&pod, "metadata.labels['absent']").unwrap(), "");
    }

    #[test]
    fn resources_round_up_and_an_unset_limit_is_the_nodes() {
        let pod = pod("containers: [{name: a, resources: {requests: {cpu: 250m}, limits: {memory: 1500Ki}}}]");
        let node = [("cpu".to_owned(), Amount::from_whole(4))].into();
        for (name, divisor, want) in [
            ("requests.cpu", "0", "1"),
            ("requests.cpu", "1m", "250"),
            ("limits.cpu", "1", "4"),
            ("limits.memory", "1Mi", "2"),
            ("requests.memory", "1", "0"),
        ] {
            let divisor = Some(Quantity(divisor.into()));
            let selector = ResourceFieldSelector { resource: name.into(), divisor, container_name: Some("a".into()) };
            assert_eq!(resource(&pod, None, &selector, &node).unwrap(), want, "{name}");
        }
    }
}
