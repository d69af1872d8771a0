//! The one loop: look, plan, do the steps, leave receipts, and end the change.
//!
//! A command drives until all is at rest, the controller until it is idle, and the agent and `reconcile` for ever.
//!
//! # Recovery
//!
//! The loop may be dropped or killed anywhere. The goal is stored before the first step, so the next driver goes on
//! from what it observes. Receipts are stored in batches, so a kill may repeat a step that had just ended. Those
//! whose loss would skip or undo something are stored before the next step.

mod conclusion;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::clock::Clock;
use super::ending::Ending;
use super::execute::{Done, Executor};
use super::helpers::Launcher;
use super::looks::Looks;
use super::narrate::{narrate, narrate_exposure};
use super::news::News;
use super::site::Site;
use super::transaction::Transaction;
use super::{ending, front, preflight};
use crate::model::Map;
use crate::plan::agenda::Agenda;
use crate::plan::prechecks;
use crate::plan::preview::Preview;
use crate::plan::progress::ServiceProgress;
use crate::plan::reason::Reason;
use crate::plan::report::{Action, Applied};
use crate::plan::service::{self, OUTAGE};
use crate::plan::step::{Decision, Record, Step};
use crate::plan::world::{Authority, World};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::goal::ChangeKind;
use crate::state::lock::Holder;
use crate::{Aftermath, Error, ErrorKind, Result, Timestamp};

/// How long receipts may wait to be stored together.
const BATCH: Duration = Duration::from_millis(250);
/// The pause before a background driver tries again for the lock, the store or a lost backend.
const RETRY: Duration = Duration::from_millis(250);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    pub site: Arc<Site>,
    pub world: World,
    pub transaction: Transaction,
    agenda: Agenda,
    looks: Looks,
    executor: Executor,
    clock: Clock,
    ended: Vec<Done>,
    /// Whether nothing can have happened since the last look at everything, as far as the driver knows.
    is_fresh: bool,
    /// Set while the state has edits that aren't stored.
    save_at: Option<Instant>,
    /// Nothing is planned before this.
    resume_at: Option<Instant>,
    /// The services whose operator and secrets are ready for their steps.
    prepared: BTreeSet<String>,
    ending: Ending,
    /// It has found a change in the store. Whether that one's command still lives, only the lock can tell.
    needs_claim: bool,
    /// It has read another state, and has yet to read all the revisions that this names.
    lacks_revisions: bool,
    /// It has given a failed change's last processes the time to open their ports.
    has_lingered: bool,
    /// Whether a goal was stored or a step begun.
    has_touched: bool,
    pub news: News,
}

impl Driver {
    pub fn new(site: &Arc<Site>, launcher: Arc<dyn Launcher>, holder: Holder, authority: Authority) -> Self {
        let mut world = World::new(site.targets.clone());
        world.orders.authority = authority;
        Self {
            site: site.clone(),
            world,
            transaction: Transaction::new(site, holder),
            agenda: Agenda::default(),
            looks: Looks::new(site),
            executor: Executor::new(site, launcher),
            clock: Clock::new(),
            ended: vec![],
            is_fresh: false,
            save_at: None,
            resume_at: None,
            prepared: BTreeSet::new(),
            ending: Ending::default(),
            needs_claim: false,
            lacks_revisions: false,
            has_lingered: false,
            has_touched: false,
            news: News::default(),
        }
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Looks at everything, riding out a short outage of all backends.
    pub async fn observe(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            self.looks.expire();
            let (is_fresh, fronts) =
                futures::join!(self.looks.look(&mut self.world, &mut self.agenda), front::observe(&self.site));
            self.is_fresh = is_fresh;
            self.take_in_fronts(fronts);
            let lost = &self.world.snapshot.lost;
            if lost.len() < self.site.targets.len() {
                return Ok(());
            }
            let may_return = lost.values().all(|error| error.kind() == ErrorKind::Unavailable);
            if !may_return || !self.transaction.is_locked() || began.elapsed() > OUTAGE {
                return self.world.snapshot.require_all();
            }
            sleep(2 * RETRY).await;
        }
    }

    /// A target whose fronts can't be told is lost, and they are taken to be as they were.
    fn take_in_fronts(&mut self, front::Observed { mut routing, lost }: front::Observed) {
        let is_lost = |target: &str| lost.contains_key(target);
        let unknown = self.world.routing.iter().filter(|(_, known)| known.front.target().is_some_and(is_lost));
        routing.extend(unknown.map(|(service, known)| (service.clone(), known.clone())));
        if routing != self.world.routing {
            self.agenda.touch_all();
        }
        self.world.routing = routing;
        for (target, error) in lost {
            self.world.snapshot.lost.entry(target).or_insert(error);
        }
    }

