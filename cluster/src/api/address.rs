//! Where a server listens.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use http::Uri;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};

/// A host and a port that speak TLS.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// With no brackets around an IPv6 address.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> Uri {
        format!("https://{self}").parse().expect("the address was read from a URL")
    }
}

impl FromStr for Address {
    type Err = anyhow::Error;

    /// The error does not repeat the text, which may be a token in the wrong place.
    fn from_str(text: &str) -> Result<Self> {
        const FORM: &str = "a server's address is HOST:PORT or https://HOST:PORT";
        let url: Uri = text.trim().to_lowercase().parse().ok().context(FORM)?;
        let authority = url.authority().context(FORM)?;
        let is_bare = url.scheme().is_none();
        ensure!(is_bare || url.scheme_str() == Some("https"), FORM);
        ensure!(matches!(url.path(), "" | "/") && url.query().is_none() && !authority.as_str().contains('@'), FORM);
        let usual_port = (!is_bare && authority.as_str() == authority.host()).then_some(443);
        let port = authority.port_u16().or(usual_port).filter(|port| *port != 0).context(FORM)?;
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        ServerName::try_from(host.as_str()).ok().context(FORM)?;
        Ok(Self { host, port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(formatter, "[{}]:{}", self.host, self.port),
            false => write!(formatter, "{}:{}", self.host, self.port),
        }
    }
}

impl TryFrom<String> for Address {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_kubeadm_and_k3s_write_it() {
        let good = ["10.0.0.1:6443", " HTTPS://Server:6443/\r", "https://server", "[fd00::1]:6443"];
        let read = good.map(|text| text.parse::<Address>().unwrap().url().to_string());
        assert_eq!(
            read,
            ["10.0.0.1:6443", "server:6443", "server:443", "[fd00::1]:6443"].map(|a| format!("https://{a}/"))
        );
        for bad in
            ["", "server", "http://a:1", "https://a:1/path", "https://a:70000", "a:0", "u:p@a:1", "K10ab::node:pw"]
        {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
