use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::Value;

use super::*;
use crate::api::Verb;
use crate::spec::tests::{claim, job, service, workload};
use crate::view::{self, Live};

const RANGE: &str = "10.96.0.0/28";

fn edit_of(store: &Store, objects: &[Value]) -> Result<Edit> {
    let mut edit = Edit::default();
    for object in objects {
        edit.put(store, &Object::parse(object.clone())?, Origin::Applied { group: "a".into() }, Timestamp::now())?;
    }
    edit.allocate(store, &[RANGE.parse()?], &|_, _| false)?;
    Ok(edit)
}

fn apply(store: &mut Store, objects: &[Value]) -> Result<Vec<Verb>> {
    let edit = edit_of(store, objects)?;
    store.commit(&edit.records)?;
    Ok(edit.changes.iter().map(|change| change.verb).collect())
}

fn contents(store: &Store) -> String {
    serde_json::to_string(&store.all().collect::<Vec<_>>()).unwrap()
}

/// Takes an accepted object through what `apply` and `get` do with it.
pub fn store_and_show(object: Value) {
    let store = Store::open("/nonexistent".as_ref());
    for record in edit_of(&store, &[object]).into_iter().flat_map(|edit| edit.records.into_values()).flatten() {
        let live = Live { store: &store, summary: <_>::default(), ready: &|_| 0, node_ips: &[] };
        assert_eq!(view::object(&record, &live)["metadata"]["name"], record.key.name);
        view::replica_sets(&record, &live);
    }
}

fn application(image: &str) -> [Value; 3] {
    let container = &format!("image: {image}");
    let mut front = service("web", "type: NodePort, ports: [{port: 80}]");
    front["metadata"]["labels"] = serde_json::json!({"version": image});
    [workload("Deployment", "", "", container), workload("StatefulSet", "", "", container), front]
}

#[test]
fn what_is_applied_is_there_after_a_restart_and_unchanged_by_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(folder.path());
    assert_eq!(apply(&mut store, &application("a")).unwrap(), [Verb::Created; 3]);
    let mut reopened = Store::open(folder.path());
    assert_eq!(contents(&reopened), contents(&store));
    assert!(edit_of(&reopened, &application("a")).unwrap().records.is_empty());
    assert_eq!(apply(&mut reopened, &application("b")).unwrap(), [Verb::Configured; 3]);
    let key = Key::new(Kind::Service, "default", "web");
    assert_eq!(reopened.get(&key).unwrap().allocation(), store.get(&key).unwrap().allocation());
}

#[test]
fn a_change_that_is_cut_short_is_whole_at_the_next_start() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(folder.path());
    apply(&mut store, &application("a")).unwrap();
    let file_of =
        |kind: Kind| std::fs::read_dir(folder.path().join(kind.plural())).unwrap().next().unwrap().unwrap().path();
    // The Service is written, the Deployment is torn, and the StatefulSet is not reached.
    let torn = file_of(Kind::Deployment);
    std::fs::remove_file(&torn).unwrap();
    std::fs::create_dir(&torn).unwrap();
    apply(&mut store, &application("b")).unwrap();
    std::fs::remove_dir(&torn).unwrap();
    std::fs::write(&torn, r#"{"version":1,"da"#).unwrap();

    let mut reopened = Store::open(folder.path());
    assert_eq!(contents(&reopened), contents(&store));
    reopened.recover().unwrap();
    assert!(!folder.path().join("journal.json").exists());
    assert_eq!(contents(&Store::open(folder.path())), contents(&store));
}

#[test]
fn a_change_that_cannot_be_stored_does_not_happen() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(folder.path());
    apply(&mut store, &application("a")).unwrap();
    let before = contents(&store);
    std::fs::create_dir(folder.path().join("journal.json.new")).unwrap();
    assert!(apply(&mut store, &application("b")).is_err());
    assert_eq!([contents(&store), contents(&Store::open(folder.path()))], [before.clone(), before]);
}

#[test]
fn a_claim_outlives_a_deletion_and_a_reset_that_do_not_name_it() {
    let folder = tempfile::tempdir().unwrap();
    let state = &folder.path().join("apps");
    let data = folder.path().join("claims/default/data");
    std::fs::create_dir_all(&data).unwrap();
    let mut store = Store::open(state);
    apply(&mut store, &[claim("data"), job("")]).unwrap();
    let binding = Binding { place: Some(Place::Folder(data.clone())), ..Binding::default() };
    let bound = store.all().next().unwrap().with_state(State::Claim(binding));
    store.commit(&Edit::of(bound).records).unwrap();

    let mut edit = Edit::default();
    store.all().for_each(|record| edit.delete(&store, record, Verb::Deleted));
    store.commit(&edit.records).unwrap();
    reset(state, false).unwrap();
    let Inventory { workloads, claims } = Inventory::read(state);
    assert_eq!((workloads.len(), claims.len(), data.exists()), (0, 1, true));
    reset(state, true).unwrap();
    assert!(!data.exists() && !state.exists());
}

