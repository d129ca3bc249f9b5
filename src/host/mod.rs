//! What the node does to its machine and tells its service manager.
