//! Which builds of an image this machine runs, and which it prefers.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub variant: String,
}

impl Platform {
    pub fn host() -> Self {
        let (architecture, variant) = match std::env::consts::ARCH {
            "arm" => ("arm", arm_variant(&rustix::system::uname().machine().to_string_lossy())),
            "powerpc64" if cfg!(target_endian = "little") => ("ppc64le", ""),
            "loongarch64" => ("loong64", ""),
            "x86" => ("386", ""),
            other => (other, ""),
        };
        let named = Self { os: "linux".into(), architecture: architecture.into(), variant: variant.into() };
        Self { architecture: named.normal().0.into(), ..named.clone() }
    }

    /// How well `offered` suits this platform. Lower is better, and `None` does not run.
    pub fn rank(&self, offered: &Self) -> Option<usize> {
        const ARM: [(&str, &str); 5] = [("arm64", "v8"), ("arm", "v8"), ("arm", "v7"), ("arm", "v6"), ("arm", "v5")];
        if offered.os != self.os {
            return None;
        }
        let own = self.normal();
        let runs = match ARM.iter().position(|known| *known == own) {
            Some(newest) => &ARM[newest..],
            None if own.0 == "amd64" => &[own, ("386", "")][..],
            None => &[own][..],
        };
        runs.iter().position(|known| *known == offered.normal())
    }

    fn normal(&self) -> (&str, &str) {
        match (self.architecture.as_str(), self.variant.as_str()) {
            ("amd64" | "x86_64" | "x86-64", "" | "v1") => ("amd64", ""),
            ("arm64" | "aarch64", "" | "8" | "v8" | "v8.0") => ("arm64", "v8"),
            ("arm" | "armhf", "" | "7") => ("arm", "v7"),
            ("arm", "6") | ("armel", "") => ("arm", "v6"),
            ("arm", "5") => ("arm", "v5"),
            ("i386", _) => ("386", ""),
            other => other,
        }
    }
}

/// The kernel's machine name is right on the first Raspberry Pi, where /proc/cpuinfo claims architecture 7.
fn arm_variant(machine: &str) -> &'static str {
    match machine.get(..5) {
        Some("armv5") => "v5",
        Some("armv6") => "v6",
        Some("armv8" | "aarch") => "v8",
        _ => "v7",
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        if self.variant.is_empty() { Ok(()) } else { write!(f, "/{}", self.variant) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platform(text: &str) -> Platform {
        let mut parts = text.split('/').map(str::to_owned);
        let mut next = || parts.next().unwrap_or_default();
        Platform { os: next(), architecture: next(), variant: next() }
    }

    #[test]
    fn the_closest_build_that_runs_is_chosen() {
        for (host, offers, best) in [
            ("linux/amd64", "windows/amd64 linux/386 linux/amd64/v3 linux/amd64", Some("linux/amd64")),
            ("linux/arm64", "linux/arm/v7 linux/arm64/v8", Some("linux/arm64/v8")),
            ("linux/arm/v7", "linux/arm64 linux/arm/v5 linux/arm/v6", Some("linux/arm/v6")),
            ("linux/arm/v7", "linux/arm/v6 linux/arm", Some("linux/arm")),
            ("linux/arm/v6", "linux/arm/v7 linux/arm64 unknown/unknown", None),
        ] {
            let ranked = offers.split(' ').filter_map(|offer| Some((platform(host).rank(&platform(offer))?, offer)));
            assert_eq!(ranked.min().map(|(_, offer)| offer), best, "{host}");
        }
    }
}
