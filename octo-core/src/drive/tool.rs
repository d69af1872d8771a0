//! Runs one step: a built-in check, the service's own program, an executable or an image.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;

use super::runner::{Filling, Runner};
use super::{exec, ports};
use crate::checks::{Address, BuiltIn};
use crate::deferred::{self, Value};
use crate::event::{Event, Progress};
use crate::model::{Map, Notify, Service, Span, Step};
use crate::operator::Prepared;
use crate::operator::{Command, Identity, InstanceRef, Io, Route, UnitSpec};
use crate::plugin::{Ability, Tool, ToolCall, ToolOutput};
use crate::revision::entry::Entry;
use crate::revision::{RUN, VAULT};
use crate::state::mask::Masker;
use crate::{Error, Result, files, text};

/// How many last lines of output an error shows.
pub(crate) const SHOWN_LINES: usize = 20;
pub(crate) const VALIDATE_TIMEOUT: Duration = Duration::from_secs(60);
/// Stands for no limit.
pub(crate) const UNLIMITED: Duration = Duration::from_secs(365 * 86_400);

/// What a tool said.
#[derive(Default)]
pub(crate) struct Answer {
    pub status: i32,
    /// Its messages, each with whether its level is a warning or worse.
    pub messages: Vec<(bool, String)>,
    pub env: Map<String>,
    pub secrets: Map<String>,
    /// Every other line.
    pub log: Vec<String>,
}

impl Answer {
    pub fn read(output: &ToolOutput) -> Self {
        let mut answer = Self { status: output.status, ..Self::default() };
        let text = |value: &Json| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        for line in output.stdout.lines() {
            let object = line.trim_start().starts_with('{').then(|| serde_json::from_str::<Json>(line).ok()).flatten();
            let Some(object) =
                object.filter(|object| ["message", "env", "secrets"].iter().any(|key| object.get(key).is_some()))
            else {
                answer.log.push(line.to_owned());
                continue;
            };
            let serious = object["level"]
                .as_str()
                .is_some_and(|level| ["warn", "warning", "error", "fatal"].contains(&level.to_lowercase().as_str()));
            answer.messages.extend(object.get("message").map(|message| (serious, text(message))));
            let pairs = |key: &str| {
                object[key]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(name, value)| (name.clone(), text(value)))
                    .collect::<Vec<_>>()
            };
            let usable = |(name, value): &(String, String)| {
                !name.is_empty()
                    && !name.contains(['=', '\0'])
                    && !value.contains('\0')
                    && !deferred::has_reserved(name)
                    && !deferred::has_reserved(value)
            };
            answer.env.extend(pairs("env").into_iter().filter(usable));
            answer.secrets.extend(pairs("secrets"));
        }
        answer.log.extend(output.stderr.lines().map(str::to_owned));
        answer
    }

    /// The error of a tool that didn't pass.
    pub fn failure(&self, tool: &str, masker: &Masker) -> Error {
        // Masked first, as what is left of a secret that was cut can't be recognised.
        let shown = |line: &String| shorten(&masker.text(line));
        let said = self
            .messages
            .iter()
            .rev()
            .find(|(serious, _)| *serious)
            .or(self.messages.last())
            .map(|(_, message)| message);
        let last = self.log.iter().skip(self.log.len().saturating_sub(SHOWN_LINES)).map(shown);
        let message = match said.or(self.log.first().filter(|_| self.log.len() == 1)) {
            Some(said) => format!("{tool} failed with status {}: {}", self.status, shown(said)),
            None => format!("{tool} failed with status {}", self.status),
        };
        Error::failed(message).with_details(last.filter(|_| said.is_some() || self.log.len() > 1))
    }
}

/// A line cut to what an error can show. A cut one loses its last word too, which may be part of a secret.
pub(crate) fn shorten(line: &str) -> String {
    match line.char_indices().nth(2000) {
        Some((end, _)) => format!("{} …", line[..end].rsplit_once(' ').map_or("", |(kept, _)| kept)),
        None => line.to_owned(),
    }
}

