//! What each step does.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;

use super::archive::Archive;
use super::front::FrontClient;
use super::runner::Runner;
use super::site::Site;
use super::tool::{self, Answer, Invocation, UNLIMITED};
use super::{action, admission, code, health};
use crate::deferred::Value;
use crate::model::{Hook, Map, Moment, Span};
use crate::operator::{Command, Identity, Layout, LogOptions, Role, State, Unit, UnitSpec};
use crate::plan::snapshot::Seen;
use crate::plan::step::{Start, Step};
use crate::plugin::ToolOutput;
use crate::revision::entry::Entry;
use crate::state::receipts::Rotation;
use crate::{Error, Result, Timestamp, text};

const JOIN_TIMEOUT: Duration = Duration::from_secs(300);
const HOOK_TIMEOUT: Duration = Duration::from_secs(300);
const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// A service in one revision, with that revision's secrets at hand.
#[derive(Clone)]
pub(super) struct Version {
    pub runner: Runner,
    pub entry: Arc<Entry>,
}

/// All that one step needs, so that it can run as a task.
pub(super) struct StepContext {
    pub service: String,
    pub site: Arc<Site>,
    pub front: FrontClient,
    pub archive: Arc<Archive>,
    pub wanted: Result<Version>,
    /// The version of the unit that the step is about, if that is known.
    pub owner: Option<Version>,
    pub kill: bool,
    /// Instead of the unit's own grace period.
    pub grace: Option<Duration>,
    pub renews_volumes: bool,
    /// A container gets no copy in place of a bound file that has been edited.
    pub keeps_binds: bool,
    /// The entry whose secret and config files a unit gets, instead of its own.
    pub present: Option<Arc<Entry>>,
    /// See [`ServiceGoal::reread`](crate::state::goal::ServiceGoal::reread).
    pub has_reread: bool,
    /// Set in a change that runs jobs and steps: what is written from then on is their work.
    pub making_since: Option<Timestamp>,
}

pub(super) async fn perform(context: &StepContext, step: &Step) -> Result<()> {
    let service = &context.service;
    let wanted = || context.wanted.as_ref().map_err(Error::clone);
    let operator = |seen: &Seen| context.site.target(&seen.target).map(|target| &target.operator);
    if let (Step::Start(_) | Step::Init { .. }, Some(since)) = (step, context.making_since) {
        code::adopt_made(&context.site, &wanted()?.entry, since)?;
    }
    match step {
        Step::Start(unit) => start(context, wanted()?, unit).await,
        Step::Create(identity) => create(context, wanted()?, identity).await,
        Step::Stop(seen) => stop(context, seen).await,
        Step::Remove(seen) => remove(context, seen).await,
        Step::Resume(seen) => operator(seen)?.resume(&seen.unit.identity).await,
        Step::Init { index, timeout, leftover } => {
            let ran = initialise(wanted()?, *index, *timeout, leftover.as_ref()).await;
            ran.map_err(|error| error.context(format!("{service}: init")))
        }
        Step::Join { requirement, .. } => join(wanted()?, requirement).await,
        Step::Hook(seen) => {
            let ran =
                run_hooks(&wanted()?.runner, &wanted()?.entry, &wanted()?.entry.service.post_start, &seen.unit).await;
            ran.map_err(|error| error.context(format!("{service}: post_start")))
        }
        Step::Rotate(rotation) => rotate(wanted()?, rotation).await,
        Step::AfterJoin(replica) => tell_members(wanted()?, replica, Moment::AfterJoin).await,
        Step::BeforeLeave(replica) => tell_members(wanted()?, replica, Moment::BeforeLeave).await,
        Step::Hold { front, kept } => {
            let restart = wanted().map(|version| version.entry.service.restart_policy());
            context.front.hold(front, kept, restart.unwrap_or_default()).await
        }
        Step::Release => context.front.release().await,
        Step::Admit { unit, predecessor } => {
            let is_wanted = wanted().is_ok_and(|version| unit.is_of(&version.entry));
            let version = context.owner.as_ref().filter(|_| !is_wanted).map_or_else(wanted, Ok)?;
            admit(context, version, unit, predecessor.as_deref()).await
        }
        Step::Schedule { action, identity } => {
            let Version { runner, entry } = wanted()?;
            runner.target(entry)?.operator.apply(&action::schedule_unit(runner, entry, action, identity)?).await
        }
    }
}

fn grace(context: &StepContext) -> Duration {
    let own = context.owner.as_ref().map(|version| version.entry.service.grace_period());
    context.grace.or(own).unwrap_or(DEFAULT_GRACE)
}

async fn admit(context: &StepContext, version: &Version, seen: &Seen, predecessor: Option<&Seen>) -> Result<()> {
    let front = version.entry.front(context.site.target(&seen.target)?).unwrap_or_default();
    let backend = admission::backend(&context.site, &front, &version.entry, seen, predecessor).await?;
    context.front.admit(&seen.target, &seen.unit.identity, backend).await
}

