//! How a change that has failed is told: what went wrong, what is left, and what to do.

use std::time::Duration;

use futures::StreamExt;

use super::caveats;
use super::execute::Executor;
use super::site::Site;
use super::tool::{SHOWN_LINES, shorten};
use crate::operator::{Health, LogLine, LogOptions, State};
use crate::plan::agenda::Agenda;
use crate::plan::conclude::{self, Recovery, Weight};
use crate::plan::progress::{Failure, FailureCause};
use crate::plan::snapshot::Seen;
use crate::plan::world::World;
use crate::state::goal::{Change, ChangeKind, Run};
use crate::state::mask::Masker;
use crate::state::secrets::{INHERITED, as_text};
use crate::state::{DeploymentState, history};
use crate::{Aftermath, Error, ErrorKind};

const LOG_PATIENCE: Duration = Duration::from_secs(10);
/// A shorter value is more likely a port or a switch, whose mask would only garble the log.
const SHORTEST_PASSWORD: usize = 8;

/// Carries a change's failure through its way back, so that it is told once, with what came of it.
#[derive(Default)]
pub(super) struct Ending {
    /// The failure that the way back under way is for.
    reverting_for: Option<Error>,
}

impl Ending {
    /// The errors of a change that has committed: the one that it went back for, and those of bystanders.
    pub fn committed(&mut self, site: &Site, world: &World, change: &Change, failures: Vec<Weighed>) -> Vec<Error> {
        let mut errors = vec![];
        if let ChangeKind::Revert { failed } = change.kind {
            let entries = change.services.iter().filter_map(|name| world.wanted().zip(world.entry(name)));
            let notes = entries.flat_map(|(revision, entry)| caveats::of(site, revision, entry));
            let error = self.reverting_for.take().map(|error| undone(error, &world.state, change, failed));
            let is_down = |name: &&String| matches!(world.state.goal.service(name).run, Run::Stopped | Run::Removed);
            let idle = change.idle.iter().filter(is_down).map(|name| format!("{name} is not running, as before"));
            errors.extend(error.map(|error| notes.chain(idle).fold(error, Error::and_hint)));
        }
        for Weighed { service, weight, error, .. } in failures {
            if weight == Weight::Tolerated {
                site.reporter.warn(error.with_hint(format!("{service} is not required, so the rest went on")));
            } else {
                errors.push(error.about_service(&service));
            }
        }
        errors
    }

    /// The error of a change that has failed. While a way back follows, there is none yet.
    pub fn given_up(&mut self, error: Error, recovery: &Recovery) -> Option<Error> {
        let error = error.with_kind(ErrorKind::Failed);
        match (recovery, self.reverting_for.take()) {
            (Recovery::RevertFailed, Some(first)) => Some(not_undone(first, &error)),
            (Recovery::Reverting(_) | Recovery::HandingBack, _) => {
                self.reverting_for = Some(error);
                None
            }
            (recovery, _) => Some(left_as_it_is(error, recovery)),
        }
    }

    /// The error of a change that a lost backend has cut short. Its goal stands.
    pub fn interrupted(&mut self, outage: &Error, world: &World) -> Error {
        let error = match self.reverting_for.take() {
            Some(first) => first.with_details([outage.to_string()]),
            None => outage.clone(),
        };
        error.leaving(Aftermath::Unfinished).and_hint(after_outage(world))
    }
}

/// One service's failure in a change.
pub(super) struct Weighed {
    pub service: String,
    pub weight: Weight,
    pub error: Error,
    /// Whether it is told beside the first fatal one. Those that an abort cuts short only repeat that.
    pub is_worth_telling: bool,
}

/// The failures of `change`, in the order in which they happened.
pub(super) async fn weigh_failures(
    site: &Site,
    executor: &Executor,
    world: &World,
    agenda: &Agenda,
    change: &Change,
) -> Vec<Weighed> {
    let mut failures = vec![];
    for (name, failure) in Vec::from_iter(agenda.failures().filter(|(name, _)| change.services.contains(*name))) {
        let weight = conclude::weigh(world, agenda, name);
        let is_worth_telling = weight == Weight::Bystander
            || matches!(failure.cause, FailureCause::Exposed)
            || change.kind != ChangeKind::Update && !matches!(failure.cause, FailureCause::Blocked);
        let error = explain(site, executor, world, name, failure).await;
        failures.push(Weighed { service: name.clone(), weight, error, is_worth_telling });
    }
    failures
}

/// A failure with what only this host can add: the probe's last complaint, and the end of the unit's log.
pub(super) async fn explain(
    site: &Site,
    executor: &Executor,
    world: &World,
    service: &str,
    failure: &Failure,
) -> Error {
    let variables = masker_of_variables(site, world, service).await;
    let mask = |error| variables.error(site.masker.error(error));
    let mut error = failure.error.clone();
    let seen = match &failure.cause {
        FailureCause::Unready(Some(seen)) => seen,
        FailureCause::TimedOut(seen) => {
            if let Some(complaint) = executor.complaint(seen.name()) {
                error = Error::failed(format!("{}: {complaint}", error.message()))
                    .with_hint(error.hint().unwrap_or_default());
            }
            seen
        }
        FailureCause::Unready(None) | FailureCause::Step | FailureCause::Blocked | FailureCause::Exposed => {
            return mask(error);
        }
    };
    // Which secrets another tool has given to its unit is not known, so they couldn't be masked.
    if seen.unit.foreign {
        return mask(error);
    }
    let lines = tokio::time::timeout(LOG_PATIENCE, last_lines(site, seen, &variables)).await;
    mask(error.with_details(lines.ok().flatten().unwrap_or_default()))
}