#[test]
fn a_load_balancer_that_is_made_private_gives_up_its_port() {
    let mut store = Store::open("/nonexistent".as_ref());
    let mut open = edit_of(&store, &[service("db", "type: LoadBalancer, ports: [{port: 80}]")]).unwrap().records;
    let Some(Record { state: State::Service(allocation), .. }) = open.values_mut().next().unwrap() else { panic!() };
    allocation.balancer_ports.insert("80/TCP".into(), Grant::Open);
    store.remember(&open);
    store.remember(&edit_of(&store, &[service("db", "ports: [{port: 80}]")]).unwrap().records);
    assert!(store.all().next().unwrap().allocation().unwrap().balancer_ports.is_empty());
}

#[test]
fn what_a_cluster_keeps_immutable_cannot_be_edited() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(folder.path());
    let mut deployment = workload("Deployment", "", "", "image: a");
    let mut map =
        serde_json::json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "immutable": true});
    apply(&mut store, &[deployment.clone(), map.clone()]).unwrap();
    map["metadata"]["labels"]["tier"] = "front".into();
    deployment["spec"]["template"]["metadata"]["labels"]["tier"] = "front".into();
    apply(&mut store, &[deployment.clone(), map.clone()]).unwrap();
    map["data"]["word"] = "tulip".into();
    assert!(apply(&mut store, &[map]).unwrap_err().to_string().contains("immutable"));
    deployment["spec"]["selector"]["matchLabels"]["tier"] = "front".into();
    assert!(apply(&mut store, &[deployment]).unwrap_err().to_string().contains("spec.selector"));
}

#[test]
fn a_number_of_replicas_that_a_manifest_drops_goes_back_to_one() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = Store::open(folder.path());
    let plain = workload("Deployment", "", "", "image: a");
    let mut stopped = plain.clone();
    stopped["spec"]["replicas"] = 0.into();
    for (manifest, replicas) in [(stopped, 0), (plain, 1)] {
        apply(&mut store, &[manifest]).unwrap();
        assert!(matches!(&store.all().next().unwrap().state, State::Rollout(it) if it.replicas == replicas));
    }
}

#[test]
fn a_stateful_set_cannot_be_given_other_claims() {
    let set = |name| workload("StatefulSet", &format!("volumeClaimTemplates: [{}]", claim(name)), "", "image: a");
    let mut store = Store::open("/nonexistent".as_ref());
    store.remember(&edit_of(&store, &[set("data")]).unwrap().records);
    assert!(edit_of(&store, &[set("storage")]).err().unwrap().to_string().contains("volumeClaimTemplates"));
}

#[test]
fn no_two_services_share_an_address_or_a_node_port_and_none_loses_its_own() {
    let mut random = fastrand::Rng::with_seed(17);
    let mut store = Store::open("/nonexistent".as_ref());
    let mut refused = 0;
    for _ in 0..500 {
        let name = format!("s{}", random.u8(..18));
        let key = Key::new(Kind::Service, "default", &name);
        if random.u8(..6) == 0 {
            store.remember(&[(key, None)].into());
            continue;
        }
        let asked = random.choice([0, 0, 30001, 30002]).unwrap();
        let object = service(&name, &format!("type: NodePort, ports: [{{port: 80, nodePort: {asked}}}]"));
        let before = store.get(&key).and_then(Record::allocation).cloned();
        let Ok(edit) = edit_of(&store, &[object]) else {
            refused += 1;
            continue;
        };
        store.remember(&edit.records);
        let after = store.get(&key).unwrap().allocation().unwrap();
        assert!(asked == 0 || after.node_ports["80/TCP"] == asked);
        assert!(before.is_none_or(|it| it.cluster_ips == after.cluster_ips && (asked != 0 || it == *after)));
        let all: Vec<_> = store.all().filter_map(Record::allocation).collect();
        let addresses: BTreeSet<_> = all.iter().map(|it| it.cluster_ips[0]).collect();
        let ports: BTreeSet<_> = all.iter().map(|it| it.node_ports["80/TCP"]).collect();
        assert_eq!([addresses.len(), ports.len()], [all.len(); 2]);
        assert!(
            addresses.iter().all(|address| RANGE.parse::<ipnet::IpNet>().unwrap().hosts().any(|it| it == *address))
        );
    }
    assert!((50..400).contains(&refused), "{refused}");
}
