//! Registry logins for a pod's images.
