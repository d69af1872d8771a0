//! A Stack's status, events and actions quote its services' output, and more people read those than its Secrets.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;
use octo_core::model::Map;
use octo_core::{Deployment, Project, Result};
use serde::Deserialize;
use serde_json::Value;

use super::definitions::Stack;
use super::dispatch::Shared;
use super::resources::Meta;
use crate::api::{Api, Kind};
use crate::manifest::External;

/// The secrets that a spec takes from its namespace, however wrong the rest of it is. No service need name one to print it.
pub(super) struct Externals {
    api: Api,
    /// Each is `NAME` or `NAME/KEY`.
    written: BTreeSet<String>,
}

impl Externals {
    pub fn of(shared: &Shared, stack: &Stack) -> Self {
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
        let api = Api::new(shared.resources.0.access.clone(), stack.metadata.home());
        Self { api, written: secrets.iter().filter_map(place).collect() }
    }

    /// With those of the spec as it was loaded, whose names may have been templates.
    pub fn and_of(mut self, project: Option<&Project>) -> Self {
        let secrets = project.into_iter().flat_map(|project| project.stack().secrets.values());
        self.written.extend(secrets.filter_map(|it| it.external.then(|| it.name.clone()).or(it.kubernetes.clone())));
        self
    }

    /// Has `deployment` mask the values that they have now.
    pub async fn teach(&self, deployment: &Deployment) -> Result<()> {
        for written in &self.written {
            let key = written.split_once('/').map(|(_, key)| key);
            let secret = self.api.get::<Secret>(&External::named(Kind::Secret, written).name).await?;
            let values = secret.and_then(|secret| secret.data).into_iter().flatten();
            values.filter(|(own, _)| key.is_none_or(|key| key == own)).for_each(|(_, value)| deployment.mask(&value.0));
        }
        Ok(())
    }
}
