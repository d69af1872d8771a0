//! All that a decision depends on, apart from what the driver has done so far.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::provenance::Provenance;
use super::snapshot::{Seen, Snapshot};
use super::step::{Record, Step};
use crate::model::{self, Map};
use crate::operator::front::{Condition, Front, Routing};
use crate::operator::target::Target;
use crate::operator::{Identity, Role};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::state::goal::{Change, ChangeKind, RestartCause};
use crate::state::history::Migration;
use crate::state::receipts::{KnownSecret, Receipts, RunningStep, VersionReceipt};
use crate::{Aftermath, Error, ErrorKind, Timestamp};

#[derive(Clone)]
pub(crate) struct World {
    pub targets: Arc<Map<Target>>,
    pub state: DeploymentState,
    /// The wanted revision, the proven ones, and any other that a unit may belong to.
    pub revisions: BTreeMap<u32, Arc<Revision>>,
    /// Those of `revisions` that an edit has made, and that aren't stored yet.
    pub unsaved: BTreeSet<u32>,
    pub snapshot: Snapshot,
    /// By service.
    pub routing: Map<Routing>,
    pub orders: Orders,
    /// By service: the `init` step that this driver has begun last, if that is what put it into the history.
    first_attempts: Map<Migration>,
}

/// What the driver is there for. Unlike the goal, this ends with it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Orders {
    pub authority: Authority,
    /// `None` is every service.
    pub scope: Option<BTreeSet<String>>,
    /// Instead of `octoctl.engine.timeout`.
    pub timeout: Option<Duration>,
    /// Don't wait for a new service that nothing depends on.
    pub no_wait: bool,
    /// Don't wait for an update or restart of one either.
    pub detach: bool,
    /// A check has passed only once the backend says so too, since the caller may ask it next.
    pub awaits_backend: bool,
    /// Services that something outside the graph waits for, such as a one-off.
    pub awaited: Map<model::Condition>,
    /// Create units, and start none.
    pub no_start: bool,
    /// The containers of these services are started as they are: they keep their binds, and get the files of this entry,
    /// if there is one.
    pub in_place: Map<Option<Arc<Entry>>>,
    /// Those of `in_place` get no replica that they lack.
    pub adds_no_replica: bool,
    /// These are restarted at once, and wait only for the dependencies whose restart they follow.
    pub unordered: BTreeSet<String>,
    /// The services whose units were asked to run as they are, and so are waited for.
    pub resumed: BTreeSet<String>,
    /// The services whose new units get new anonymous volumes.
    pub renews_volumes: BTreeSet<String>,
    /// Units that are to be removed whatever the goal, by name: one-offs, and replicas that have ended.
    pub sweep: BTreeSet<String>,
    /// Units of another tool that are observed as ours once the goal is stored: their identity, then ours.
    pub adoptions: Vec<(Identity, Identity)>,
    /// Instead of each unit's own grace period.
    pub grace: Option<Duration>,
    /// Go on without the `before-upgrade` actions of a service that doesn't run.
    pub force: bool,
    /// Give no grace period.
    pub kill: bool,
    /// It is the start after a boot, which no check may refuse.
    pub is_boot: bool,
}

/// The receipts from before some steps began.
pub(crate) struct Checkpoint {
    receipts: Map<Receipts>,
    /// How many migrations the wanted revision had begun.
    migrations: usize,
}

/// How far a driver may go towards the goal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Authority {
    /// It only tells of drift.
    #[default]
    Report,
    /// The agent: it restarts what is unhealthy or has lost its network, and stops what listens too widely.
    Supervise,
    /// A control loop: it undoes drift, and takes a change to its end.
    Repair,
    /// A command that makes a change.
    Change,
    /// `stop` or `down`. They leave an unfinished change as it is, and also end what another tool started.
    Stop,
}

impl World {
    pub fn new(targets: Arc<Map<Target>>) -> Self {
        Self {
            targets,
            state: DeploymentState::default(),
            revisions: BTreeMap::new(),
            unsaved: BTreeSet::new(),
            snapshot: Snapshot::default(),
            routing: Map::new(),
            orders: Orders::default(),
            first_attempts: Map::new(),
        }
    }

    pub fn wanted(&self) -> Option<&Arc<Revision>> {
        self.revisions.get(&self.state.goal.revision?)
    }

