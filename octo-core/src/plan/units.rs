//! A service's units beside its wanted version: which are as they should be, and why the others aren't.

use super::planner::Planner;
use super::progress::{Call, Expectation, PolicyRestarts};
use super::reason::Reason;
use super::routes;
use super::snapshot::Seen;
use super::world::Authority;
use crate::model::Restart;
use crate::operator::front::Front;
use crate::operator::target::Target;
use crate::operator::{Instance, State};
use crate::revision::entry::Entry;

pub(super) struct Units<'a> {
    pub entry: &'a Entry,
    pub target: &'a Target,
    /// One for each wanted replica, or one for the workload. A job that has completed has none.
    pub slots: Vec<Slot<'a>>,
    /// The live units that have no slot.
    pub extras: Vec<&'a Seen>,
    /// The front that it should have.
    pub front: Option<Front>,
    /// Why it differs from the goal, whether or not this driver may do anything about that.
    pub reason: Option<Reason>,
    /// Whether this driver has something to do. `slots` and `extras` show only that.
    pub has_work: bool,
}

pub(super) struct Slot<'a> {
    pub replica: u32,
    /// The unit of the wanted version.
    pub current: Option<&'a Seen>,
    /// The live units of other versions, or on other targets.
    pub olds: Vec<&'a Seen>,
    /// Why the wanted unit must be started.
    pub need: Option<Reason>,
}

impl<'a> Units<'a> {
    pub fn survey(planner: &mut Planner<'a>, entry: &'a Entry, target: &'a Target) -> Self {
        let count = match entry.replicas() {
            _ if entry.is_job() && planner.receipts.has_completed(entry) => 0,
            count if target.has_workloads() => count.min(1),
            count => count,
        };
        let mut slots: Vec<Slot> =
            (0..count).map(|replica| Slot { replica, current: None, olds: vec![], need: None }).collect();
        let mut extras = vec![];
        for seen in planner.members() {
            match slots.get_mut(seen.unit.identity.replica as usize) {
                Some(slot) if seen.is_of(entry) => slot.current = Some(seen),
                _ if !planner.progress.needs_stop(seen) => {}
                Some(slot) => slot.olds.push(seen),
                None => extras.push(seen),
            }
        }
        for slot in &mut slots {
            slot.need = need(planner, entry, target, slot);
        }
        let front = entry.front(target).filter(|_| count > 0);
        let mut units = Self { entry, target, slots, extras, front, reason: None, has_work: false };
        units.reason = units.why_units_differ(planner).or_else(|| units.why_unfinished(planner));
        units.keep_to_authority(planner);
        units
    }

    fn keep_to_authority(&mut self, planner: &mut Planner<'_>) {
        if planner.may_change() {
            self.has_work = self.reason.is_some();
            return;
        }
        let is_initialised = planner.receipts.due_init(self.entry).is_none();
        self.extras.clear();
        for slot in &mut self.slots {
            slot.need.take_if(|reason| !(is_initialised && slot.olds.is_empty() && planner.may_act(reason)));
            slot.olds.clear();
        }
        if let Some(reason) = self.slots.iter().find_map(|slot| slot.need.clone()) {
            self.reason = Some(reason);
            self.has_work = true;
        }
    }

