use coracle_net::model::{Endpoint, Name, Policy, PolicyRule, Slice};
use serde_json::{Value, json};

use super::object::Object;
use super::read_service::{self, Viewpoint};
use super::services::{LocalPod, with_local_pods};
use super::store::Store;
use super::*;
use crate::api::Event;

#[test]
fn a_service_is_read_with_its_defaults_and_a_fault_names_its_field() {
    let read =
        |spec: Value| read_service(&json!({"metadata": {"name": "a", "labels": null}, "spec": spec, "status": {}}));
    let service = read(
        json!({"clusterIP": "10.0.0.1", "ports": [{"port": 80}], "sessionAffinity": "ClientIP", "externalIPs": null}),
    );
    assert_eq!(service.unwrap().unwrap().affinity_seconds, Some(10800));
    assert!(read(json!({"clusterIP": "None"})).unwrap().is_none());
    assert!(read(json!({"type": "ExternalName"})).unwrap().is_none());
    for (field, value) in
        [("externalIPs", json!(["010.0.0.1"])), ("loadBalancerSourceRanges", json!(["all"])), ("ports", json!([{}]))]
    {
        let fault = read(json!({"clusterIP": "10.0.0.1", field: value})).unwrap_err();
        assert!(format!("{fault:#}").contains(field), "{fault:#}");
    }
}

#[test]
fn a_policy_that_cannot_be_read_allows_nothing() {
    let read = |spec: Value| read_policy(&json!({"metadata": {"name": "a"}, "spec": spec}));
    let (open, fault) = read(json!({"ingress": [{}], "egress": []}));
    assert!(fault.is_none());
    assert_eq!(open, Policy { ingress: Some(vec![PolicyRule::default()]), ..Policy::default() });
    for rule in [
        json!({"from": [{}]}),
        json!({"from": [{"serviceAccountSelector": {}}]}),
        json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.01.0.0"]}}]}),
        json!({"from": [{"podSelector": {"matchExpressions": [{"key": "a", "operator": "Near"}]}}]}),
        json!({"ports": [{"protocol": "ICMP"}]}),
        json!({"ports": [{"port": 90, "endPort": 80}]}),
        json!({"ports": [{"port": 70000}]}),
    ] {
        let (policy, fault) = read(json!({"podSelector": {"matchLabels": {"a": "b"}}, "ingress": [{}, rule]}));
        assert!(format!("{:#}", fault.unwrap()).starts_with("spec.ingress"));
        assert_eq!((policy.pods.0.len(), policy.ingress, policy.egress), (1, Some(vec![]), None));
    }
    let (policy, fault) = read(json!({"podSelector": 7}));
    assert!(fault.is_some() && policy == Policy { ingress: Some(vec![]), egress: Some(vec![]), ..Policy::default() });
}

fn object(name: &str, cluster_ip: &str) -> Object {
    Object::of(&json!({"metadata": {"namespace": "n", "name": name}, "spec": {"clusterIP": cluster_ip}})).unwrap()
}

#[test]
fn a_list_drops_what_is_gone_or_malformed_and_corrects_the_offline_copy() {
    let mut store = Store::new("Service");
    let take = |store: &mut Store<_>, event| {
        let changes = store.take(&event, &|object| read_service::service(object, &Viewpoint::default()));
        changes.iter().map(|change| change.name.name().to_owned()).collect::<String>()
    };
    take(&mut store, Event::Init);
    assert_eq!(take(&mut store, Event::InitApply(object("a", "10.0.0.1"))), "a");
    let copy = ["a", "b"].map(|name| (Name::new("n", name), <_>::default()));
    assert_eq!(store.fill_in(copy.into()).len(), 1);
    assert_eq!(take(&mut store, Event::InitApply(object("c", "nonsense"))), "");
    assert_eq!(take(&mut store, Event::InitDone), "b");
    assert_eq!(take(&mut store, Event::Apply(object("a", "10.0.0.1"))), "");
    assert_eq!(take(&mut store, Event::Apply(object("a", "nonsense"))), "a");
    assert!(store.items.is_empty());
}

#[test]
fn after_an_offline_boot_a_local_endpoint_follows_its_pod() {
    let endpoint = |host, pod: Option<&str>| Endpoint {
        pod: pod.map(|uid| Box::new(uid.into())),
        ..Endpoint::local([10, 0, 0, host].into(), true)
    };
    let slice = Slice {
        ports: vec![],
        endpoints: vec![endpoint(1, None), endpoint(2, Some("moved")), endpoint(3, Some("gone"))],
    };
    let pods = [("moved".into(), LocalPod { addresses: vec![[10, 0, 0, 3].into()], ready: true })].into();
    assert_eq!(with_local_pods(&slice, &pods).endpoints, [endpoint(1, None), endpoint(3, Some("moved"))]);
}

#[test]
fn any_text_is_read_or_refused_without_a_panic() {
    let mut random = fastrand::Rng::with_seed(3);
    let leaves = [
        json!(null),
        json!(""),
        json!(-1),
        json!(70000),
        json!("10.0.0.0/33"),
        json!([]),
        json!([{}]),
        json!({}),
        json!([null]),
    ];
    let whole = json!({"metadata": {"name": "a", "labels": {"kubernetes.io/service-name": "a"}}, "addressType": "IPv4",
        "ports": [{"port": 80}], "endpoints": [{"addresses": ["10.0.0.2"], "hints": {"forZones": [{"name": "z"}]}}],
        "spec": {"clusterIPs": ["10.0.0.1"], "ports": [{"port": 80}], "egress": [{"to": [{"ipBlock": {"cidr": "::/0"}}], "ports": [{"port": "x"}]}]}});
    let mut refused = 0;
    for _ in 0..2000 {
        let mut damaged = whole.clone();
        let mut place = &mut damaged;
        while random.u8(..5) > 0 && (place.as_object().is_some_and(|it| !it.is_empty()) || place.is_array()) {
            place = match place {
                Value::Object(fields) => random.choice(Vec::from_iter(fields.values_mut())).unwrap(),
                list => &mut list[0],
            };
        }
        *place = random.choice(&leaves).unwrap().clone();
        let (policy, fault) = read_policy(&damaged);
        assert!(fault.is_none() || policy.egress.is_none_or(|rules| rules.is_empty()));
        let slice = Object::of(&damaged).and_then(|object| read_service::slice(&object, &Viewpoint::default()));
        refused += usize::from(read_service(&damaged).is_err() || slice.is_err());
    }
    assert!((200..1800).contains(&refused), "{refused}");
}
