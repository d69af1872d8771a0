//! Brings one service's replicas, or its workload, to the wanted version and count.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::ready::Expectation;
use super::{Rollout, Stage, ports};
use crate::engine::Action;
use crate::engine::observer::{Seen, Snapshot};
use crate::engine::plan::Mode;
use crate::engine::revision::Entry;
use crate::engine::runner::Runner;
use crate::event::{EventKind, Phase};
use crate::model::{Moment, Span, UpdateOrder};
use crate::operator::{Health, Identity, Role, State, UnitSpec};
use crate::{Error, ErrorKind, Result};

/// One replica: the unit it should be, and the live units that hold its place.
struct Slot<'a> {
    identity: Identity,
    /// The wanted unit runs already.
    runs: bool,
    olds: Vec<&'a Seen>,
}

/// Waits for all, so that no call to the backend is cut short, and gives the error that caused the others.
async fn all(work: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let mut errors: Vec<Error> = join_all(work).await.into_iter().filter_map(Result::err).collect();
    errors.sort_by_key(|error| error.kind() == ErrorKind::Cancelled);
    errors.into_iter().next().map_or(Ok(()), Err)
}

impl Rollout<'_> {
    /// Sees that a service which stays as it is, is ready.
    pub(super) async fn confirm(&self, entry: &Entry) -> Result<()> {
        let live: Vec<&Seen> =
            self.before.members(&entry.name).filter(|seen| entry.is_current(seen) && !seen.unit.has_ended()).collect();
        self.reach(&entry.name, Stage::Started);
        if live.is_empty() || self.mode == Mode::Repair || (entry.is_job() && !self.mode.runs_steps()) {
            return Ok(());
        }
        let fronted = self.runner.target(entry)?.placement.front_ports(&entry.service);
        // An interrupted change may have left a unit that was never seen to be good.
        let unproved = self.is_unproved(entry);
        for Seen { unit, .. } in live {
            let is_good = |instance: &crate::operator::Instance| {
                instance.state == State::Running
                    && !instance.outdated
                    && matches!(self.deployment.health_of(entry, unit, instance).0, Health::Healthy | Health::None)
            };
            let settled = !unproved
                && !entry.is_job()
                && !unit.rolling
                && !unit.instances.is_empty()
                && unit.instances.iter().all(is_good);
            if !settled && (self.is_awaited(entry) || !fronted.is_empty()) {
                let expectation = match self.previous {
                    _ if !unproved => Expectation::Kept,
                    Some(_) => Expectation::Update,
                    None => Expectation::First,
                };
                self.ready(entry, &unit.identity, expectation).await?;
            }
            if !fronted.is_empty() {
                self.deployment.front_admit(entry.target(), &unit.identity).await?;
            }
        }
        if fronted.is_empty() { Ok(()) } else { self.deployment.front_hold(&entry.name, &fronted).await }
    }

    /// Whether the service's failure should undo the change, although this attempt didn't touch it.
    pub(super) fn is_unproved(&self, entry: &Entry) -> bool {
        let is_other = |previous: &Runner| {
            previous.revision.entries.get(&entry.name).is_none_or(|old| old.hash(0) != entry.hash(0))
        };
        self.mode.runs_steps() && self.previous.is_none_or(is_other)
    }

    pub(super) async fn roll(&self, entry: &Entry, action: Action) -> Result<()> {
        self.go_on()?;
        let is_new = self.before.all_of(&entry.name).is_empty();
        let snapshot = if is_new { self.before.clone() } else { self.change.observer.now().await? };
        let was_running = self.before.members(&entry.name).any(|seen| !seen.unit.has_ended());
        let expectation = match action {
            _ if self.mode == Mode::Repair => Expectation::Kept,
            Action::Replace if was_running => Expectation::Update,
            _ => Expectation::First,
        };
        if self.runner.target(entry)?.has_workloads() {
            self.roll_workload(entry, action, &snapshot, expectation).await?;
        } else {
            self.roll_replicas(entry, action, &snapshot, expectation).await?;
        }
        let (reporter, revision) = (self.deployment.reporter(), Some(self.runner.revision.number));
        let (kind, phase) = match (entry.is_job(), self.is_awaited(entry)) {
            (_, false) => (EventKind::Started, Phase::Starting),
            (true, true) => (EventKind::Completed, Phase::Completed),
            (false, true) => {
                (if action == Action::Restart { EventKind::Restarted } else { EventKind::Started }, Phase::Ready)
            }
        };
        reporter.phase(&entry.name, phase, "");
        self.deployment.emit(kind, Some(&entry.name), revision, format!("{} {kind}", entry.name));
        Ok(())
    }

    async fn roll_workload(
        &self,
        entry: &Entry,
        action: Action,
        snapshot: &Snapshot,
        expectation: Expectation,
    ) -> Result<()> {
        let identity = self.runner.member(entry, 0)?;
        let (own, elsewhere): (Vec<&Seen>, Vec<&Seen>) =
            snapshot.members(&entry.name).partition(|seen| seen.target == entry.target());
        let stopped_first = elsewhere.into_iter().chain(own.iter().copied().filter(|_| action == Action::Restart));
        all(stopped_first.map(|seen| self.retire(seen)).collect()).await?;
        if !self.before.all_of(&entry.name).is_empty() {
            self.deployment.front_hold(&entry.name, &[]).await?;
        }

        // The backend deletes the instances that it replaces, and their logs with them.
        for seen in own.iter().filter(|_| action != Action::Restart) {
            if seen.unit.identity.hash != identity.hash {
                self.change.archive.keep_to_the_end(seen).await;
            } else if seen.unit.desired.is_none_or(|count| count >= entry.replicas()) {
                self.change.archive.keep(seen).await;
            }
        }

        let spec = self.runner.spec(entry, &identity)?;
        let had = own
            .first()
            .filter(|seen| !seen.unit.has_ended() && action != Action::Restart)
            .and_then(|seen| seen.unit.desired);
        let members = self.members_of(entry, had.is_some()).await?;
        for replica in (entry.replicas()..had.unwrap_or(0)).rev().filter(|replica| members.contains(replica)) {
            self.leave(entry, &Identity { replica, ..identity.clone() }).await?;
            self.launch(entry, &UnitSpec { replicas: replica, ..spec.clone() }).await?;
        }
        for replica in (0..entry.replicas()).filter(|replica| self.has_membership(entry) && !members.contains(replica))
        {
            self.launch(entry, &UnitSpec { replicas: replica + 1, ..spec.clone() }).await?;
            self.join(entry, &Identity { replica, ..identity.clone() }).await?;
            self.ready_at(entry, &identity, Expectation::First, replica + 1).await?;
        }
        self.launch(entry, &spec).await?;
        self.reach(&entry.name, Stage::Started);
        if expectation == Expectation::Update || self.is_awaited(entry) {
            self.ready(entry, &identity, expectation).await
        } else {
            Ok(())
        }
    }

    async fn roll_replicas(
        &self,
        entry: &Entry,
        action: Action,
        snapshot: &Snapshot,
        expectation: Expectation,
    ) -> Result<()> {
        let target = self.runner.target(entry)?;
        let (fronted, config) = (target.placement.front_ports(&entry.service), entry.service.update_config());
        let live = || snapshot.members(&entry.name).filter(|seen| !seen.unit.has_ended());
        let members = self.members_of(entry, live().next().is_some()).await?;
        let mut slots = vec![];
        for replica in 0..entry.replicas() {
            let in_slot = |seen: &&Seen| seen.unit.identity.replica == replica;
            let current = snapshot.members(&entry.name).filter(in_slot).find(|seen| entry.is_current(seen));
            let again = current.is_some_and(|seen| action == Action::Restart || seen.unit.drift.is_some());
            slots.push(Slot {
                identity: current
                    .map_or_else(|| self.new_member(entry, replica), |seen| Ok(seen.unit.identity.clone()))?,
                runs: current.is_some_and(|seen| !seen.unit.has_ended()) && !again,
                olds: live().filter(in_slot).filter(|seen| again || !entry.is_current(seen)).collect(),
            });
        }
        let extras: Vec<&Seen> = live().filter(|seen| seen.unit.identity.replica >= entry.replicas()).collect();
        // Without a front, a replica that is to go may hold what the ones that stay need.
        let leave_first = fronted.is_empty() || self.has_membership(entry);
        if leave_first {
            self.dismiss(entry, &extras, &members).await?;
        }
        if fronted.is_empty() && !self.before.all_of(&entry.name).is_empty() {
            self.free_front(entry, &slots).await?;
        }
        let is_fronts = |port: u16| fronted.iter().any(|front| front.port == port);
        let holds_front = |seen: &&Seen| ports::held_by(&seen.unit).any(is_fronts);
        let blocks_front = live().any(|seen| holds_front(&seen));
        if !fronted.is_empty() && !blocks_front {
            self.deployment.front_hold(&entry.name, &fronted).await?;
        }

        let (replaced, fresh): (Vec<Slot>, Vec<Slot>) = slots.into_iter().partition(|slot| !slot.olds.is_empty());
        let (joining, plain): (Vec<&Slot>, Vec<&Slot>) =
            fresh.iter().partition(|slot| self.has_membership(entry) && !members.contains(&slot.identity.replica));
        all(plain.iter().map(|slot| self.start(entry, slot)).collect()).await?;
        if fronted.is_empty() && replaced.is_empty() {
            self.reach(&entry.name, Stage::Started);
        }
        all(plain.iter().map(|slot| self.admit(entry, slot, expectation)).collect()).await?;

        let may_overlap = entry.overlap_obstacle(target, live()).is_none() && !entry.is_job();
        let starts_first = may_overlap && (config.order == Some(UpdateOrder::StartFirst) || blocks_front);
        let at_once =
            config.parallelism.filter(|count| *count > 0).or(config.parallelism.map(|_| u32::MAX)).unwrap_or(1);
        for (index, batch) in replaced.chunks(at_once as usize).enumerate() {
            if index > 0 {
                self.unless_aborted(async {
                    tokio::time::sleep(Span::or_seconds(config.delay, 0)).await;
                    Ok(())
                })
                .await?;
            }
            all(batch.iter().map(|slot| self.replace(entry, slot, starts_first, expectation)).collect()).await?;
        }
        if !leave_first {
            self.dismiss(entry, &extras, &members).await?;
        }
        if blocks_front {
            self.deployment.front_hold(&entry.name, &fronted).await?;
        }
        for slot in joining {
            self.start(entry, slot).await?;
            self.join(entry, &slot.identity).await?;
            self.admit(entry, slot, Expectation::First).await?;
        }
        Ok(())
    }

    /// Has the front give up the service's ports, once its connections have ended.
    async fn free_front(&self, entry: &Entry, slots: &[Slot<'_>]) -> Result<()> {
        let drains = slots
            .iter()
            .flat_map(|slot| &slot.olds)
            .map(|old| self.deployment.front_drain(&old.unit.identity, entry.service.grace_period()));
        all(drains.collect()).await?;
        self.deployment.front_hold(&entry.name, &[]).await
    }

    async fn replace(
        &self,
        entry: &Entry,
        slot: &Slot<'_>,
        starts_first: bool,
        expectation: Expectation,
    ) -> Result<()> {
        self.go_on()?;
        let is_itself = slot.olds.iter().any(|old| old.unit.identity.name == slot.identity.name);
        let retire = || all(slot.olds.iter().map(|old| self.retire(old)).collect());
        let overlaps = (starts_first || slot.runs) && !is_itself;
        if !overlaps {
            retire().await?;
        }
        self.start(entry, slot).await?;
        self.admit(entry, slot, expectation).await?;
        if overlaps { retire().await } else { Ok(()) }
    }

    async fn dismiss(&self, entry: &Entry, extras: &[&Seen], members: &BTreeSet<u32>) -> Result<()> {
        if !self.has_membership(entry) {
            return all(extras.iter().map(|extra| self.retire(extra)).collect()).await;
        }
        for extra in extras.iter().rev() {
            if members.contains(&extra.unit.identity.replica) {
                self.leave(entry, &extra.unit.identity).await?;
            }
            self.retire(extra).await?;
        }
        Ok(())
    }

    /// Stops a unit. It is removed once the whole change is good, so that going back only has to start it.
    async fn retire(&self, old: &Seen) -> Result<()> {
        self.deployment.reporter().phase(&old.unit.identity.service, Phase::Stopping, "");
        self.halt().unit(old).await
    }

    async fn start(&self, entry: &Entry, slot: &Slot<'_>) -> Result<()> {
        if slot.runs
            && self
                .before
                .find(entry.target(), &slot.identity)
                .is_some_and(|unit| unit.instances.iter().all(|instance| instance.state > State::Pending))
        {
            return Ok(());
        }
        self.launch(entry, &self.runner.spec(entry, &slot.identity)?).await?;
        self.post_start(entry, &slot.identity).await
    }

    pub(super) async fn launch(&self, entry: &Entry, spec: &UnitSpec) -> Result<()> {
        self.deployment.reporter().phase(&entry.name, Phase::Starting, "");
        self.runner.create_volumes(entry, spec)?;
        self.runner.target(entry)?.operator.apply(spec).await.map_err(|error| error.context(&entry.name))
    }

    /// Waits until the replica is ready, and gives it its share of connections.
    async fn admit(&self, entry: &Entry, slot: &Slot<'_>, expectation: Expectation) -> Result<()> {
        let fronted = !self.runner.target(entry)?.placement.front_ports(&entry.service).is_empty();
        if fronted || expectation == Expectation::Update || self.is_awaited(entry) {
            let is_proved = slot.runs && !self.is_unproved(entry);
            self.ready(entry, &slot.identity, if is_proved { Expectation::Kept } else { expectation }).await?;
        }
        if fronted { self.deployment.front_admit(entry.target(), &slot.identity).await } else { Ok(()) }
    }

    /// Whether replicas join and leave through actions.
    fn has_membership(&self, entry: &Entry) -> bool {
        let moments = entry.actions_on(Moment::AfterJoin).chain(entry.actions_on(Moment::BeforeLeave));
        moments.into_iter().next().is_some()
            && self.runner.member(entry, 0).is_ok_and(|identity| identity.role == Role::Service)
    }

    /// The replicas that are members. Those that a service begins with need no action to join.
    async fn members_of(&self, entry: &Entry, is_running: bool) -> Result<BTreeSet<u32>> {
        if !self.has_membership(entry) {
            return Ok(BTreeSet::new());
        }
        let earlier =
            self.previous.and_then(|previous| previous.revision.entries.get(&entry.name)).filter(|_| is_running);
        let founders = 0..earlier.map_or(entry.replicas(), |earlier| earlier.replicas());
        self.change
            .update(|intent| _ = intent.members.entry(entry.name.clone()).or_insert_with(|| founders.collect()))
            .await?;
        Ok(self.change.intent().await.members.remove(&entry.name).unwrap_or_default())
    }
}
