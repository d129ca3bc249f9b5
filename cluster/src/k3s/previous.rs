//! What k3s's own agent reads or has left on a box. None of it is changed.

use std::path::Path;

use coracle_base::tls;

pub const REGISTRIES: &str = "/etc/rancher/k3s/registries.yaml";
pub const AIR_GAP_FOLDER: &str = "/var/lib/rancher/k3s/agent/images";
pub const CREDENTIAL_PROVIDER_CONFIG: &str = "/var/lib/rancher/credentialprovider/config.yaml";
pub const CREDENTIAL_PROVIDERS: &str = "/var/lib/rancher/credentialprovider/bin";
pub(crate) const MANIFESTS: &str = "/var/lib/rancher/k3s/agent/pod-manifests";
pub(crate) const AUTHORITY: &str = "/var/lib/rancher/k3s/agent/server-ca.crt";
const SERVER_TOKEN: &str = "/var/lib/rancher/k3s/server/token";
const CERTIFICATE: &str = "/var/lib/rancher/k3s/agent/client-kubelet.crt";
const PASSWORDS: [&str; 2] = ["/etc/rancher/node/password", "/var/lib/rancher/k3s/agent/node-password.txt"];

/// A server has an agent's files too.
pub fn is_server() -> bool {
    Path::new(SERVER_TOKEN).exists()
}

/// The name in the agent's certificate, which holds whatever `--node-name` or `--with-node-id` made of the host's.
pub fn node_name() -> Option<String> {
    let chain = tls::certificates(&std::fs::read(CERTIFICATE).ok()?).ok()?;
    let (_, leaf) = x509_parser::parse_x509_certificate(&chain[0]).ok()?;
    let user = leaf.subject().iter_common_name().next()?.as_str().ok()?;
    user.strip_prefix("system:node:").map(String::from)
}

pub(crate) fn password() -> Option<String> {
    PASSWORDS.iter().find_map(|file| read_password(Path::new(file)))
}

pub(crate) fn read_password(file: &Path) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().to_owned()).filter(|password| !password.is_empty())
}