async fn start(context: &StepContext, version: &Version, unit: &Start) -> Result<()> {
    let Version { runner, entry } = version;
    let target = runner.target(entry)?;
    // If it ended by itself it is still admitted, and must get nothing before it is ready.
    context.front.drain(&unit.identity, Duration::ZERO).await;
    // The backend deletes the instances that it replaces, and their logs with them.
    if let Some(seen) = unit.existing.as_ref().filter(|seen| target.has_workloads() && !seen.unit.stopped) {
        if seen.unit.identity.hash != unit.identity.hash {
            context.archive.keep_to_the_end(seen).await;
        } else if seen.unit.desired.is_none_or(|count| count >= unit.instances) {
            context.archive.keep(seen).await;
        }
    }
    let (spec, has_new_binds) = spec_of(context, version, &unit.identity)?;
    // A container keeps the mounts that it was created with.
    if let Some(seen) = unit.existing.as_ref().filter(|_| has_new_binds) {
        remove(context, seen).await?;
    }
    let spec = UnitSpec { replicas: unit.instances, ..spec };
    runner.create_volumes(entry, &spec)?;
    target.operator.apply(&spec).await.map_err(|error| error.context(&entry.name))
}

async fn create(context: &StepContext, version: &Version, identity: &Identity) -> Result<()> {
    let Version { runner, entry } = version;
    let (spec, _) = spec_of(context, version, identity)?;
    runner.create_volumes(entry, &spec)?;
    runner.target(entry)?.operator.create(&spec).await.map_err(|error| error.context(&entry.name))
}

/// What the operator is given for a unit, and whether an existing one would bind other paths.
fn spec_of(context: &StepContext, Version { runner, entry }: &Version, unit: &Identity) -> Result<(UnitSpec, bool)> {
    let mut spec = UnitSpec { renews_volumes: context.renews_volumes, ..runner.spec(entry, unit)? };
    match &context.present {
        Some(present) if present != entry => spec.files = runner.spec(present, unit)?.files,
        Some(_) => {}
        None => spec.keeps_files = context.has_reread,
    }
    let has_new_binds = !context.keeps_binds && code::bind_copies(&context.site, entry, &mut spec)?;
    Ok((spec, has_new_binds))
}

/// Stops a unit with the care that its own revision asks for.
async fn stop(context: &StepContext, seen: &Seen) -> Result<()> {
    let target = context.site.target(&seen.target)?;
    let identity = &seen.unit.identity;
    // A port that must not be open doesn't wait for connections or hooks.
    let is_urgent = context.kill || seen.exposure.is_some();
    context.front.drain(identity, if is_urgent { Duration::ZERO } else { grace(context) }).await;
    if target.has_workloads() {
        // Its instances go when it stops, and their logs with them.
        context.archive.keep_to_the_end(seen).await;
    }
    if context.kill {
        return target.operator.kill(identity).await;
    }
    if let Some(owner) = context.owner.as_ref().filter(|_| !is_urgent && !target.has_workloads())
        && let Err(error) = run_hooks(&owner.runner, &owner.entry, &owner.entry.service.pre_stop, &seen.unit).await
    {
        context.site.reporter.warn(error.context(format!("{}: pre_stop", identity.service)));
    }
    let stopped = match context.grace {
        Some(grace) => target.operator.stop_within(identity, grace).await,
        None => target.operator.stop(identity).await,
    };
    stopped.map_err(|error| error.context(&identity.service))
}

/// Removes a unit, and keeps the end of its log.
async fn remove(context: &StepContext, seen: &Seen) -> Result<()> {
    let target = context.site.target(&seen.target)?;
    let identity = &seen.unit.identity;
    context.front.drain(identity, Duration::ZERO).await;
    context.archive.keep(seen).await;
    target.operator.remove(identity).await.map_err(|error| error.context(&identity.service))?;
    health::forget_health(&context.site, identity);
    target.remove_files(identity)
}

/// Runs Compose's hooks in the unit's running instances.
pub(crate) async fn run_hooks(runner: &Runner, entry: &Entry, hooks: &[Hook], unit: &Unit) -> Result<()> {
    let filling = runner.filling(entry, &unit.identity);
    for instance in &unit.instances {
        for hook in if instance.state == State::Running { hooks } else { &[] } {
            let env =
                hook.environment.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))).collect();
            let command = Command {
                user: hook.user.clone(),
                working_dir: hook.working_dir.clone(),
                privileged: hook.privileged,
                pinned: true,
                timeout: Some(Span(HOOK_TIMEOUT)),
                ..filling.command(&hook.command, &env)?
            };
            let output = tool::capture_exec(runner, entry, &unit.refer_to(instance), &command).await?;
            if output.status != 0 {
                return Err(Answer::read(&output).failure("the hook", &runner.site.masker));
            }
        }
    }
    Ok(())
}

