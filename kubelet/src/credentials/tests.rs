use serde_json::json;

use super::pattern::Pattern;
use super::*;

#[test]
fn a_pattern_matches_by_label_port_and_path() {
    for (pattern, image, matches) in [
        ("https://index.docker.io/v1/", "busybox", true),
        ("*.r.test", "a.r.test/app", true),
        ("*.r.test", "a.b.r.test/app", false),
        ("*.r.test", "r.test/app", false),
        ("a*b*c.test", "axbxc.test/app", true),
        ("ab*ba.test", "aba.test/app", false),
        ("r.test", "r.test:5000/app", false),
        ("r.test", "r.test.evil.test/app", false),
        ("http://r.test:5000/v2/team", "r.test:5000/team/app", true),
        ("r.test/team", "r.test/other/team", false),
        ("[::1]:5000", "[::1]:5000/app", true),
    ] {
        assert_eq!(Pattern::new(pattern).matches(&Reference::parse(image).unwrap()), matches, "{pattern} {image}");
    }
}

#[tokio::test]
async fn the_pods_logins_come_before_the_nodes_and_the_specific_before_the_general() {
    let root = tempfile::tempdir().unwrap();
    let user = |name: &str| json!({"username": name, "password": "x"});
    // "node:p:w"
    std::fs::write(root.path().join("config.json"), json!({"auths": {"r.test": {"auth": "bm9kZTpwOnc="}}}).to_string())
        .unwrap();
    let secret = |text: String| {
        let data = [(".dockerconfigjson".to_owned(), k8s_openapi::ByteString(text.into()))].into();
        Arc::new(Secret { type_: Some("kubernetes.io/dockerconfigjson".into()), data: Some(data), ..Secret::default() })
    };
    let auths = json!({"auths": {"*.test": user("any"), "r.test": user("host"), "r.test/team": user("team"), "s.test": user("other")}});
    let mut config = config::Config::default();
    config.root_dir = root.path().into();
    let secrets = [secret("broken".into()), secret(auths.to_string())];
    let logins = Keyring::new(config.fixed(), None)
        .unwrap()
        .logins(&Reference::parse("r.test/team/app:1").unwrap(), &Pod::default(), &secrets)
        .await;
    assert_eq!(
        logins.iter().map(|login| login.auth.username.as_str()).collect::<Vec<_>>(),
        ["team", "host", "any", "node"]
    );
    assert_eq!(logins[3].auth.password, "p:w");
    assert_eq!([&logins[2].owner, &logins[3].owner], [&Owner::Secret { uid: None }, &Owner::Node]);
}

#[test]
fn a_fault_never_quotes_a_password() {
    let error = Logins::parse(br#"{"auths": {"r.test": "hunter2"}}"#).err().unwrap();
    assert_eq!(format!("{error:#}"), r#"a missing or unexpected value at "auths.r.test""#);
}