    /// Runs what can still refuse the edited goal before it is stored.
    pub async fn check(&mut self, preview: &Preview) -> Result<()> {
        let Some(revision) = self.world.wanted().cloned() else { return Ok(()) };
        let runner = self.transaction.runner(&revision).await?;
        let kind = self.world.change().map(|change| change.kind);
        let starting = preview.starting(&self.world);
        preflight::prepare(&runner, &self.world, &starting, kind == Some(ChangeKind::Update)).await?;
        self.prepared = starting.iter().map(|entry| entry.name.clone()).collect();
        let checks = prechecks::due(preview, &self.world);
        preflight::run_checks(&mut self.transaction, &runner, &checks).await?;
        for (name, operations) in prechecks::operations(&checks, &self.world) {
            self.news.operations.entry(name).or_default().extend(operations);
        }
        // Checks take time, and an operator's set-up may have mended what a unit was stuck on.
        if !checks.is_empty() || self.world.snapshot.has_reasons() {
            self.looks.expire();
        }
        Ok(())
    }

    /// Stores the edited goal. From here on, the change survives a kill.
    pub async fn begin(&mut self, preview: &Preview) -> Result<()> {
        let number = self.world.state.goal.revision.unwrap_or_default();
        if self.transaction.stored()?.summary(number).is_none()
            && let Some(summary) = self.world.state.summary_mut(number)
        {
            summary.changed = preview.changed();
        }
        // A change with nothing to do writes nothing.
        if preview.has_steps() || !self.world.unsaved.is_empty() {
            self.transaction.save(&mut self.world).await?;
            self.has_touched = true;
        }
        self.save_secrets().await
    }

    /// Stores the secrets. On the way back, the generated ones become those of the wanted revision again.
    async fn save_secrets(&mut self) -> Result<()> {
        let secrets = self.transaction.secrets().await?;
        if let Some(ChangeKind::Rollback { .. } | ChangeKind::Revert { .. }) = self.world.change().map(|it| it.kind) {
            self.world.wanted().into_iter().for_each(|revision| secrets.return_to(revision));
        }
        self.site.save_secrets(&secrets).await
    }

    /// Drives until every service has got as far as it will.
    pub async fn run(&mut self) -> Result<Applied> {
        self.reset();
        self.advance().await?;
        while !self.is_done() {
            self.watch();
            self.wait().await?;
            self.advance().await?;
        }
        let News { changed, operations, errors, is_superseded, .. } = std::mem::take(&mut self.news);
        if is_superseded {
            return Err(
                Error::new(ErrorKind::Cancelled, "another command has taken over").with_hint("its change counts")
            );
        }
        Error::all(errors)?;
        let mut changed = Vec::from_iter(changed);
        changed.sort_by_key(|name| (self.world.entry(name).is_none(), self.agenda.position(name)));
        Ok(Applied {
            revision: self.world.state.goal.revision.unwrap_or_default(),
            changed,
            operations,
            notes: vec![],
            objects: vec![],
        })
    }

    fn is_done(&self) -> bool {
        let is_settled = self.resume_at.is_none() && self.agenda.is_at_rest() && self.world.change().is_none();
        is_settled || self.news.is_interrupted || self.news.is_superseded
    }

    /// Drives until no step is in flight. Gives how soon it should be called again, even if nothing happens.
    pub async fn run_until_idle(&mut self) -> Result<Option<Duration>> {
        self.look_again();
        self.advance().await?;
        while self.agenda.has_steps_in_flight() {
            self.wait().await?;
            self.advance().await?;
        }
        let probed = (!self.executor.is_idle()).then(|| Instant::now() + RETRY);
        Ok(self.next_timer().into_iter().chain(probed).min().map(|time| time - Instant::now()))
    }

    /// Has the backends' own events wake [`Driver::wait`].
    pub fn watch(&mut self) {
        self.looks.watch();
    }

    pub fn look_again(&mut self) {
        self.looks.expire();
    }

    /// Whether another command had the lock when this driver last needed it, or an error has made it pause.
    pub fn is_held_back(&self) -> bool {
        self.resume_at.is_some()
    }