/// One run of a step.
pub(crate) struct Invocation<'a> {
    /// Fills in its text. Without `instance` its identity is a one-off's, which is used if a unit is needed.
    pub filling: Filling<'a>,
    /// The running instance that it is about.
    pub instance: Option<&'a InstanceRef>,
    pub env: Map<String>,
    /// Unless the step has its own.
    pub timeout: Duration,
}

/// Runs a step. One that doesn't pass is an error.
pub(crate) async fn pass(runner: &Runner, step: &Step, invocation: &Invocation<'_>) -> Result<Answer> {
    let answer = call(runner, step, invocation).await.map_err(|error| error.context(&step.tool))?;
    if answer.status == 0 { Ok(answer) } else { Err(answer.failure(&step.tool, &runner.site.masker)) }
}

/// Shows what a step that passed had to say.
pub(crate) fn relay(runner: &Runner, service: &str, step: &Step, answer: &Answer) {
    let reporter = &runner.site.reporter;
    let line = |text: &str| format!("{service}: {}: {text}", step.tool);
    answer.log.iter().for_each(|text| reporter.send(Progress::Debug(line(text))));
    for (serious, text) in &answer.messages {
        if *serious { reporter.warn(Error::failed(line(text))) } else { reporter.note(line(text)) }
    }
}

/// Runs a step, whatever its status.
pub(crate) async fn call(runner: &Runner, step: &Step, invocation: &Invocation<'_>) -> Result<Answer> {
    let Invocation { filling, instance, .. } = invocation;
    let entry = filling.entry;
    let timeout = step.timeout.map_or(invocation.timeout, |span| span.0);
    let mut env = invocation.env.clone();
    env.extend(step.env.clone());
    let output = match (step.tool.as_str(), instance, unit_of(runner, step, invocation)?) {
        (RUN, Some(instance), _) => {
            let mut command = Command { timeout: Some(Span(timeout)), ..filling.command(&step.args, &env)? };
            let spec = filling.spec(entry.service.clone())?;
            let program = spec.service.entrypoint.unwrap_or_default();
            command.sensitive |= program.iter().any(|word| spec.sensitive.contains(word));
            command.argv.splice(..0, program);
            capture_exec(runner, entry, instance, &command).await?
        }
        (tool, _, Some(unit)) => {
            let input = (tool != RUN).then(|| runner.revision.tool_input());
            capture_unit(runner, entry, &unit, input, timeout).await?
        }
        _ => on_this_host(runner, step, &env, invocation, timeout).await?,
    };
    Ok(Answer::read(&output))
}

/// The one-off in which a step runs, unless it runs in an instance or on this host.
pub(crate) fn unit_of(runner: &Runner, step: &Step, invocation: &Invocation<'_>) -> Result<Option<UnitSpec>> {
    let Invocation { filling, instance, .. } = invocation;
    let entry = filling.entry;
    let mut env = invocation.env.clone();
    env.extend(step.env.clone());
    let image = runner.revision.tools.get(&step.tool).and_then(|tool| tool.image.as_ref());
    let image = image.filter(|_| runner.target(entry).is_ok_and(|target| target.placement.capabilities.images));
    match (step.tool.as_str(), instance, image) {
        (RUN, Some(_), _) => Ok(None),
        (RUN, None, _) => run_unit(step, env, filling).map(Some),
        (_, _, Some(image)) => tool_unit(runner, image, step, env, invocation).map(Some),
        (_, _, None) => Ok(None),
    }
}

/// A one-off of the service itself, with its volumes, files and networks.
fn run_unit(step: &Step, env: Map<String>, filling: &Filling<'_>) -> Result<UnitSpec> {
    let mut service = filling.entry.service.clone();
    service.command = Some(step.args.clone());
    service.environment.extend(env.into_iter().map(|(name, value)| (name, Some(value))));
    service.privileged |= step.privileged;
    if step.image.is_some() {
        // These describe the service's own image.
        service = Service {
            image: step.image.clone(),
            build: None,
            entrypoint: None,
            user: None,
            working_dir: None,
            ..service
        };
        service.command.take_if(|words| words.is_empty());
    }
    service.user = step.user.clone().or(service.user);
    service.working_dir = step.working_dir.clone().or(service.working_dir);
    let mut spec = filling.spec(service)?;
    if step.image.is_some() {
        spec.prepared = Prepared { parcels: spec.prepared.parcels, ..Prepared::default() };
    }
    Ok(spec)
}

