//! One service of a revision.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::code::PinnedCode;
use super::content::PinnedFile;
use super::hash::{digest, keys_in};
use super::health::{COMPOSES, HealthCheck};
use crate::code::{Kept, Parcel};
use crate::model::Attachment;
use crate::model::{Action, Map, Moment, Network, Protocol, Service, Span, Step, Volume, is_default};
use crate::operator::front::{Front, Home};
use crate::operator::target::Target;
use crate::operator::{Identity, Prepared, Role, Unit};
use crate::operator::{Placement, declared_port};
use crate::plugin::Installed;

/// All that one service's units are built from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Entry {
    pub name: String,
    pub service: Service,
    /// The unit's hash: one for all replicas, or one for each if templates tell them apart.
    pub hashes: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub files: Vec<PinnedFile>,
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: Map<Volume>,
    #[serde(skip_serializing_if = "is_default")]
    pub networks: Map<Network>,
    /// The fingerprint of each secret and prompt that it uses. A prompt's key is `$VAR`.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: Map<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub external_secrets: Map<String>,
    /// The provider's `joined` steps for each of its requirements.
    #[serde(skip_serializing_if = "is_default")]
    pub joined: Map<Vec<Step>>,
    #[serde(skip_serializing_if = "is_default")]
    pub prepared: Prepared,
    /// Its binary from `repos`.
    #[serde(skip_serializing_if = "is_default")]
    pub program: Option<Installed>,
    /// A hash of each of its `inputs`, and of each bound path that its operator copies.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Map<String>,
    /// The ids of the project's files that were sent to its backend, by the source of their mount.
    #[serde(skip_serializing_if = "is_default")]
    pub parcels: Map<String>,
    /// Unset where it uses nothing of this host, and in what the first release stored.
    #[serde(skip_serializing_if = "is_default")]
    pub code: Option<PinnedCode>,
    /// The indexes of the health checks that its backend runs.
    #[serde(skip_serializing_if = "is_default")]
    pub backend_checks: Vec<usize>,
    /// How often it was replaced by force.
    #[serde(skip_serializing_if = "is_default")]
    pub generation: u32,
    /// `hashes` were made when other operators' options still counted, and are kept while the service is the same.
    #[serde(skip_serializing_if = "is_default")]
    pub has_earlier_hashes: bool,
    /// Its units are made for a front that their operator runs.
    #[serde(skip_serializing_if = "is_default")]
    pub behind_front: bool,
    /// What can't be pinned without changing something. Only a plan has any.
    #[serde(skip)]
    pub pending: Vec<String>,
    /// Where its `parcels` are on this host. Only what is rendered has any.
    #[serde(skip)]
    pub rendered_parcels: Vec<Arc<Parcel>>,
}

impl Entry {
    /// The key of each of its volumes that has files laid over it, with their parcel's id.
    pub fn overlays(&self) -> impl Iterator<Item = (&String, &String)> {
        self.parcels.iter().filter(|(key, _)| self.volumes.contains_key(*key))
    }

    /// Whether both have a volume, with different versions of its files.
    pub fn has_other_overlay_than(&self, other: &Self) -> bool {
        let differs = |(key, id): (&String, &String)| other.parcels.get(key).is_some_and(|it| it != id);
        self.target() == other.target() && self.overlays().any(differs)
    }

    /// Its key in the deployment's targets.
    pub fn target(&self) -> &str {
        self.service.target_name()
    }

    pub fn is_job(&self) -> bool {
        self.service.octocompose.job.is_some()
    }

    /// Whether something runs before it, which may write its program or its inputs.
    pub fn has_predecessors(&self) -> bool {
        !self.service.depends_on.is_empty() || !self.service.octocompose.init.is_empty()
    }

    /// Whether it is a process that serves only once it has opened a port of the stack's choosing.
    pub fn must_listen(&self, target: &Target) -> bool {
        let has_port = || self.service.container_ports().iter().any(|(_, protocol)| *protocol == Protocol::Tcp);
        target.placement.layout.is_host()
            && !self.is_job()
            && self.service.octocompose.systemd.unit.is_none()
            && has_port()
    }

    /// Whether `kept` is a file that it binds writable.
    pub fn may_write(&self, kept: &Kept) -> bool {
        let mut sources = self.service.writable_binds();
        let is_it = |code: &PinnedCode| sources.any(|source| code.in_folder(source) == kept.path);
        self.bound().contains(kept) && self.code.as_ref().is_some_and(is_it)
    }