    /// How each service differs from the goal.
    pub fn drift(&self) -> Map<Reason> {
        self.agenda
            .all()
            .iter()
            .filter_map(|(name, progress)| Some((name.clone(), progress.repairs.drift.clone()?)))
            .collect()
    }

    fn next_timer(&self) -> Option<Instant> {
        let planned = self.agenda.next_timer().map(|time| self.clock.instant(time));
        self.resume_at.or(planned.into_iter().chain(self.save_at).min())
    }

    /// Returns when [`Driver::advance`] may have something to do. Safe to cancel.
    pub async fn wait(&mut self) -> Result<()> {
        self.is_fresh = false;
        let timer = self.next_timer();
        tokio::select! {
            biased;
            error = self.transaction.lost() => {
                self.abandon().await;
                return Err(error);
            }
            done = self.executor.next() => self.ended.push(done),
            () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
            () = self.looks.due(&self.agenda), if self.resume_at.is_none() => {}
        }
        Ok(())
    }

    /// Does all that can be done without waiting. After an error it begins anew from what is stored.
    pub async fn advance(&mut self) -> Result<()> {
        if self.resume_at.is_some_and(|time| time > Instant::now()) {
            return Ok(());
        }
        if self.resume_at.take().is_some() {
            self.looks.expire();
        }
        let result = self.take_turns().await;
        if result.is_err() {
            self.abandon().await;
        }
        result
    }

    async fn abandon(&mut self) {
        self.executor.shut_down().await;
        self.ended.clear();
        self.save_at = None;
        self.agenda.reset(&self.world);
        if self.transaction.holder == Holder::Background {
            self.transaction.unlock().await;
            self.resume_at = Some(Instant::now() + RETRY_AFTER_ERROR);
        }
    }

    async fn take_turns(&mut self) -> Result<()> {
        loop {
            self.take_in_results().await;
            let now = self.look().await?;
            let has_planned = self.plan(now).await?;
            if !has_planned || self.is_due_to_conclude() && !self.transaction.is_locked() {
                if self.try_lock().await? {
                    continue;
                }
                return Ok(());
            }
            let needs_last_look =
                self.is_due_to_conclude() || self.agenda.is_at_rest() && self.transaction.holder != Holder::Background;
            // Every new replica is watched until the change commits, also one that was good long ago.
            if needs_last_look && !self.is_fresh {
                self.looks.expire();
            } else if self.is_due_to_conclude() {
                self.conclude().await?;
                if self.resume_at.is_some() {
                    return Ok(());
                }
            } else {
                return self.rest().await;
            }
        }
    }

    fn is_due_to_conclude(&self) -> bool {
        self.world.change().is_some() && self.agenda.is_at_rest()
    }

    async fn take_in_results(&mut self) {
        let now = self.now();
        self.ended.extend(self.executor.ended());
        for done in std::mem::take(&mut self.ended) {
            match done {
                Done::Step { service, step, result } => {
                    tracing::debug!(service, error = ?result.as_ref().err().map(Error::kind), "a step has ended");
                    let is_urgent = matches!(step, Step::Init { .. } | Step::Rotate(_));
                    let has_succeeded = result.is_ok();
                    self.agenda.finish(&mut self.world, &service, &step, result, now);
                    if has_succeeded && self.agenda.progress(&service).is_some_and(|it| it.in_flight == 0) {
                        narrate_exposure(&self.site, &self.world, &step);
                    }
                    self.save_within(if is_urgent { Duration::ZERO } else { BATCH });
                    self.looks.stale.insert(service);
                }
                Done::Probe { probe, result } => {
                    self.agenda.probed(&probe, result, now);
                    self.looks.stale.insert(probe.unit.identity.service);
                }
            }
        }
        if self.save_at.is_some_and(|time| time <= Instant::now()) {
            // Receipts that can't be stored now are tried again when the change ends.
            let _ = self.save().await;
        }
    }

    fn save_within(&mut self, delay: Duration) {
        let due = Instant::now() + delay;
        self.save_at = Some(self.save_at.map_or(due, |earlier| earlier.min(due)));
    }

    async fn save(&mut self) -> Result<()> {
        self.save_at = None;
        // What `stop` and `down` do needs no receipt, and they store their goal themselves.
        if !self.transaction.is_locked() || self.world.orders.authority == Authority::Stop {
            return Ok(());
        }
        self.transaction.save(&mut self.world).await
    }

