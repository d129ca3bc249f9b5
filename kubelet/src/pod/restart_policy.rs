//! Whether an exit calls for a restart: by the container's rules, then by its own policy, then by the pod's.

use k8s_openapi::api::core::v1::{Container, ContainerRestartRule, Pod};

use crate::spec::{PodExt, RESTART_ALL, RestartPolicy};

fn policy(pod: &Pod, container: &Container) -> RestartPolicy {
    container.restart_policy.as_deref().map_or(pod.restart_policy(), RestartPolicy::named)
}

fn matches(rule: &ContainerRestartRule, code: i32) -> bool {
    rule.exit_codes.as_ref().is_some_and(|codes| {
        let is_listed = codes.values.iter().flatten().any(|listed| *listed == code);
        codes.operator == if is_listed { "In" } else { "NotIn" }
    })
}

fn action(container: &Container, code: i32) -> Option<&str> {
    container.restart_policy_rules.iter().flatten().find(|rule| matches(rule, code)).map(|rule| rule.action.as_str())
}

/// Whether this exit starts the whole pod over, in the same sandbox.
pub fn restarts_all(container: &Container, code: i32) -> bool {
    action(container, code) == Some(RESTART_ALL)
}

/// A container that the node has cut short has failed, whatever its code.
pub fn restarts(pod: &Pod, container: &Container, code: i32, was_cut_short: bool) -> bool {
    action(container, code).is_some()
        || match policy(pod, container) {
            RestartPolicy::Always => true,
            RestartPolicy::OnFailure => code != 0 || was_cut_short,
            RestartPolicy::Never => false,
        }
}

/// Whether a pod that has lost its sandbox gets another, in which its init containers run again.
pub fn outlives_its_sandbox(pod: &Pod) -> bool {
    let may_restart =
        |main: &Container| policy(pod, main) != RestartPolicy::Never || main.restart_policy_rules.is_some();
    let mut rules = pod.containers().flat_map(|container| container.restart_policy_rules.iter().flatten());
    pod.restart_policy() != RestartPolicy::Never
        || pod.spec().containers.iter().any(may_restart)
        || rules.any(|rule| rule.action == RESTART_ALL)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::pod;

    #[test]
    fn a_rule_comes_before_the_containers_policy_and_that_before_the_pods() {
        let rule = |operator| {
            format!(
                "restartPolicy: Never, restartPolicyRules: [{{action: Restart, exitCodes: {{operator: {operator}, values: [42]}}}}]"
            )
        };
        for (of_pod, of_container, expected) in [
            ("Always", String::new(), [true, true, true]),
            ("Always", "restartPolicy: Never".into(), [false, false, false]),
            ("Never", "restartPolicy: OnFailure".into(), [false, true, true]),
            ("Always", rule("In"), [false, false, true]),
            ("Never", rule("NotIn"), [true, true, false]),
        ] {
            let pod = pod(&format!("restartPolicy: {of_pod}, containers: [{{name: a, {of_container}}}]"));
            let outcomes = [0, 1, 42].map(|code| restarts(&pod, &pod.spec().containers[0], code, false));
            assert_eq!(outcomes, expected, "{of_pod}, {of_container}");
        }
    }
}