    /// The version of the service that should run.
    pub fn entry(&self, name: &str) -> Option<&Arc<Entry>> {
        self.wanted()?.entries.get(name)
    }

    pub fn proven_revision(&self, name: &str) -> Option<&Arc<Revision>> {
        self.revisions.get(&self.state.goal.service(name).proven?)
    }

    /// The version of the service that was last seen good.
    pub fn proven(&self, name: &str) -> Option<&Arc<Entry>> {
        self.proven_revision(name)?.entries.get(name)
    }

    /// The version that the service's data was last good with, if that is still kept.
    pub fn good_version(&self, name: &str) -> Option<(&Arc<Revision>, &Arc<Entry>)> {
        let revision = self.revisions.get(&self.state.receipts(name).good_in?)?;
        Some((revision, revision.entries.get(name)?))
    }

    /// Whether the service should be exactly as it was last seen good.
    pub fn is_proven(&self, name: &str) -> bool {
        self.state.goal.service(name).proven == self.state.goal.revision || self.entry(name) == self.proven(name)
    }

    /// Whether units of the wanted version have been seen good, if perhaps not as many.
    pub fn is_version_proven(&self, entry: &Entry) -> bool {
        self.proven(&entry.name).is_some_and(|proven| proven.hash(0) == entry.hash(0))
    }

    /// The latest version of the service that is known, also of one that has left.
    pub fn last_entry(&self, name: &str) -> Option<&Arc<Entry>> {
        self.entry(name).or_else(|| self.revisions.values().rev().find_map(|revision| revision.entries.get(name)))
    }

    /// The revision and entry that a unit was made from.
    pub fn owner(&self, seen: &Seen) -> Option<(&Arc<Revision>, &Arc<Entry>)> {
        let identity = &seen.unit.identity;
        self.revisions.values().rev().find_map(|revision| {
            let entry = revision.entries.get(&identity.service)?;
            (entry.hash(identity.replica) == identity.hash).then_some((revision, entry))
        })
    }

    pub fn routing(&self, name: &str) -> &Routing {
        static NONE: LazyLock<Routing> = LazyLock::new(Routing::default);
        self.routing.get(name).unwrap_or(&NONE)
    }

    /// The change that this driver is to take to its end.
    pub fn change(&self) -> Option<&Change> {
        self.state.goal.change().filter(|_| matches!(self.orders.authority, Authority::Repair | Authority::Change))
    }

    /// Whether the change is a command's to what the files say. Only that has `validate` steps and backups.
    pub fn has_prechecks(&self) -> bool {
        self.change().is_some_and(|change| change.kind == ChangeKind::Update) && !self.orders.is_boot
    }

    pub fn is_changing(&self, name: &str) -> bool {
        self.change().is_some_and(|change| change.services.contains(name))
    }

    /// A target that doesn't answer and that has, or should have, units of the service.
    pub fn lost_target(&self, name: &str) -> Option<(&String, &Error)> {
        let mut entries = self.last_entry(name).into_iter().chain(self.proven(name));
        entries.find_map(|entry| self.snapshot.lost.get_key_value(entry.target()))
    }

    /// The limit that the command or the stack sets for a service's start and for its steps.
    pub fn timeout(&self) -> Option<Duration> {
        self.orders.timeout.or_else(|| Some(self.wanted()?.stack.octoctl.engine.timeout?.0))
    }

