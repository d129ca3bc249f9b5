//! A running `coracle runtime`, and short ways to ask it for things.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;

use coracle_proto::Status;
use coracle_proto::cri::*;

use crate::machine::{BINARY, eventually, sh};

pub const IMAGE: &str = "example.test/busybox:1";
pub const IDLE: &str = "trap 'exit 0' TERM; sleep 86400 & wait";
const SOCKET: &str = "/run/coracle/cri.sock";

pub struct Node {
    pub daemon: Child,
    pub cri: Arc<dyn RuntimeService>,
}

pub fn namespaces() -> NamespaceOption {
    NamespaceOption { pid: NamespaceMode::Container.into(), ..Default::default() }
}

pub fn pod(name: &str, namespaces: NamespaceOption) -> PodSandboxConfig {
    let security =
        LinuxSandboxSecurityContext { namespace_options: Some(namespaces), privileged: true, ..Default::default() };
    PodSandboxConfig {
        metadata: Some(PodSandboxMetadata {
            name: name.into(),
            uid: name.into(),
            namespace: "test".into(),
            attempt: 0,
        }),
        hostname: name.into(),
        log_directory: "/var/log/pods".into(),
        linux: Some(LinuxPodSandboxConfig { security_context: Some(security), ..Default::default() }),
        ..Default::default()
    }
}

/// A container that runs a script, with a cap on its memory.
pub fn script(name: &str, script: &str) -> ContainerConfig {
    let resources = LinuxContainerResources { memory_limit_in_bytes: 64 << 20, ..Default::default() };
    ContainerConfig {
        metadata: Some(ContainerMetadata { name: name.into(), attempt: 0 }),
        image: Some(ImageSpec { image: IMAGE.into(), ..Default::default() }),
        command: ["sh", "-c", script].map(String::from).into(),
        log_path: format!("{name}.log"),
        linux: Some(LinuxContainerConfig { resources: Some(resources), security_context: None }),
        ..Default::default()
    }
}

pub fn security(config: &mut ContainerConfig) -> &mut LinuxContainerSecurityContext {
    config.linux.get_or_insert_default().security_context.get_or_insert_default()
}

pub fn mount(host: &str, inside: &str) -> Mount {
    Mount { host_path: host.into(), container_path: inside.into(), ..Default::default() }
}

/// The text of each record in a container's log.
pub fn log(name: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("/var/log/pods/{name}.log")).unwrap();
    let whole = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    whole.map(|line| line.splitn(4, ' ').nth(3).unwrap().to_owned()).collect()
}

/// The machine's live processes with this name.
pub fn processes(name: &str) -> Vec<i32> {
    let stats =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("stat")).ok());
    let named = stats.filter(|stat| stat.contains(&format!(" ({name}) ")) && !stat.contains(") Z "));
    named.filter_map(|stat| stat.split(' ').next()?.parse().ok()).collect()
}

/// A half of the keeper, once no worker is beside it.
pub async fn keeper(name: &str) -> i32 {
    eventually(name, async || <[i32; 1]>::try_from(processes(name)).ok()).await[0]
}

impl Node {
    pub async fn start() -> Self {
        Self::start_binary(BINARY).await
    }

    pub async fn start_binary(binary: &str) -> Self {
        if !Path::new("/var/lib/coracle").exists() {
            sh(r#"mkdir -p /etc/coracle
                echo "network: {builtin: true, subnets: [10.88.0.0/24]}" >/etc/coracle/config.yaml
                echo "runtimeHandlers: {crun: {path: $(command -v crun)}, real-runc: {path: $(command -v runc)}}" >>/etc/coracle/config.yaml
                "$LAB_HOME/archive.py" /run/busybox.tar; "$LAB_NODE" images import /run/busybox.tar"#);
        }
        let daemon = Command::new(binary).arg("runtime").spawn().unwrap();
        let cri = Cri::remote(Path::new(SOCKET), Path::new(SOCKET)).runtime;
        eventually("the socket", async || cri.version(Default::default()).await.ok()).await;
        Self { daemon, cri }
    }

    pub fn kill(mut self) {
        self.daemon.kill().unwrap();
        self.daemon.wait().unwrap();
    }

    pub async fn try_sandbox(&self, config: PodSandboxConfig, handler: &str) -> Result<String, Status> {
        let request = RunPodSandboxRequest { config: Some(config), runtime_handler: handler.into() };
        Ok(self.cri.run_pod_sandbox(request).await?.pod_sandbox_id)
    }

    pub async fn sandbox(&self, name: &str) -> String {
        self.try_sandbox(pod(name, namespaces()), "").await.unwrap()
    }

    pub async fn create(&self, sandbox: &str, config: ContainerConfig) -> Result<String, Status> {
        let request =
            CreateContainerRequest { pod_sandbox_id: sandbox.into(), config: Some(config), sandbox_config: None };
        Ok(self.cri.create_container(request).await?.container_id)
    }

    pub async fn try_run(&self, sandbox: &str, config: ContainerConfig) -> Result<String, Status> {
        let container_id = self.create(sandbox, config).await?;
        self.cri.start_container(StartContainerRequest { container_id: container_id.clone() }).await?;
        Ok(container_id)
    }

    pub async fn run(&self, sandbox: &str, config: ContainerConfig) -> String {
        self.try_run(sandbox, config).await.unwrap()
    }

    pub async fn status(&self, id: &str) -> ContainerStatus {
        let request = ContainerStatusRequest { container_id: id.into(), verbose: false };
        self.cri.container_status(request).await.unwrap().status.unwrap()
    }

    pub async fn exited(&self, id: &str) -> ContainerStatus {
        eventually("an exit", async || Some(self.status(id).await).filter(|it| it.state() == ContainerState::Exited))
            .await
    }

    pub async fn try_exec(&self, id: &str, script: &str, timeout: i64) -> Result<ExecSyncResponse, Status> {
        let cmd = ["sh", "-c", script].map(String::from).into();
        self.cri.exec_sync(ExecSyncRequest { container_id: id.into(), cmd, timeout }).await
    }

    /// Both outputs of a script, without the last newline.
    pub async fn exec(&self, id: &str, script: &str) -> String {
        let result = self.try_exec(id, script, 60).await.unwrap();
        String::from_utf8([result.stdout, result.stderr].concat()).unwrap().trim_end().into()
    }

    pub async fn sandboxes(&self) -> Vec<PodSandbox> {
        self.cri.list_pod_sandbox(Default::default()).await.unwrap().items
    }

    /// Removes every sandbox, and checks that nothing of them stays on the machine.
    pub async fn clear(&self) {
        for sandbox in self.sandboxes().await {
            self.cri.remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id: sandbox.id }).await.unwrap();
        }
        let leftovers = "find /sys/fs/cgroup -type d -regextype egrep -regex '.*/[0-9a-f]{64}'
            find /run/netns /run/coracle/{sandboxes,containers,stage} /var/lib/coracle/{sandboxes,containers,trash} -mindepth 1 || true
            grep -E ' /run/(coracle|netns)/' /proc/self/mounts || true
            ip -o link show type veth | grep ' master ' || true";
        let mut last = String::new();
        eventually("nothing to be left", async || {
            let now = sh(leftovers);
            if now != std::mem::replace(&mut last, now.clone()) {
                println!("left: {now}");
            }
            now.is_empty().then_some(())
        })
        .await;
        assert_eq!([processes("sleep"), processes("pause")].concat(), [0; 0]);
    }
}
