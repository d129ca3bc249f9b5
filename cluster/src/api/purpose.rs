//! What a request is for, which decides its deadline and whether it queues behind others.

use std::time::Duration;

/// Travels as an extension of the request. One that has none is `Ordinary`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Purpose {
    #[default]
    Ordinary,
    /// The node's lease or status, with a deadline that leaves time to try again before the node counts as lost.
    Heartbeat(Duration),
    /// Events have a rate limit of their own.
    Event,
    List,
    Watch,
}

impl Purpose {
    /// How long the server may take to begin its answer.
    pub(super) fn deadline(self) -> Duration {
        match self {
            Self::Heartbeat(deadline) => deadline,
            Self::Ordinary | Self::Event | Self::Watch => Duration::from_secs(15),
            Self::List => Duration::from_secs(30),
        }
    }

    /// How long it may then fall silent. A long answer on a slow link takes as long as it needs.
    pub(super) fn longest_silence(self) -> Duration {
        match self {
            Self::Watch => super::watch::LONGEST_WATCH + self.deadline(),
            _ => self.deadline(),
        }
    }

    pub(super) fn is_rate_limited(self) -> bool {
        matches!(self, Self::Ordinary | Self::List)
    }
}
