use super::*;

const WEB: &str = "\
apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  volumes:
  - name: data
  containers:
  - name: main
    image: nginx
    resources:
      limits: {cpu: 0.5}
";

fn read(text: &str, standalone: bool) -> Reading {
    Reader { node: "edge".into(), standalone }.read(text.as_bytes(), Source::File)
}

fn said(remarks: &[Remark]) -> String {
    remarks.iter().map(Remark::to_string).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_pod_gets_its_defaults_and_the_nodes_name() {
    let pod = read(WEB, false).contents.pods.remove(0);
    assert_eq!(
        (pod.title().as_str(), pod.uid().len(), pod.annotation(HASH)),
        ("default/web-edge", 32, Some(pod.uid()))
    );
    let container = &pod.spec().containers[0];
    assert_eq!(container.image_pull_policy.as_deref(), Some("Always"));
    assert_eq!(crate::resources::request(&container.resources, "cpu").milli(), 500);
    assert!(pod.spec().volumes.as_ref().unwrap()[0].empty_dir.is_some());
}

#[test]
fn the_uid_follows_the_pod_and_not_the_way_it_is_saved() {
    let uid = |text: &str| read(text, false).contents.pods[0].uid().to_owned();
    let json = yaml::documents(WEB.as_bytes()).unwrap()[0].to_string();
    let listed = format!("{{\"apiVersion\": \"v1\", \"kind\": \"List\", \"items\": [{json}]}}");
    for same in [WEB.replace('\n', "\r\n"), format!("\u{feff}# note\n---\n{WEB}---\n"), json, listed] {
        assert_eq!(uid(&same), uid(WEB), "{same}");
    }
    assert_ne!(uid(&WEB.replace("nginx", "httpd")), uid(WEB));
}

#[test]
fn a_fault_names_its_line_field_and_cause() {
    for (from, to, want) in [
        ("name: main", "name: Main", "line 9: spec.containers[0].name: \"Main\" must be"),
        ("name: web", "name: ../web", "line 4: metadata.name: \"../web\" must be"),
        ("0.5", "half", "line 12: spec.containers[0].resources.limits.cpu: \"half\" is not a quantity"),
        ("image: nginx", "image: [nginx]", "line 10: spec.containers[0].image: invalid type: sequence"),
        ("kind: Pod", "kind: Deployment", "line 2: kind: a node runs only Pods"),
        ("v1", "v2", "line 1: apiVersion: must be v1"),
        (
            "    resources:",
            "    securityContext: {runAsNonroot: true}\n    resources:",
            "line 11: spec.containers[0].securityContext.runAsNonroot",
        ),
        (
            "  - name: data",
            "  - {name: data, secret: {secretName: login}}",
            "line 7: spec.volumes[0].secret: a static pod may not",
        ),
    ] {
        let reading = read(&WEB.replace(from, to), false);
        assert!(said(&reading.faults).starts_with(want), "{}", said(&reading.faults));
        assert!(reading.contents.pods.is_empty());
    }
}

#[test]
fn a_misspelt_field_is_named_and_the_other_objects_are_read() {
    let map = "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}}";
    let text = format!(
        "---\n# none\n---\n{map}\n---\n{}---\n{}",
        WEB.replace("resources", "resource"),
        WEB.replace("nginx", "''")
    );
    let reading = read(&text, true);
    assert_eq!(said(&reading.warnings), "line 17: spec.containers[0].resource: is not a known field, and is ignored");
    assert!(said(&reading.faults).starts_with("line 28: spec.containers[0].image: must name"));
    assert_eq!((reading.contents.pods.len(), reading.contents.config_maps.len()), (1, 1));
}

#[test]
fn a_damaged_manifest_gives_a_safe_pod_or_a_fault() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..500 {
        let mut bytes = WEB.as_bytes()[..if random.bool() { WEB.len() } else { random.usize(1..WEB.len()) }].to_vec();
        for _ in 0..random.usize(..3) {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b" \n\t:-/.[]{}&*\"'0aZ\xff").unwrap();
        }
        let reading = Reader { node: "edge".into(), standalone: true }.read(&bytes, Source::File);
        assert_ne!(
            reading.contents.pods.is_empty(),
            reading.faults.is_empty(),
            "{:?}",
            String::from_utf8_lossy(&bytes)
        );
        for pod in &reading.contents.pods {
            assert!(
                !pod.name().contains('/') && pod.containers().all(|container| !container.name.contains(['/', '.']))
            );
        }
    }
}
