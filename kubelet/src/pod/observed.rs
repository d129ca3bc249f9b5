//! All that a pod's worker knows: what the runtime showed, and what its own steps have done.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use coracle_base::id::{ContainerId, SandboxId};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::LinuxContainerUser;

use super::failure::Reason;
use crate::resources::Limits;

#[derive(Default)]
pub struct Observed {
    /// Newest first.
    pub sandboxes: Vec<Sandbox>,
    /// Newest first, for each container.
    pub runs: Vec<Run>,
    /// The pod's addresses. They outlast its sandbox.
    pub ips: Vec<String>,
    /// When the pod came to the node, as its ready sandbox tells.
    pub began: Option<Instant>,
    /// Its folder and cgroup are in place.
    pub prepared: bool,
    /// Its volumes are in place.
    pub mounted: bool,
    /// Its cgroup, volumes and devices have been given back.
    pub released: bool,
    /// The pod is ending, and must have stopped by then.
    pub end: Option<Instant>,
    /// It ends to save the node from running out of memory, so its containers are killed outright.
    pub kill_at_once: bool,
    /// Its source no longer lists it.
    pub removed: bool,
    /// Its cgroups differ from what it was granted.
    pub resize_due: bool,
    /// The pod's own cgroup is among those.
    pub pod_resize_due: bool,
    /// How often a rule has started all of its containers over.
    pub round: u32,
    pub busy: HashSet<StepKey>,
    pub failed_steps: HashMap<StepKey, FailedStep>,
    /// By container name.
    pub backoffs: HashMap<String, Backoff>,
}

/// Steps with the same key never overlap; those with different keys do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum StepKey {
    /// Preparing, making a sandbox, releasing and clearing.
    Pod,
    Volumes,
    Resize,
    /// By container name.
    Start(String),
    Stop(ContainerId),
    Remove(ContainerId),
    StopSandbox(SandboxId),
    RemoveSandbox(SandboxId),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sandbox {
    pub id: SandboxId,
    pub attempt: u32,
    pub ready: bool,
    /// Its network is known to be freed. A sandbox that died by itself still holds it.
    pub stopped: bool,
}

/// One run of a container.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub id: ContainerId,
    pub name: String,
    pub sandbox: SandboxId,
    pub attempt: u32,
    /// The pod's [`Observed::round`] when it was created.
    pub round: u32,
    /// Of the parts of the spec whose change needs a restart. Empty when it is not known.
    pub hash: String,
    pub state: State,
    /// When it started, if it runs and tells.
    pub began: Option<Instant>,
    pub image: String,
    pub image_id: String,
    pub user: Option<LinuxContainerUser>,
    pub limits: Option<Limits>,
    /// The runtime no longer has it, and this is a memory.
    pub lost: bool,
    /// An earlier daemon began its postStart hook, and no step waits for that yet.
    pub post_start_interrupted: bool,
    pub startup_passed: bool,
    pub readiness_passed: bool,
    pub stopping: Option<Stopping>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Created,
    Running {
        since: Timestamp,
    },
    Exited(Exit),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
    pub message: String,
    pub started: Option<Timestamp>,
    pub finished: Option<Timestamp>,
    pub noticed: Instant,
}

impl Exit {
    /// The end of a container that vanished.
    pub fn unknown(started: Option<Timestamp>, noticed: Instant) -> Self {
        let message = "The container could not be located when the pod was terminated".to_owned();
        Self { code: 137, reason: "ContainerStatusUnknown".into(), message, started, finished: None, noticed }
    }

    /// Whether nobody saw it end, as at a power cut. Its time is then only when it was missed.
    pub fn was_unseen(&self) -> bool {
        self.reason.ends_with("Unknown")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stopping {
    pub why: StopReason,
    pub deadline: Instant,
    /// Its preStop hook has returned, or it has none.
    pub hook_done: bool,
    /// The deadline that the runtime was last given.
    pub signalled: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    PodEnding,
    SpecChanged,
    SandboxLost,
    Liveness,
    Startup,
    PostStartFailed,
    RestartAll,
}

/// A step that failed, and when to try it again.
#[derive(Clone, Debug)]
pub struct FailedStep {
    pub reason: Reason,
    pub message: String,
    pub at: Instant,
    pub delay: Duration,
}

impl FailedStep {
    /// How long status shows the failure itself, before it shows the back-off that follows.
    pub const SHOWN: Duration = Duration::from_secs(4);
}

/// The wait that a container has earned by its restarts.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    delay: Duration,
    restarted: Instant,
}

impl Backoff {
    const FIRST: Duration = Duration::from_secs(10);
    /// A run this long resets the delay.
    const RESET_AFTER: Duration = Duration::from_secs(600);

    /// After a restart at `now`, which followed a wait of `served`.
    pub fn after(served: Duration, most: Duration, now: Instant) -> Self {
        Self { delay: (served * 2).max(Self::FIRST).min(most), restarted: now }
    }

    fn owed(&self, exit: &Exit) -> Duration {
        if exit.noticed - self.restarted > Self::RESET_AFTER { Duration::ZERO } else { self.delay }
    }
}

impl Run {
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running { .. })
    }

    pub fn awaits_post_start(&self) -> bool {
        self.post_start_interrupted && self.is_running()
    }

    pub fn exit(&self) -> Option<&Exit> {
        if let State::Exited(exit) = &self.state { Some(exit) } else { None }
    }

    pub fn succeeded(&self) -> bool {
        self.exit().is_some_and(|exit| exit.code == 0)
    }
}

impl Observed {
    /// The sandbox that containers may start in.
    pub fn sandbox(&self) -> Option<&Sandbox> {
        self.sandboxes.first().filter(|sandbox| sandbox.ready)
    }

    /// The runs of a container that were started, newest first.
    pub fn history<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Run> {
        self.runs.iter().filter(move |run| run.name == name && run.state != State::Created)
    }

    pub fn latest(&self, name: &str) -> Option<&Run> {
        self.history(name).next()
    }

    pub fn run_mut(&mut self, id: &ContainerId) -> Option<&mut Run> {
        self.runs.iter_mut().find(|run| run.id == *id)
    }

    /// Whether the container is being started, which includes its postStart hook.
    pub fn is_starting(&self, name: &str) -> bool {
        self.busy.contains(&StepKey::Start(name.to_owned())) || self.latest(name).is_some_and(Run::awaits_post_start)
    }

    /// How long the container must wait after this exit.
    pub fn wait_after(&self, name: &str, exit: &Exit) -> Duration {
        self.backoffs.get(name).map_or(Duration::ZERO, |backoff| backoff.owed(exit))
    }

    pub fn is_starting_any(&self) -> bool {
        self.busy.iter().any(|key| matches!(key, StepKey::Start(_)))
    }

    /// Whether no container runs, and no step in flight could start one.
    pub fn is_quiet(&self) -> bool {
        !self.runs.iter().any(Run::is_running) && !self.is_starting_any()
    }

    /// Whether the pod has ended, and its containers and network are down for good.
    pub fn has_stopped(&self) -> bool {
        let making_sandbox = self.prepared && self.busy.contains(&StepKey::Pod);
        self.end.is_some() && self.is_quiet() && !making_sandbox && self.sandboxes.iter().all(|sandbox| sandbox.stopped)
    }
}