    /// The units of the wanted version.
    pub fn current(&self) -> impl Iterator<Item = &'a Seen> {
        self.slots.iter().filter_map(|slot| slot.current)
    }

    pub fn are_good(&self, planner: &Planner<'_>) -> bool {
        self.current().all(|seen| planner.progress.is_good(seen))
    }

    pub fn have_completed(&self) -> bool {
        let has_completed = |seen: &Seen| seen.unit.has_ended() && seen.has_instance(State::Completed);
        !self.slots.is_empty() && self.slots.iter().all(|slot| slot.current.is_some_and(has_completed))
    }

    /// How many instances a slot's unit should have.
    pub fn instances(&self) -> u32 {
        instances(self.entry, self.target)
    }

    /// Whether the wanted version takes the place of one that ran.
    pub fn is_update(&self, planner: &Planner<'_>) -> bool {
        // A workload is updated in place, so only the goal remembers that it was another.
        let was_another = self.target.has_workloads()
            && planner.world.proven(planner.name).is_some()
            && !planner.world.is_version_proven(self.entry);
        let was_replaced = |seen: &Seen| {
            let has_slot = (seen.unit.identity.replica as usize) < self.slots.len();
            has_slot && (was_another || !seen.is_of(self.entry)) && (!seen.unit.has_ended() || seen.was_stopped())
        };
        !self.entry.is_job() && planner.members().any(was_replaced)
    }

    /// How a unit is judged that starts now, or that has not been seen good.
    pub fn expectation(&self, planner: &Planner<'_>) -> Expectation {
        let is_needed = planner.node.is_awaited || self.front.is_some() || self.entry.has_membership();
        if !planner.is_changing {
            Expectation::Kept
        } else if planner.world.orders.detach && !is_needed {
            Expectation::Unwatched
        } else if self.is_update(planner) {
            Expectation::Update
        } else if planner.world.orders.no_wait && !is_needed {
            Expectation::Unwatched
        } else {
            Expectation::First
        }
    }

    /// Whether the unit's `post_start` hooks have yet to run. A workload's are its backend's.
    pub fn lacks_hooks(&self, planner: &Planner<'_>, seen: &Seen) -> bool {
        let has_hooks = !self.entry.service.post_start.is_empty() && !self.target.has_workloads();
        has_hooks && seen.has_instance(State::Running) && !planner.receipts.has_hooked(&seen.unit.identity)
    }

    fn why_units_differ(&self, planner: &Planner<'_>) -> Option<Reason> {
        let entry = self.entry;
        if self.slots.is_empty() {
            let has_units = planner.members().any(|seen| !planner.progress.has_called(Call::Remove, seen));
            return match entry.replicas() {
                0 => has_units.then_some(Reason::NoReplicas),
                _ => (!self.extras.is_empty()).then_some(Reason::OtherVersion),
            };
        }
        let is_outdated = |seen: &&Seen| {
            let slot = self.slots.get(seen.unit.identity.replica as usize);
            !seen.is_of(entry) && slot.is_some_and(|slot| slot.current.is_none() || planner.progress.needs_stop(seen))
        };
        if let Some(old) = planner.members().find(is_outdated) {
            return Some(why_replaced(planner, entry, old));
        }
        let present = self.current().count();
        if present == 0 {
            return self.slots[0].need.as_ref().map(|_| match planner.world.proven(planner.name) {
                Some(_) => Reason::Missing,
                None => Reason::New,
            });
        }
        let needs = || self.slots.iter().filter_map(|slot| slot.need.as_ref());
        if let Some(drift) = needs().find(|need| matches!(need, Reason::Drifted(_))) {
            return Some(drift.clone());
        }
        if !self.extras.is_empty() || needs().any(|need| *need == Reason::Missing) {
            return Some(Reason::Count { from: (present + self.extras.len()) as u32, to: entry.replicas() });
        }
        needs().next().cloned()
    }

    fn why_unfinished(&self, planner: &Planner<'_>) -> Option<Reason> {
        let entry = self.entry;
        let receipts = planner.receipts;
        let members = receipts.members.as_ref().filter(|_| entry.has_membership() && entry.replicas() > 0);
        let has_steps = receipts.due_init(entry).is_some()
            || receipts.due_join(entry).is_some()
            || receipts.due_rotations(entry).next().is_some()
            || members.is_some_and(|members| !members.iter().copied().eq(0..entry.replicas()))
            || self.current().any(|seen| self.lacks_hooks(planner, seen));
        if has_steps {
            return Some(Reason::StepsDue);
        }
        routes::are_amiss(planner, self).then_some(Reason::Unrouted)
    }
}

fn instances(entry: &Entry, target: &Target) -> u32 {
    if target.has_workloads() { entry.replicas() } else { 1 }
}

fn why_replaced(planner: &Planner<'_>, entry: &Entry, old: &Seen) -> Reason {
    match planner.world.proven(planner.name) {
        _ if old.unit.foreign => Reason::Foreign,
        _ if old.target != entry.target() => Reason::Moved,
        _ if !entry.pending.is_empty() => Reason::Unknown(entry.pending.join("; ")),
        Some(before) if before.generation != entry.generation => Reason::Forced,
        Some(before) if before.hashes != entry.hashes => Reason::Changed,
        _ => Reason::OtherVersion,
    }
}

