use std::time::Duration;

use clap::{Args, FromArgMatches};

use super::*;

const HEAD: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

/// Loads `files`, of which `main` is the configuration file and the rest are drop-ins.
fn load(files: &[(&str, &str)], arguments: &str) -> Result<(Config, Vec<String>)> {
    let folder = tempfile::tempdir()?;
    let command = Flags::augment_args(clap::Command::new("kubelet").no_binary_name(true));
    let mut flags = Flags::from_arg_matches(&command.try_get_matches_from(arguments.split_whitespace())?)?;
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap())?;
        std::fs::write(&path, format!("{HEAD}{text}"))?;
        flags = match *name {
            "main" => flags.with("config", path.to_str().unwrap()),
            _ => flags.with("config-dir", folder.path().to_str().unwrap()),
        };
    }
    Config::load(&flags)
}

#[test]
fn every_default_is_json_of_its_type() {
    for field in table::FIELDS {
        assert_eq!(field.default().is_null(), field.default == "null", "{}", field.name());
        assert_eq!((field.check)(&field.default()), Ok(()), "{}", field.name());
    }
}

#[test]
fn flags_beat_drop_ins_which_beat_the_file() {
    let files = [
        (
            "main",
            "maxPods: 10\nclusterDNS: [10.0.0.1, 10.0.0.2]\nkubeReserved: {cpu: 1, memory: 1Mi, pid: '5'}\nport: 1",
        ),
        (
            "20.conf",
            "maxPods: 30\nkubeReserved: {memory: 2Mi, pid: null}\nfeatureGates: {GracefulNodeShutdown: false, KubeletPSI: true}",
        ),
        ("10/deep.conf", "maxPods: 20\nclusterDNS: [10.0.0.3]\nevictionHard: {memory.available: 5%}"),
        ("30.conf.bak", "maxPods: 40"),
    ];
    let (config, warnings) = load(&files, "--port 2 --feature_gates=KubeletPSI=false").unwrap();
    assert_eq!((config.max_pods, config.port, config.cluster_dns.len()), (30, 2, 1));
    assert_eq!(config.to_json()["kubeReserved"], json!({"cpu": 1, "memory": "2Mi"}));
    assert_eq!((config.eviction_hard.len(), config.eviction_hard["memory.available"].of(200)), (5, 10));
    assert_eq!((config.gate("GracefulNodeShutdown"), config.gate("KubeletPSI"), warnings), (false, false, vec![]));
}

#[test]
fn the_ports_are_closed_however_the_node_is_started() {
    for (files, flags, address, authorization) in [
        (&[][..], "", "127.0.0.1", AuthorizationMode::AlwaysAllow),
        (&[("a.conf", "")], "", "127.0.0.1", AuthorizationMode::AlwaysAllow),
        (&[], "--kubeconfig=k", "0.0.0.0", AuthorizationMode::Webhook),
        (&[("a.conf", "")], "--kubeconfig=k", "0.0.0.0", AuthorizationMode::Webhook),
        (&[("main", "")], "", "0.0.0.0", AuthorizationMode::Webhook),
    ] {
        let config = load(files, flags).unwrap().0;
        assert_eq!((config.anonymous_auth, config.read_only_port), (false, 0), "{files:?} {flags}");
        assert_eq!((&*config.address.to_string(), config.authorization_mode), (address, authorization));
    }
}

#[test]
fn the_seccomp_filter_is_the_default_only_with_no_cluster() {
    let filtered = |text, flags| load(&[("main", text)], flags).unwrap().0.seccomp_default;
    assert!(filtered("", "") && filtered("seccompDefault:", ""));
    assert!(!filtered("", "--kubeconfig=k") && !filtered("seccompDefault: false", ""));
}

#[test]
fn zero_in_a_file_is_the_default_unless_it_has_a_meaning() {
    let text = "syncFrequency: 0s\nmaxPods: 0\nhealthzPort: 0\nresolvConf: ''\ncgroupDriver: ''\nmemorySwap: {}\n\
                logging: {flushFrequency: 0, options: {json: {infoBufferSize: '0'}}}\ncpuManagerReconcilePeriod: 0s";
    let (config, warnings) = load(&[("main", text)], "").unwrap();
    assert_eq!((config.sync_frequency, config.max_pods, config.healthz_port), (Duration::from_secs(60), 110, 0));
    assert_eq!((config.resolv_conf, warnings), (None, vec![]));
}

