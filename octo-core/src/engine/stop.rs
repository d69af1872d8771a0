//! Stopping and restarting, which need none of the stack's files.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use tokio::sync::watch;

use super::change::{Change, REPAIR};
use super::deploy::Restore;
use super::observer::{Seen, Snapshot};
use super::origin::Provenance;
use super::plan::Mode;
use super::revision::{Entry, Revision, unknown_service};
use super::runner::Runner;
use super::tool::Answer;
use super::{Applied, ApplyOptions, Cancel, Deployment, StopOptions, order};
use crate::event::{EventKind, Phase};
use crate::model::{Hook, Map, Span};
use crate::operator::{Command, Identity, Role, State, Unit};
use crate::{Error, ErrorKind, Result};

const HOOK_TIMEOUT: Duration = Duration::from_secs(300);

/// Stops units with the care that their revisions ask for.
pub(super) struct Halt<'a> {
    pub change: &'a Change,
    /// The revisions that the units may belong to.
    pub runners: Vec<&'a Runner>,
    pub force: bool,
}

impl Halt<'_> {
    /// The revision and entry that a unit was made from.
    pub fn owner(&self, seen: &Seen) -> Option<(&Runner, &Entry)> {
        let entry = |runner: &&Runner| {
            runner
                .revision
                .entries
                .get(&seen.unit.identity.service)
                .is_some_and(|entry| entry.hash(seen.unit.identity.replica) == seen.unit.identity.hash)
        };
        self.runners
            .iter()
            .copied()
            .find(entry)
            .map(|runner| (runner, &*runner.revision.entries[&seen.unit.identity.service]))
    }

    pub async fn unit(&self, seen: &Seen) -> Result<()> {
        let (target, identity) = (self.change.deployment.target(&seen.target)?, &seen.unit.identity);
        let owner = self.owner(seen);
        let grace = owner.map_or(Duration::from_secs(10), |(_, entry)| entry.service.grace_period());
        self.change.deployment.front_drain(identity, if self.force { Duration::ZERO } else { grace }).await?;
        if target.has_workloads() {
            // Its instances go when it stops, and their logs with them.
            self.change.archive.keep_to_the_end(seen).await;
        }
        if self.force {
            return target.operator.kill(identity).await;
        }
        if let Some((runner, entry)) = owner.filter(|_| !target.has_workloads() && identity.role.is_member())
            && let Err(error) = runner.run_hooks(entry, &entry.service.pre_stop, &seen.unit).await
        {
            self.change.deployment.reporter().warn(error.context(format!("{}: pre_stop", entry.name)));
        }
        target.operator.stop(identity).await.map_err(|error| error.context(&identity.service))
    }

    /// Stops the services, each once those that depend on it have ended. Gives those that were running.
    pub async fn services(&self, names: &[String], snapshot: &Snapshot) -> Result<Vec<String>> {
        let entry = |name: &String| self.runners.iter().find_map(|runner| runner.revision.entries.get(name));
        let ended: Map<watch::Sender<bool>> =
            names.iter().map(|name| (name.clone(), watch::Sender::new(false))).collect();
        let known =
            self.runners.iter().flat_map(|runner| &runner.revision.entries).map(|(name, entry)| (name, &entry.service));
        let position: std::collections::BTreeMap<&str, usize> =
            order::start_order(known).into_iter().zip(0..).collect();
        let mut dependants: Map<Vec<&String>> = Map::new();
        for name in ended.keys() {
            // A dependency that isn't being stopped still orders those on both sides of it.
            let beyond = |other: &str| {
                entry(&other.to_owned())
                    .filter(|_| other == name || !ended.contains_key(other))
                    .into_iter()
                    .flat_map(|entry| entry.service.depends_on.keys().cloned())
            };
            let is_earlier = |dependency: &String| position.get(dependency.as_str()) < position.get(name.as_str());
            order::closure([name.clone()], beyond)
                .into_iter()
                .filter(is_earlier)
                .for_each(|dependency| dependants.entry(dependency).or_default().push(name));
        }
        let (ended, dependants) = (&ended, &dependants);
        let mut stops = FuturesUnordered::new();
        for (name, gate) in ended {
            stops.push(async move {
                for dependant in dependants.get(name).into_iter().flatten() {
                    let _ = ended[*dependant].subscribe().wait_for(|ended| *ended).await;
                }
                let stopped = self.service(name, snapshot).await;
                gate.send_replace(true);
                (name, stopped)
            });
        }
        let (mut stopped, mut errors) = (vec![], vec![]);
        while let Some((name, result)) = stops.next().await {
            match result {
                Ok(ran) => stopped.extend(ran.then(|| name.clone())),
                Err(error) => errors.push(error),
            }
        }
        stopped.sort();
        Error::all(errors).map(|()| stopped)
    }

    async fn service(&self, name: &str, snapshot: &Snapshot) -> Result<bool> {
        let live: Vec<&Seen> = snapshot
            .members(name)
            .filter(|seen| {
                !seen.unit.has_ended() || seen.unit.instances.iter().any(|instance| !instance.state.has_ended())
            })
            .collect();
        if !live.is_empty() {
            self.change.deployment.reporter().phase(name, Phase::Stopping, "");
        }
        join_all(live.iter().map(|seen| self.unit(seen)).collect::<Vec<_>>())
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        self.change.deployment.front_hold(name, &[]).await?;
        if !live.is_empty() {
            self.change.deployment.reporter().phase(name, Phase::Stopped, "");
            self.change.deployment.emit(EventKind::Stopped, Some(name), None, format!("{name} stopped"));
        }
        Ok(!live.is_empty())
    }
}

