//! Named operations on a service, and their record.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::runner::{Filling, Runner};
use super::site::Site;
use super::tool::{self, Invocation, SHOWN_LINES, UNLIMITED};
use super::{exec, prompts};
use crate::event::EventKind;
use crate::model::{Action, Map, Moment, ParamKind, Service, Step};
use crate::operator::{Capture, Command, Identity, InstanceRef, Io, Role, UnitSpec};
use crate::revision::entry::Entry;
use crate::state::history::{ActionLog, ActionRun};
use crate::store::{FileStore, Store};
use crate::{Aftermath, Error, ErrorKind, Result, Timestamp, deferred, text};

const KEPT_RUNS: usize = 100;

/// What runs an action.
#[derive(Clone, Copy)]
enum Trigger {
    User,
    Schedule,
    Moment(Moment),
}

/// One request for an action.
struct ActionCall<'a> {
    entry: &'a Entry,
    name: &'a str,
    params: Map<String>,
    env: Map<String>,
    trigger: Trigger,
    instance: InstanceChoice,
}

/// Which instance an action runs in, if it runs in one.
pub(crate) enum InstanceChoice {
    Any,
    /// Any but this replica.
    Except(u32),
    This(InstanceRef),
}

async fn record_action(site: &Site, run: &ActionRun) -> Result<()> {
    let gate = FileStore(site.dir.join("running").join("log"));
    let _turn = loop {
        match gate.lock("").await {
            Err(error) if error.kind() == ErrorKind::Locked => {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await
            }
            turn => break turn?,
        }
    };
    let mut log: ActionLog = site.repository.read("actions").await?.unwrap_or_default();
    log.runs.push(run.clone());
    log.runs.drain(..log.runs.len().saturating_sub(KEPT_RUNS));
    site.repository.write("actions", &log).await
}

/// Runs and records a scheduled action, with its defaults. It refuses to overlap itself.
pub(crate) async fn run_scheduled(runner: &Runner, entry: &Entry, action: &str) -> Result<ActionRun> {
    let request = ActionCall {
        entry,
        name: action,
        params: Map::new(),
        env: Map::new(),
        trigger: Trigger::Schedule,
        instance: InstanceChoice::Any,
    };
    perform(runner, request, Io::captured().0).await
}

/// Runs and records an action that a user has asked for.
pub(crate) async fn run_for_user(
    runner: &Runner,
    entry: &Entry,
    name: &str,
    params: &Map<String>,
    io: Io,
) -> Result<ActionRun> {
    prompts::ask_again(runner, entry).await?;
    let request = ActionCall {
        entry,
        name,
        params: params.clone(),
        env: Map::new(),
        trigger: Trigger::User,
        instance: InstanceChoice::Any,
    };
    perform(runner, request, io).await
}

/// The unit through which the backend keeps an action's schedule.
pub(crate) fn schedule_unit(runner: &Runner, entry: &Entry, name: &str, identity: &Identity) -> Result<UnitSpec> {
    let action = &entry.service.octocompose.actions[name];
    let params = parameters(name, action, &Map::new())?;
    let mut unit = action_unit(runner, entry, action, identity, &params, &Map::new())?;
    unit.schedule = action.schedule.clone();
    unit.timeout = action.timeout;
    if action.needs_instance() {
        let filling = Filling { params: &params, ..runner.filling(entry, identity) };
        let command = filling.command(&action.command, &variables(action, &params, &Map::new()))?;
        let sensitive = entry.secret_schedules(&runner.target(entry)?.placement).contains(&identity.name);
        unit.command = Some(Command { sensitive, timeout: action.timeout, ..command });
    }
    Ok(unit)
}

/// Runs an action as part of a change. One that exits non-zero is an error.
pub(crate) async fn run_at_moment(
    runner: &Runner,
    entry: &Entry,
    name: &str,
    moment: Moment,
    env: Map<String>,
    instance: InstanceChoice,
) -> Result<()> {
    let call = ActionCall { entry, name, params: Map::new(), env, trigger: Trigger::Moment(moment), instance };
    require_success(&perform(runner, call, Io::captured().0).await?)
}

/// Runs the entry's `rotate` actions, in every instance, as each may have data of its own.
///
/// The error has left things [untouched](Aftermath::Untouched) only if the very first run refused by itself.
pub(crate) async fn run_rotation(runner: &Runner, entry: &Entry, env: &Map<String>) -> Result<()> {
    let mut has_told = false;
    let refusal = |error: Error, has_told: bool| if has_told { error } else { error.leaving(Aftermath::Untouched) };
    for name in Vec::from_iter(entry.actions_on(Moment::Rotate)) {
        let mut instances = vec![InstanceChoice::Any];
        if entry.service.octocompose.actions[name].needs_instance() {
            let running = running_instances(runner, entry, None).await;
            let about = |error: Error| error.context(format!("{}: the action `{name}`", entry.name));
            let running = running.map_err(|error| refusal(about(error), has_told))?;
            instances = running.into_iter().map(InstanceChoice::This).collect();
        }
        for instance in instances {
            let trigger = Trigger::Moment(Moment::Rotate);
            let call = ActionCall { entry, name, params: Map::new(), env: env.clone(), trigger, instance };
            let run = perform(runner, call, Io::captured().0).await?;
            let was_killed = run.exit_code > 128;
            require_success(&run).map_err(|error| refusal(error, has_told || was_killed))?;
            has_told = true;
        }
    }
    Ok(())
}

