//! Which devices a container may use.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};

use super::group::write;
use super::{Group, bpf, layout};
use crate::error::Context;

/// Allows some access to a device. Everything that no rule allows is denied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    /// `c` or `b`.
    pub kind: char,
    /// `None` is any.
    pub major: Option<u32>,
    pub minor: Option<u32>,
    /// Letters of `rwm`.
    pub access: String,
}

/// Making any node, and using null, zero, full, random, urandom, tty, ptmx, the pseudo-terminals and tun, which
/// does nothing without CAP_NET_ADMIN.
pub fn defaults() -> Vec<Rule> {
    let make = ['c', 'b'].map(|kind| Rule { kind, major: None, minor: None, access: "m".into() });
    let usable = [(1, Some(3)), (1, Some(5)), (1, Some(7)), (1, Some(8)), (1, Some(9)), (5, Some(0)), (5, Some(2))];
    let usable = usable.into_iter().chain([(136, None), (10, Some(200))]);
    let usable = usable.map(|(major, minor)| Rule { kind: 'c', major: Some(major), minor, access: "rwm".into() });
    make.into_iter().chain(usable).collect()
}

pub fn restrict(group: &Group, rules: &[Rule]) -> io::Result<()> {
    let folder = group.folder("devices").ok_or_else(|| io::Error::other("this host has no devices cgroup"))?;
    if layout::get().is_v2() {
        return File::open(&folder)
            .and_then(|folder| bpf::attach(&folder, rules))
            .context(|| "attach the device filter, which needs CONFIG_CGROUP_BPF");
    }
    write(&folder.join("devices.deny"), "a")?;
    let number = |value: Option<u32>| value.map_or("*".into(), |value| value.to_string());
    rules.iter().try_for_each(|Rule { kind, major, minor, access }| {
        write(&folder.join("devices.allow"), &format!("{kind} {}:{} {access}", number(*major), number(*minor)))
    })
}
