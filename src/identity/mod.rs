//! The node's client and serving certificates.
