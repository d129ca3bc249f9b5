//! A pod's result, for commands that wait for one.

use super::Entry;
use crate::spec::{PodExt, RestartPolicy, StatusExt};

/// Reasons for waiting that pass by themselves.
const PASSING: [&str; 4] = ["ContainerCreating", "PodInitializing", "CrashLoopBackOff", "PostStartHookError"];

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Succeeded,
    /// It runs, and is meant to for ever.
    Serving,
    /// It has failed, or cannot start. `code` is the first exit code other than 0, if there is one.
    Failed {
        cause: String,
        code: Option<i32>,
    },
}

impl Entry {
    /// None while it is too early to say.
    pub fn outcome(&self) -> Option<Outcome> {
        let status = &*self.status;
        let said = |reason: &Option<String>, message: &Option<String>| {
            [reason, message].into_iter().flatten().map(|text| text.trim()).collect::<Vec<_>>().join(": ")
        };
        let mut states = status.containers().filter_map(|container| Some((&container.name, container.state.as_ref()?)));
        match status.phase.as_deref()? {
            "Succeeded" => Some(Outcome::Succeeded),
            "Failed" if status.reason.is_some() => {
                Some(Outcome::Failed { cause: said(&status.reason, &status.message), code: None })
            }
            "Failed" => {
                let sidecar =
                    |name: &str| self.pod.containers().any(|of| of.name == name && crate::spec::is_sidecar(of));
                let exits = states
                    .filter(|(name, _)| !sidecar(name))
                    .filter_map(|(name, state)| Some((name, state.terminated.as_ref()?)));
                let bad = exits.into_iter().find(|(_, exit)| exit.exit_code != 0);
                let cause = bad.map(|(name, exit)| {
                    format!("container {name} exited with {} ({})", exit.exit_code, said(&exit.reason, &exit.message))
                });
                Some(Outcome::Failed {
                    cause: cause.unwrap_or_else(|| "its sandbox was lost".to_owned()),
                    code: bad.map(|(_, exit)| exit.exit_code),
                })
            }
            phase => {
                let stuck = states.find_map(|(name, state)| {
                    let waiting = state
                        .waiting
                        .as_ref()
                        .filter(|of| !PASSING.contains(&of.reason.as_deref().unwrap_or_default()))?;
                    Some(format!("container {name} cannot start: {}", said(&waiting.reason, &waiting.message)))
                });
                let serving = phase == "Running" && self.pod.restart_policy() == RestartPolicy::Always;
                let failed = stuck
                    .or_else(|| self.history.blocked_by.clone())
                    .map(|cause| Outcome::Failed { cause, code: None });
                failed.or(serving.then_some(Outcome::Serving))
            }
        }
    }
}
