//! A pod's volumes.