fn require_success(run: &ActionRun) -> Result<()> {
    let ActionRun { service, action, exit_code, trigger, output, .. } = run;
    if *exit_code == 0 {
        return Ok(());
    }
    let failure = Error::failed(format!("{service}: the action `{action}` failed with status {exit_code} ({trigger})"));
    Err(failure.with_details(output.lines().map(str::to_owned)))
}

/// The one-off that runs the action's command.
pub(crate) fn action_unit(
    runner: &Runner,
    entry: &Entry,
    action: &Action,
    identity: &Identity,
    params: &Map<String>,
    env: &Map<String>,
) -> Result<UnitSpec> {
    let mut service =
        Service { entrypoint: Some(action.command.clone()), command: Some(vec![]), ..entry.service.clone() };
    service.environment.extend(variables(action, params, env).into_iter().map(|(name, value)| (name, Some(value))));
    let own_program = Entry { program: None, ..entry.clone() };
    Filling { params, ..runner.filling(&own_program, identity) }.spec(service)
}

async fn perform(runner: &Runner, mut request: ActionCall<'_>, io: Io) -> Result<ActionRun> {
    let entry = request.entry;
    let name = request.name;
    let actions = &entry.service.octocompose.actions;
    let unknown = || {
        Error::usage(format!("{} has no action `{name}`", entry.name))
            .with_hint(text::suggest(name, actions.keys().map(String::as_str)))
    };
    let action = actions.get(name).ok_or_else(unknown)?;
    request.params = parameters(name, action, &request.params)?;
    let gate = FileStore(runner.site.dir.join("running").join(&text::sha256(format!("{}/{name}", entry.name))[..16]));
    let _alone = gate.lock("").await.map_err(|error| match error.kind() {
        ErrorKind::Locked => {
            Error::new(ErrorKind::Locked, format!("the action `{name}` of {} is already running", entry.name))
        }
        _ => error,
    })?;

    let time = Timestamp::now();
    let output = Capture::default();
    let masker = &runner.site.masker;
    // Its stdout may be a backup, which must stay as it is. But Docker quotes there a program that it can't start.
    let hides_stdout = action.command.first().is_some_and(|program| deferred::is_secret(program));
    let captured = output.clone();
    let request = &request;
    let run = move |io: Io| async move {
        let (stdout, passing_stdout) = masker.stream(io.stdout, hides_stdout);
        let (stderr, passing_stderr) = masker.stream(io.stderr, true);
        let io = Io { stdout: Box::pin(Tee(stdout, captured.clone())), stderr: Box::pin(Tee(stderr, captured)), ..io };
        futures::join!(carry_out(runner, action, request, io), passing_stdout, passing_stderr).0
    };
    let ran = super::streams::guarded(io, run).await;
    let ran = ran.map_err(|error| error.context(format!("{}: the action `{name}`", entry.name)));
    let failure = ran.as_ref().err().map(|error| masker.text(error.message()));
    let lines: Vec<String> = masker.text(&output.text()).lines().map(tool::shorten).chain(failure).collect();
    let run = ActionRun {
        time,
        service: entry.name.clone(),
        action: name.to_owned(),
        trigger: match request.trigger {
            Trigger::User => "user".to_owned(),
            Trigger::Schedule => "schedule".to_owned(),
            Trigger::Moment(moment) => moment.to_string(),
        },
        params: request.params.iter().map(|(name, value)| (name.clone(), masker.text(value))).collect(),
        exit_code: *ran.as_ref().unwrap_or(&1),
        output: lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n"),
    };
    let message = format!("the action {name} of {} ended with status {}", entry.name, run.exit_code);
    runner.site.emit(EventKind::Action, Some(&entry.name), Some(runner.revision.number), message);
    // What it has done stays done, so a record that can't be written is no failure of the action.
    if let Err(error) = record_action(&runner.site, &run).await {
        runner.site.reporter.warn(error);
    }
    ran.map(|_| run)
}