    /// The bound files and folders that are part of it.
    pub fn bound(&self) -> &[Kept] {
        self.code.as_ref().map_or(&[], |code| &code.bound)
    }

    /// How many replicas should exist.
    pub fn replicas(&self) -> u32 {
        if self.service.octocompose.external { 0 } else { self.service.replicas() }
    }

    /// The named volumes that it writes to and that have one writer at a time, by key.
    pub fn single_writer_volumes(&self) -> impl Iterator<Item = (&String, &Volume)> {
        self.service.single_writer_volumes(&self.volumes)
    }

    pub fn hash(&self, replica: u32) -> &str {
        self.hashes.get(replica as usize).or(self.hashes.last()).map_or("", String::as_str)
    }

    /// Whether the backend decides how many instances there are.
    fn is_on_every_node(&self, target: &Target) -> bool {
        target.has_workloads() && self.service.is_on_every_node()
    }

    /// As [`Self::is_on_every_node`], or an autoscaler has its `unit`, or it runs in another service's pods.
    pub fn is_counted_by_backend(&self, target: &Target, unit: &Unit) -> bool {
        unit.autoscaled || target.sidecar_owner(&self.service).is_some() || self.is_on_every_node(target)
    }

    pub fn join_hash(&self, provider: &str, steps: &[Step]) -> String {
        let secrets: Vec<_> = keys_in(&steps).iter().map(|key| self.secrets.get(key)).collect();
        digest(&(provider, steps, secrets))
    }

    pub fn actions_on(&self, moment: Moment) -> impl Iterator<Item = &String> {
        self.service
            .octocompose
            .actions
            .iter()
            .filter(move |(_, action)| action.on.contains(&moment))
            .map(|(name, _)| name)
    }

    pub fn health_checks(&self) -> Vec<HealthCheck> {
        if self.is_job() {
            return vec![];
        }
        let own = self.service.octocompose.health.iter().enumerate().map(|(index, step)| HealthCheck {
            interval: Span::or_seconds(step.interval, 10),
            start_period: Duration::ZERO,
            passes: step.success_threshold.unwrap_or(1).max(1),
            failures: step.failure_threshold.unwrap_or(3).max(1),
            is_composes: false,
            by_backend: self.backend_checks.contains(&index),
            timeout: Span::or_seconds(step.timeout, 10),
            step: step.clone(),
        });
        self.composes_check().into_iter().chain(own).collect()
    }

    /// The service's `healthcheck` over its image's.
    pub fn composes_check(&self) -> Option<HealthCheck> {
        let check = self.prepared.healthcheck_of(&self.service);
        let span = |span: Option<Span>, default| Span::or_seconds(span.filter(|span| !span.0.is_zero()), default);
        let args = check.command()?;
        Some(HealthCheck {
            interval: span(check.interval, 30),
            start_period: span(check.start_period, 0),
            passes: 1,
            failures: check.retries.filter(|retries| *retries > 0).unwrap_or(3),
            is_composes: true,
            by_backend: self.backend_checks.contains(&COMPOSES),
            timeout: span(check.timeout, 30),
            step: Step { tool: "healthcheck".into(), args, ..Step::default() },
        })
    }

    /// Whether `unit`, on `target`, is one of its wanted units, in this version.
    pub fn wants(&self, target: &str, unit: &Unit) -> bool {
        let identity = &unit.identity;
        target == self.target()
            && !unit.foreign
            && identity.hash == self.hash(identity.replica)
            && identity.replica < self.replicas().max(1)
    }

    /// The identity of a replica or the workload, listening where it would if no port were chosen for it.
    pub fn member(&self, target: &Target, replica: u32) -> Identity {
        let hash = self.hash(replica);
        let name = if target.has_workloads() {
            self.name.clone()
        } else {
            format!("{}-{}-{}", self.name, replica + 1, &hash[..hash.len().min(8)])
        };
        let ports = self.service.container_ports().into_iter();
        let is_chosen = |(port, protocol): &(u16, Protocol)| {
            *protocol == Protocol::Tcp || target.placement.picked_from(&self.service, *port).is_some()
        };
        let ports = ports.filter(|port| target.placement.layout.is_host() && is_chosen(port));
        Identity {
            name,
            service: self.name.clone(),
            role: if self.is_job() { Role::Job } else { Role::Service },
            replica,
            hash: hash.to_owned(),
            listen: ports.map(|(port, _)| (port, target.placement.service_port(&self.service, port))).collect(),
        }
    }