    /// Gives a time at which all that is due to be planned had not been observed yet.
    async fn look(&mut self) -> Result<Timestamp> {
        let now = self.now();
        self.looks.stale.extend(self.agenda.wake(now));
        if self.looks.look(&mut self.world, &mut self.agenda).await {
            self.is_fresh = true;
            self.news.has_looked = true;
            if !self.transaction.is_locked() {
                self.reread().await?;
            }
        }
        Ok(now)
    }

    /// Follows what other commands have stored.
    async fn reread(&mut self) -> Result<()> {
        let own_change = self.world.change().map(|change| (change.kind, self.world.state.goal.revision));
        let fronts = front::observe(&self.site).await;
        self.take_in_fronts(fronts);
        self.lacks_revisions |= self.transaction.read(&mut self.world).await;
        self.transaction.stored()?;
        if self.lacks_revisions || self.world.state.goal.revision.is_some() && self.world.wanted().is_none() {
            let change = self.world.change().map(|change| (change.kind, self.world.state.goal.revision));
            self.news.is_superseded |= own_change.is_some() && change != own_change;
            if change != own_change {
                self.ending = Ending::default();
            }
            self.transaction.read_revisions(&mut self.world).await?;
            self.lacks_revisions = false;
            self.prepared.clear();
            self.reset();
            self.needs_claim = self.world.change().is_some();
        }
        Ok(())
    }

    /// Begins anew with the goal as it is now.
    fn reset(&mut self) {
        self.executor.end_probes();
        self.looks.reset(&mut self.world);
        self.agenda.reset(&self.world);
    }

    /// Takes the lock for a background driver. What it saw without may have been another command's work in progress.
    async fn try_lock(&mut self) -> Result<bool> {
        match self.transaction.lock().await {
            Err(error) if error.kind() == ErrorKind::Locked => {
                self.resume_at = Some(Instant::now() + RETRY);
                return Ok(false);
            }
            locked => locked?,
        }
        self.reread().await?;
        if std::mem::take(&mut self.needs_claim) {
            self.save_secrets().await?;
        }
        self.looks.expire();
        Ok(!self.news.is_superseded || self.world.orders.scope.is_none())
    }

    /// Plans every service that is due, and launches the steps. It gives false if that takes a lock that it lacks.
    async fn plan(&mut self, now: Timestamp) -> Result<bool> {
        let is_locked = self.transaction.is_locked();
        if self.needs_claim && !is_locked {
            return Ok(false);
        }
        let mut launches = vec![];
        while let Some(name) = self.agenda.next() {
            let decision = service::plan(&self.world, &self.agenda, &name, now);
            let before = self.agenda.progress(&name).cloned().unwrap_or_default();
            let is_new_drift = decision.progress.repairs.drift.is_some() && before.repairs.drift.is_none();
            if !is_locked && (is_new_drift || !decision.steps.is_empty() || !decision.records.is_empty()) {
                return Ok(false);
            }
            narrate(&self.site, &self.world, &name, &before, &decision);
            self.agenda.accept(&mut self.world, &name, &decision);
            self.note(&name, &before, &decision).await;
            self.executor.prune_probes(&name, &decision.progress);
            for probe in decision.probes {
                self.executor.probe(&mut self.transaction, &self.world, probe).await;
            }
            launches.extend(decision.steps.into_iter().map(|step| (name.clone(), step)));
        }
        self.launch(launches, now).await.map(|()| true)
    }

    /// Keeps the news, and the books of a decision that was accepted.
    async fn note(&mut self, name: &str, before: &ServiceProgress, decision: &Decision) {
        let after = &decision.progress;
        tracing::debug!(service = name, stage = ?after.stage, wait = ?after.wait, steps = decision.steps.len(), "planned");
        if !decision.records.is_empty() {
            self.save_within(BATCH);
        }
        // Whoever sees it stopped must find the reason. A full disk must not keep the port open, though.
        if decision.records.iter().any(|record| matches!(record, Record::Exposed(_))) {
            let _ = self.save().await;
        }
        self.news.note(&self.world, name, before, decision);
        if after.reason.is_none() && before.reason.is_some() {
            self.prepared.remove(name);
        }
        // Those of a change are weighed when it ends.
        if let Some(failure) =
            after.failure.as_ref().filter(|_| after.stage != before.stage && !self.world.is_changing(name))
        {
            let error = ending::explain(&self.site, &self.executor, &self.world, name, failure).await;
            if !self.news.errors.contains(&error) {
                self.news.errors.push(error);
            }
        }
    }

