//! Fits a cluster's KubeletConfiguration, which was written for other machines, to this box.

use std::net::IpAddr;
use std::path::Path;

use coracle_cluster::join;
use coracle_kubelet::config::CgroupDriver;
use coracle_runtime::cgroups::Driver;
use serde_json::{Value, json};

use super::site::Site;

const MANIFESTS: &str = "/etc/coracle/manifests";
/// Where /etc/resolv.conf names only systemd-resolved's loopback address, which no pod can reach.
const RESOLVED: &str = "/run/systemd/resolve/resolv.conf";

pub fn fit(config: &mut Value, site: &Site) {
    let names_nothing_here = |value: &Value| !value.as_str().is_some_and(|path| Path::new(path).exists());
    config["apiVersion"] = json!("kubelet.config.k8s.io/v1beta1");
    config["kind"] = json!("KubeletConfiguration");
    config["rotateCertificates"] = json!(true);
    if !config["authentication"].is_object() {
        config["authentication"] = json!({});
    }
    config["authentication"]["x509"] = json!({"clientCAFile": join::files().client_authority()});
    // Many small boxes come with zram, and pods get no swap unless the cluster says so.
    if config["failSwapOn"].is_null() {
        config["failSwapOn"] = json!(false);
    }

    if let Some(own) = &site.config.static_pod_path {
        config["staticPodPath"] = json!(own);
    } else if names_nothing_here(&config["staticPodPath"]) {
        config["staticPodPath"] = json!(MANIFESTS);
    }
    // Pods that run already cannot move to another driver's cgroups.
    if site.has_applications() {
        config["cgroupDriver"] =
            json!(if site.config.cgroup_driver == CgroupDriver::Systemd { "systemd" } else { "cgroupfs" });
    } else if Driver::of_host() == Driver::Cgroupfs {
        config["cgroupDriver"] = json!("cgroupfs");
    }
    if config["resolvConf"] != "" && !config["resolvConf"].as_str().is_some_and(names_a_real_server) {
        let usable = ["/etc/resolv.conf", RESOLVED].into_iter().find(|file| names_a_real_server(file));
        config["resolvConf"] = json!(usable.unwrap_or("/etc/resolv.conf"));
    }
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|name, _| !["containerRuntimeEndpoint", "imageServiceEndpoint"].contains(&name.as_str()));
    }
}

fn names_a_real_server(file: &str) -> bool {
    let text = std::fs::read_to_string(file).unwrap_or_default();
    let mut servers = text.lines().filter_map(|line| line.trim().strip_prefix("nameserver")?.split_whitespace().next());
    servers.any(|server| !server.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()))
}
