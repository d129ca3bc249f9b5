//! Which ConfigMaps and Secrets a pod names.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar, Pod, Volume};

#[derive(Debug, Default, PartialEq)]
pub(super) struct References<'a> {
    pub config_maps: BTreeSet<&'a str>,
    pub secrets: BTreeSet<&'a str>,
}

impl<'a> References<'a> {
    pub fn of(pod: &'a Pod) -> Self {
        let mut found = Self::default();
        let Some(spec) = &pod.spec else { return found };
        found.secrets.extend(spec.image_pull_secrets.iter().flatten().map(|secret| secret.name.as_str()));
        for container in spec.init_containers.iter().flatten().chain(&spec.containers) {
            found.add_environment(&container.env, &container.env_from);
        }
        for container in spec.ephemeral_containers.iter().flatten() {
            found.add_environment(&container.env, &container.env_from);
        }
        spec.volumes.iter().flatten().for_each(|volume| found.add_volume(volume));
        found.config_maps.remove("");
        found.secrets.remove("");
        found
    }

    fn add_environment(&mut self, variables: &'a Option<Vec<EnvVar>>, sources: &'a Option<Vec<EnvFromSource>>) {
        for source in variables.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
            self.config_maps.extend(source.config_map_key_ref.as_ref().map(|key| key.name.as_str()));
            self.secrets.extend(source.secret_key_ref.as_ref().map(|key| key.name.as_str()));
        }
        for source in sources.iter().flatten() {
            self.config_maps.extend(source.config_map_ref.as_ref().map(|map| map.name.as_str()));
            self.secrets.extend(source.secret_ref.as_ref().map(|secret| secret.name.as_str()));
        }
    }

    fn add_volume(&mut self, volume: &'a Volume) {
        self.config_maps.extend(volume.config_map.as_ref().map(|map| map.name.as_str()));
        self.secrets.extend(volume.secret.as_ref().and_then(|secret| secret.secret_name.as_deref()));
        for source in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            self.config_maps.extend(source.config_map.as_ref().map(|map| map.name.as_str()));
            self.secrets.extend(source.secret.as_ref().map(|secret| secret.name.as_str()));
        }
        let csi = volume.csi.as_ref().and_then(|csi| csi.node_publish_secret_ref.as_ref());
        let flex = volume.flex_volume.as_ref().and_then(|flex| flex.secret_ref.as_ref());
        self.secrets.extend(csi.into_iter().chain(flex).map(|secret| secret.name.as_str()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn environment_volumes_and_pull_secrets_all_count() {
        let pod = serde_json::from_value(serde_json::json!({"spec": {
            "imagePullSecrets": [{"name": "pull"}, {"name": ""}],
            "initContainers": [{"name": "a", "envFrom": [{"configMapRef": {"name": "all"}}]}],
            "containers": [{"name": "b", "env": [{"name": "X", "valueFrom": {"secretKeyRef": {"name": "one", "key": "k"}}}]}],
            "volumes": [
                {"name": "c", "projected": {"sources": [{"configMap": {"name": "ca"}}]}},
                {"name": "d", "csi": {"driver": "x", "nodePublishSecretRef": {"name": "login"}}},
            ],
        }}))
        .unwrap();
        let expected = References { config_maps: ["all", "ca"].into(), secrets: ["login", "one", "pull"].into() };
        assert_eq!(References::of(&pod), expected);
    }
}
