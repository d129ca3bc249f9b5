//! The manifests that are refused just now, for `get`, `describe`, `doctor` and a metric.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::series::MANIFESTS_REFUSED;

/// A file of many faults is to flood neither the log nor a screen.
pub const MOST_FAULTS: usize = 10;

/// By file or URL.
type Faults = BTreeMap<String, Vec<String>>;

#[derive(Clone, Default)]
pub struct Refusals(Arc<Mutex<Faults>>);

impl Refusals {
    /// With no faults, the manifest is no longer refused.
    pub fn set(&self, origin: &str, faults: &[impl ToString]) {
        let faults: Vec<_> = faults.iter().take(MOST_FAULTS).map(ToString::to_string).collect();
        self.edit(&mut |all| {
            if faults.is_empty() {
                all.remove(origin);
            } else {
                all.insert(origin.to_owned(), faults.clone());
            }
        });
    }

    pub fn clear(&self, origin: &str) {
        self.edit(&mut |all| drop(all.remove(origin)));
    }

    pub fn all(&self) -> Faults {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Gives the metric its first value.
    pub(super) fn publish(&self) {
        self.edit(&mut |_| {});
    }

    fn edit(&self, edit: &mut dyn FnMut(&mut Faults)) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        edit(&mut all);
        MANIFESTS_REFUSED.set(&[], all.len() as f64);
    }
}
