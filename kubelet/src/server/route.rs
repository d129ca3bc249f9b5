//! What a path means, which ports have it, and what right it takes.

use http::{Method, StatusCode};

use super::reply::Refusal;
use crate::config::Config;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    Secure,
    ReadOnly,
    Health,
    /// The Unix socket, for root.
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target<'a> {
    pub namespace: &'a str,
    pub pod: &'a str,
    pub uid: Option<&'a str>,
    /// Empty for a port-forward.
    pub container: &'a str,
}

#[derive(Debug, PartialEq)]
pub enum Route<'a> {
    Health,
    Pods,
    RunningPods,
    Configuration,
    Flags,
    Status,
    Figures,
    /// What follows `/logs`.
    SystemLogs(&'a str),
    ContainerLogs(Target<'a>),
    Run(Target<'a>),
    Exec(Target<'a>),
    Attach(Target<'a>),
    PortForward(Target<'a>),
    Checkpoint(Target<'a>),
    Verbosity,
    /// What `coracle describe` shows beyond the pod's object.
    History(Target<'a>),
    Events,
    /// Adds an ephemeral container.
    Debug(Target<'a>),
    /// A command for a lone box's applications.
    Applications,
    Refusals,
    KeptImages,
}

impl<'a> Route<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let parts: Vec<&str> = path.strip_prefix('/')?.split_terminator('/').collect();
        if parts.iter().any(|part| matches!(*part, "" | "." | "..")) {
            return None;
        }
        let container = |parts: &[&'a str]| match *parts {
            [namespace, pod, container] => Some(Target { namespace, pod, uid: None, container }),
            [namespace, pod, uid, container] => Some(Target { namespace, pod, uid: Some(uid), container }),
            _ => None,
        };
        Some(match parts[..] {
            ["healthz"] | ["healthz", "ping" | "log" | "syncloop"] => Self::Health,
            ["pods"] => Self::Pods,
            ["runningpods"] => Self::RunningPods,
            ["configz"] => Self::Configuration,
            ["flagz"] => Self::Flags,
            ["statusz"] => Self::Status,
            ["stats" | "metrics", ..] => Self::Figures,
            ["logs", ..] => Self::SystemLogs(&path["/logs".len()..]),
            ["containerLogs", _, _, _] => Self::ContainerLogs(container(&parts[1..])?),
            ["checkpoint", _, _, _] => Self::Checkpoint(container(&parts[1..])?),
            ["run", ..] => Self::Run(container(&parts[1..])?),
            ["exec", ..] => Self::Exec(container(&parts[1..])?),
            ["attach", ..] => Self::Attach(container(&parts[1..])?),
            ["portForward", namespace, pod] | ["portForward", namespace, pod, _] => {
                Self::PortForward(Target { namespace, pod, uid: parts.get(3).copied(), container: "" })
            }
            ["history", namespace, pod] => Self::History(Target { namespace, pod, uid: None, container: "" }),
            ["apps"] => Self::Applications,
            ["refusals"] => Self::Refusals,
            ["keptImages"] => Self::KeptImages,
            ["events"] => Self::Events,
            ["ephemeralContainers", namespace, pod] => Self::Debug(Target { namespace, pod, uid: None, container: "" }),
            ["debug", "flags", "v"] => Self::Verbosity,
            _ => return None,
        })
    }

    pub fn is_on(&self, port: Port) -> bool {
        match port {
            Port::Local => true,
            Port::Secure => !matches!(
                self,
                Self::History(_)
                    | Self::Events
                    | Self::Debug(_)
                    | Self::Applications
                    | Self::Refusals
                    | Self::KeptImages
            ),
            Port::ReadOnly => matches!(self, Self::Health | Self::Pods | Self::Figures),
            Port::Health => *self == Self::Health,
        }
    }

    pub fn methods(&self) -> &'static [Method] {
        match self {
            Self::Run(_) | Self::Checkpoint(_) | Self::Debug(_) | Self::Applications => &[Method::POST],
            Self::Verbosity => &[Method::PUT],
            Self::Exec(_) | Self::Attach(_) | Self::PortForward(_) => &[Method::GET, Method::POST],
            Self::Figures => &[Method::GET, Method::HEAD, Method::POST],
            _ => &[Method::GET, Method::HEAD],
        }
    }

    pub fn check_enabled(&self, config: &Config) -> Result<(), Refusal> {
        let why = match self {
            Self::Health | Self::Pods | Self::Figures => return Ok(()),
            _ if !config.enable_debugging_handlers => "Debug endpoints are disabled.",
            Self::Checkpoint(_) if !config.gate("ContainerCheckpoint") => return Err(Refusal::no_such_page()),
            Self::SystemLogs(_) if !config.enable_system_log_handler => "logs endpoint is disabled.",
            Self::Verbosity if !config.enable_debug_flags_handler => "flags endpoint is disabled.",
            _ => return Ok(()),
        };
        Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, why))
    }
}

/// A right on any one of these subresources of the node opens `path`.
pub fn subresources(path: &str, config: &Config) -> &'static [&'static str] {
    let fine = config.gate("KubeletFineGrainedAuthz");
    match path.split('/').nth(1).unwrap_or_default() {
        "stats" => &["stats"],
        "metrics" => &["metrics"],
        "logs" => &["log"],
        "checkpoint" => &["checkpoint"],
        "pods" | "runningpods" if fine => &["pods", "proxy"],
        "healthz" if fine => &["healthz", "proxy"],
        "statusz" => &["statusz"],
        "flagz" => &["configz"],
        "configz" if fine => &["configz", "proxy"],
        _ => &["proxy"],
    }
}

/// Undoes percent-encoding, once, before either the route or the right is worked out.
pub fn decode(path: &str) -> String {
    percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_path_trades_one_right_for_another() {
        for raw in [
            "/stats/../run/a/b/c",
            "/metrics/%2e%2e/exec/a/b/c",
            "/logs/..%2f..%2fetc/shadow",
            "//run/a/b/c",
            "run/a/b/c",
        ] {
            assert_eq!(Route::of(&decode(raw)), None, "{raw}");
        }
        let path = decode("/%72un/a/b/c");
        assert!(matches!(Route::of(&path), Some(Route::Run(_))));
        assert_eq!(subresources(&path, &Config::default()), ["proxy"]);
    }

    #[test]
    fn ports_without_authentication_reach_no_container() {
        for path in [
            "/run/a/b/c",
            "/exec/a/b/c",
            "/attach/a/b/u/c",
            "/portForward/a/b",
            "/checkpoint/a/b/c",
            "/containerLogs/a/b/c",
            "/logs/",
            "/configz",
        ] {
            let route = Route::of(path).unwrap();
            assert!(route.is_on(Port::Secure) && !route.is_on(Port::ReadOnly) && !route.is_on(Port::Health), "{path}");
        }
    }
}
