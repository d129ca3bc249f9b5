//! Volumes, and what the host sees of a container's mounts.

use coracle_proto::cri::*;

use crate::machine::{self, sh};
use crate::node::*;

#[test]
fn each_mount_has_its_own_propagation() {
    machine::run(async {
        let node = Node::start().await;
        for handler in ["runc", "crun"] {
            let folder = format!("/run/{handler}");
            sh(&format!("mkdir -p {folder}/{{private,down,both}}/{{theirs,ours}}"));
            let kinds = [
                ("private", MountPropagation::Private),
                ("down", MountPropagation::HostToContainer),
                ("both", MountPropagation::Bidirectional),
            ];
            let mounts = kinds.map(|(name, kind)| Mount {
                propagation: kind.into(),
                ..mount(&format!("{folder}/{name}"), &format!("/v/{name}"))
            });
            let mut config = ContainerConfig { mounts: mounts.into(), ..script(handler, IDLE) };
            security(&mut config).privileged = true;
            let id = node.run(&node.try_sandbox(pod(handler, namespaces()), handler).await.unwrap(), config).await;
            let cover = |places: &str| {
                format!("for place in {places}; do mount -t tmpfs -o size=64k small $place; touch $place/mark; done")
            };
            sh(&cover(&format!("{folder}/*/ours")));
            node.exec(&id, &cover("/v/*/theirs")).await;
            assert_eq!(node.exec(&id, "cd /v; echo */ours/mark").await, "both/ours/mark down/ours/mark", "{handler}");
            assert_eq!(sh(&format!("cd {folder}; echo */theirs/mark")), "both/theirs/mark", "{handler}");
            assert_eq!(sh("grep -c /run/coracle/stage /proc/self/mounts || true"), "0");
        }
        node.clear().await;
    });
}

#[test]
fn read_only_reaches_submounts_only_when_recursive() {
    machine::run(async {
        sh("mkdir -p /run/tree/sub; mount -t tmpfs -o size=64k small /run/tree/sub");
        let node = Node::start().await;
        for handler in ["runc", "crun"] {
            let top = Mount { readonly: true, ..mount("/run/tree", "/top") };
            let all = Mount { recursive_read_only: true, container_path: "/all".into(), ..top.clone() };
            let config = ContainerConfig { mounts: vec![top, all], ..script(handler, IDLE) };
            let id = node.run(&node.try_sandbox(pod(handler, namespaces()), handler).await.unwrap(), config).await;
            let writable = "for at in /top /top/sub /all /all/sub; do touch $at/new 2>/dev/null && echo $at; done";
            assert_eq!(node.exec(&id, writable).await, "/top/sub", "{handler}");
        }
    });
}

#[test]
fn an_image_can_be_a_volume_whole_or_in_part() {
    machine::run(async {
        let node = Node::start().await;
        let sandbox = node.sandbox("pod").await;
        let volume = |inside: &str, part: &str| Mount {
            image: Some(ImageSpec { image: IMAGE.into(), ..Default::default() }),
            image_sub_path: part.into(),
            ..mount("", inside)
        };
        let mounts = vec![volume("/whole", ""), volume("/part", "../../etc")];
        let id = node.run(&sandbox, ContainerConfig { mounts, ..script("main", IDLE) }).await;
        assert_eq!(
            node.exec(&id, "echo /whole/etc/* /part/*").await,
            "/whole/etc/group /whole/etc/passwd /part/group /part/passwd"
        );
        assert!(node.exec(&id, "touch /whole/new").await.contains("Read-only"));
        for (name, bad, cause) in [
            ("absent", volume("/part", "absent"), "\"absent\""),
            ("proc", mount("/run/some", "/proc/self/attr"), "/proc"),
        ] {
            let refusal = node
                .try_run(&sandbox, ContainerConfig { mounts: vec![bad], ..script(name, "true") })
                .await
                .unwrap_err();
            assert!(refusal.message().contains(cause), "{refusal}");
        }
        node.clear().await;
    });
}

#[test]
fn a_volume_may_hold_a_pinned_mount_namespace() {
    machine::run(async {
        let node = Node::start().await;
        // Namespaces are numbered for each CPU, and only a later one can be pinned.
        sh("mkdir /run/snap; mount -t tmpfs -o size=64k,private small /run/snap; touch /run/snap/pin /run/snap/mark
            for cpu in $(seq 0 $(nproc --all)); do taskset -c $cpu unshare --mount=/run/snap/pin true && exit; done; false");
        let config = ContainerConfig { mounts: vec![mount("/run/snap", "/snap")], ..script("main", IDLE) };
        let id = node.run(&node.sandbox("pod").await, config).await;
        assert_eq!(node.exec(&id, "echo /snap/*").await, "/snap/mark /snap/pin");
        node.clear().await;
    });
}
