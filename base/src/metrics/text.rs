//! Prometheus' text format.

use std::fmt::{Display, Write};

#[derive(Default)]
pub struct Text(pub String);

/// Labels as text, for those that many samples share.
#[derive(Clone, Default)]
pub struct Labels(String);

impl Labels {
    pub fn with(mut self, labels: &[(&str, &str)]) -> Self {
        for (label, value) in labels {
            self.0.extend([if self.0.is_empty() { "" } else { "," }, label, "=\""]);
            if value.contains(['\\', '"', '\n']) {
                self.0.push_str(&value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
            } else {
                self.0.push_str(value);
            }
            self.0.push('"');
        }
        self
    }
}

impl Text {
    pub fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _ = write!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}\n");
    }

    pub fn sample(&mut self, name: &str, labels: &[(&str, &str)], value: impl Display, millis: Option<i64>) {
        self.labelled(name, &Labels::default().with(labels), &value, millis);
    }

    /// `millis` is the time of the reading.
    pub fn labelled(&mut self, name: &str, Labels(labels): &Labels, value: &dyn Display, millis: Option<i64>) {
        self.0.push_str(name);
        if !labels.is_empty() {
            self.0.extend(["{", labels, "}"]);
        }
        let _ = match millis {
            Some(millis) => writeln!(self.0, " {value} {millis}"),
            None => writeln!(self.0, " {value}"),
        };
    }

    /// A family of one sample. A name that ends in `_total` is a counter.
    pub fn single(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: impl Display) {
        self.family(name, kind_of(name), help);
        self.sample(name, labels, value, None);
    }
}

pub fn kind_of(name: &str) -> &'static str {
    if name.ends_with("_total") { "counter" } else { "gauge" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_sample() {
        let mut text = Text::default();
        text.sample("a", &[("b", "\"} 1\n\\"), ("c", "")], 2.5, Some(7));
        text.sample("d", &[], 1, None);
        assert_eq!(text.0, "a{b=\"\\\"} 1\\n\\\\\",c=\"\"} 2.5 7\nd 1\n");
    }
}
