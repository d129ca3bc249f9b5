//! A pod's host name and /etc/hosts.

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Pod;

use crate::spec::PodExt;

const WELL_KNOWN: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\nfe00::0\tip6-localnet\n\
    fe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n";

/// The short name, and the full one if the pod has a subdomain.
fn names<'a>(pod: &'a Pod, cluster_domain: &str) -> (&'a str, Option<String>) {
    let spec = pod.spec();
    let set = |field: &'a Option<String>| field.as_deref().filter(|text| !text.is_empty());
    if let Some(name) = set(&spec.hostname_override) {
        return (name, None);
    }
    let name = set(&spec.hostname).unwrap_or(pod.name());
    let name = name[..name.floor_char_boundary(63)].trim_end_matches(['-', '.']);
    (name, set(&spec.subdomain).map(|subdomain| format!("{name}.{subdomain}.{}.svc.{cluster_domain}", pod.namespace())))
}

/// What `hostname` prints in the pod.
pub fn kernel_name(pod: &Pod, cluster_domain: &str) -> anyhow::Result<String> {
    let (short, full) = names(pod, cluster_domain);
    let name = full.filter(|_| pod.spec().set_hostname_as_fqdn == Some(true)).unwrap_or_else(|| short.to_owned());
    ensure!(
        name.len() <= 64,
        "failed to construct FQDN from pod hostname and cluster domain, FQDN {name} is too long \
         (64 characters is the max, {} characters requested)",
        name.len()
    );
    Ok(name)
}

pub fn hosts_file(pod: &Pod, ips: &[String], cluster_domain: &str) -> anyhow::Result<Vec<u8>> {
    let mut text = if pod.on_host_network() {
        let own = std::fs::read("/etc/hosts").context("cannot read /etc/hosts")?;
        [b"# Kubernetes-managed hosts file (host network).\n", &own[..]].concat()
    } else {
        let (short, full) = names(pod, cluster_domain);
        let names = full.map_or_else(|| short.to_owned(), |full| format!("{full}\t{short}"));
        let own: String = ips.iter().map(|ip| format!("{ip}\t{names}\n")).collect();
        format!("# Kubernetes-managed hosts file.\n{WELL_KNOWN}{own}").into_bytes()
    };
    if let Some(aliases) = pod.spec().host_aliases.as_ref().filter(|aliases| !aliases.is_empty()) {
        text.extend(b"\n# Entries added by HostAliases.\n");
        for alias in aliases {
            text.extend(
                format!("{}\t{}\n", alias.ip, alias.hostnames.as_deref().unwrap_or_default().join("\t")).bytes(),
            );
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::pod;

    #[test]
    fn a_long_name_is_cut_and_a_long_full_name_is_refused() {
        let mut long = pod("subdomain: shop");
        long.metadata.name = Some(format!("{}-tail", "a".repeat(62)));
        assert_eq!(kernel_name(&long, "cluster.local").unwrap(), "a".repeat(62));
        long.spec.as_mut().unwrap().set_hostname_as_fqdn = Some(true);
        assert!(kernel_name(&long, "cluster.local").unwrap_err().to_string().contains("is too long"));
    }

    #[test]
    fn each_address_gets_a_line() {
        let text = hosts_file(&pod("subdomain: front"), &["10.0.0.2".into(), "fd00::2".into()], "k.test").unwrap();
        let want = "10.0.0.2\tweb.front.shop.svc.k.test\tweb\nfd00::2\tweb.front.shop.svc.k.test\tweb\n";
        assert!(String::from_utf8(text).unwrap().ends_with(want));
    }
}