#[test]
fn reads_the_flags_that_distributions_pass() {
    let arguments = "--node-labels= --node-ip=10.0.0.1,fd00::1 --eviction-hard=memory.available<1Gi,nodefs.available<5% -v=4 \
                     --register-with-taints=a=b:NoSchedule,c:NoExecute --fail-swap-on=false --runonce --oom-score-adj -5 \
                     --manifest-url-header=A:b=c,A:d --hostname-override=Box --cluster-dns=10.0.0.2 --cluster-dns=10.0.0.3";
    let (config, _) = load(&[], arguments).unwrap();
    assert_eq!((config.node_ips.len(), config.eviction_hard.len(), config.cluster_dns.len()), (2, 2, 2));
    assert_eq!((config.verbosity, config.oom_score_adj, config.fail_swap_on, config.run_once), (4, -5, false, true));
    assert_eq!((config.register_with_taints[1].key.as_str(), config.node_name.as_str()), ("c", "box"));
    assert_eq!(config.static_pod_url_header["A"], ["b=c", "d"]);
    assert!(!config.to_json().to_string().contains("b=c"));
}

#[test]
fn reserved_memory_adds_up_to_what_is_not_allocatable() {
    let flags = "--memory-manager-policy=Static --kube-reserved=memory=1Gi --eviction-hard=memory.available<100Mi \
                 --reserved-memory=0:memory=512Mi;1:memory=100Mi --reserved-memory=2:memory=512Mi";
    let (config, _) = load(&[], flags).unwrap();
    let nodes: Vec<_> =
        config.reserved_memory.0.iter().map(|(node, _, amount)| (*node, amount.whole() >> 20)).collect();
    assert_eq!(nodes, [(0, 512), (1, 100), (2, 512)]);
    let message = format!("{:#}", load(&[], &format!("{flags} --system-reserved=memory=1Mi")).unwrap_err());
    assert!(message.contains(r#""1124Mi" of type "memory" is not equal to the value "1125Mi""#), "{message}");
}

#[test]
fn what_has_no_effect_is_named() {
    let text = "maxPod: 3\nauthentication: {x509: {clientCaFile: a}}\nqosReserved: {memory: 5%}";
    let warnings = load(&[("main", text)], "--containerd=/x --feature-gates=Nope=true").unwrap().1.join("\n");
    for name in ["maxPod", "authentication.x509.clientCaFile", "qosReserved", "--containerd", "Nope"] {
        assert!(warnings.contains(name), "{name} in {warnings}");
    }
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (text, arguments, name) in [
        ("maxPods: many", "", "main: maxPods"),
        ("port: 70000", "", "port"),
        ("authentication: yes", "", "authentication"),
        ("evictionHard: {memory.availabel: 1Gi}", "", "memory.availabel"),
        ("evictionSoft: {memory.available: 1Gi}", "", "evictionSoftGracePeriod"),
        ("imageGCLowThresholdPercent: 90", "", "imageGCLowThresholdPercent"),
        ("", "--sync-frequency=5", "--sync-frequency"),
        ("", "--node-labels=node-role.kubernetes.io/master=", "node-role"),
        ("", "--node-ip=10.0.0.1,10.0.0.2", "--node-ip"),
    ] {
        let message = format!("{:#}", load(&[("main", text)], arguments).unwrap_err());
        assert!(message.contains(name), "{message}");
    }
}

#[test]
fn what_upstream_refuses_is_refused_by_name() {
    for text in [
        "cgroupsPerQOS: false",
        "containerLogMaxWorkers: 0",
        "containerLogMonitorInterval: 2s",
        "cpuManagerPolicy: dynamic",
        "cpuManagerPolicyOptions: {full-pcpus-only: 'true'}",
        "cpuManagerPolicyOptions: {full-cpus: 'true'}\ncpuManagerPolicy: static",
        "enableSystemLogQuery: true\nenableSystemLogHandler: false",
        "enforceNodeAllocatable: [pods, none]",
        "enforceNodeAllocatable: [pods, pods]",
        "evictionHard: {memory.available: '0'}",
        "evictionHard: {memory.available: '-1'}",
        "evictionMinimumReclaim: {memory.available: 0%}",
        "evictionSoftGracePeriod: {memory.available: -1s}",
        "evictionSoftGracePeriod: {memory: 1s}",
        "hairpinMode: veth",
        "imageMaximumGCAge: -1h",
        "imageMaximumGCAge: 1m",
        "iptablesDropBit: 32",
        "kubeReserved: {cpu: '-1'}",
        "maxPods: 3000000000",
        "memoryManagerPolicy: static",
        "memoryThrottlingFactor: 0",
        "nodeStatusMaxImages: -2",
        "qosReserved: {cpu: 5%}",
        "qosReserved: {memory: 101%}",
        "reservedMemory: [{limits: {cpu: 1}}]",
        "reservedMemory: [{limits: {memory: 0}}]",
        "reservedMemory: [{limits: {memory: 1Gi}}, {numaNode: 0, limits: {memory: 1Gi}}]",
        "reservedMemory: [{limits: {memory: 99Mi}}]\nmemoryManagerPolicy: Static",
        "reservedMemory: []\nmemoryManagerPolicy: Static\nevictionHard: {}",
        "topologyManagerPolicyOptions: {max-allowable-numa-nodes: '7'}",
        "topologyManagerPolicyOptions: {prefer-nearest: 'true'}",
        "registerWithTaints: [{key: 'a b', effect: NoSchedule}]",
        "registerWithTaints: [{key: a, effect: NoSchedule, timeAdded: '2026-01-01T00:00:00Z'}]",
        "reservedSystemCPUs: '0'\nkubeReservedCgroup: /kube",
        "serverTLSBootstrap: true\nfeatureGates: {RotateKubeletServerCertificate: false}",
        "showHiddenMetricsForVersion: '1.20'",
        "shutdownGracePeriod: -1s",
        "shutdownGracePeriod: 500ms",
        "syncFrequency: -1s",
        "systemCgroups: /system",
        "tlsCipherSuites: [TLS_RC4_128_SHA]",
        "topologyManagerPolicy: strict",
        "topologyManagerScope: node",
    ] {
        let message = format!("{:#}", load(&[("main", text)], "").expect_err(text));
        assert!(message.contains(text.split(':').next().unwrap()), "{message}");
    }
    for labels in ["a/b/c=d", "a=b_", "Example.com/a=b", "=b"] {
        assert!(load(&[], &format!("--node-labels={labels}")).unwrap_err().to_string().contains("--node-labels"));
    }
}

#[test]
fn odd_values_that_upstream_takes_have_its_meaning() {
    let text = "volumeStatsAggPeriod: -1s\ncontainerLogMaxSize: '-1'\nimageMinimumGCAge: -5m\nmaxPods: 20.0\n\
                clusterDNS: [010.0.0.010, dns.example]\nhttpCheckFrequency: -1s\n\
                tlsCipherSuites: [TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305, TLS_RSA_WITH_RC4_128_SHA, TLS_AES_128_GCM_SHA256]";
    let arguments = "--node-labels=bare,a=b --port=0x2000 --healthz-port=010 --eviction-pressure-transition-period -1s";
    let (config, warnings) = load(&[("main", text)], arguments).unwrap();
    let off = [config.volume_stats_agg_period, config.image_minimum_gc_age, config.eviction_pressure_transition_period];
    assert_eq!((off, config.container_log_max_size.whole()), ([Duration::ZERO; 3], -1));
    assert_eq!(config.to_json()["volumeStatsAggPeriod"], "-1s");
    assert_eq!((config.max_pods, config.port, config.healthz_port), (20, 8192, 8));
    assert_eq!((config.node_labels["bare"].as_str(), config.http_check_frequency.as_secs()), ("", 1));
    assert_eq!(config.cluster_dns, [std::net::IpAddr::from([10, 0, 0, 10])]);
    assert_eq!(warnings, ["clusterDNS (--cluster-dns): \"dns.example\" is not an IP address, and is ignored"]);
}

#[test]
fn relative_paths_start_at_the_file() {
    let path = load(&[("main", "staticPodPath: pods")], "").unwrap().0.static_pod_path.unwrap();
    assert!(path.starts_with(std::env::temp_dir()) && path.ends_with("pods"), "{path:?}");
}

#[test]
fn the_manual_lists_every_setting() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (prose, tables) = page.split_at(page.find("\n### Honoured").unwrap());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, format!("{prose}{}", reference())).unwrap();
    }
    assert!(tables == reference(), "docs/configuration.md is out of date: run this test with UPDATE_DOCS=1");
}

