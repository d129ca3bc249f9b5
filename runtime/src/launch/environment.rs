//! A container's environment, whose values are any bytes but NUL.

use std::collections::HashMap;
use std::io;

use coracle_proto::cri::ContainerConfig;
use serde::{Deserialize, Serialize};

use crate::error::invalid_request;

const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// `NAME=value`. JSON holds it as a string, or as a list of bytes if it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Variable {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<&str> for Variable {
    fn from(entry: &str) -> Self {
        Self::Text(entry.into())
    }
}

impl Variable {
    pub fn new(name: &str, value: &[u8]) -> Self {
        String::from_utf8([name.as_bytes(), b"=", value].concat())
            .map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }

    fn name(&self) -> Option<&[u8]> {
        let entry = self.as_bytes();
        entry.get(..entry.iter().position(|byte| *byte == b'=')?)
    }

    /// Its value, if it has this name.
    pub fn value_of(&self, name: &str) -> Option<&[u8]> {
        self.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
    }
}

/// Of the variables with one name, the last takes the place of the first.
pub fn merge(variables: impl IntoIterator<Item = Variable>) -> Vec<Variable> {
    let mut merged = Vec::new();
    let mut places = HashMap::new();
    for variable in variables {
        let Some(name) = variable.name() else { continue };
        let place = *places.entry(name.to_owned()).or_insert(merged.len());
        match merged.get_mut(place) {
            Some(earlier) => *earlier = variable,
            None => merged.push(variable),
        }
    }
    merged
}

/// `text_only` is for an external runtime, which gets the variables as JSON strings.
pub fn build(
    config: &ContainerConfig,
    of_image: &[String],
    hostname: &str,
    text_only: bool,
) -> io::Result<Vec<Variable>> {
    let own = [DEFAULT_PATH.into(), Variable::new("HOSTNAME", hostname.as_bytes())];
    let own = own.into_iter().chain(config.tty.then(|| "TERM=xterm".into()));
    let given = config.envs.iter().map(|variable| Variable::new(&variable.key, &variable.value));
    let mut env = merge(own.chain(of_image.iter().map(|entry| entry.as_str().into())).chain(given));
    env.retain(|variable| variable.value_of("HOME") != Some(b""));
    for variable in &env {
        let fault = match variable {
            _ if variable.as_bytes().contains(&0) => "holds a NUL byte",
            Variable::Bytes(_) if text_only => "is not UTF-8, which only the built-in runtime can pass on",
            _ => continue,
        };
        return Err(invalid_request(format!(
            "the variable {:?} {fault}",
            String::from_utf8_lossy(variable.name().unwrap_or_default())
        )));
    }
    Ok(env)
}

#[cfg(test)]
mod tests {
    use coracle_proto::cri::KeyValue;

    use super::*;

    #[test]
    fn a_later_variable_replaces_only_its_namesake() {
        assert_eq!(merge(["A=1", "AB=1", "B", "A=2=3"].map(Variable::from)), ["A=2=3", "AB=1"].map(Variable::from));
    }

    #[test]
    fn text_is_stored_as_a_string_and_any_other_value_byte_for_byte() {
        let variables = [Variable::new("A", "é".as_bytes()), Variable::new("B", b"\xff")];
        let stored = serde_json::to_string(&variables).unwrap();
        assert_eq!(stored, r#"["A=é",[66,61,255]]"#);
        assert_eq!(serde_json::from_str::<[Variable; 2]>(&stored).unwrap(), variables);
    }

    #[test]
    fn a_value_that_cannot_be_passed_on_is_refused_by_its_name() {
        for (value, text_only, passes) in [(&b"\xff"[..], false, true), (b"\xff", true, false), (b"a\0", false, false)]
        {
            let envs = vec![KeyValue { key: "KEY".into(), value: value.into() }];
            let built = build(&ContainerConfig { envs, ..Default::default() }, &[], "pod", text_only);
            assert_eq!(built.is_ok(), passes);
            assert!(built.err().is_none_or(|error| error.to_string().contains("KEY")));
        }
    }
}