/// A one-off of the tool's image, in the service's network and with none of its files.
fn tool_unit(
    runner: &Runner,
    image: &Service,
    step: &Step,
    env: Map<String>,
    invocation: &Invocation<'_>,
) -> Result<UnitSpec> {
    let entry = invocation.filling.entry;
    let mut service = Service { networks: entry.service.networks.clone(), ..image.clone() };
    service.command = Some(image.command.iter().flatten().chain(&step.args).cloned().collect());
    service.environment =
        tool_variables(runner, invocation).into_iter().chain(env).map(|(name, value)| (name, Some(value))).collect();
    service.octocompose.target.clone_from(&entry.service.octocompose.target);
    service.octocompose.kubernetes.pull_secrets.clone_from(&entry.service.octocompose.kubernetes.pull_secrets);
    let bare = Entry {
        name: entry.name.clone(),
        service: service.clone(),
        networks: entry.networks.clone(),
        secrets: entry.secrets.clone(),
        ..Entry::default()
    };
    let identity = match invocation.instance {
        Some(instance) => {
            Identity { replica: instance.unit.replica, ..runner.one_off(entry, crate::operator::Role::Run, "tool")? }
        }
        None => invocation.filling.identity.clone(),
    };
    let spec = Filling { entry: &bare, identity: &identity, ..invocation.filling }.spec(service)?;
    Ok(UnitSpec { beside: invocation.instance.cloned(), ..spec })
}

fn tool_variables(runner: &Runner, invocation: &Invocation<'_>) -> Map<String> {
    let identity = invocation.filling.identity;
    let replica = invocation.instance.map(|_| ("OCTO_REPLICA", identity.replica.to_string()));
    let names = [("OCTO_PROJECT", runner.site.project.to_owned()), ("OCTO_SERVICE", identity.service.clone())];
    names.into_iter().chain(replica).map(|(name, value)| (name.to_owned(), value)).collect()
}

async fn on_this_host(
    runner: &Runner,
    step: &Step,
    env: &Map<String>,
    invocation: &Invocation<'_>,
    timeout: Duration,
) -> Result<ToolOutput> {
    // An engine without plugins must refuse before any file is lent or any route is opened.
    let plugins = runner.site.surroundings.plugins(Ability::RunTools)?;
    let filling = &invocation.filling;
    let args = filling.texts(&step.args)?;
    let tool = match BuiltIn::parse(&step.tool, &args)? {
        Some(check) => Tool::Check(check),
        None => host_tool(runner, &step.tool)?,
    };
    let mut call = host_call(runner, tool, args, timeout);
    tool_variables(runner, invocation)
        .into_iter()
        .chain(filling.variables(env)?)
        .for_each(|(name, value)| call.env.set(name, value));
    match &call.tool {
        Tool::Check(BuiltIn::OpenPort(address)) if port_is_no_concern(runner, filling.entry, address).await? => {
            return Ok(ToolOutput::default());
        }
        Tool::Check(BuiltIn::OpenPort(_)) => {}
        Tool::Check(check) => call.route = route(runner, check.address(), invocation).await?,
        _ => {}
    }
    let mentions_files =
        step.args.iter().chain(env.values()).any(|text| deferred::values(text).contains(&Value::Files));
    let _lent = if mentions_files && invocation.instance.is_none() { Some(lend_files(filling)?) } else { None };
    plugins.run_tool(&call).await
}

fn host_tool(runner: &Runner, name: &str) -> Result<Tool> {
    let executable = runner.revision.tools.get(name).and_then(|tool| tool.executable.clone()).map(Tool::Executable);
    executable
        .or((name == VAULT).then_some(Tool::Vault))
        .ok_or_else(|| Error::failed("it is not installed").with_hint("run `octoctl start`"))
}

