//! A pod's resolver settings.

use std::collections::HashSet;
use std::net::IpAddr;

use coracle_proto::cri::DnsConfig;
use k8s_openapi::api::core::v1::Pod;

use crate::config::Config;
use crate::spec::PodExt;

const MOST_SERVERS: usize = 3;
const MOST_SEARCHES: usize = 32;
const MOST_SEARCH_TEXT: usize = 2048;

/// An event's reason and message.
pub type Warning = (&'static str, String);

pub fn wants_cluster_names(pod: &Pod) -> bool {
    let policy = pod.spec().dns_policy.as_deref().unwrap_or("ClusterFirst");
    policy == "ClusterFirstWithHostNet" || (policy == "ClusterFirst" && !pod.on_host_network())
}

/// `host` is the text of the node's resolv.conf, if one is configured. `own` is the node's own name server.
pub fn resolver(
    pod: &Pod,
    config: &Config,
    host: Option<&str>,
    own: Option<IpAddr>,
    warnings: &mut Vec<Warning>,
) -> DnsConfig {
    let mut dns = host.map_or_else(
        || DnsConfig { servers: vec!["127.0.0.1".into()], searches: vec![".".into()], options: Vec::new() },
        parse,
    );
    let of_cluster = wants_cluster_names(pod);
    let servers = if config.cluster_dns.is_empty() { own.as_slice() } else { &config.cluster_dns };
    if pod.spec().dns_policy.as_deref() == Some("None") {
        dns = DnsConfig::default();
    } else if of_cluster && !servers.is_empty() {
        let domain = &config.cluster_domain;
        let own = [format!("{}.svc.{domain}", pod.namespace()), format!("svc.{domain}"), domain.clone()];
        let inherited = dns.searches.into_iter().filter(|_| host.is_some());
        dns.searches = own.into_iter().filter(|_| !domain.is_empty()).chain(inherited).collect();
        dns.servers = servers.iter().map(IpAddr::to_string).collect();
        dns.options = vec!["ndots:5".to_owned()];
    } else if of_cluster && config.kubeconfig.is_some() {
        let message = "kubelet does not have ClusterDNS IP configured and cannot create Pod using \"ClusterFirst\" policy. \
                       Falling back to \"Default\" policy.";
        warnings.push(("MissingClusterDNS", message.to_owned()));
    }
    if let Some(own) = &pod.spec().dns_config {
        dns.servers.extend(own.nameservers.iter().flatten().cloned());
        dns.searches.extend(own.searches.iter().flatten().cloned());
        for option in own.options.iter().flatten() {
            let name = option.name.as_deref().unwrap_or_default();
            dns.options.push(match option.value.as_deref().filter(|value| !value.is_empty()) {
                Some(value) => format!("{name}:{value}"),
                None => name.to_owned(),
            });
        }
    }
    // The API server does not look into an option, and resolv.conf has no way to quote.
    for list in [&mut dns.servers, &mut dns.searches, &mut dns.options] {
        if let Some(entry) = list.extract_if(.., |entry| entry.contains(char::is_control)).last() {
            warnings.push((
                "DNSConfigForming",
                format!("{entry:?} has a control character, and is left out of resolv.conf"),
            ));
        }
    }
    keep_last_of_each(&mut dns.options);
    for (list, most, what) in
        [(&mut dns.servers, MOST_SERVERS, "Nameserver"), (&mut dns.searches, MOST_SEARCHES, "Search Line")]
    {
        let mut known = HashSet::new();
        list.retain(|entry| known.insert(entry.clone()));
        list.truncate(most);
        while list.join(" ").len() > MOST_SEARCH_TEXT {
            list.pop();
        }
        if list.len() < known.len() {
            let message =
                format!("{what} limits were exceeded, some have been omitted, the applied line is: {}", list.join(" "));
            warnings.push(("DNSConfigForming", message));
        }
    }
    dns
}

fn parse(text: &str) -> DnsConfig {
    let mut dns = DnsConfig::default();
    for line in text.lines() {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with(['#', ';']));
        match words.next() {
            Some("nameserver") => dns.servers.extend(words.next().map(str::to_owned)),
            Some("search") => {
                let domains = words.map(|domain| domain.trim_end_matches('.')).filter(|domain| !domain.is_empty());
                dns.searches = domains.map(str::to_owned).collect();
            }
            Some("options") => dns.options.extend(words.map(str::to_owned)),
            _ => {}
        }
    }
    dns
}

fn keep_last_of_each(options: &mut Vec<String>) {
    let mut names = HashSet::new();
    options.reverse();
    options.retain(|option| names.insert(option.split(':').next().map(str::to_owned)));
    options.reverse();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::pod;

    #[test]
    fn the_hosts_file_is_read_as_the_resolver_reads_it() {
        let text = "# note\r\nsearch old\r\nsearch a.test. . b.test # note\nnameserver 10.0.0.1\noptions ndots:2 rotate\noptions ndots:3";
        let dns = resolver(&pod("dnsPolicy: Default"), &Config::default(), Some(text), None, &mut Vec::new());
        assert_eq!(
            [dns.servers, dns.searches, dns.options].map(|list| list.join(" ")),
            ["10.0.0.1", "a.test b.test", "rotate ndots:3"]
        );
    }

    #[test]
    fn an_option_cannot_add_a_line() {
        let pod = pod(
            r#"dnsConfig: {options: [{name: ndots, value: "1\nnameserver 192.0.2.66"}, {name: "a\rb"}, {name: edns0}]}"#,
        );
        let mut warnings = Vec::new();
        let dns = resolver(&pod, &Config::default(), Some("options ndots:2"), None, &mut warnings);
        assert_eq!((dns.options.join(" "), warnings.len()), ("ndots:2 edns0".into(), 1));
    }

    #[test]
    fn servers_past_the_third_are_dropped_with_a_warning() {
        let pod = pod("dnsConfig: {nameservers: ['::1', '::2', '::3', '::4']}");
        let mut warnings = Vec::new();
        assert_eq!(
            resolver(&pod, &Config::default(), Some("nameserver ::2"), None, &mut warnings).servers,
            ["::2", "::1", "::3"]
        );
        assert_eq!(warnings[0].0, "DNSConfigForming");
    }
}
