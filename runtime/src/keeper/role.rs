//! The two processes of the keeper.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Reaper,
    Writer,
}

impl Role {
    /// The process's name, and its first argument.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reaper => "coracle-reaper",
            Self::Writer => "coracle-logs",
        }
    }
}
