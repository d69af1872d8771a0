//! The Secrets of its namespace that a Stack names. A new value of a `kubernetes` source is a change, as an edit is.
//!
//! All their values are masked: a Stack's status, events and actions quote its services' output, and more people read
//! those than its Secrets. No service need name a secret to print it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;
use octo_core::model::Map;
use octo_core::{Deployment, Project, Result, text};
use serde::Deserialize;
use serde_json::Value;

use super::definitions::Stack;
use super::dispatch::Shared;
use super::resources::Meta;
use crate::api::{Api, Kind};
use crate::manifest::External;
use crate::secrets;

pub(super) struct Sources {
    api: Api,
    /// By the Secret's name.
    keys: Map<Keys>,
    /// The digest of each value that is read, at the last look and if it existed.
    seen: Option<Vec<Option<String>>>,
}

#[derive(Default)]
struct Keys {
    /// `None` stands for all.
    masked: BTreeSet<Option<String>>,
    /// Those that are a secret's source.
    read: BTreeSet<String>,
}

impl Sources {
    /// `project` is the spec as it was loaded, if it could be. Only that has the names which are templates.
    pub fn of(shared: &Shared, stack: &Stack, project: Option<&Project>) -> Self {
        let loaded = || project.into_iter().flat_map(|project| project.stack().secrets.values());
        let places = loaded().filter_map(|it| it.external.then(|| it.name.clone()).or(it.kubernetes.clone()));
        let mut keys = Map::<Keys>::new();
        for place in places.chain(places_as_written(stack)) {
            let key = place.split_once('/').map(|(_, key)| key.to_owned());
            keys.entry(External::named(Kind::Secret, &place).name).or_default().masked.insert(key);
        }
        for (name, key) in loaded().filter_map(|secret| secrets::split(secret.kubernetes.as_ref()?).ok()) {
            keys.entry(name.to_owned()).or_default().read.insert(key.to_owned());
        }
        Self { api: Api::new(shared.resources.0.access.clone(), stack.metadata.home()), keys, seen: None }
    }

    /// The Secrets that secrets are read from.
    pub fn names(&self) -> BTreeSet<String> {
        self.keys.iter().filter(|(_, keys)| !keys.read.is_empty()).map(|(name, _)| name.clone()).collect()
    }

    /// Has `deployment` mask the present values. Tells whether one that is read differs from that at the last look.
    pub async fn look(&mut self, deployment: &Deployment) -> Result<bool> {
        let mut digests = vec![];
        for (name, Keys { masked, read }) in &self.keys {
            let data = self.api.get::<Secret>(name).await?.and_then(|secret| secret.data).unwrap_or_default();
            let is_masked = |key: &String| masked.iter().any(|named| named.as_ref().is_none_or(|named| named == key));
            data.iter().filter(|(key, _)| is_masked(key)).for_each(|(_, value)| deployment.mask(&value.0));
            digests.extend(read.iter().map(|key| data.get(key).map(|value| text::sha256(&value.0))));
        }
        Ok(self.seen.replace(digests.clone()).is_some_and(|seen| seen != digests))
    }
}

/// The `NAME` or `NAME/KEY` of each secret that a spec takes from its namespace, however wrong the rest of it is.
fn places_as_written(stack: &Stack) -> Vec<String> {
    #[derive(Default, Deserialize)]
    struct Outline {
        secrets: Map<Value>,
    }
    let secrets = serde_json::from_str::<Outline>(stack.spec.raw.get()).unwrap_or_default().secrets;
    let place = |(key, secret): (&String, &Value)| {
        let name = secret["name"].as_str().or(secret["external"]["name"].as_str()).unwrap_or(key);
        let external = (!secret["external"].is_null()).then_some(name);
        external.or(secret["kubernetes"].as_str()).map(str::to_owned)
    };
    secrets.iter().filter_map(place).collect()
}
