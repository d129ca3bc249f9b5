//! Node plugins for dynamic resource allocation. Versions v1 and v1beta1 have the same messages.

use std::collections::BTreeMap;

use super::Empty;

crate::service! {
    /// Makes the devices of a claim usable on the node.
    DraPlugin, dra_routes, "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin" {
        unary node_prepare_resources "NodePrepareResources" (Claims) -> NodePrepareResourcesResponse;
        unary node_unprepare_resources "NodeUnprepareResources" (Claims) -> NodeUnprepareResourcesResponse;
    }
}

crate::service! {
    /// [`DraPlugin`] under the name that drivers built before Kubernetes 1.34 serve.
    DraPluginBeta, dra_beta_routes, "k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin" {
        unary node_prepare_resources "NodePrepareResources" (Claims) -> NodePrepareResourcesResponse;
        unary node_unprepare_resources "NodeUnprepareResources" (Claims) -> NodeUnprepareResourcesResponse;
    }
}

crate::service! {
    /// Tells of the health of a driver's devices. A driver need not serve it.
    DraHealth, dra_health_routes, "v1.DRAResourceHealth" {
        stream node_watch_resources "NodeWatchResources" (Empty) -> NodeWatchResourcesResponse;
    }
}

crate::service! {
    /// [`DraHealth`] under the name that drivers built before Kubernetes 1.37 serve.
    DraHealthAlpha, dra_health_alpha_routes, "v1alpha1.DRAResourceHealth" {
        stream node_watch_resources "NodeWatchResources" (Empty) -> NodeWatchResourcesResponse;
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct NodeWatchResourcesResponse {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<DeviceHealth>,
}

pub const HEALTHY: i32 = 1;
pub const UNHEALTHY: i32 = 2;

#[derive(Clone, PartialEq, prost::Message)]
pub struct DeviceHealth {
    #[prost(message, optional, tag = "1")]
    pub device: Option<DeviceIdentifier>,
    /// [`HEALTHY`], [`UNHEALTHY`] or unknown.
    #[prost(int32, tag = "2")]
    pub health: i32,
    #[prost(int64, tag = "4")]
    pub health_check_timeout_seconds: i64,
    #[prost(string, tag = "5")]
    pub message: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct DeviceIdentifier {
    #[prost(string, tag = "1")]
    pub pool_name: String,
    #[prost(string, tag = "2")]
    pub device_name: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Claims {
    #[prost(message, repeated, tag = "1")]
    pub claims: Vec<Claim>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct NodePrepareResourcesResponse {
    #[prost(btree_map = "string, message", tag = "1")]
    pub claims: BTreeMap<String, NodePrepareResourceResponse>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct NodePrepareResourceResponse {
    #[prost(message, repeated, tag = "1")]
    pub devices: Vec<Device>,
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Device {
    #[prost(string, repeated, tag = "1")]
    pub request_names: Vec<String>,
    #[prost(string, tag = "2")]
    pub pool_name: String,
    #[prost(string, tag = "3")]
    pub device_name: String,
    #[prost(string, repeated, tag = "4")]
    pub cdi_device_ids: Vec<String>,
    #[prost(string, optional, tag = "5")]
    pub share_id: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct NodeUnprepareResourcesResponse {
    #[prost(btree_map = "string, message", tag = "1")]
    pub claims: BTreeMap<String, NodeUnprepareResourceResponse>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct NodeUnprepareResourceResponse {
    #[prost(string, tag = "1")]
    pub error: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Claim {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub name: String,
}
