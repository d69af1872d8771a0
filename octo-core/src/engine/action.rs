//! Named operations on a service, and their record.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::revision::Entry;
use super::runner::{Filling, Runner};
use super::state::ActionLog;
use super::tool::{Occasion, SHOWN_LINES, UNLIMITED, shorten};
use super::{ActionRun, Deployment};
use crate::event::EventKind;
use crate::model::{Action, ActionPlace, Map, Moment, ParamKind, Service, Step};
use crate::operator::{Capture, Command, Identity, InstanceRef, Io, Role, UnitSpec};
use crate::store::{FileStore, Store};
use crate::{Error, ErrorKind, Result, Timestamp, deferred, text};

const KEPT_RUNS: usize = 100;

/// What runs an action.
#[derive(Clone, Copy)]
pub(super) enum Trigger {
    User,
    Schedule,
    Moment(Moment),
}

/// One request for an action.
struct Request<'a> {
    entry: &'a Entry,
    name: &'a str,
    params: Map<String>,
    env: Map<String>,
    trigger: Trigger,
    /// A replica that it must not run in.
    avoid: Option<u32>,
}

impl Deployment {
    /// The actions of a service, as it was last deployed. Secrets in them are masked.
    pub async fn actions(&self, service: &str) -> Result<Map<Action>> {
        let mut actions = self.started().await?.entry(service)?.service.octocompose.actions.clone();
        for action in actions.values_mut() {
            let defaults = action.params.values_mut().filter_map(|param| param.default.as_mut());
            let texts = action.command.iter_mut().chain(&mut action.args).chain(action.env.values_mut());
            texts.chain(defaults).for_each(|text| *text = deferred::masked(text));
        }
        Ok(actions)
    }

    /// Runs an action and records it. Its output goes to `io` as it comes. A run that exits non-zero is `Ok`.
    ///
    /// While the same action runs on this host, the error is [`Locked`](ErrorKind::Locked).
    pub async fn run_action(&self, service: &str, action: &str, params: &Map<String>, io: Io) -> Result<ActionRun> {
        self.masked(async {
            self.check_origin().await?;
            let runner = self.runner(self.started().await?).await?;
            let request = Request {
                entry: runner.revision.entry(service)?,
                name: action,
                params: params.clone(),
                env: Map::new(),
                trigger: Trigger::User,
                avoid: None,
            };
            runner.secrets.ask_again(self, &runner.revision, &[service.to_owned()]).await?;
            runner.perform(request, io).await
        })
        .await
    }

    /// Whether the backend keeps this action's schedule, so that the agent must not.
    pub(super) fn backend_schedules(&self, entry: &Entry, action: &Action) -> bool {
        let is_unit = action.schedule.is_some() && action.tool.is_none() && action.place == ActionPlace::Unit;
        is_unit && self.target(entry.target()).is_ok_and(|target| target.placement.capabilities.schedules)
    }

    async fn record_action(&self, run: &ActionRun) -> Result<()> {
        let gate = FileStore(self.dir().join("running").join("log"));
        let _turn = loop {
            match gate.lock("").await {
                Err(error) if error.kind() == ErrorKind::Locked => {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await
                }
                turn => break turn?,
            }
        };
        let mut log: ActionLog = self.read("actions").await?.unwrap_or_default();
        log.runs.push(run.clone());
        log.runs.drain(..log.runs.len().saturating_sub(KEPT_RUNS));
        self.write("actions", &log).await
    }
}

impl Runner {
    /// Runs and records a scheduled action, with its defaults. It refuses to overlap itself.
    pub async fn run_scheduled(&self, entry: &Entry, action: &str) -> Result<ActionRun> {
        let request = Request {
            entry,
            name: action,
            params: Map::new(),
            env: Map::new(),
            trigger: Trigger::Schedule,
            avoid: None,
        };
        self.perform(request, Io::captured().0).await
    }

    /// Runs an action as part of a change. One that exits non-zero is an error.
    pub async fn run_at_moment(
        &self,
        entry: &Entry,
        name: &str,
        trigger: Trigger,
        env: Map<String>,
        avoid: Option<u32>,
    ) -> Result<()> {
        let run =
            self.perform(Request { entry, name, params: Map::new(), env, trigger, avoid }, Io::captured().0).await?;
        let failure = Error::failed(format!(
            "{}: the action `{name}` failed with status {} ({})",
            entry.name, run.exit_code, run.trigger
        ));
        if run.exit_code == 0 { Ok(()) } else { Err(failure.with_details(run.output.lines().map(str::to_owned))) }
    }

    /// The one-off that runs the action's command.
    pub fn action_unit(
        &self,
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
        Filling { params, ..self.filling(&own_program, identity) }.spec(service)
    }