pub(crate) fn host_call(runner: &Runner, tool: Tool, args: Vec<String>, timeout: Duration) -> ToolCall {
    let stack_dir = Some(runner.revision.stack.dir.as_path()).filter(|dir| dir.is_dir());
    let mut call = ToolCall::new(tool, stack_dir.unwrap_or("/".as_ref()), timeout);
    (call.args, call.env) = (args, runner.site.surroundings.environment.basic());
    if matches!(call.tool, Tool::Executable(_)) {
        call.stdin = runner.revision.tool_input();
    }
    call
}

/// Whether the port is held by this service, or isn't one of this host at all.
async fn port_is_no_concern(runner: &Runner, entry: &Entry, address: &Address) -> Result<bool> {
    let (Address::Tcp(_, port), placement) = (address, &runner.target(entry)?.placement) else { return Ok(false) };
    if !placement.layout.is_host() && !placement.capabilities.front {
        return Ok(true);
    }
    let routing = super::front::observe(&runner.site).await.routing.remove(&entry.name).unwrap_or_default();
    Ok(ports::held_by(&entry.name, &runner.site.partial_snapshot().await?, &routing).contains(port))
}

/// The way to the checked instance, or to another service that the address names.
async fn route(runner: &Runner, address: &Address, invocation: &Invocation<'_>) -> Result<Option<Route>> {
    let entry = invocation.filling.entry;
    let target = runner.target(entry)?;
    match (address.own_port(&entry.name), invocation.instance, address) {
        (Some(port), Some(instance), _) if !target.placement.layout.is_host() => {
            target.operator.reach(instance, port).await.map(Some)
        }
        (Some(port), Some(instance), _) => {
            let listen = instance.unit.listen.get(&port).copied().unwrap_or(port);
            let mut published = entry.service.ports.iter();
            let declared =
                published.find(|it| instance.unit.listen.get(&it.target) == Some(&listen)).map_or(port, |it| it.target);
            let host = target.placement.replica_host(&entry.service, Some(declared));
            Ok((listen != port || host != Ipv4Addr::LOCALHOST).then(|| Route::direct(host.to_string(), listen)))
        }
        (None, _, Address::Tcp(host, port)) if !target.placement.layout.is_host() => {
            match runner.revision.entries.keys().find(|name| *name == host || text::dns_label(name) == *host) {
                Some(service) => exec::reach(&runner.site, service, Some(*port)).await.map(Some),
                None => Ok(None),
            }
        }
        _ => Ok(None),
    }
}

/// Sends one event to one of `octoctl.notify`, once. A tool gets it in `OCTO_EVENT`.
pub(crate) async fn notify(runner: &Runner, to: &Notify, event: &Event) -> Result<()> {
    let plugins = |ability| runner.site.surroundings.plugins(ability);
    let fill = |text: &String| runner.secrets.expand(text, &runner.revision.secrets, &|_| None);
    let body = serde_json::to_value(event).map_err(Error::failed)?;
    match (&to.webhook, &to.tool) {
        (Some(url), _) => plugins(Ability::PostWebhooks)?.post(&fill(url)?, &body).await,
        (None, Some(tool)) => {
            let mut call = host_call(
                runner,
                host_tool(runner, tool)?,
                to.args.iter().map(fill).collect::<Result<_>>()?,
                Duration::from_secs(30),
            );
            call.env.set("OCTO_PROJECT", &runner.site.project);
            call.env.set("OCTO_EVENT", body.to_string());
            let answer = plugins(Ability::RunTools)?.run_tool(&call).await.map(|output| Answer::read(&output));
            answer.and_then(
                |answer| if answer.status == 0 { Ok(()) } else { Err(answer.failure(tool, &runner.site.masker)) },
            )
        }
        (None, None) => Ok(()),
    }
}

pub(crate) async fn capture_exec(
    runner: &Runner,
    entry: &Entry,
    instance: &InstanceRef,
    command: &Command,
) -> Result<ToolOutput> {
    let (io, stdout, stderr) = Io::captured();
    let status = exec::exec(runner, entry, instance, command, io).await?;
    Ok(ToolOutput { status, stdout: stdout.text(), stderr: stderr.text() })
}

