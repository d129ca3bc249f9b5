//! Kernel parameters by name.

use std::fs;
use std::io::{self, Write};

use crate::error::Context;

/// A sysctl's path beneath /proc/sys. Whichever of `.` and `/` comes first is the separator.
pub fn path(name: &str) -> String {
    if name.chars().find(|letter| matches!(letter, '.' | '/')) == Some('/') {
        return name.into();
    }
    name.split('.').map(|part| part.replace('/', ".")).collect::<Vec<_>>().join("/")
}

pub fn set(name: &str, value: &str) -> io::Result<()> {
    let result = match path(name).as_str() {
        // Its file belongs to the host's root, even in a user namespace.
        "kernel/domainname" => rustix::system::setdomainname(value.as_bytes()).map_err(io::Error::from),
        path => {
            let file = fs::OpenOptions::new().write(true).open(format!("/proc/sys/{path}"));
            file.and_then(|mut file| file.write_all(value.as_bytes()))
        }
    };
    result.context(|| format!("set the sysctl {name} to {value:?}"))
}
