//! Requests and answers. One message stands for all that have the same fields.

use std::collections::BTreeMap;

use super::*;

#[derive(Clone, PartialEq, prost::Message)]
pub struct RegisterRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub index: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ConfigureRequest {
    #[prost(string, tag = "1")]
    pub config: String,
    #[prost(string, tag = "2")]
    pub runtime_name: String,
    #[prost(string, tag = "3")]
    pub runtime_version: String,
    #[prost(int64, tag = "4")]
    pub registration_timeout_ms: i64,
    #[prost(int64, tag = "5")]
    pub request_timeout_ms: i64,
    #[prost(string, tag = "6")]
    pub nri_version: String,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ConfigureResponse {
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SynchronizeResponse {
    #[prost(message, repeated, tag = "1")]
    pub update: Vec<Update>,
    #[prost(bool, tag = "2")]
    pub more: bool,
}

/// Of each event but UpdatePodSandbox.
#[derive(Clone, PartialEq, prost::Message)]
pub struct EventRequest {
    #[prost(message, required, tag = "1")]
    pub pod: PodSandbox,
    #[prost(message, optional, tag = "2")]
    pub container: Option<Container>,
    #[prost(message, optional, tag = "3")]
    pub resources: Option<Resources>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct UpdatePodRequest {
    #[prost(message, required, tag = "1")]
    pub pod: PodSandbox,
    #[prost(message, optional, tag = "2")]
    pub overhead: Option<Resources>,
    #[prost(message, optional, tag = "3")]
    pub resources: Option<Resources>,
}

/// What plugins built before NRI 0.12 get in place of the events that have no answer.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StateChange {
    #[prost(int32, tag = "1")]
    pub event: i32,
    #[prost(message, required, tag = "2")]
    pub pod: PodSandbox,
    #[prost(message, optional, tag = "3")]
    pub container: Option<Container>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct CreateResponse {
    #[prost(message, required, tag = "1")]
    pub adjust: Adjustment,
    #[prost(message, repeated, tag = "2")]
    pub update: Vec<Update>,
    #[prost(message, repeated, tag = "3")]
    pub evict: Vec<Eviction>,
}

/// The answer to UpdateContainer and StopContainer, and both the request and the answer of UpdateContainers.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Updates {
    #[prost(message, repeated, tag = "1")]
    pub update: Vec<Update>,
    #[prost(message, repeated, tag = "2")]
    pub evict: Vec<Eviction>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ValidateRequest {
    #[prost(message, required, tag = "1")]
    pub pod: PodSandbox,
    #[prost(message, required, tag = "2")]
    pub container: Container,
    #[prost(message, required, tag = "3")]
    pub adjust: Adjustment,
    #[prost(message, repeated, tag = "4")]
    pub update: Vec<Update>,
    #[prost(message, required, tag = "5")]
    pub owners: Owners,
    #[prost(message, repeated, tag = "6")]
    pub plugins: Vec<RegisterRequest>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ValidateResponse {
    #[prost(bool, tag = "1")]
    pub reject: bool,
    #[prost(string, tag = "2")]
    pub reason: String,
}

/// Which plugin has set each field, by container.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Owners {
    #[prost(btree_map = "string, message", tag = "1")]
    pub containers: BTreeMap<String, FieldOwners>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct FieldOwners {
    #[prost(btree_map = "int32, string", tag = "1")]
    pub simple: BTreeMap<i32, String>,
    #[prost(btree_map = "int32, message", tag = "2")]
    pub compound: BTreeMap<i32, EntryOwners>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct EntryOwners {
    #[prost(btree_map = "string, string", tag = "1")]
    pub owners: BTreeMap<String, String>,
}
