//! Gives containers Compose's names, although a replica and its replacement exist side by side for a time.
//!
//! The container that was applied last holds the name. The other stands aside as `ID_NAME`, as under Compose, and
//! gets the name back if the holder is removed. Units are known by their labels, so any rename may be the last step
//! before a crash.

use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};

use crate::client::found;
use crate::containers::{Container, short};
use crate::labels;
use crate::project::Project;

impl Container {
    /// The name it has when it doesn't stand aside.
    pub fn proper_name(&self) -> &str {
        self.name.strip_prefix(short(&self.id)).and_then(|rest| rest.strip_prefix('_')).unwrap_or(&self.name)
    }

    pub fn is_aside(&self) -> bool {
        self.proper_name() != self.name
    }
}

impl Project {
    /// The host name of a replica, which is also its container's name unless `container_name` gives one.
    pub fn replica_name(&self, service: &str, replica: u32) -> String {
        format!("{}-{service}-{}", self.name, replica + 1)
    }

    pub fn name_of(&self, unit: &UnitSpec) -> String {
        let identity = &unit.identity;
        if !identity.role.is_member() {
            return unit.service.container_name.clone().unwrap_or_else(|| format!("{}-{}", self.name, identity.name));
        }
        // Others reach the service by that name, so it is the front's.
        let own = unit.service.container_name.clone().filter(|_| !unit.behind_front);
        own.unwrap_or_else(|| self.replica_name(&identity.service, identity.replica))
    }

    /// Moves the project's container that has `name` aside, unless it is one to `keep`.
    pub async fn vacate(&self, name: &str, keep: impl Fn(&labels::Record) -> bool) -> Result<()> {
        let Some(holder) = self.inspect(name).await? else { return Ok(()) };
        // The engine also takes a name such as `db` for the beginning of an id.
        if holder.name.as_deref().map(|name| name.trim_start_matches('/')) != Some(name) {
            return Ok(());
        }
        if labels::of(&holder, labels::PROJECT) != Some(&self.name) || labels::of(&holder, labels::HASH).is_none() {
            let message = format!("the name {name} is taken by a container that is not of the project {}", self.name);
            return Err(Error::failed(message).with_hint("remove or rename that container, or set `container_name`"));
        }
        if labels::of(&holder, labels::FRONT).is_some() {
            return Err(
                Error::failed(format!("the name {name} is that of a front")).with_hint("set another `container_name`")
            );
        }
        let record = labels::of(&holder, labels::UNIT).and_then(|record| serde_json::from_str(record).ok());
        if record.is_some_and(|record| keep(&record)) {
            return Ok(());
        }
        let id = holder.id.unwrap_or_default();
        self.rename(&id, &format!("{}_{name}", short(&id))).await
    }

    pub async fn take_name(&self, container: &Container, name: &str) -> Result<()> {
        if container.name == name {
            return Ok(());
        }
        self.vacate(name, |_| false).await?;
        self.rename(&container.id, name).await
    }

    /// Passes the name of a container that is about to be removed to one of `others` that stands aside for it.
    pub async fn bequeath_name(&self, leaving: &Container, others: &[Container]) -> Result<()> {
        let name = leaving.proper_name();
        let rivals: Vec<_> =
            others.iter().filter(|other| other.id != leaving.id && other.proper_name() == name).collect();
        match rivals.first() {
            Some(heir) if rivals.iter().all(|rival| rival.is_aside()) => self.take_name(heir, name).await,
            _ => Ok(()),
        }
    }

    async fn rename(&self, id: &str, name: &str) -> Result<()> {
        let options = bollard::query_parameters::RenameContainerOptions { name: name.to_owned() };
        let renamed = self.client.api()?.rename_container(id, options).await;
        found(renamed).map(drop).map_err(self.client.fault(format!("rename a container to {name}")))
    }
}
