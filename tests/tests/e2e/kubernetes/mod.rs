//! The Kubernetes operator, against a real cluster.