async fn carry_out(runner: &Runner, action: &Action, request: &ActionCall<'_>, mut io: Io) -> Result<i32> {
    let ActionCall { entry, params, env, .. } = request;
    let timeout = action.timeout.map_or(UNLIMITED, |span| span.0);
    let one_off = runner.one_off(entry, Role::Run, "action")?;
    if let Some(tool) = &action.tool {
        let step = Step { tool: tool.clone(), args: action.args.clone(), ..Step::default() };
        let invocation = Invocation {
            filling: Filling { params, ..runner.filling(entry, &one_off) },
            instance: None,
            env: variables(action, params, env),
            timeout,
        };
        let answer = tool::call(runner, &step, &invocation).await?;
        let lines = answer.log.iter().chain(answer.messages.iter().map(|(_, message)| message));
        // A reader that has gone away changes nothing about how the action ended.
        let _ = io
            .stdout
            .write_all(lines.map(|line| runner.site.masker.text(line) + "\n").collect::<String>().as_bytes())
            .await;
        let _ = io.stdout.flush().await;
        return Ok(answer.status);
    }
    if action.runs_as_unit() {
        return exec::run_unit(runner, entry, &action_unit(runner, entry, action, &one_off, params, env)?, io, timeout)
            .await;
    }
    let instance = match &request.instance {
        InstanceChoice::Any => running_instances(runner, entry, None).await?.remove(0),
        InstanceChoice::Except(replica) => running_instances(runner, entry, Some(*replica)).await?.remove(0),
        InstanceChoice::This(instance) => instance.clone(),
    };
    // A workload's instances share one identity, whose replica's number only the backend knows.
    let identity = Identity { role: Role::Run, ..instance.unit.clone() };
    let filling = Filling { params, ..runner.filling(entry, &identity) };
    let command = Command {
        timeout: action.timeout,
        pinned: true,
        ..filling.command(&action.command, &variables(action, params, env))?
    };
    exec::exec(runner, entry, &instance, &command, io).await
}

/// At least one, the best for an action first.
async fn running_instances(runner: &Runner, entry: &Entry, avoid: Option<u32>) -> Result<Vec<InstanceRef>> {
    let snapshot = runner.site.partial_snapshot().await?;
    let counts = !runner.target(entry)?.has_workloads();
    let mut running = snapshot.running(&entry.name);
    running.retain(|(target, instance)| *target == entry.target() && !(counts && Some(instance.unit.replica) == avoid));
    // A workload's first instance is the last to leave.
    running.sort_by_key(|(_, instance)| (!counts).then(|| (instance.id.len(), instance.id.clone())));
    if running.is_empty() {
        let error = Error::not_found("it needs a running instance");
        return Err(error.with_hint("start the service, or give the action `in: unit`"));
    }
    Ok(running.into_iter().map(|(_, instance)| instance).collect())
}

fn variables(action: &Action, params: &Map<String>, more: &Map<String>) -> Map<String> {
    let named = params
        .iter()
        .map(|(name, value)| (format!("OCTO_PARAM_{}", name.to_uppercase().replace(['-', '.'], "_")), value.clone()));
    action.env.clone().into_iter().chain(named).chain(more.clone()).collect()
}

/// `given` over the action's defaults, checked against their types.
pub(crate) fn parameters(name: &str, action: &Action, given: &Map<String>) -> Result<Map<String>> {
    if let Some(unknown) = given.keys().find(|key| !action.params.contains_key(*key)) {
        let hint = text::suggest(unknown, action.params.keys().map(String::as_str));
        return Err(Error::usage(format!("the action `{name}` has no parameter `{unknown}`")).with_hint(hint));
    }
    let value = |(key, param): (&String, &crate::model::Param)| {
        let missing = || {
            Error::usage(format!("the action `{name}` needs the parameter `{key}`"))
                .with_hint(format!("add `--param {key}=VALUE`"))
        };
        let value = given.get(key).or(param.default.as_ref()).ok_or_else(missing)?;
        let fits = match param.kind {
            ParamKind::String => {
                !value.contains('\0') && !given.get(key).is_some_and(|value| deferred::has_reserved(value))
            }
            ParamKind::Integer => value.parse::<i64>().is_ok(),
            ParamKind::Number => value.parse::<f64>().is_ok_and(f64::is_finite),
            ParamKind::Boolean => value.parse::<bool>().is_ok(),
        };
        if fits && (param.choices.is_empty() || param.choices.contains(value)) {
            return Ok((key.clone(), value.clone()));
        }
        let expected = if param.choices.is_empty() {
            format!("its type is {}", param.kind)
        } else {
            format!("it is one of: {}", param.choices.join(", "))
        };
        Err(Error::usage(format!("the parameter `{key}` can't be `{value}`")).with_hint(expected))
    };
    action.params.iter().map(value).collect()
}

/// Keeps a copy of what is written.
struct Tee(Pin<Box<dyn AsyncWrite + Send>>, Capture);

impl AsyncWrite for Tee {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<std::io::Result<usize>> {
        let written = std::task::ready!(self.0.as_mut().poll_write(context, bytes))?;
        Pin::new(&mut self.1).poll_write(context, &bytes[..written])
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        self.0.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        self.0.as_mut().poll_shutdown(context)
    }
}
