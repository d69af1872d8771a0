//! The Secrets that a Stack's secrets are read from. A new value there is a change, as an edit of the spec is.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;
use octo_core::model::Map;
use octo_core::{Project, Result, text};

use super::definitions::Stack;
use super::dispatch::Shared;
use super::resources::Meta;
use crate::api::Api;
use crate::secrets;

pub(super) struct Sources {
    api: Api,
    /// The keys that are read, by their Secret's name.
    keys: Map<BTreeSet<String>>,
    /// The digest of each value at the last look, if it existed.
    seen: Option<Vec<Option<String>>>,
}

impl Sources {
    pub fn of(shared: &Shared, stack: &Stack, project: Option<&Project>) -> Self {
        let secrets = project.into_iter().flat_map(|project| project.stack().secrets.values());
        let mut keys = Map::<BTreeSet<String>>::new();
        for (name, key) in secrets.filter_map(|secret| secrets::split(secret.kubernetes.as_ref()?).ok()) {
            keys.entry(name.to_owned()).or_default().insert(key.to_owned());
        }
        Self { api: Api::new(shared.resources.0.access.clone(), stack.metadata.home()), keys, seen: None }
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.keys.keys().cloned().collect()
    }

    /// Whether a value differs from that at the last call.
    pub async fn have_changed(&mut self) -> Result<bool> {
        let mut digests = vec![];
        for (name, keys) in &self.keys {
            let data = self.api.get::<Secret>(name).await?.and_then(|secret| secret.data).unwrap_or_default();
            digests.extend(keys.iter().map(|key| data.get(key).map(|value| text::sha256(&value.0))));
        }
        Ok(self.seen.replace(digests.clone()).is_some_and(|seen| seen != digests))
    }
}