impl Runner {
    /// Runs Compose's hooks in the unit's running instances.
    pub async fn run_hooks(&self, entry: &Entry, hooks: &[Hook], unit: &Unit) -> Result<()> {
        let filling = self.filling(entry, &unit.identity);
        for (instance, hook) in unit
            .instances
            .iter()
            .filter(|instance| instance.state == State::Running)
            .flat_map(|instance| hooks.iter().map(move |hook| (instance, hook)))
            .collect::<Vec<_>>()
        {
            let env =
                hook.environment.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))).collect();
            let command = Command {
                user: hook.user.clone(),
                working_dir: hook.working_dir.clone(),
                privileged: hook.privileged,
                timeout: Some(Span(HOOK_TIMEOUT)),
                ..filling.command(&hook.command, &env)?
            };
            let output = self.capture_exec(entry, &unit.refer_to(instance), &command).await?;
            if output.status != 0 {
                return Err(Answer::read(&output).failure("the hook"));
            }
        }
        Ok(())
    }
}

impl Deployment {
    /// Stops services, dependants first, and keeps their data. Gives those that were running.
    ///
    /// A control loop leaves them stopped until they are started or restarted.
    pub async fn stop(&self, options: &StopOptions) -> Result<Vec<String>> {
        let change = Change::begin(self, "stop", &Cancel::default()).await?;
        let work = async {
            let (runner, snapshot) = (self.runner_if_readable(&change).await?, change.observer.now().await?);
            let revision = runner.as_ref().map(|runner| &*runner.revision);
            let mut names = known_services(&options.services, revision, &snapshot)?;
            if options.services.is_empty() {
                let intent = change.intent().await;
                names = self.covered(names, Provenance { intent: &intent, revision, snapshot: &snapshot })?;
            }
            change.announce("Stopping");
            if runner.is_some() && !options.transient {
                self.even_if_full(change.update(|intent| intent.stopped.extend(names.clone())).await)?;
            }
            let schedules = names
                .iter()
                .flat_map(|name| snapshot.all_of(name))
                .filter(|seen| seen.unit.identity.role == Role::Schedule);
            try_join_all(schedules.map(|seen| change.remove_unit(seen)).collect::<Vec<_>>()).await?;
            let stopped = Halt { change: &change, runners: runner.iter().collect(), force: options.force }
                .services(&names, &snapshot)
                .await;
            self.even_if_full(self.settle_agent(revision).await)?;
            if !options.transient {
                self.refuse_strays().await?;
            }
            stopped
        };
        let result = change.guard(work).await;
        change.end(result).await
    }

