//! The Secrets that a Stack's secrets are read from. A new value there is a change, as an edit of the spec is.

use std::collections::BTreeSet;

use octo_core::{Project, Result};

use super::definitions::Stack;
use super::dispatch::Shared;
use super::resources::Meta;
use crate::api::{Api, Kind};
use crate::secrets;

pub(super) struct Sources {
    api: Api,
    names: BTreeSet<String>,
    /// The version of each at the last look, if it existed.
    seen: Option<Vec<Option<String>>>,
}

impl Sources {
    pub fn of(shared: &Shared, stack: &Stack, project: Option<&Project>) -> Self {
        let secrets = project.into_iter().flat_map(|project| project.stack().secrets.values());
        let places = secrets.filter_map(|secret| secrets::split(secret.kubernetes.as_ref()?).ok());
        let api = Api::new(shared.resources.0.access.clone(), stack.metadata.home());
        Self { api, names: places.map(|(name, _)| name.to_owned()).collect(), seen: None }
    }

    /// Whether one was written since the last call.
    pub async fn have_changed(&mut self) -> Result<bool> {
        let mut versions = vec![];
        for name in &self.names {
            versions.push(self.api.metadata(Kind::Secret, name).await?.and_then(|meta| meta.resource_version));
        }
        Ok(self.seen.replace(versions.clone()).is_some_and(|seen| seen != versions))
    }
}
