//! Figures that are counted as things happen. A series costs nothing until it is first used.

mod text;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use self::text::{Labels, Text, kind_of};

/// Declares series as statics, and a function that writes them all.
#[macro_export]
macro_rules! series {
    ($write:ident: $($static:ident: $kind:ident = $name:literal $labels:tt $help:literal;)*) => {
        $(#[doc = $help] pub static $static: $crate::metrics::$kind = $crate::metrics::$kind::new($name, &$labels, $help);)*

        pub fn $write(text: &mut $crate::metrics::Text) {
            $($static.write(text);)*
        }
    };
}

/// Values by their labels' values, which are joined by NUL.
pub struct Family<T> {
    name: &'static str,
    help: &'static str,
    labels: &'static [&'static str],
    values: Mutex<BTreeMap<String, T>>,
}

pub type Counter = Family<u64>;
pub type Gauge = Family<f64>;
pub type Histogram = Family<Buckets>;

/// In seconds.
const BOUNDS: [f64; 16] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0];

#[derive(Default)]
pub struct Buckets {
    within: [u64; BOUNDS.len()],
    count: u64,
    sum: f64,
}

impl<T: Default> Family<T> {
    pub const fn new(name: &'static str, labels: &'static [&'static str], help: &'static str) -> Self {
        Self { name, help, labels, values: Mutex::new(BTreeMap::new()) }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, T>> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, labels: &[&str], change: impl FnOnce(&mut T)) {
        debug_assert_eq!(labels.len(), self.labels.len(), "labels of {}", self.name);
        change(self.lock().entry(labels.join("\0")).or_default());
    }

    /// Drops the series in which `label` has `value`.
    pub fn forget(&self, label: &str, value: &str) {
        let at = self.labels.iter().position(|name| *name == label);
        self.lock().retain(|key, _| at.and_then(|at| key.split('\0').nth(at)) != Some(value));
    }

    fn each(&self, text: &mut Text, kind: &str, write: impl Fn(&mut Text, &Labels, &T)) {
        let values = self.lock();
        if !values.is_empty() {
            text.family(self.name, kind, self.help);
        }
        for (key, value) in values.iter() {
            let pairs: Vec<_> = self.labels.iter().copied().zip(key.split('\0')).collect();
            write(text, &Labels::default().with(&pairs), value);
        }
    }
}

impl Counter {
    pub fn count(&self, labels: &[&str]) {
        self.add(labels, 1);
    }

    pub fn add(&self, labels: &[&str], more: u64) {
        self.change(labels, |count| *count += more);
    }

    pub fn write(&self, text: &mut Text) {
        self.each(text, "counter", |text, labels, count| text.labelled(self.name, labels, count, None));
    }
}

impl Gauge {
    pub fn set(&self, labels: &[&str], value: f64) {
        self.change(labels, |old| *old = value);
    }

    pub fn get(&self) -> Option<f64> {
        self.lock().values().next().copied()
    }

    pub fn write(&self, text: &mut Text) {
        self.each(text, "gauge", |text, labels, value| text.labelled(self.name, labels, value, None));
    }
}

impl Histogram {
    pub fn observe(&self, labels: &[&str], took: Duration) {
        let seconds = took.as_secs_f64();
        self.change(labels, |buckets| {
            buckets.within.iter_mut().zip(BOUNDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
            buckets.count += 1;
            buckets.sum += seconds;
        });
    }

    pub fn write(&self, text: &mut Text) {
        let [bucket, sum, count] = ["bucket", "sum", "count"].map(|part| format!("{}_{part}", self.name));
        let bounds = BOUNDS.map(|bound| bound.to_string());
        self.each(text, "histogram", |text, labels, buckets| {
            for (bound, within) in
                bounds.iter().map(String::as_str).zip(buckets.within).chain([("+Inf", buckets.count)])
            {
                text.labelled(&bucket, &labels.clone().with(&[("le", bound)]), &within, None);
            }
            text.labelled(&sum, labels, &buckets.sum, None);
            text.labelled(&count, labels, &buckets.count, None);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_a_series_can_be_forgotten() {
        let histogram = Histogram::new("h", &["pod"], "Help.");
        for (pod, millis) in [("a", 7), ("a", 2000), ("b", 1)] {
            histogram.observe(&[pod], Duration::from_millis(millis));
        }
        histogram.forget("pod", "b");
        let mut text = Text::default();
        histogram.write(&mut text);
        for line in
            [r#"le="0.005"} 0"#, r#"le="0.01"} 1"#, r#"le="2.5"} 2"#, r#"le="+Inf"} 2"#, r#"h_sum{pod="a"} 2.007"#]
        {
            assert!(text.0.contains(line), "{line} in {}", text.0);
        }
        assert!(!text.0.contains(r#""b""#));
    }
}