    async fn perform(&self, mut request: Request<'_>, io: Io) -> Result<ActionRun> {
        let (entry, name) = (request.entry, request.name);
        let actions = &entry.service.octocompose.actions;
        let unknown = || {
            Error::usage(format!("{} has no action `{name}`", entry.name))
                .with_hint(text::suggest(name, actions.keys().map(String::as_str)))
        };
        let action = actions.get(name).ok_or_else(unknown)?;
        request.params = parameters(name, action, &request.params)?;
        let gate = FileStore(
            self.deployment.dir().join("running").join(&text::sha256(format!("{}/{name}", entry.name))[..16]),
        );
        let _alone = gate.lock("").await.map_err(|error| match error.kind() {
            ErrorKind::Locked => {
                Error::new(ErrorKind::Locked, format!("the action `{name}` of {} is already running", entry.name))
            }
            _ => error,
        })?;

        let (time, output) = (Timestamp::now(), Capture::default());
        let masker = self.deployment.masker();
        // Its stdout may be a backup, which must stay as it is. But Docker quotes there a program that it can't start.
        let hides_stdout = action.command.first().is_some_and(|program| deferred::is_secret(program));
        let (stdout, passing_stdout) = masker.stream(io.stdout, hides_stdout);
        let (stderr, passing_stderr) = masker.stream(io.stderr, true);
        let io =
            Io { stdout: Box::pin(Tee(stdout, output.clone())), stderr: Box::pin(Tee(stderr, output.clone())), ..io };
        let (ran, (), ()) = futures::join!(self.carry_out(action, &request, io), passing_stdout, passing_stderr);
        let ran = ran.map_err(|error| error.context(format!("{}: the action `{name}`", entry.name)));
        let failure = ran.as_ref().err().map(|error| masker.text(error.message()));
        let lines: Vec<String> = masker.text(&output.text()).lines().map(shorten).chain(failure).collect();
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
        self.deployment.emit(EventKind::Action, Some(&entry.name), Some(self.revision.number), message);
        let recorded = self.deployment.record_action(&run).await;
        ran.and(recorded).map(|()| run)
    }

    async fn carry_out(&self, action: &Action, request: &Request<'_>, mut io: Io) -> Result<i32> {
        let Request { entry, params, env, .. } = request;
        let (timeout, one_off) =
            (action.timeout.map_or(UNLIMITED, |span| span.0), self.one_off(entry, Role::Run, "action")?);
        if let Some(tool) = &action.tool {
            let step = Step { tool: tool.clone(), args: action.args.clone(), ..Step::default() };
            let occasion = Occasion {
                filling: Filling { params, ..self.filling(entry, &one_off) },
                instance: None,
                env: variables(action, params, env),
                timeout,
            };
            let answer = self.call(&step, &occasion).await?;
            let lines = answer.log.iter().chain(answer.messages.iter().map(|(_, message)| message));
            // A reader that has gone away changes nothing about how the action ended.
            let _ = io
                .stdout
                .write_all(lines.map(|line| self.deployment.masker().text(line) + "\n").collect::<String>().as_bytes())
                .await;
            let _ = io.stdout.flush().await;
            return Ok(answer.status);
        }
        if action.place == ActionPlace::Unit {
            return self.run_unit(entry, &self.action_unit(entry, action, &one_off, params, env)?, io, timeout).await;
        }
        let instance = self.instance_for(entry, request.avoid).await?;
        // A workload's instances share one identity, whose replica's number only the backend knows.
        let identity = Identity { role: Role::Run, ..instance.unit.clone() };
        let filling = Filling { params, ..self.filling(entry, &identity) };
        let command =
            Command { timeout: action.timeout, ..filling.command(&action.command, &variables(action, params, env))? };
        self.exec(entry, &instance, &command, io).await
    }

    async fn instance_for(&self, entry: &Entry, avoid: Option<u32>) -> Result<InstanceRef> {
        let (snapshot, counts) = (self.deployment.snapshot().await?, !self.target(entry)?.has_workloads());
        let mut running = snapshot.running(&entry.name);
        running.retain(|(target, instance)| {
            *target == entry.target() && !(counts && Some(instance.unit.replica) == avoid)
        });
        // A workload's first instance is the last to leave.
        running.sort_by_key(|(_, instance)| (!counts).then(|| (instance.id.len(), instance.id.clone())));
        let none = || {
            Error::not_found("it needs a running instance")
                .with_hint("start the service, or give the action `in: unit`")
        };
        running.into_iter().next().map(|(_, instance)| instance).ok_or_else(none)
    }
}

fn variables(action: &Action, params: &Map<String>, more: &Map<String>) -> Map<String> {
    let named = params
        .iter()
        .map(|(name, value)| (format!("OCTO_PARAM_{}", name.to_uppercase().replace(['-', '.'], "_")), value.clone()));
    action.env.clone().into_iter().chain(named).chain(more.clone()).collect()
}

/// `given` over the action's defaults, checked against their types.
pub(super) fn parameters(name: &str, action: &Action, given: &Map<String>) -> Result<Map<String>> {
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