    /// Stops services and starts them again, as they were last deployed. A job that is named runs again.
    pub async fn restart(&self, options: &StopOptions) -> Result<Applied> {
        let change = Change::begin(self, "restart", &Cancel::default()).await?;
        let work = async {
            let intent = change.load().await?;
            let revision = self.revision(intent.current).await?.ok_or_else(|| self.not_started())?;
            options.services.iter().try_for_each(|name| revision.entry(name).map(drop))?;
            let snapshot = change.observer.now().await?;
            let restarts: BTreeSet<String> = if options.services.is_empty() {
                let all =
                    revision.entries.values().filter(|entry| !entry.is_job() && !intent.removed.contains(&entry.name));
                let provenance = Provenance { intent: &intent, revision: Some(&revision), snapshot: &snapshot };
                self.covered(all.map(|entry| entry.name.clone()).collect(), provenance)?.into_iter().collect()
            } else {
                options.services.iter().cloned().collect()
            };
            let followers = |name: &str| {
                let follows = revision
                    .entries
                    .values()
                    .filter(|entry| entry.service.depends_on.get(name).is_some_and(|on| on.restart));
                follows.map(|entry| entry.name.clone()).collect::<Vec<_>>()
            };
            let mut scope = if options.services.is_empty() {
                restarts.clone()
            } else {
                order::closure(restarts.clone(), followers)
            };
            // One that never started must still wait for what it depends on.
            let unstarted = restarts.iter().filter(|name| !snapshot.has_members(name)).cloned();
            scope.extend(order::closure(unstarted, |name| {
                revision.entries.get(name).into_iter().flat_map(|entry| entry.service.depends_on.keys().cloned())
            }));
            change.announce("Restarting");
            let (runner, options) = (
                self.runner(revision.clone()).await?,
                ApplyOptions { force: options.force, ..ApplyOptions::default() },
            );
            let request = Restore {
                change: &change,
                runner: &runner,
                other: None,
                mode: Mode::Restore,
                scope: Some(&scope),
                restarts: &restarts,
                options: &options,
            };
            let restarted = request.run().await;
            self.settle_agent(Some(&revision)).await.and(restarted)
        };
        let result = change.guard(work).await;
        change.end(result).await
    }

    /// Takes the lock, stops one unit, starts it again and waits until it is ready.
    pub(super) async fn restart_unit(&self, unit: &Identity) -> Result<()> {
        let change = Change::begin(self, REPAIR, &Cancel::default()).await?;
        let work = async {
            let (intent, snapshot) = (change.load().await?, change.observer.now().await?);
            let runner = self.runner(self.revision(intent.current).await?.ok_or_else(|| self.not_started())?).await?;
            let entry = runner.revision.entry(&unit.service)?;
            let wanted = snapshot
                .members(&unit.service)
                .find(|seen| seen.unit.identity.name == unit.name && entry.is_current(seen));
            let Some(seen) = wanted.filter(|_| !intent.stopped.contains(&unit.service)) else { return Ok(()) };
            runner.secrets.ask_again(self, &runner.revision, std::slice::from_ref(&unit.service)).await?;
            Halt { change: &change, runners: vec![&runner], force: false }.unit(seen).await?;
            let (scope, options) = (BTreeSet::from([unit.service.clone()]), ApplyOptions::default());
            let restarts = &super::deploy::NONE;
            Restore {
                change: &change,
                runner: &runner,
                other: None,
                mode: Mode::Restore,
                scope: Some(&scope),
                restarts,
                options: &options,
            }
            .run()
            .await?;
            self.emit(EventKind::Restarted, Some(&unit.service), None, format!("{} restarted", unit.service));
            Ok(())
        };
        let result = change.guard(work).await;
        change.end(result).await
    }

    /// The current revision. Damaged state must not keep services from being stopped, so it only costs their order.
    pub(super) async fn runner_if_readable(&self, change: &Change) -> Result<Option<Runner>> {
        let read = async {
            match self.revision(change.load().await?.current).await? {
                Some(revision) => self.runner(revision).await.map(Some),
                None => Ok(None),
            }
        };
        self.even_if_full(read.await).map(Option::flatten)
    }

    /// Turns a failure of the stored state into a warning.
    pub(super) fn even_if_full<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::State => {
                self.reporter().warn(error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

/// `asked`, or every service if it is empty.
pub(super) fn known_services(
    asked: &[String],
    revision: Option<&Revision>,
    snapshot: &Snapshot,
) -> Result<Vec<String>> {
    let known: BTreeSet<&String> =
        revision.into_iter().flat_map(|revision| revision.entries.keys()).chain(snapshot.services.keys()).collect();
    if let Some(name) = asked.iter().find(|name| !known.contains(name)) {
        return Err(unknown_service(name, known.iter().copied()));
    }
    Ok(known.into_iter().filter(|name| asked.is_empty() || asked.contains(name)).cloned().collect())
}
