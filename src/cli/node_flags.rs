//! Which node a command is about, when that node need not be running.

use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Result;
use clap::Parser;
use coracle_cluster::join::Membership;
use coracle_kubelet::config::Flags;
use coracle_kubelet::server::LOCAL_SOCKET;

/// What the packaged service starts with.
const PACKAGED: &str = "/etc/coracle/kubelet.yaml";

#[derive(clap::Args)]
pub struct NodeFlags {
    /// The node's kubelet flags [default: those of its last start]
    #[arg(last = true, value_name = "KUBELET_FLAG")]
    flags: Vec<String>,
}

#[derive(Parser)]
#[command(name = "coracle", no_binary_name = true)]
struct Given {
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Given,
    LastStart,
    /// No node has run here.
    Assumed,
}

impl NodeFlags {
    /// With what `coracle join` lays over them.
    pub fn resolve(&self) -> Result<(Flags, Origin)> {
        let (flags, origin) = self.resolve_own()?;
        Ok((crate::wiring::joined::flags(flags, Membership::load().as_ref()), origin))
    }

    pub fn resolve_own(&self) -> Result<(Flags, Origin)> {
        if !self.flags.is_empty() {
            let given = Given::try_parse_from(&self.flags).unwrap_or_else(|error| super::help::exit(error));
            return Ok((given.flags, Origin::Given));
        }
        Ok(match Flags::recall()? {
            Some(flags) => (flags, Origin::LastStart),
            None if Path::new(PACKAGED).exists() => (Flags::default().with("config", PACKAGED), Origin::Assumed),
            None => (Flags::default(), Origin::Assumed),
        })
    }
}

pub fn node_is_running() -> bool {
    UnixStream::connect(LOCAL_SOCKET).is_ok()
}