    /// How its units are placed on `placement`. Those that were pinned where the operator ran no fronts stay so.
    pub fn placed<'a>(&self, placement: &'a Placement) -> Cow<'a, Placement> {
        if self.behind_front || !placement.has_own_front(&self.service) {
            return Cow::Borrowed(placement);
        }
        Cow::Owned(Placement { has_fronts: false, ..placement.clone() })
    }

    /// The front that it should have while it runs.
    pub fn front(&self, target: &Target) -> Option<Front> {
        let service = &self.service;
        let names = |attachment: &Option<Attachment>| {
            let aliases = attachment.iter().flat_map(|it| &it.aliases);
            [&self.name].into_iter().chain(aliases).chain(&service.container_name).cloned().collect()
        };
        let home = || Home {
            target: self.target().to_owned(),
            networks: self.networks.clone(),
            names: service.networks.iter().map(|(key, attachment)| (key.clone(), names(attachment))).collect(),
            ports: (service.container_ports().into_iter())
                .filter(|(_, protocol)| *protocol != Protocol::Sctp)
                .map(|(port, protocol)| declared_port(service, port, protocol))
                .collect(),
        };
        let placement = self.placed(&target.placement);
        let mut front =
            Front { ports: placement.front_ports(service), home: placement.has_own_front(service).then(home) };
        // Nothing is published from networks that have no way out.
        if front.home.is_some() && self.networks.values().all(|network| network.internal) {
            front.ports.clear();
        }
        (front != Front::default()).then_some(front)
    }

    /// The name of the unit in which its `init` step of this index runs.
    pub fn init_unit(&self, index: usize) -> String {
        format!("{}-init-{}-{}", self.name, index + 1, &self.hash(0)[..8])
    }

    /// The actions whose schedule its backend keeps, so that the agent must not, each with the unit that does it.
    pub fn backend_schedules(&self, target: &Target) -> Vec<(&String, Identity)> {
        let can = &target.placement.capabilities;
        let is_kept = |action: &Action| match action.schedule {
            None => false,
            Some(_) if action.needs_instance() => {
                let can_be_told = !holds_secret(action) || self.prepared.config.is_some();
                can.schedules_in_instances && !self.is_job() && can_be_told
            }
            Some(_) => can.schedules && action.runs_as_unit(),
        };
        let unit = |name: &String, action: &Action| Identity {
            name: self.schedule_unit(name),
            role: Role::Schedule,
            hash: digest(&(self.hash(0), action, &self.secrets)),
            ..self.member(target, 0)
        };
        let kept = self.service.octocompose.actions.iter().filter(|(_, action)| is_kept(action));
        kept.map(|(name, action)| (name, unit(name, action))).collect()
    }

    fn schedule_unit(&self, action: &str) -> String {
        format!("{}-{action}", self.name)
    }

    /// The units of the schedules whose commands hold a secret, and which its instances are therefore given as files.
    pub fn secret_schedules(&self, placement: &Placement) -> Vec<String> {
        let is_given =
            placement.capabilities.schedules_in_instances && self.prepared.config.is_some() && !self.is_job();
        let actions =
            self.service.octocompose.actions.iter().filter(|(_, action)| is_given && action.schedule.is_some());
        let secret = actions.filter(|(_, action)| action.needs_instance() && holds_secret(action));
        secret.map(|(name, _)| self.schedule_unit(name)).collect()
    }

    /// Its requirements that have `joined` steps, each with its provider and those steps.
    pub fn joins(&self) -> impl Iterator<Item = (&String, &str, &[Step])> {
        self.joined.iter().filter_map(|(requirement, steps)| {
            let provider = self.service.octocompose.requires.get(requirement)?.from.as_deref()?;
            Some((requirement, provider, steps.as_slice()))
        })
    }

    /// Whether its replicas join and leave through actions.
    pub fn has_membership(&self) -> bool {
        !self.is_job()
            && self.actions_on(Moment::AfterJoin).chain(self.actions_on(Moment::BeforeLeave)).next().is_some()
    }

    /// The service whose network it loses whenever that one's container starts anew.
    pub fn borrowed_network(&self, target: &Target) -> Option<&str> {
        let can = &target.placement.capabilities;
        self.service.network_owner().filter(|_| can.images && !can.sidecars && !self.is_job())
    }
}

fn holds_secret(action: &Action) -> bool {
    !keys_in(action).is_empty()
}
