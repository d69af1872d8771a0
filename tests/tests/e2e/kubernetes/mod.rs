//! The Kubernetes operator, against the lab's cluster.

mod operator;