    async fn launch(&mut self, launches: Vec<(String, Step)>, now: Timestamp) -> Result<()> {
        if launches.is_empty() {
            return Ok(());
        }
        self.transaction.check_lock()?;
        self.has_touched = true;
        self.is_fresh = false;
        let mut refusals = self.prepare(&launches).await;
        let checkpoint = self.world.checkpoint(launches.iter().map(|(name, _)| name));
        let mut must_be_stored = vec![];
        for (name, step) in &launches {
            if !refusals.contains_key(name) && self.world.begin(name, step, now) {
                must_be_stored.push(name);
            }
        }
        if !must_be_stored.is_empty()
            && let Err(error) = self.save().await
        {
            self.world.retract(checkpoint, must_be_stored.iter().copied());
            refusals.extend(must_be_stored.into_iter().map(|name| (name.clone(), error.clone())));
        }
        for (name, step) in launches {
            match refusals.get(&name) {
                Some(error) => self.executor.refuse(&name, step, error.clone()),
                None => self.executor.launch(&mut self.transaction, &self.world, &name, step).await,
            }
        }
        Ok(())
    }

    /// Does for repairs and for the way back what [`Driver::check`] does for a command. Gives the services refused.
    async fn prepare(&mut self, launches: &[(String, Step)]) -> Map<Error> {
        let Some(revision) = self.world.wanted().cloned() else { return Map::new() };
        let is_coming_up = |name: &&String| {
            let reason = self.agenda.progress(name).and_then(|progress| progress.reason.as_ref());
            reason.is_some_and(|reason| !matches!(reason.action(false), Action::Remove | Action::Stop | Action::Finish))
        };
        let names: BTreeSet<&String> =
            launches.iter().map(|(name, _)| name).filter(|name| !self.prepared.contains(*name)).collect();
        let starting: Vec<&Entry> =
            names.into_iter().filter(is_coming_up).filter_map(|name| Some(&**revision.entries.get(name)?)).collect();
        if starting.is_empty() {
            return Map::new();
        }
        let names = starting.iter().map(|entry| entry.name.clone()).collect::<Vec<_>>();
        match self.prepare_all(&revision, &starting).await {
            Ok(()) => {
                self.prepared.extend(names);
                Map::new()
            }
            Err(error) => names.into_iter().map(|name| (name, error.clone())).collect(),
        }
    }

    async fn prepare_all(&mut self, revision: &Arc<Revision>, starting: &[&Entry]) -> Result<()> {
        if self.prepared.is_empty() {
            self.site.refuse_strays(&self.world.snapshot.lost).await?;
        }
        let before = self.transaction.stored()?;
        for warning in preflight::admit(&mut self.world, before, starting, None)? {
            self.site.reporter.warn(warning);
            self.agenda.touch_all();
        }
        preflight::prepare(&self.transaction.runner(revision).await?, &self.world, starting, false).await
    }

    /// Stores what is due, and lets go of the lock if this is a background driver with no step in flight.
    async fn rest(&mut self) -> Result<()> {
        if self.transaction.holder == Holder::Background
            && self.transaction.is_locked()
            && !self.agenda.has_steps_in_flight()
        {
            let saved = self.save().await;
            self.executor.settle().await;
            self.transaction.unlock().await;
            return saved;
        }
        Ok(())
    }

    /// Whether it has stored a goal or done a step.
    pub fn has_touched(&self) -> bool {
        self.has_touched
    }

    /// Cuts short what is left, frees the lock, and says in an error what has been left behind.
    pub async fn end<T>(mut self, result: Result<T>) -> Result<T> {
        self.executor.shut_down().await;
        if self.has_touched && self.save_at.is_some() {
            // A backend that hangs must not make a command unstoppable.
            let _ = tokio::time::timeout(RETRY_AFTER_ERROR, self.save()).await;
        }
        self.transaction.unlock().await;
        result.map_err(|error| {
            let guess = if self.has_touched { Aftermath::Unfinished } else { Aftermath::Untouched };
            let aftermath = error.aftermath().unwrap_or(guess);
            let error = self.site.masker.error(error).leaving(aftermath);
            match (error.kind(), error.hint()) {
                (ErrorKind::Cancelled, None) => error.with_hint(ending::after_cancel(&self.world, aftermath)),
                _ => error,
            }
        })
    }
}
