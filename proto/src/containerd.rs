//! The two calls of containerd's own API by which its images are read.

use std::collections::BTreeMap;

use bytes::Bytes;

/// The header that names the namespace of a call.
pub const NAMESPACE_HEADER: &str = "containerd-namespace";

#[derive(Clone, PartialEq, prost::Message)]
pub struct ListImagesResponse {
    #[prost(message, repeated, tag = "1")]
    pub images: Vec<Image>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Image {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub labels: BTreeMap<String, String>,
    #[prost(message, optional, tag = "3")]
    pub target: Option<Descriptor>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Descriptor {
    #[prost(string, tag = "1")]
    pub media_type: String,
    #[prost(string, tag = "2")]
    pub digest: String,
    #[prost(uint64, tag = "3")]
    pub size: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ReadContentRequest {
    #[prost(string, tag = "1")]
    pub digest: String,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct ReadContentResponse {
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
}

crate::service! {
    /// The names of images.
    Images, images_routes, "containerd.services.images.v1.Images" {
        unary list "List" (()) -> ListImagesResponse;
    }
}

crate::service! {
    /// Manifests and layers, by their digests.
    Content, content_routes, "containerd.services.content.v1.Content" {
        stream read "Read" (ReadContentRequest) -> ReadContentResponse;
    }
}
