//! Reading and rotating container logs.
