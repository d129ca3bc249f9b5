//! Flags, the KubeletConfiguration and coracle's own settings.