async fn initialise(version: &Version, index: usize, timeout: Option<Duration>, leftover: Option<&Seen>) -> Result<()> {
    let Version { runner, entry } = version;
    let step = &entry.service.octocompose.init[index];
    let answer = match take_over(runner, leftover).await? {
        Some(answer) => answer,
        None => {
            let identity = Identity { name: entry.init_unit(index), ..runner.one_off(entry, Role::Step, "init")? };
            let filling = runner.filling(entry, &identity);
            let env = runner.secrets.given(entry.hash(0));
            tool::pass(
                runner,
                step,
                &Invocation { filling, instance: None, env, timeout: timeout.unwrap_or(UNLIMITED) },
            )
            .await?
        }
    };
    tool::relay(runner, &entry.name, step, &answer);
    runner.secrets.give(entry.hash(0), answer.env);
    runner.site.save_secrets(&runner.secrets).await
}

/// Removes the unit in which an interrupted change ran a step, and gives what it said if it passed.
async fn take_over(runner: &Runner, leftover: Option<&Seen>) -> Result<Option<Answer>> {
    let Some(Seen { target, unit, .. }) = leftover else { return Ok(None) };
    let operator = &runner.site.target(target)?.operator;
    let Some(instance) = unit.instances.iter().find(|instance| instance.state == State::Completed) else {
        return operator.remove(&unit.identity).await.map(|()| None);
    };
    // It is removed when the change is good, so that a kill before its receipt is stored doesn't run the step again.
    let lines: Vec<_> = operator.logs(&unit.refer_to(instance), &LogOptions::default()).await?.try_collect().await?;
    let stdout = lines.iter().map(|line| String::from_utf8_lossy(&line.bytes)).collect::<Vec<_>>().join("\n");
    Ok(Some(Answer::read(&ToolOutput { stdout, ..ToolOutput::default() })))
}

/// Runs the provider's `joined` steps for this consumer.
async fn join(Version { runner, entry }: &Version, requirement: &str) -> Result<()> {
    let Some((_, name, steps)) = entry.joins().find(|(own, ..)| *own == requirement) else { return Ok(()) };
    // The steps are the provider's, but may name secrets that only this consumer's entry has pinned.
    let mut provider = Entry::clone(runner.revision.entry(name)?);
    provider.secrets.extend(entry.secrets.clone());
    for step in steps {
        let identity = runner.one_off(&provider, Role::Step, "join")?;
        let env = Map::from([("OCTO_CONSUMER".to_owned(), entry.name.clone())]);
        let invocation =
            Invocation { filling: runner.filling(&provider, &identity), instance: None, env, timeout: JOIN_TIMEOUT };
        let answer = tool::pass(runner, step, &invocation).await;
        let answer = answer.map_err(|error| error.context(format!("{} can't join {name}", entry.name)))?;
        tool::relay(runner, name, step, &answer);
    }
    Ok(())
}

async fn rotate(Version { runner, entry }: &Version, rotation: &Rotation) -> Result<()> {
    let mut knowing = Entry::clone(entry);
    let mut env = Map::from([("OCTO_SECRET".to_owned(), rotation.secret.clone())]);
    for (variable, fingerprint) in [("OCTO_SECRET_OLD", &rotation.old), ("OCTO_SECRET_NEW", &rotation.new)] {
        // As placeholders they get the care of any secret, and stay out of what a backend shows.
        knowing.secrets.insert(variable.to_owned(), fingerprint.clone());
        env.insert(variable.to_owned(), Value::Secret(variable.to_owned()).placeholder());
    }
    action::run_rotation(runner, &knowing, &env).await
}

/// Runs the moment's actions in another replica, telling them about this one.
async fn tell_members(Version { runner, entry }: &Version, replica: &Identity, moment: Moment) -> Result<()> {
    let placement = &runner.target(entry)?.placement;
    let ports = entry.service.container_ports();
    let host = match &placement.layout {
        Layout::Host { .. } => placement.replica_host(&entry.service, ports.first().map(|(port, _)| *port)).to_string(),
        Layout::Network { instance_host, dns_labels } => instance_host
            .replace("{service}", &if *dns_labels { text::dns_label(&entry.name) } else { entry.name.clone() })
            .replace("{replica}", &replica.replica.to_string())
            .replace("{number}", &replica.replica.saturating_add(1).to_string()),
    };
    let mut env =
        Map::from([("OCTO_REPLICA".to_owned(), replica.replica.to_string()), ("OCTO_REPLICA_HOST".to_owned(), host)]);
    for (port, _) in ports {
        env.insert(format!("OCTO_REPLICA_PORT_{port}"), replica.listen.get(&port).unwrap_or(&port).to_string());
    }
    for action in Vec::from_iter(entry.actions_on(moment)) {
        action::run_at_moment(
            runner,
            entry,
            action,
            moment,
            env.clone(),
            action::InstanceChoice::Except(replica.replica),
        )
        .await?;
    }
    Ok(())
}
