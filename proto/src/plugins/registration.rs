//! How a plugin that put its socket in the node's registry folder is asked who it is.

use super::Empty;

crate::service! {
    /// Served by the plugin.
    Registration, registration_routes, "pluginregistration.Registration" {
        unary get_info "GetInfo" (Empty) -> PluginInfo;
        unary notify_registration_status "NotifyRegistrationStatus" (RegistrationStatus) -> Empty;
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct PluginInfo {
    #[prost(string, tag = "1")]
    pub r#type: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub endpoint: String,
    #[prost(string, repeated, tag = "4")]
    pub supported_versions: Vec<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = "1")]
    pub plugin_registered: bool,
    #[prost(string, tag = "2")]
    pub error: String,
}
