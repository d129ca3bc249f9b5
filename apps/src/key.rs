//! The kinds that a box keeps, and the name of one object.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! kinds {
    ($($kind:ident $version:literal $plural:literal $short:literal;)*) => {
        /// In the order in which objects are applied: what a pod uses comes before the workloads.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Kind { $($kind),* }

        /// Each kind with its name, API version, plural and short name.
        const KINDS: &[(Kind, &str, &str, &str, &str)] = &[$((Kind::$kind, stringify!($kind), $version, $plural, $short)),*];
    };
}

kinds! {
    Namespace "v1" "namespaces" "ns";
    ServiceAccount "v1" "serviceaccounts" "sa";
    Role "rbac.authorization.k8s.io/v1" "roles" "";
    RoleBinding "rbac.authorization.k8s.io/v1" "rolebindings" "";
    ClusterRole "rbac.authorization.k8s.io/v1" "clusterroles" "";
    ClusterRoleBinding "rbac.authorization.k8s.io/v1" "clusterrolebindings" "";
    PodDisruptionBudget "policy/v1" "poddisruptionbudgets" "pdb";
    PriorityClass "scheduling.k8s.io/v1" "priorityclasses" "pc";
    RuntimeClass "node.k8s.io/v1" "runtimeclasses" "";
    StorageClass "storage.k8s.io/v1" "storageclasses" "sc";
    ConfigMap "v1" "configmaps" "cm";
    Secret "v1" "secrets" "";
    PersistentVolume "v1" "persistentvolumes" "pv";
    PersistentVolumeClaim "v1" "persistentvolumeclaims" "pvc";
    NetworkPolicy "networking.k8s.io/v1" "networkpolicies" "netpol";
    Endpoints "v1" "endpoints" "ep";
    EndpointSlice "discovery.k8s.io/v1" "endpointslices" "";
    Service "v1" "services" "svc";
    Pod "v1" "pods" "po";
    ReplicaSet "apps/v1" "replicasets" "rs";
    Deployment "apps/v1" "deployments" "deploy";
    StatefulSet "apps/v1" "statefulsets" "sts";
    DaemonSet "apps/v1" "daemonsets" "ds";
    Job "batch/v1" "jobs" "";
    CronJob "batch/v1" "cronjobs" "cj";
}

/// The part of an `apiVersion` before its slash.
pub fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

impl Kind {
    pub fn all() -> impl Iterator<Item = Self> {
        KINDS.iter().map(|row| row.0)
    }

    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    pub fn api_version(self) -> &'static str {
        KINDS[self as usize].2
    }

    pub fn plural(self) -> &'static str {
        KINDS[self as usize].3
    }

    /// As a manifest spells it.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|kind| kind.name() == name)
    }

    /// In any of kubectl's spellings, such as `deploy`, `Deployments` or `deployment.apps`.
    pub fn typed(word: &str) -> Option<Self> {
        let word = word.split('.').next().filter(|word| !word.is_empty())?;
        let is_meant = |row: &&(Kind, &str, &str, &str, &str)| {
            [row.1, row.3, row.4].iter().any(|spelling| spelling.eq_ignore_ascii_case(word))
        };
        KINDS.iter().find(is_meant).map(|row| row.0)
    }

    pub fn is_namespaced(self) -> bool {
        use Kind::*;
        !matches!(
            self,
            Namespace
                | ClusterRole
                | ClusterRoleBinding
                | PriorityClass
                | RuntimeClass
                | StorageClass
                | PersistentVolume
        )
    }

    pub fn is_workload(self) -> bool {
        self >= Self::Pod
    }

    /// Accounts, roles and the like, which a box accepts so that a chart applies unchanged.
    pub fn is_only_accepted(self) -> bool {
        self < Self::ConfigMap
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub kind: Kind,
    /// Empty for a kind that has none.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        let namespace = if kind.is_namespaced() { namespace } else { "" };
        Self { kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }

    /// As a command takes it, such as `deployment/web -n shop`.
    pub fn argument(&self) -> String {
        let named = format!("{}/{}", self.kind.name().to_lowercase(), self.name);
        if matches!(&*self.namespace, "" | "default") { named } else { format!("{named} -n {}", self.namespace) }
    }
}

/// As kubectl prints it, such as `deployment.apps/web`.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let group = group_of(self.kind.api_version());
        let dot = if group.is_empty() { "" } else { "." };
        write!(f, "{}{dot}{group}/{}", self.kind.name().to_lowercase(), self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_printed_can_be_typed() {
        for kind in Kind::all() {
            let printed = Key::new(kind, "shop", "web").to_string();
            assert_eq!(printed.split_once('/').and_then(|(word, _)| Kind::typed(word)), Some(kind));
        }
        assert_eq!(["STS", "", "ingress"].map(Kind::typed), [Some(Kind::StatefulSet), None, None]);
    }
}
