//! The ConfigMaps, Secrets and tokens that pods use.
