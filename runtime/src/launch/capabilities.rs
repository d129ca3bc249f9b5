//! Capabilities, as bit masks.

use std::io;

use coracle_proto::cri::Capability;
use rustix::thread::{self, CapabilitySet};

use crate::error::invalid_request;

const DEFAULT: u64 = 0xa804_25fb;

pub fn names(mask: u64) -> Vec<String> {
    CapabilitySet::from_bits_retain(mask).iter_names().map(|(name, _)| format!("CAP_{name}")).collect()
}

pub fn bit(name: &str) -> Option<u64> {
    let name = name.to_ascii_uppercase();
    CapabilitySet::from_name(name.strip_prefix("CAP_").unwrap_or(&name)).map(|capability| capability.bits())
}

/// What this process can hand on.
pub fn available() -> io::Result<u64> {
    let permitted = thread::capabilities(None)?.permitted.bits();
    let bounded = |bit: &u64| thread::capability_is_in_bounding_set(CapabilitySet::from_bits_retain(*bit)) == Ok(true);
    Ok((0..64).map(|index| 1 << index).filter(bounded).sum::<u64>() & permitted)
}

/// The capabilities to hold, and those of them that are ambient. `ALL` acts first, then additions, then drops.
pub fn choose(asked: Option<&Capability>, available: u64) -> io::Result<(u64, u64)> {
    let Some(asked) = asked else { return Ok((DEFAULT & available, 0)) };
    let is_all = |name: &&String| name.eq_ignore_ascii_case("ALL");
    // A name that the kernel does not know grants and drops nothing, as with runc.
    let mask = |names: &[String]| {
        let known = |name: &String| bit(name).ok_or_else(|| tracing::warn!("the capability {name:?} is unknown")).ok();
        names.iter().filter(|name| !is_all(name)).filter_map(known).fold(0, |all, bit| all | bit)
    };
    let start = match (asked.add_capabilities.iter().find(is_all), asked.drop_capabilities.iter().find(is_all)) {
        (_, Some(_)) => 0,
        (Some(_), None) => available,
        (None, None) => DEFAULT & available,
    };
    let ambient = mask(&asked.add_ambient_capabilities);
    let held = (start | mask(&asked.add_capabilities) | ambient) & !mask(&asked.drop_capabilities);
    match held & !available {
        0 => Ok((held, ambient & held)),
        lacking => Err(invalid_request(format!("the node itself lacks {}", names(lacking).join(" and ")))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(add: &[&str], drop: &[&str]) -> io::Result<u64> {
        let list = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        let asked = Capability { add_capabilities: list(add), drop_capabilities: list(drop), ..Default::default() };
        choose(Some(&asked), 0xfeff_ffff).map(|(held, _)| held)
    }

    #[test]
    fn all_comes_first_and_a_drop_wins() {
        assert_eq!(names(held(&["cap_kill"], &["all"]).unwrap()), ["CAP_KILL"]);
        assert_eq!(held(&["ALL"], &["CHOWN"]).unwrap(), 0xfeff_fffe);
        assert_eq!(held(&["SYS_PTRACE"], &["SYS_PTRACE"]).unwrap(), DEFAULT);
        assert!(held(&["SYS_RESOURCE"], &[]).unwrap_err().to_string().contains("CAP_SYS_RESOURCE"));
    }
}