    pub fn provenance(&self) -> Provenance<'_> {
        Provenance { state: &self.state, revision: self.wanted().map(AsRef::as_ref), snapshot: &self.snapshot }
    }

    pub fn record(&mut self, name: &str, record: Record) {
        match record {
            Record::Restart { unit, cause } => drop(self.state.goal.service_mut(name).restarts.insert(unit, cause)),
            Record::Exposed(exposed) => self.state.goal.service_mut(name).exposed = Some(exposed),
            Record::Completed => {
                if let Some(version) = self.version_receipt(name) {
                    version.completed = true;
                }
            }
            Record::Gone => {
                self.state.goal.services.remove(name);
                self.state.receipts.entry(name.to_owned()).and_modify(Receipts::forget_units);
            }
        }
    }

    fn version_receipt(&mut self, name: &str) -> Option<&mut VersionReceipt> {
        let entry = self.entry(name)?.clone();
        let revision = self.state.goal.revision?;
        Some(self.state.receipts_mut(name).version_mut(&entry, revision))
    }

    pub fn checkpoint<'a>(&self, services: impl IntoIterator<Item = &'a String>) -> Checkpoint {
        let summary = self.state.goal.revision.and_then(|number| self.state.summary(number));
        Checkpoint {
            receipts: services.into_iter().map(|name| (name.clone(), self.state.receipts(name).clone())).collect(),
            migrations: summary.map_or(0, |summary| summary.migrations.len()),
        }
    }

    /// Takes back what [`World::begin`] has noted for `services`, whose steps don't run after all. They must include
    /// all that have begun an `init` step since the checkpoint.
    pub fn retract<'a>(&mut self, mut checkpoint: Checkpoint, services: impl IntoIterator<Item = &'a String>) {
        self.state.receipts.extend(services.into_iter().filter_map(|name| checkpoint.receipts.remove_entry(name)));
        if let Some(summary) = self.state.goal.revision.and_then(|number| self.state.summary_mut(number)) {
            summary.migrations.truncate(checkpoint.migrations);
        }
    }

    /// Notes that `step` begins. Tells whether the state must be stored first, for a kill during it to be survived.
    #[must_use]
    pub fn begin(&mut self, name: &str, step: &Step, now: Timestamp) -> bool {
        match step {
            Step::Init { index, timeout, .. } => {
                self.begin_init(name, *index, timeout.map(|timeout| later(now, timeout)));
                true
            }
            Step::Rotate(rotation) => {
                let secrets = &mut self.state.receipts_mut(name).secrets;
                let known = KnownSecret { value: rotation.old.clone(), attempted: Some(rotation.new.clone()) };
                secrets.insert(rotation.secret.clone(), known);
                true
            }
            Step::AfterJoin(replica) | Step::BeforeLeave(replica) => {
                self.state.receipts_mut(name).moving = Some(replica.replica);
                true
            }
            // From here on the data is no longer the last version's, however the job ends.
            Step::Start(start) if start.identity.role == Role::Job => {
                self.take_hook_receipt(&start.identity);
                self.version_receipt(name).is_some()
            }
            Step::Start(start) => self.take_hook_receipt(&start.identity),
            Step::Remove(seen) => {
                self.take_hook_receipt(&seen.unit.identity);
                false
            }
            // A unit that is stopped for its health is only started again because the goal says so.
            Step::Stop(seen) => {
                self.state.goal.service(name).restarts.get(seen.name()) == Some(&RestartCause::Unhealthy)
            }
            Step::Create(_)
            | Step::Resume(_)
            | Step::Join { .. }
            | Step::Hook(_)
            | Step::Hold { .. }
            | Step::Release
            | Step::Admit { .. }
            | Step::Schedule { .. } => false,
        }
    }

    fn take_hook_receipt(&mut self, unit: &Identity) -> bool {
        let receipts = self.state.receipts.get_mut(&unit.service).filter(|_| unit.role.is_member());
        receipts.is_some_and(|receipts| receipts.hooks.remove(&(unit.replica, unit.hash.clone())))
    }

    fn begin_init(&mut self, name: &str, index: usize, deadline: Option<Timestamp>) {
        let Some((revision, entry)) = self.wanted().cloned().zip(self.entry(name).cloned()) else { return };
        let step = &entry.service.octocompose.init[index];
        let receipts = self.state.receipts_mut(name);
        receipts.version_mut(&entry, revision.number);
        let stops = stopped_by(&entry, index).cloned().collect();
        receipts.running = Some(RunningStep { unit: entry.init_unit(index), stops, deadline });
        let migration =
            Migration { service: name.to_owned(), step: revision.describe(step), irreversible: step.irreversible };
        self.first_attempts.remove(name);
        if let Some(summary) = self.state.summary_mut(revision.number).filter(|it| !it.migrations.contains(&migration))
        {
            summary.migrations.push(migration.clone());
            self.first_attempts.insert(name.to_owned(), migration);
        }
    }

    /// Takes a step out of the history that has got no process, unless an earlier attempt at it may have.
    fn forget_init(&mut self, name: &str) {
        let summary = self.state.goal.revision.and_then(|number| self.state.summary_mut(number));
        if let Some((migration, summary)) = self.first_attempts.remove(name).zip(summary) {
            summary.migrations.retain(|other| *other != migration);
        }
    }

    /// Leaves the receipt of a step that has succeeded.
    pub fn finish(&mut self, name: &str, step: &Step) {
        match step {
            Step::Start(start) => {
                self.state.goal.service_mut(name).restarts.remove(&start.identity.name);
                self.withdraw(&start.identity);
            }
            Step::Stop(seen) | Step::Remove(seen) => self.withdraw(&seen.unit.identity),
            Step::Resume(seen) => {
                let service = self.state.goal.service_mut(name);
                service.displaced.remove(seen.name());
                service.restarts.remove(seen.name());
            }
            Step::Init { index, .. } => {
                self.state.receipts_mut(name).running = None;
                if let Some(version) = self.version_receipt(name) {
                    version.steps = index + 1;
                }
            }
            Step::Join { requirement, hash } => {
                self.state.receipts_mut(name).joined.insert(requirement.clone(), hash.clone());
            }
            Step::Hook(seen) => {
                let identity = &seen.unit.identity;
                self.state.receipts_mut(name).hooks.insert((identity.replica, identity.hash.clone()));
            }
            Step::Rotate(rotation) => self.know_secret(name, &rotation.secret, &rotation.new),
            Step::AfterJoin(replica) => _ = self.end_move(name).insert(replica.replica),
            Step::BeforeLeave(replica) => _ = self.end_move(name).remove(&replica.replica),
            Step::Hold { front, kept } => {
                let routing = self.routing.entry(name.to_owned()).or_default();
                let is_same = front.home.is_none() || routing.front.has_outline_of(front);
                let stays = is_same && routing.front.target() == front.target();
                routing.retain(|unit| stays && kept.contains(unit));
                routing.front.clone_from(front);
                routing.condition = Condition::Open;
            }
            Step::Release => drop(self.routing.remove(name)),
            Step::Admit { unit, .. } => {
                let routing = self.routing.entry(name.to_owned()).or_default();
                routing.admitted.insert(unit.name().clone(), unit.target.clone());
            }
            Step::Create(_) | Step::Schedule { .. } => {}
        }
    }

    fn withdraw(&mut self, unit: &Identity) {
        if let Some(routing) = self.routing.get_mut(&unit.service) {
            routing.withdraw(&unit.name);
        }
    }

    /// Notes that a step has failed. A rotation may have taken effect all the same, unless it says otherwise.
    pub fn fail(&mut self, name: &str, step: &Step, error: &Error) {
        match step {
            Step::Rotate(rotation) if error.aftermath() == Some(Aftermath::Untouched) && !rotation.is_uncertain => {
                self.know_secret(name, &rotation.secret, &rotation.old);
            }
            Step::Init { .. } if error.never_ran() => self.forget_init(name),
            // It may have got half way, so the way back has to set the front up again, or clear it away.
            Step::Hold { front, .. } => {
                let routing = self.routing.entry(name.to_owned()).or_default();
                if routing.front.target() != front.target() {
                    *routing = Routing { front: Front::clone(front), ..Routing::default() };
                }
                routing.admitted.clear();
                routing.condition = Condition::Closed(error.message().to_owned());
            }
            Step::AfterJoin(_) | Step::BeforeLeave(_) if error.kind() != ErrorKind::Unavailable => {
                self.state.receipts_mut(name).moving = None;
            }
            _ => {}
        }
    }

    fn know_secret(&mut self, name: &str, secret: &str, value: &str) {
        let known = KnownSecret { value: value.to_owned(), attempted: None };
        self.state.receipts_mut(name).secrets.insert(secret.to_owned(), known);
    }

    /// Gives the members, to note where the replica has arrived.
    fn end_move(&mut self, name: &str) -> &mut BTreeSet<u32> {
        let receipts = self.state.receipts_mut(name);
        receipts.moving = None;
        receipts.members.get_or_insert_default()
    }
}

/// The services that are down while the entry's `init` step of this index runs. They stay so until its last step.
pub(crate) fn stopped_by(entry: &Entry, index: usize) -> impl Iterator<Item = &String> {
    entry.service.octocompose.init.iter().take(index.saturating_add(1)).flat_map(|step| &step.stops)
}

pub(crate) fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}
