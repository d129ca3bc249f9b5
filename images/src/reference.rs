//! Image names, as Docker reads them.

use std::fmt;

use crate::digest::Digest;
use crate::error::{Error, Result};

pub(crate) const DOCKER_HUB: &str = "docker.io";

/// A full image name. It has a tag, a digest or both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// Host and optional port.
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

impl Reference {
    /// Reads a name and fills in `docker.io`, `library/` and `:latest` where they are implied.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |why| Error::InvalidName { name: text.chars().take(400).collect(), why };
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let malformed = || invalid("the digest must be sha256: or sha512: and its lower-case hex digits");
        let digest = digest.map(|digest| Digest::parse(digest).ok_or_else(malformed)).transpose()?;
        let (name, tag) = match rest.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (rest, None),
        };
        if tag.is_some_and(|tag| !is_tag(tag)) {
            return Err(invalid("a tag is 1 to 128 letters, digits, '_', '.' or '-'"));
        }
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => (DOCKER_HUB, path),
            Some((first, path)) if names_a_host(first) => (first, path),
            _ => (DOCKER_HUB, name),
        };
        if !is_host(registry) {
            return Err(invalid("the registry must be a host with an optional port"));
        }
        if path.bytes().any(|byte| byte.is_ascii_uppercase()) {
            return Err(invalid("repository name must be lowercase"));
        }
        if !is_repository(path) {
            return Err(invalid("invalid reference format"));
        }
        let official = registry == DOCKER_HUB && !path.contains('/');
        let repository = if official { format!("library/{path}") } else { path.to_owned() };
        if repository.len() > 255 || registry.len() > 255 {
            return Err(invalid("repository name must not be more than 255 characters"));
        }
        Ok(Self {
            registry: registry.to_owned(),
            repository,
            tag: tag.or(digest.is_none().then_some("latest")).map(str::to_owned),
            digest,
        })
    }

    /// Registry and repository.
    pub fn name(&self) -> String {
        format!("{}/{}", self.registry, self.repository)
    }

    /// What a registry is asked for. A digest wins over a tag.
    pub(crate) fn version(&self) -> &str {
        self.digest.as_ref().map(Digest::as_str).or(self.tag.as_deref()).unwrap_or("latest")
    }

    /// The name under which the store knows the image.
    pub fn key(&self) -> String {
        format!("{}{}{}", self.name(), if self.digest.is_some() { '@' } else { ':' }, self.version())
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

fn names_a_host(first: &str) -> bool {
    first == "localhost" || first.contains(['.', ':']) || first.bytes().any(|byte| byte.is_ascii_uppercase())
}

fn is_host(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => text,
    };
    if let Some(address) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return address.parse::<std::net::Ipv6Addr>().is_ok();
    }
    host.split('.').all(|label| {
        let plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    })
}

pub(crate) fn is_repository(path: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let separator = |text: &str| matches!(text, "." | "_" | "__") || text.bytes().all(|byte| byte == b'-');
    path.split('/').all(|part| part.starts_with(plain) && part.ends_with(plain) && part.split(plain).all(separator))
}

fn is_tag(tag: &str) -> bool {
    let plain = tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    plain && (1..=128).contains(&tag.len()) && !tag.starts_with(['.', '-'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed() {
        for (short, full) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("index.docker.io/busybox:1", "docker.io/library/busybox:1"),
            ("team/a__b--c.d:V_1", "docker.io/team/a__b--c.d:V_1"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
        ] {
            assert_eq!(Reference::parse(short).unwrap().to_string(), full);
        }
    }

    #[test]
    fn a_name_that_is_taken_is_still_taken_once_it_is_completed() {
        let taken: Vec<_> = (230..260).filter_map(|length| Reference::parse(&"a".repeat(length)).ok()).collect();
        assert_eq!(taken.last().unwrap().repository.len(), 255);
        taken.iter().for_each(|name| assert_eq!(Reference::parse(&name.to_string()).unwrap(), *name));
    }

    #[test]
    fn a_digest_wins_over_a_tag() {
        let digest = Digest::of(b"");
        let reference = Reference::parse(&format!("r.test/app:1@{digest}")).unwrap();
        assert_eq!(reference.key(), format!("r.test/app@{digest}"));
    }

    #[test]
    fn malformed_names_are_refused() {
        let long = "a".repeat(256);
        for name in
            ["", "lab/Upper", "a:", "a:-1", "a//b", "r.test/../b", "a@sha256:1", "a b", "u?.test/a", "a..b", &long]
        {
            assert!(matches!(Reference::parse(name), Err(Error::InvalidName { .. })), "{name:?}");
        }
    }
}
