//! Which proxy a request goes through, by `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` as Go reads them.

use std::net::IpAddr;

use ipnet::IpNet;
use url::{Host, Url};

/// The environment's proxy for `url`, if any.
pub fn for_url(url: &Url) -> Option<Url> {
    choose(url, |name| std::env::var(name).ok())
}

fn choose(url: &Url, environment: impl Fn(&str) -> Option<String>) -> Option<Url> {
    let variable =
        |name: &str| [name, &name.to_lowercase()].into_iter().flat_map(&environment).find(|text| !text.is_empty());
    let proxy = variable(if url.scheme() == "https" { "HTTPS_PROXY" } else { "HTTP_PROXY" })?;
    let name = url.host_str()?;
    let port = url.port_or_known_default()?;
    let address = match url.host()? {
        Host::Ipv4(address) => Some(IpAddr::from(address)),
        Host::Ipv6(address) => Some(address.to_canonical()),
        Host::Domain(_) => None,
    };
    let exceptions = variable("NO_PROXY").unwrap_or_default().to_lowercase();
    if name == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || exceptions.split(',').any(|entry| matches(entry.trim(), name, address, port))
    {
        return None;
    }
    let full = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
    // The text may hold a password.
    Url::parse(&full).inspect_err(|error| tracing::warn!("the proxy in the environment is not a URL: {error}")).ok()
}

/// An entry is `*`, a range, or an address or domain with an optional port. A domain also stands for those beneath
/// it, and after `.` or `*.` for them alone.
fn matches(entry: &str, name: &str, address: Option<IpAddr>, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(range) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| range.contains(&address));
    }
    let (host, only_port) = match entry.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, port),
        _ => (entry, ""),
    };
    if host.is_empty() || !only_port.is_empty() && only_port != port.to_string() {
        return false;
    }
    if let Ok(listed) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
        return address == Some(listed.to_canonical());
    }
    let domain = if host.starts_with("*.") { &host[1..] } else { host };
    let start = name.strip_suffix(domain).filter(|_| address.is_none());
    start.is_some_and(|start| domain.starts_with('.') || start.is_empty() || start.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(url: &str, variables: &[(&str, &str)]) -> Option<String> {
        let environment =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        choose(&url.parse().unwrap(), environment).map(String::from)
    }

    #[test]
    fn exceptions_take_the_forms_that_go_takes() {
        for (exceptions, host, is_direct) in [
            ("a.test, *", "10.0.0.1", true),
            ("r.test", "r.test", true),
            ("r.test", "a.r.test", true),
            ("r.test", "other.test", false),
            (".r.test", "r.test", false),
            (".r.test", "a.r.test", true),
            ("*.r.test", "a.b.r.test", true),
            ("*.r.test", "r.test", false),
            ("R.Test:5000", "r.test:5000", true),
            ("r.test:5000", "r.test", false),
            ("r.test:443", "r.test", true),
            ("10.0.0.0/8", "10.1.2.3:6443", true),
            ("10.1.2.3/8", "11.1.2.3", false),
            ("10.0.0.1:6443", "10.0.0.1:6443", true),
            ("10.0.0.1:6443", "10.0.0.1", false),
            ("0.1", "10.0.0.1", false),
            ("fd00::1", "[fd00::1]:5000", true),
            ("[fd00::1]:5000", "[fd00::1]:5000", true),
            ("fd00::/8", "[fd00::1]", true),
            (",,:443,", "r.test", false),
            ("", "localhost:5000", true),
            ("", "127.0.0.9", true),
            ("", "[::1]", true),
        ] {
            let chosen = proxy(&format!("https://{host}"), &[("HTTPS_PROXY", "p.test"), ("no_proxy", exceptions)]);
            assert_eq!(chosen.is_none(), is_direct, "{host} with {exceptions:?}");
        }
    }

    #[test]
    fn each_scheme_has_its_own_variable_and_an_empty_one_is_unset() {
        let variables = [("HTTPS_PROXY", ""), ("https_proxy", "p.test:3128")];
        assert_eq!(proxy("https://r.test", &variables).unwrap(), "http://p.test:3128/");
        assert_eq!(proxy("http://r.test", &variables), None);
    }
}