/// Hides the service's values that came from variables and env files, as a plan does: passwords often come that way.
async fn masker_of_variables(site: &Site, world: &World, service: &str) -> Masker {
    let masker = Masker::default();
    let Some((revision, entry)) = world.wanted().zip(world.entry(service)) else { return masker };
    let values = entry.service.variables().map(|(_, value)| value).filter(|value| revision.has_from_variable(value));
    let mut values = Vec::from_iter(values.map(str::to_owned));
    let inherited = Vec::from_iter(entry.secrets.keys().filter(|key| key.ends_with(INHERITED)));
    // A service whose secrets can't be read hasn't been given them.
    if !inherited.is_empty()
        && let Ok(secrets) = site.open_secrets().await
    {
        values.extend(inherited.iter().flat_map(|key| as_text(key, secrets.bytes(key, &entry.secrets)?)));
    }
    let is_a_name = |value: &String| *value == revision.stack.name || revision.entries.contains_key(value);
    let is_a_path = |value: &String| value.starts_with('/') && std::path::Path::new(value).exists();
    for value in values.iter().filter(|it| it.len() >= SHORTEST_PASSWORD && !is_a_name(it) && !is_a_path(it)) {
        masker.hide(value.as_bytes());
    }
    masker
}

async fn last_lines(site: &Site, Seen { target, unit, .. }: &Seen, variables: &Masker) -> Option<Vec<String>> {
    let newest = unit.instances.iter().filter(|instance| !instance.outdated);
    let worst = newest.max_by_key(|it| (it.state != State::Running, it.restarts, it.health != Health::Healthy))?;
    let options = LogOptions { tail: Some(SHOWN_LINES), ..LogOptions::default() };
    let lines = site.target(target).ok()?.operator.logs(&unit.refer_to(worst), &options).await.ok()?;
    let lines: Vec<_> = lines.collect().await;
    let show = |line: LogLine| {
        let masked = variables.bytes(&site.masker.bytes(&line.bytes)).into_owned();
        format!("{} | {}", unit.identity.service, shorten(&String::from_utf8_lossy(&masked)))
    };
    Some(lines.into_iter().flatten().map(show).collect())
}

/// The error of a change that ends with `recovery`, which isn't a way back.
fn left_as_it_is(error: Error, recovery: &Recovery) -> Error {
    let error = error.leaving(Aftermath::Unfinished);
    match recovery {
        Recovery::Barred(step) => error.and_hint(format!(
            "nothing was rolled back, as `{}` of {} is irreversible; mend the cause and run `octoctl start`, or use \
             `octoctl rollback --force`",
            step.step, step.service
        )),
        Recovery::HandedOver { volume, taker } => error.and_hint(format!(
            "nothing was rolled back, as {taker} has since taken the volume `{volume}`; mend the cause and run \
             `octoctl start`, or run `octoctl rollback`"
        )),
        Recovery::Paused => error.and_hint("the update was left as it is; `octoctl rollback` undoes it"),
        Recovery::FirstStart => {
            error.and_hint("mend the cause and run `octoctl start`, or remove what has started with `octoctl down`")
        }
        Recovery::NothingToUndo | Recovery::RevertFailed | Recovery::Reverting(_) | Recovery::HandingBack => error,
    }
}

/// The error of a change from `failed`, once the way back has ended well.
fn undone(error: Error, state: &DeploymentState, change: &Change, failed: u32) -> Error {
    let Some(back_to) = state.goal.revision.filter(|revision| *revision != failed) else {
        return error.leaving(Aftermath::Unfinished).and_hint("the other tool's containers are as they were");
    };
    let error = error.leaving(Aftermath::RolledBack).and_hint(format!("rolled back to revision {back_to}"));
    let theirs = change.services.iter().filter(|name| state.goal.service(name).run == Run::HandedBack);
    let error = theirs.fold(error, |error, name| error.and_hint(format!("{name} is again as the other tool left it")));
    history::stay_applied(state.summary(failed)).into_iter().fold(error, Error::and_hint)
}

/// The error of a change whose way back has ended with `second`.
fn not_undone(error: Error, second: &Error) -> Error {
    let hint = format!("going back failed too ({second}); mend that and run `octoctl start`");
    error.leaving(Aftermath::Unfinished).and_hint(hint)
}

/// What to do after a lost backend has cut the change short.
fn after_outage(world: &World) -> String {
    let revision = world.state.goal.revision.unwrap_or_default();
    match world.state.goal.change().map(|change| change.kind) {
        Some(ChangeKind::Revert { .. } | ChangeKind::Rollback { .. }) => {
            "going back is unfinished; run `octoctl rollback` once the backend answers".to_owned()
        }
        Some(ChangeKind::Update) => {
            format!("revision {revision} is unfinished; run `octoctl start` again once the backend answers")
        }
        Some(ChangeKind::Restart) | None => "run the command again once the backend answers".to_owned(),
    }
}

/// What to do after a command was cancelled with this left behind.
pub(super) fn after_cancel(world: &World, aftermath: Aftermath) -> &'static str {
    match (aftermath, world.change().map(|change| change.kind)) {
        (Aftermath::Untouched, _) => "nothing was changed",
        // With no new revision, `rollback` would go to an older one than ran before.
        (_, Some(ChangeKind::Update))
            if world.state.last_good().is_some_and(|good| Some(good) < world.state.goal.revision) =>
        {
            "`octoctl start` finishes the change, and `octoctl rollback` undoes it"
        }
        (_, Some(ChangeKind::Update)) => "`octoctl start` finishes the change",
        (_, Some(ChangeKind::Revert { .. } | ChangeKind::Rollback { .. })) => "`octoctl rollback` finishes going back",
        (_, Some(ChangeKind::Restart) | None) => "run the command again to finish it",
    }
}
