//! Which services a command of Compose's means: those of its files, and not all that were started from them.

use std::collections::BTreeSet;

use super::origin::{Caller, Files};
use super::{Deployment, Related};
use crate::Result;
use crate::model::{Map, Service};
use crate::revision::{order, unknown_service};

impl Deployment {
    /// `names` with what is `related` to them; without any, the active services of the files that it was opened from.
    ///
    /// Without files it goes by what exists, and gives `None` for no names.
    pub async fn select(&self, names: &[String], related: Related) -> Result<Option<Vec<String>>> {
        self.hosted(async {
            let services = match self.active_services() {
                Some(services) => services,
                None if names.is_empty() => return Ok(None),
                None => {
                    let service = |it: crate::operator::Container| {
                        (it.service, Service { depends_on: it.depends_on, ..Service::default() })
                    };
                    super::containers::list(self).await?.into_iter().map(service).collect()
                }
            };
            if let Some(name) = names.iter().find(|name| !services.contains_key(*name)) {
                return Err(unknown_service(name, services.keys()));
            }
            let selected: BTreeSet<String> = match related {
                _ if names.is_empty() => services.keys().cloned().collect(),
                Related::None => names.iter().cloned().collect(),
                Related::Dependencies => order::with_dependencies(&services, names),
            };
            Ok(Some(Vec::from_iter(selected)))
        })
        .await
    }

    /// Nothing but their dependencies is filled in, so that a stack with a wrong value can still be stopped.
    pub(super) fn active_services(&self) -> Option<Map<Service>> {
        let Some(Caller { files: Files::Loaded(loaded), .. }) = &self.0.caller else { return None };
        let service = |(name, depends_on)| (name, Service { depends_on, ..Service::default() });
        Some(loaded.active_services(&self.site().placements()).into_iter().map(service).collect())
    }
}
