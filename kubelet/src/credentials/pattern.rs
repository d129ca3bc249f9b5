//! Which images a login or a provider is for.

use coracle_images::Reference;

/// A host, in whose labels `*` stands for any text, an optional port and the start of a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    host: String,
    path: String,
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        let text = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (host, path) = text.split_once('/').unwrap_or((text, ""));
        // Keys are often the URL of the registry's API.
        let path = path.strip_prefix("v1/").or_else(|| path.strip_prefix("v2/")).unwrap_or(path);
        let host = if matches!(host, "index.docker.io" | "registry-1.docker.io") { "docker.io" } else { host };
        Self { host: host.to_owned(), path: path.to_owned() }
    }

    pub fn matches(&self, image: &Reference) -> bool {
        let (host, port) = split_port(&self.host);
        let (image_host, image_port) = split_port(&image.registry);
        port == image_port
            && host.split('.').count() == image_host.split('.').count()
            && host.split('.').zip(image_host.split('.')).all(|(pattern, label)| glob(pattern, label))
            && image.repository.starts_with(&self.path)
    }
}

fn split_port(authority: &str) -> (&str, &str) {
    authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((authority, ""))
}

fn glob(pattern: &str, label: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == label };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = label.strip_prefix(start).and_then(|label| label.strip_suffix(end));
    inner.and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1))).is_some()
}
