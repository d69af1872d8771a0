//! Objects of a backend that a stack brings beside its services.

use std::collections::BTreeSet;

use async_trait::async_trait;
use serde_json::Value as Json;

use crate::Result;
use crate::model::{report, words};

/// Keeps objects that the user has written for the backend. A revision holds them, so going back restores them.
#[async_trait]
pub trait Objects: Send + Sync {
    /// Those that the operator's keys name now. It doesn't contact the backend.
    fn read(&self) -> Result<Vec<Json>>;

    /// What [`Objects::apply`] and [`Objects::prune`] would do. It writes nothing.
    async fn plan(&self, wanted: &[Json], in_use: &BTreeSet<String>) -> Result<Vec<ObjectChange>>;

    /// Makes `wanted` exist as they are written.
    async fn apply(&self, wanted: &[Json]) -> Result<Vec<ObjectChange>>;

    /// Removes those that it has applied and that aren't `wanted`, but for the secrets that are `in_use`.
    async fn prune(&self, wanted: &[Json], in_use: &BTreeSet<String>) -> Result<Vec<ObjectChange>>;
}

report! {
    /// What is done to one of a stack's [`Objects`].
    pub struct ObjectChange {
        /// What the backend calls it.
        name: String,
        /// What is done.
        action: ObjectAction,
    }
}

words! {
    /// What is done to an object.
    pub enum ObjectAction {
        Create = "create",
        Update = "update",
        Remove = "remove",
    }
}

impl ObjectChange {
    /// A change from its parts.
    pub fn new(name: impl Into<String>, action: ObjectAction) -> Self {
        Self { name: name.into(), action }
    }
}
