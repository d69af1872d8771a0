//! Compose's labels and ours, and the project's containers as they tell of them.

use std::collections::{BTreeSet, HashMap};

use bollard::models::{ContainerInspectResponse, ContainerSummary, ContainerSummaryStateEnum};
use bollard::query_parameters::ListContainersOptions;
use octo_core::operator::Identity;
use octo_core::{Result, text};
use serde::{Deserialize, Serialize};

use crate::client::{filters, found};
use crate::project::Project;

pub(crate) const PROJECT: &str = "com.docker.compose.project";
pub(crate) const SERVICE: &str = "com.docker.compose.service";
pub(crate) const NUMBER: &str = "com.docker.compose.container-number";
pub(crate) const ONE_OFF: &str = "com.docker.compose.oneoff";
pub(crate) const HASH: &str = "com.docker.compose.config-hash";
pub(crate) const NETWORK: &str = "com.docker.compose.network";
pub(crate) const VOLUME: &str = "com.docker.compose.volume";
/// On a container: its [`Record`], as JSON.
pub(crate) const UNIT: &str = "dev.octocompose.unit";
/// On an anonymous volume: the project.
pub(crate) const ANONYMOUS: &str = "dev.octocompose.anonymous";
/// On a volume that holds a unit's files, and on a container that only serves to fill a volume: the project.
pub(crate) const STAGING: &str = "dev.octocompose.staging";
/// On a named volume: its folder under `volume_path`.
pub(crate) const FOLDER: &str = "dev.octocompose.folder";

/// What we store with a container. Fields are only ever added.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    pub identity: Identity,
    /// Where its own anonymous volumes are mounted.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub anonymous: BTreeSet<String>,
    /// The ids of other services' containers whose namespaces it shares.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub shares: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub networks: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub fronted: BTreeSet<u16>,
}

/// A container of the project, as the engine lists it.
#[derive(Clone, Debug)]
pub(crate) struct Container {
    pub id: String,
    pub name: String,
    /// For one that Compose made it holds only an identity, which is made up.
    pub record: Record,
    pub foreign: bool,
    /// This may lag behind an inspection.
    pub state: ContainerSummaryStateEnum,
    pub created: i64,
}

impl Container {
    fn listed(summary: ContainerSummary) -> Option<Self> {
        let (id, labels) = (summary.id?, summary.labels?);
        let own = labels.get(UNIT).and_then(|record| serde_json::from_str::<Record>(record).ok());
        // Labels are inherited from an image, so one committed from our container gives Compose's a stale record.
        let own = own.filter(|record| labels.get(HASH) == Some(&record.identity.hash));
        let foreign = own.is_none();
        let record = own.or_else(|| Some(Record { identity: of_compose(&id, &labels)?, ..Record::default() }))?;
        // A legacy link adds a name such as `/web/db`.
        let name =
            summary.names?.iter().map(|name| name.trim_start_matches('/')).find(|name| !name.contains('/'))?.into();
        let state = summary.state.unwrap_or(ContainerSummaryStateEnum::EMPTY);
        Some(Self { id, name, record, foreign, state, created: summary.created.unwrap_or_default() })
    }

    pub fn identity(&self) -> &Identity {
        &self.record.identity
    }

    pub fn is_running(&self) -> bool {
        self.state == ContainerSummaryStateEnum::RUNNING
    }
}

/// The identity of a service's container that Compose made. Its one-offs are none of our business.
fn of_compose(id: &str, labels: &HashMap<String, String>) -> Option<Identity> {
    labels.get(ONE_OFF).filter(|one_off| one_off.eq_ignore_ascii_case("false"))?;
    let number: u32 = labels.get(NUMBER)?.parse().ok()?;
    let mut identity = Identity::default();
    identity.service = labels.get(SERVICE)?.clone();
    identity.replica = number.saturating_sub(1);
    identity.hash = text::sha256(id)[..32].to_owned();
    identity.name = format!("{}-{number}-compose-{}", identity.service, short(id));
    Some(identity)
}

/// An id as `docker ps` shows it.
pub(crate) fn short(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

/// The value of one of a container's labels.
pub(crate) fn of<'a>(container: &'a ContainerInspectResponse, label: &str) -> Option<&'a str> {
    container.config.as_ref()?.labels.as_ref()?.get(label).map(String::as_str)
}

impl Project {
    /// The filter for things whose `label` names this project.
    pub fn labelled(&self, label: &str) -> (&'static str, String) {
        ("label", format!("{label}={}", self.name))
    }

    /// The containers of the project or of one service: running ones first, then the newest.
    pub async fn containers(&self, service: Option<&str>) -> Result<Vec<Container>> {
        let service = service.map(|service| ("label", format!("{SERVICE}={service}")));
        let filters = filters([self.labelled(PROJECT)].into_iter().chain(service));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed = self.client.api()?.list_containers(Some(options)).await;
        let listed = listed.map_err(self.client.fault("list containers"))?;
        let mut containers: Vec<_> = listed.into_iter().filter_map(Container::listed).collect();
        containers.sort_by_key(|container| (!container.is_running(), -container.created));
        Ok(containers)
    }

    /// All about a container, if it exists.
    pub async fn inspect(&self, id: &str) -> Result<Option<ContainerInspectResponse>> {
        let answer = self.client.api()?.inspect_container(id, None).await;
        found(answer).map_err(self.client.fault(format!("inspect the container {id}")))
    }
}
