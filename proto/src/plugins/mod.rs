//! The protocols between the kubelet and its plugins.
