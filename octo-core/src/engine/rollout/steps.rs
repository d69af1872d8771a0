//! What runs around a service's units: `validate`, `init`, `joined`, hooks, and actions tied to moments.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};

use super::ready::Expectation;
use super::{Rollout, Stage};
use crate::engine::action::Trigger;
use crate::engine::observer::Seen;
use crate::engine::revision::Entry;
use crate::engine::state::{Initialised, Intent};
use crate::engine::tool::{Answer, Occasion, UNLIMITED, VALIDATE_TIMEOUT};
use crate::engine::{Action, Migration};
use crate::event::Phase;
use crate::model::{Map, Moment, Step};
use crate::operator::{Identity, Layout, LogOptions, Role, State};
use crate::plugin::ToolOutput;
use crate::{Error, Result, text};

const JOIN_TIMEOUT: Duration = Duration::from_secs(300);

impl Rollout<'_> {
    /// All that can refuse a change before anything old is touched.
    pub async fn preflight(&self) -> Result<()> {
        // First, since a stray may well be what holds a port.
        self.deployment.refuse_strays().await?;
        self.refuse_second_writers().await?;
        if self.mode.runs_steps() {
            let starting: Vec<&Entry> = self.starting().map(|(_, entry)| entry).collect();
            let previous = self.previous.map(|previous| &*previous.revision);
            self.deployment.refuse_inherited_data(&starting, previous, &self.change.intent().await).await?;
        }
        self.check_ports().await?;
        self.begin().await?;
        if !self.mode.runs_steps() {
            return Ok(());
        }
        let validations: Vec<_> = self.starting().map(|(_, entry)| self.validate(entry)).collect();
        let results: Vec<Result<()>> = futures::stream::iter(validations).buffered(8).collect().await;
        Error::all(results.into_iter().filter_map(Result::err))?;
        for (_, entry) in self.starting().filter(|(planned, _)| planned.action == Action::Replace) {
            self.before_upgrade(entry).await?;
        }
        Ok(())
    }

    /// Lets each operator set up what its units share.
    pub async fn begin(&self) -> Result<()> {
        for (name, target) in &self.deployment.0.targets {
            let here = self.starting().filter(|(_, entry)| entry.target() == name);
            let specs = here
                .map(|(_, entry)| self.runner.spec(entry, &self.runner.member(entry, 0)?))
                .collect::<Result<Vec<_>>>()?;
            // Shared settings, such as a quota, may change although no unit does.
            if !specs.is_empty()
                || (self.mode.runs_steps() && self.runner.revision.entries.values().any(|entry| entry.target() == name))
            {
                target.operator.begin(&specs).await?;
            }
        }
        Ok(())
    }

    async fn validate(&self, entry: &Entry) -> Result<()> {
        for step in &entry.service.octocompose.validate {
            let identity = self.runner.one_off(entry, Role::Run, "validate")?;
            let occasion = Occasion {
                filling: self.runner.filling(entry, &identity),
                instance: None,
                env: Map::new(),
                timeout: VALIDATE_TIMEOUT,
            };
            let answer = self
                .runner
                .pass(step, &occasion)
                .await
                .map_err(|error| error.context(format!("{} is not valid", entry.name)))?;
            self.runner.relay(&entry.name, step, &answer);
        }
        Ok(())
    }

    /// Runs the old version's own actions, while all of it still runs.
    async fn before_upgrade(&self, entry: &Entry) -> Result<()> {
        let Some((runner, old)) =
            self.previous.and_then(|previous| Some((previous, previous.revision.entries.get(&entry.name)?)))
        else {
            return Ok(());
        };
        let is_untouched = self.before.members(&entry.name).all(|seen| old.is_current(seen))
            && !self.before.running(&entry.name).is_empty();
        for action in old.actions_on(Moment::BeforeUpgrade).filter(|_| is_untouched && old.hash(0) != entry.hash(0)) {
            self.deployment.reporter().phase(&entry.name, Phase::Preparing, format!("action {action}"));
            let ran = runner.run_at_moment(old, action, Trigger::Moment(Moment::BeforeUpgrade), Map::new(), None).await;
            ran.map_err(|error| error.with_hint("nothing was changed"))?;
        }
        Ok(())
    }

    /// Runs each provider's `joined` steps for this consumer, unless they have run as they are.
    pub(super) async fn join_providers(&self, entry: &Entry) -> Result<()> {
        if entry.joined.is_empty() || !self.mode.runs_joins() {
            return Ok(());
        }
        for (key, name, steps) in entry.due_joins(&self.change.intent().await) {
            self.await_stage(&entry.name, name, Stage::Ready).await?;
            // The steps are the provider's, but may name secrets that only this consumer's entry has pinned.
            let mut provider = Entry::clone(self.runner.revision.entry(name)?);
            provider.secrets.extend(entry.secrets.clone());
            for step in steps {
                self.go_on()?;
                self.deployment.reporter().phase(&entry.name, Phase::Initialising, format!("joining {name}"));
                let identity = self.runner.one_off(&provider, Role::Step, "join")?;
                let env = Map::from([("OCTO_CONSUMER".to_owned(), entry.name.clone())]);
                let occasion = Occasion {
                    filling: self.runner.filling(&provider, &identity),
                    instance: None,
                    env,
                    timeout: JOIN_TIMEOUT,
                };
                let answer = self
                    .runner
                    .pass(step, &occasion)
                    .await
                    .map_err(|error| error.context(format!("{} can't join {name}", entry.name)))?;
                self.runner.relay(name, step, &answer);
            }
            self.change.update(|intent| drop(intent.joined.insert(key, entry.join_hash(name, steps)))).await?;
        }
        Ok(())
    }

    pub(super) async fn initialise(&self, entry: &Entry) -> Result<()> {
        let (hash, number) = (entry.hash(0), self.runner.revision.number);
        let done = self
            .change
            .intent()
            .await
            .initialised
            .get(&entry.name)
            .filter(|init| init.hash == hash)
            .map_or(0, |init| init.done);
        let mut stopped = vec![];
        for (index, step) in entry.service.octocompose.init.iter().enumerate().skip(done) {
            self.go_on()?;
            if !step.stops.is_empty() {
                let snapshot = self.change.observer.now().await?;
                stopped.extend(
                    step.stops
                        .iter()
                        .flat_map(|name| snapshot.members(name))
                        .filter(|seen| !seen.unit.has_ended())
                        .cloned(),
                );
                self.halt().services(&step.stops, &snapshot).await?;
            }
            let progress = |done| Initialised { hash: hash.to_owned(), done };
            let migration = Migration {
                service: entry.name.clone(),
                step: self.runner.revision.describe(step),
                irreversible: step.irreversible,
            };
            self.deployment.reporter().phase(&entry.name, Phase::Initialising, &migration.step);
            let begun = |intent: &mut Intent| {
                intent.initialised.insert(entry.name.clone(), progress(index));
                let migrations = intent.summary_mut(number).map(|summary| &mut summary.migrations);
                migrations
                    .filter(|known| !known.contains(&migration))
                    .into_iter()
                    .for_each(|known| known.push(migration.clone()));
            };
            self.change.update(begun).await?;
            let answer = self
                .migrate(entry, step, index)
                .await
                .map_err(|error| error.context(format!("{}: init", entry.name)))?;
            self.runner.relay(&entry.name, step, &answer);
            self.runner.secrets.give(hash, answer.env);
            self.runner.secrets.save(self.deployment).await?;
            self.change
                .update(|intent| drop(intent.initialised.insert(entry.name.clone(), progress(index + 1))))
                .await?;
        }
        // Those that wait for these steps start by themselves.
        let waits = |name: &String| {
            *name == entry.name || self.course.held.get(name).is_some_and(|awaited| awaited.contains(&entry.name))
        };
        for seen in stopped.iter().filter(|seen| !waits(&seen.unit.identity.service)) {
            self.revive(seen).await?;
        }
        Ok(())
    }

    /// Runs an `init` step, or takes over the unit in which an interrupted change began it.
    async fn migrate(&self, entry: &Entry, step: &Step, index: usize) -> Result<Answer> {
        let name = format!("{}-init-{}-{}", entry.name, index + 1, &entry.hash(0)[..8]);
        let identity = Identity { name, ..self.runner.one_off(entry, Role::Step, "init")? };
        let operator = &self.runner.target(entry)?.operator;
        for seen in self
            .before
            .all_of(&entry.name)
            .iter()
            .filter(|seen| seen.unit.identity.role == Role::Step && seen.target == entry.target())
        {
            let mut updates = self.change.observer.updates();
            let ended = loop {
                let found = updates.next().await?.find(&seen.target, &seen.unit.identity).cloned().unwrap_or_default();
                if !found.instances.iter().any(|instance| {
                    matches!(instance.state, State::Starting | State::Running | State::Stopping) && !instance.stuck
                }) {
                    break found;
                }
            };
            let completed = ended
                .instances
                .iter()
                .find(|instance| instance.state == State::Completed && ended.identity.name == identity.name);
            if let Some(instance) = completed {
                let lines: Vec<_> =
                    operator.logs(&ended.refer_to(instance), &LogOptions::default()).await?.try_collect().await?;
                let stdout =
                    lines.iter().map(|line| String::from_utf8_lossy(&line.bytes)).collect::<Vec<_>>().join("\n");
                return Ok(Answer::read(&ToolOutput { stdout, ..ToolOutput::default() }));
            }
            operator.remove(&seen.unit.identity).await?;
        }
        let env = self.runner.secrets.given(entry.hash(0));
        self.runner
            .pass(
                step,
                &Occasion { filling: self.runner.filling(entry, &identity), instance: None, env, timeout: UNLIMITED },
            )
            .await
    }

    /// Starts a unit that a step stopped, in the version that it had.
    async fn revive(&self, seen: &Seen) -> Result<()> {
        let identity = &seen.unit.identity;
        let halt = self.halt();
        let Some((runner, entry)) = halt.owner(seen) else {
            return self.deployment.target(&seen.target)?.operator.resume(identity).await;
        };
        self.launch(entry, &runner.spec(entry, identity)?).await?;
        self.ready(entry, identity, Expectation::Kept).await?;
        let fronted = runner.target(entry)?.placement.front_ports(&entry.service);
        if fronted.is_empty() {
            return Ok(());
        }
        self.deployment.front_admit(entry.target(), identity).await?;
        self.deployment.front_hold(&entry.name, &fronted).await
    }

    pub(super) async fn post_start(&self, entry: &Entry, identity: &Identity) -> Result<()> {
        if entry.service.post_start.is_empty() {
            return Ok(());
        }
        let snapshot = self.change.observer.now().await?;
        match snapshot.find(entry.target(), identity) {
            Some(unit) => self
                .runner
                .run_hooks(entry, &entry.service.post_start, unit)
                .await
                .map_err(|error| error.context(format!("{}: post_start", entry.name))),
            None => Ok(()),
        }
    }

    pub(super) async fn join(&self, entry: &Entry, replica: &Identity) -> Result<()> {
        self.membership(entry, replica, Moment::AfterJoin).await?;
        self.change
            .update(|intent| _ = intent.members.entry(entry.name.clone()).or_default().insert(replica.replica))
            .await
    }

    pub(super) async fn leave(&self, entry: &Entry, replica: &Identity) -> Result<()> {
        self.membership(entry, replica, Moment::BeforeLeave).await?;
        self.change
            .update(|intent| _ = intent.members.entry(entry.name.clone()).or_default().remove(&replica.replica))
            .await
    }

    /// Runs the moment's actions in another replica, telling them about this one.
    async fn membership(&self, entry: &Entry, replica: &Identity, moment: Moment) -> Result<()> {
        let host = match &self.runner.target(entry)?.placement.layout {
            Layout::Host { .. } => {
                let first = entry.service.container_ports().first().map(|(port, _)| *port);
                self.runner.target(entry)?.placement.replica_host(&entry.service, first).to_string()
            }
            Layout::Network { instance_host, dns_labels } => instance_host
                .replace("{service}", &if *dns_labels { text::dns_label(&entry.name) } else { entry.name.clone() })
                .replace("{replica}", &replica.replica.to_string())
                .replace("{number}", &replica.replica.saturating_add(1).to_string()),
        };
        let mut env = Map::from([
            ("OCTO_REPLICA".to_owned(), replica.replica.to_string()),
            ("OCTO_REPLICA_HOST".to_owned(), host),
        ]);
        let ports = entry.service.container_ports().into_iter();
        env.extend(ports.map(|(port, _)| {
            (format!("OCTO_REPLICA_PORT_{port}"), replica.listen.get(&port).unwrap_or(&port).to_string())
        }));
        for action in entry.actions_on(moment) {
            self.deployment.reporter().phase(
                &entry.name,
                Phase::Initialising,
                format!("action {action} for replica {}", replica.replica),
            );
            self.runner
                .run_at_moment(entry, action, Trigger::Moment(moment), env.clone(), Some(replica.replica))
                .await?;
        }
        Ok(())
    }
}