/// Why the slot's unit must be started, if it must.
fn need(planner: &mut Planner<'_>, entry: &Entry, target: &Target, slot: &Slot<'_>) -> Option<Reason> {
    let name = slot.current.map_or_else(|| entry.member(target, slot.replica).name, |seen| seen.name().clone());
    let trial = planner.progress.trials.get(&name);
    // What becomes of a unit on trial is a verdict, and no reason to start it again.
    let Some(seen) = slot.current else {
        return (trial.is_none() && !is_left_out(planner, entry, slot.replica)).then_some(Reason::Missing);
    };
    if let Some(cause) = planner.goal.restarts.get(&name) {
        return Some(Reason::of_restart(cause));
    }
    if !planner.progress.is_live(seen) {
        return if trial.is_some() { None } else { why_started_again(planner, entry, target, seen) };
    }
    // The command that told it to stop was cut short, and its backend carries on with that.
    if planner.is_changing && trial.is_none() && !target.has_workloads() && seen.has_instance(State::Stopping) {
        return Some(Reason::Stopped);
    }
    if planner.progress.repairs.policy.get(&name) == Some(&PolicyRestarts::GivenUp) {
        planner.progress.repairs.policy.remove(&name);
    }
    let was_applied = trial.is_some_and(|trial| trial.is_own_start && trial.instances == instances(entry, target));
    // A backend that doesn't take what it is given would otherwise get it for ever.
    if was_applied {
        return None;
    }
    if seen.unit.instances.iter().any(|instance| instance.paused) {
        return Some(Reason::Paused);
    }
    if let Some(drift) = seen.unit.drift.clone().filter(|_| !entry.is_job()) {
        return Some(Reason::Drifted(drift));
    }
    if !target.has_workloads() {
        // A workload's instances are the backend's to start. A replica's `apply` was cut short.
        return seen.has_instance(State::Pending).then_some(Reason::NeverStarted);
    }
    let is_counted_elsewhere = entry.is_counted_by_backend(target, &seen.unit) || entry.is_job();
    let from = seen.unit.desired.filter(|desired| *desired != entry.replicas() && !is_counted_elsewhere)?;
    Some(Reason::Count { from, to: entry.replicas() })
}

/// Whether only the containers that exist are to be started, and this replica has none.
fn is_left_out(planner: &Planner<'_>, entry: &Entry, replica: u32) -> bool {
    let orders = &planner.world.orders;
    let numbers = || planner.members().map(|seen| seen.unit.identity.replica);
    let is_asked = orders.adds_no_replica && orders.in_place.contains_key(planner.name);
    is_asked && numbers().all(|number| number != replica) && numbers().any(|number| number < entry.replicas())
}

fn why_started_again(planner: &mut Planner<'_>, entry: &Entry, target: &Target, seen: &Seen) -> Option<Reason> {
    let was_stopped = seen.was_stopped() || !seen.unit.has_ended();
    if entry.is_job() {
        let is_due = if seen.has_instance(State::Completed) {
            !planner.receipts.has_begun(entry)
        } else {
            // One that has failed is only tried again when a change asks.
            was_stopped || planner.is_changing
        };
        return is_due.then_some(Reason::Incomplete);
    }
    if was_stopped {
        return Some(Reason::Stopped);
    }
    if planner.authority() == Authority::Supervise {
        return (!target.placement.capabilities.restarts && policy_applies(planner, entry, seen))
            .then_some(Reason::Policy);
    }
    let is_signal = |it: &Instance| it.state == State::Failed && it.exit_code.is_none_or(|status| status > 128);
    let was_killed = seen.unit.instances.iter().any(is_signal);
    // The background leaves alone what has ended as its own policy allows.
    let should_run = match entry.service.restart_policy() {
        Restart::Always | Restart::UnlessStopped => true,
        Restart::No => was_killed,
        Restart::OnFailure(_) => false,
    };
    (planner.is_changing || should_run).then_some(if was_killed { Reason::Killed } else { Reason::Ended })
}

fn policy_applies(planner: &mut Planner<'_>, entry: &Entry, seen: &Seen) -> bool {
    let Some(instance) = seen.unit.instances.first() else { return false };
    let status = instance.exit_code.unwrap_or(i32::from(instance.state == State::Failed));
    let restarts = planner.progress.repairs.policy.entry(seen.name().clone()).or_insert(PolicyRestarts::Made(0));
    if !matches!(restarts, PolicyRestarts::Made(count) if entry.service.restart_policy().applies(status, *count)) {
        *restarts = PolicyRestarts::GivenUp;
    }
    *restarts != PolicyRestarts::GivenUp
}
