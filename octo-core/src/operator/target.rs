//! One of a deployment's operators, and the volumes at its destination.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::unreachable::Unreachable;
use super::{Capabilities, Granularity, Identity, Layout, Operator, Placement, Removal};
use crate::model::{Map, Mount, Service, Volume};
use crate::{Error, ErrorKind, Result, files, text};

/// One of a deployment's operators.
pub(crate) struct Target {
    pub operator: Arc<dyn Operator>,
    pub placement: Placement,
    pub state_dir: PathBuf,
}

impl Target {
    /// The service in whose pods `service` runs here, if it is a sidecar.
    pub fn sidecar_owner<'a>(&self, service: &'a Service) -> Option<&'a str> {
        service.network_owner().filter(|_| self.placement.capabilities.sidecars)
    }

    pub fn has_workloads(&self) -> bool {
        self.placement.capabilities.granularity == Granularity::Workload
    }

    /// Removes the secrets and configs of a unit that is gone, in case its operator has left them on this host.
    pub fn remove_files(&self, unit: &Identity) -> Result<()> {
        match &self.placement.layout {
            Layout::Host { files, .. } if text::is_name(&unit.name) => crate::files::remove(&files.join(&unit.name)),
            Layout::Host { .. } | Layout::Network { .. } => Ok(()),
        }
    }

    /// What its backend calls a volume. A host knows it by its key.
    pub fn volume_name(&self, (key, volume): (&String, &Volume)) -> String {
        if self.placement.layout.is_host() { key.clone() } else { self.operator.volume_name(key, volume) }
    }

    /// Whether two declarations mean one volume.
    pub fn is_same_volume(&self, one: (&String, &Volume), other: (&String, &Volume)) -> bool {
        self.volume_name(one) == self.volume_name(other)
    }

    /// Whether two declarations that name different volumes get the same one on this backend.
    pub fn confuses(&self, one: (&String, &Volume), other: (&String, &Volume)) -> bool {
        // To give the backend's own name, or to say `external`, is to ask for what is there.
        let asks_for_it = |declared: (&String, &Volume)| {
            declared.1.external || (!self.placement.layout.is_host() && declared.1.name == self.volume_name(declared))
        };
        one.1.name != other.1.name && self.is_same_volume(one, other) && !asks_for_it(one) && !asks_for_it(other)
    }

    /// Whether `service` binds the folder of the volume `key`, or something in it.
    pub fn is_bound_by(&self, key: &str, service: &Service) -> bool {
        let Layout::Host { volumes, .. } = &self.placement.layout else { return false };
        service.volumes.iter().filter_map(Mount::bound_path).any(|path| Path::new(path).starts_with(volumes.join(key)))
    }

    /// The keys of its named volumes that hold something.
    pub async fn volume_keys(&self) -> Result<BTreeSet<String>> {
        let mut keys = BTreeSet::from_iter(self.operator.volumes().await?);
        if let Layout::Host { volumes, .. } = &self.placement.layout {
            let folders = std::fs::read_dir(volumes).into_iter().flatten().flatten();
            let used =
                folders.filter(|it| std::fs::read_dir(it.path()).map_or(true, |mut inside| inside.next().is_some()));
            keys.extend(used.filter_map(|folder| folder.file_name().into_string().ok()));
        }
        Ok(keys)
    }

    /// Whether the named volume surely doesn't exist.
    pub async fn lacks_volume(&self, key: &str, volume: &Volume) -> Result<bool> {
        match &self.placement.layout {
            Layout::Host { volumes, .. } => Ok(matches!(volumes.join(key).try_exists(), Ok(false))),
            Layout::Network { .. } => self.operator.lacks_volume(key, volume).await,
        }
    }

    pub async fn delete_volume(&self, key: &str, volume: &Volume) -> Result<Removal> {
        let removal = self.operator.remove_volume(key, volume).await;
        let Layout::Host { volumes, .. } = &self.placement.layout else { return removal };
        match removal {
            Ok(stays @ (Removal::Elsewhere | Removal::Foreign | Removal::InUse)) => return Ok(stays),
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            _ => {}
        }
        let folder = volumes.join(key);
        match folder.symlink_metadata() {
            Ok(found) if found.is_symlink() => Ok(Removal::Elsewhere),
            Ok(_) => files::remove(&folder).map(|()| Removal::Deleted),
            Err(_) => Ok(Removal::Absent),
        }
    }

    /// A target that answers every call with `error`.
    pub fn unreachable(operator: &str, destination: &str, error: Error) -> Self {
        let names = vec![operator.to_owned()];
        let placement = Placement {
            names,
            layout: Layout::network("", false),
            capabilities: Capabilities::default(),
            address: None,
            has_fronts: false,
        };
        let operator = Arc::new(Unreachable { destination: destination.to_owned(), error });
        Self { operator, placement, state_dir: PathBuf::new() }
    }
}

/// What stands for the anonymous volumes of `service` in [`Deployment::existing_data`]. No key is spelled like it.
pub(crate) fn anonymous_data(service: &str) -> String {
    format!("{service}:")
}

/// The target of this name. The top-level operator's is empty.
pub(crate) fn find_target<'a>(targets: &'a Map<Target>, name: &str) -> Result<&'a Target> {
    targets.get(name).ok_or_else(|| {
        Error::state(format!("the target `{name}` is not known on this host"))
            .with_hint("name it under `octoctl.targets` again")
    })
}
