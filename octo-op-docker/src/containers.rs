//! Finds the project's containers, ours and Compose's, by their labels.

use std::collections::{BTreeSet, HashMap};

use bollard::models::{ContainerInspectResponse, ContainerSummary, ContainerSummaryStateEnum};
use octo_core::model::{Dependency, Map};
use octo_core::operator::{Identity, Origin};
use octo_core::{Result, text};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::client::{encoded, filters};
use crate::labels::{self, CONFIG_FILES, FRONT, NUMBER, ONE_OFF, PROJECT, Record, SERVICE, WORKING_DIR};
use crate::project::Project;

/// A container of the project, as the engine lists it.
#[derive(Clone, Debug)]
pub(crate) struct Container {
    pub id: String,
    pub name: String,
    /// For one that Compose made it holds only its origin, and an identity that is made up.
    pub record: Record,
    pub foreign: bool,
    /// Compose has made it, and its record is in the ledger.
    pub adopted: bool,
    pub depends_on: Map<Dependency>,
    /// This may lag behind an inspection.
    pub state: ContainerSummaryStateEnum,
    pub created: i64,
    /// The names of the volumes that it mounts.
    pub volumes: BTreeSet<String>,
}

impl Container {
    fn listed(summary: ContainerSummary) -> Option<Self> {
        let (id, labels) = (summary.id?, summary.labels?);
        if labels.contains_key(FRONT) {
            return None;
        }
        let own = Record::of(&labels);
        let foreign = own.is_none();
        let mut record = own.or_else(|| Some(Record { identity: of_compose(&id, &labels)?, ..Record::default() }))?;
        record.origin = record.origin.or_else(|| origin_in(&labels, foreign));
        let name = own_name(&summary.names?)?;
        let state = summary.state.unwrap_or(ContainerSummaryStateEnum::EMPTY);
        let depends_on = labels::dependencies(&labels);
        Some(Self {
            id,
            name,
            record,
            foreign,
            adopted: false,
            depends_on,
            state,
            created: summary.created.unwrap_or_default(),
            volumes: summary.mounts.into_iter().flatten().filter_map(|mount| mount.name).collect(),
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.record.identity
    }

    pub fn is_running(&self) -> bool {
        self.state == ContainerSummaryStateEnum::RUNNING
    }
}

/// What Compose's labels tell. Ours may name a Compose file of their folder there, whichever files they came from.
pub(crate) fn origin_in(labels: &HashMap<String, String>, is_foreign: bool) -> Option<Origin> {
    let files = labels.get(CONFIG_FILES).filter(|_| is_foreign).into_iter().flat_map(|files| files.split(','));
    Some(Origin::new(labels.get(WORKING_DIR).filter(|dir| !dir.is_empty())?, files.filter(|file| !file.is_empty())))
}

/// A legacy link adds a name such as `/web/db`.
pub(crate) fn own_name(names: &[String]) -> Option<String> {
    names.iter().map(|name| name.trim_start_matches('/')).find(|name| !name.contains('/')).map(str::to_owned)
}

/// The identity of a service's container that Compose made. Its one-offs are none of our business.
pub(crate) fn of_compose(id: &str, labels: &HashMap<String, String>) -> Option<Identity> {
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

/// Replaces a state that only Podman has with Docker's nearest.
fn translate_state(state: Option<&mut Value>) {
    let Some(state) = state else { return };
    match state.as_str() {
        Some("configured" | "initialized") => *state = json!("created"),
        Some("stopped") => *state = json!("exited"),
        Some("unknown") => *state = json!("dead"),
        _ => {}
    }
}

/// The same for a container's health. Podman has one for a stopped container, and one for a check that begins anew.
fn translate_health(health: Option<&mut Value>) {
    let Some(health) = health else { return };
    match health.as_str() {
        Some("" | "none" | "starting" | "healthy" | "unhealthy") | None => {}
        Some("reset") => *health = json!("starting"),
        Some(_) => *health = json!("none"),
    }
}

impl Project {
    /// The filter for things whose `label` names this project.
    pub fn labelled(&self, label: &str) -> (&'static str, String) {
        ("label", format!("{label}={}", self.name))
    }

    /// The containers of any project, running or not, that pass all these filters.
    pub async fn list(&self, wanted: Vec<(&str, String)>) -> Result<Vec<ContainerSummary>> {
        let path = format!("/containers/json?all=1&filters={}", encoded(&json!(filters(wanted)).to_string()));
        let mut listed = self.client.get(path, "list containers").await?.unwrap_or_default();
        for summary in listed.as_array_mut().into_iter().flatten() {
            translate_state(summary.get_mut("State"));
            translate_health(summary.pointer_mut("/Health/Status"));
        }
        self.typed(listed, "list containers")
    }

    /// The containers of the project or of one service: running ones first, then the newest.
    pub async fn containers(&self, service: Option<&str>) -> Result<Vec<Container>> {
        let service = service.map(|service| ("label", format!("{SERVICE}={service}")));
        let listed = self.list([self.labelled(PROJECT)].into_iter().chain(service).collect()).await?;
        let mut containers: Vec<_> = listed.into_iter().filter_map(Container::listed).collect();
        self.recognise_adopted(&mut containers).await?;
        containers.sort_by_key(|container| (!container.is_running(), -container.created));
        Ok(containers)
    }

    /// All about a container, if it exists.
    pub async fn inspect(&self, id: &str) -> Result<Option<ContainerInspectResponse>> {
        let (path, what) = (format!("/containers/{}/json", encoded(id)), format!("inspect the container {id}"));
        let Some(mut seen) = self.client.get(path, &what).await? else { return Ok(None) };
        translate_state(seen.pointer_mut("/State/Status"));
        translate_health(seen.pointer_mut("/State/Health/Status"));
        self.typed(seen, &what).map(Some)
    }

    /// When the container's present run began, if it runs.
    pub async fn start_time(&self, id: &str) -> Result<Option<String>> {
        let state = self.inspect(id).await?.and_then(|seen| seen.state);
        Ok(state
            .filter(|state| state.running == Some(true) && state.restarting != Some(true))
            .and_then(|it| it.started_at))
    }

    fn typed<T: DeserializeOwned>(&self, answer: Value, what: &str) -> Result<T> {
        serde_json::from_value(answer).map_err(|cause| self.client.fault(what)(cause.into()))
    }
}