/// The reference part of docs/configuration.md.
fn reference() -> String {
    let code = |prefix: &str, text: &str| if text.is_empty() { String::new() } else { format!("`{prefix}{text}`") };
    let names = |field: &schema::Field| format!("| {} | {} |", code("", field.path), code("--", field.flag));
    let mut text = String::from("\n### Honoured\n\n| field | flag | default |\n|---|---|---|\n");
    for field in table::FIELDS.iter().filter(|field| field.ignored.is_empty()) {
        let default = Some(field.default()).filter(|value| !value.is_null()).map(|value| value.to_string());
        let default = default.unwrap_or_default().replace('"', "").replace(',', ", ").replace(':', ": ");
        text += &format!("{} {} |\n", names(field), code("", &default.replace(": //", "://")));
    }
    text += "\n### Accepted, with no effect\n\n| field | flag | why |\n|---|---|---|\n";
    for field in table::FIELDS.iter().filter(|field| !field.ignored.is_empty()) {
        text += &format!("{} {} |\n", names(field), field.ignored);
    }
    let gates = gates::GATES.map(|gate| format!("- `{gate}`\n")).concat();
    let alpha = gates::ALPHA_GATES.map(|gate| format!("- `{gate}`\n")).concat();
    format!(
        "{text}\n### Feature gates\n\nThese can be turned off:\n\n{gates}\nThese can be turned on:\n\n{alpha}\n\
         Any other gate gives a warning, and switches nothing.\n"
    )
}
