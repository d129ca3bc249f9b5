use serde_json::json;

use super::*;

fn daemon_set(name: &str, is_kept_off: bool) -> Value {
    let mut pod =
        json!({"containers": [{"image": "example.com/agent:1"}], "nodeSelector": {"kubernetes.io/os": "linux"}});
    if is_kept_off {
        let rule = json!({"key": BUILTIN_LABEL.0, "operator": "NotIn", "values": [BUILTIN_LABEL.1]});
        pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]});
    }
    if name.ends_with("cni") {
        pod["volumes"] = json!([{"hostPath": {"path": "/etc/cni/net.d"}}]);
    }
    json!({"metadata": {"name": name}, "spec": {"template": {"spec": pod}}})
}

fn view<'a>(nodes: &'a [Value], daemon_sets: Option<&'a [Value]>) -> View<'a> {
    let labels = [("kubernetes.io/os", "linux"), BUILTIN_LABEL].map(|(key, value)| (key.into(), value.into())).into();
    View {
        nodes: Some(nodes),
        daemon_sets,
        reads_services: true,
        has_pod_ranges: true,
        cni_configuration: None,
        name: "edge",
        labels,
    }
}

fn choice(nodes: &[Value], daemon_sets: Option<&[Value]>) -> Choice {
    decide(&view(nodes, daemon_sets))
}

fn reason(choice: Choice) -> String {
    match choice {
        Choice::AddOns { because, .. } => because,
        builtin => panic!("{builtin:?}"),
    }
}

fn annotated(key: &str, value: &str) -> [Value; 1] {
    [json!({"metadata": {"name": "other", "annotations": {key: value}}})]
}

#[test]
fn the_built_in_network_takes_only_the_jobs_that_no_add_on_will_do() {
    let builtin = |backend, kube_proxy_lands| Choice::Builtin { backend, kube_proxy_lands };
    let host_gw = annotated(BACKEND_TYPE, "host-gw");
    let kept_off = [daemon_set("kube-proxy", true), daemon_set("kube-flannel-ds", true), daemon_set("logs", false)];
    assert_eq!(choice(&[], Some(&[])), builtin(Backend::Vxlan, false));
    assert_eq!(choice(&host_gw, Some(&kept_off)), builtin(Backend::HostGw, false));
    assert_eq!(choice(&[], Some(&[daemon_set("kube-proxy", false)])), builtin(Backend::Vxlan, true));
}

#[test]
fn it_needs_a_cluster_that_hands_out_pod_ranges() {
    let with = |nodes| decide(&View { has_pod_ranges: false, ..view(nodes, Some(&[])) });
    let allotted = [json!({"spec": {"podCIDR": "10.244.0.0/24"}})];
    assert!(reason(with(&[])).contains("podCIDR"));
    assert!(matches!(with(&allotted), Choice::Builtin { .. }));
}

#[test]
fn it_never_runs_beside_another_network() {
    assert!(reason(choice(&[], None)).contains("--print-manifest"));
    assert!(reason(choice(&[], Some(&[daemon_set("kube-flannel-ds", false)]))).contains("kube-flannel-ds"));
    assert!(reason(choice(&[], Some(&[daemon_set("unheard-of-cni", false)]))).contains("unheard-of-cni"));
    assert!(reason(choice(&[], Some(&[daemon_set("cilium", true)]))).contains("Cilium"));
    assert!(reason(choice(&annotated("projectcalico.org/IPv4Address", "x"), None)).contains("Calico"));
    assert!(reason(choice(&annotated(BACKEND_TYPE, "ipip"), Some(&[]))).contains("ipip"));
}

#[test]
fn it_joins_no_network_that_it_cannot_talk_to() {
    let node = |data: Option<&str>| {
        let annotations = data.map(|data| {
            let pairs = [
                ("kube-subnet-manager", "true"),
                ("backend-type", "vxlan"),
                ("public-ip", "192.0.2.1"),
                ("backend-data", data),
            ];
            Value::from_iter(pairs.map(|(name, value)| (format!("flannel.alpha.coreos.com/{name}"), value)))
        });
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"containerRuntimeVersion": "x://1"}});
        json!({"metadata": {"name": "other", "annotations": annotations}, "spec": {"podCIDRs": ["10.244.0.0/24"]}, "status": status})
    };
    let flannel = |id: u32| node(Some(&json!({"VNI": id, "VtepMAC": "02:00:00:00:00:01"}).to_string()));
    assert!(reason(choice(&[flannel(4096)], Some(&[]))).contains("VNI"));
    assert!(reason(choice(&[node(None)], Some(&[]))).contains("not flannel"));
    assert!(matches!(choice(&[node(None), flannel(1)], Some(&[])), Choice::Builtin { .. }));
}