async fn capture_unit(
    runner: &Runner,
    entry: &Entry,
    spec: &UnitSpec,
    input: Option<Arc<[u8]>>,
    timeout: Duration,
) -> Result<ToolOutput> {
    let (mut io, stdout, stderr) = Io::captured();
    if let Some(input) = input {
        io = io.with_stdin(std::io::Cursor::new(input));
    }
    let status = exec::run_unit(runner, entry, spec, io, timeout).await?;
    Ok(ToolOutput { status, stdout: stdout.text(), stderr: stderr.text() })
}

/// Writes a unit's files for a tool of this host, before the unit exists.
fn lend_files(filling: &Filling<'_>) -> Result<files::Scratch> {
    let lent = files::Scratch(filling.text(&Value::Files.placeholder())?.into());
    for file in &filling.entry.files {
        let file = filling.file(file)?;
        files::replace(&file.path, &file.content, false)?;
    }
    Ok(lent)
}

/// Runs one of a service's `validate` steps.
pub(crate) async fn validate(runner: &Runner, entry: &Entry, step: &Step) -> Result<Answer> {
    let identity = runner.one_off(entry, crate::operator::Role::Run, "validate")?;
    let filling = runner.filling(entry, &identity);
    pass(runner, step, &Invocation { filling, instance: None, env: Map::new(), timeout: VALIDATE_TIMEOUT }).await
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;
    use serde_json::json;

    use super::*;

    fn any_json() -> impl Strategy<Value = Json> {
        let text = "(level|message|env|secrets|warn|[a=\\x00\\x1b\\n é\u{FDD0}-\u{FDD2}]{0,6})";
        let leaf = prop_oneof![Just(Json::Null), any::<f64>().prop_map(Json::from), text.prop_map(Json::from)];
        leaf.prop_recursive(3, 24, 4, move |inner| {
            prop_oneof![
                1 => prop::collection::vec(inner.clone(), 0..3).prop_map(Json::from),
                4 => prop::collection::vec((text, inner), 0..5).prop_map(|pairs| pairs.into_iter().collect()),
            ]
        })
    }

    #[test]
    fn no_reply_gives_a_variable_that_a_process_could_not_have() {
        let line = (any_json(), any::<prop::sample::Index>(), 0..4).prop_map(|(json, cut, kind)| {
            let text = if kind == 0 { json!({"env": json}) } else { json }.to_string();
            if kind == 1 { text.chars().take(cut.index(text.len())).collect() } else { text }
        });
        let fuzzed = TestRunner::deterministic().run(&prop::collection::vec(line, 0..12), |lines| {
            let answer = Answer::read(&ToolOutput { status: 1, stdout: lines.join("\n"), stderr: String::new() });
            for (name, value) in &answer.env {
                prop_assert!(!name.is_empty() && !name.contains('='));
                prop_assert!([name, value].iter().all(|text| !text.contains('\0') && !deferred::has_reserved(text)));
            }
            prop_assert!(!answer.failure("tool", &Masker::default()).report(false).contains('\x1b'));
            Ok(())
        });
        fuzzed.unwrap();
    }

    #[test]
    fn a_line_is_not_cut_inside_a_secret() {
        let masker = Masker::default();
        masker.hide(b"correct horse battery staple");
        let stdout = format!("{} correct horse battery staple and more", "x".repeat(1985));
        let answer = Answer::read(&ToolOutput { status: 1, stdout, stderr: String::new() });
        assert!(!answer.failure("tool", &masker).message().contains("correct"));
    }

    #[test]
    fn a_huge_or_deep_reply_gives_a_short_error() {
        for stdout in
            ["{\"env\":".repeat(100_000), "é\n".repeat(300_000), json!({"message": "é ".repeat(300_000)}).to_string()]
        {
            let answer = Answer::read(&ToolOutput { status: 1, stdout, stderr: String::new() });
            assert!(answer.failure("tool", &Masker::default()).report(false).len() < 8000);
        }
    }
}
