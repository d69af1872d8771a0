//! The steps of a stack as units, and the order of all its units, for a tool that deploys what is rendered.

use crate::config::Loaded;
use crate::drive::runner::Runner;
use crate::drive::tool::{self, Invocation, UNLIMITED};
use crate::model::{JobPolicy, Map, Step};
use crate::operator::{Identity, Role, UnitSpec};
use crate::revision::entry::Entry;
use crate::revision::hash::digest;
use crate::revision::order;
use crate::{Error, Result};

/// `units` of the target `target`, and those of their steps, each with its wave.
pub(super) fn with_steps(
    loaded: &Loaded,
    runner: &Runner,
    target: &str,
    mut units: Vec<UnitSpec>,
) -> Result<Vec<UnitSpec>> {
    let entries = &runner.revision.entries;
    let mut waves: Map<u32> = Map::new();
    let mut steps = vec![];
    for name in order::start_order(entries.iter().map(|(name, entry)| (name, &entry.service))) {
        let entry = &entries[name];
        let needed = entry.service.depends_on.keys().filter_map(|other| waves.get(other));
        let mut wave = needed.max().map_or(1, |last| last + 1);
        if entry.replicas() > 0 {
            let place = || loaded.place(&["services", name, "octocompose"]);
            let own = steps_of(runner, entry, target).map_err(|error| error.at(place()))?;
            for step in own.into_iter().filter(|step| step.service.target_name() == target) {
                steps.push(UnitSpec { wave, ..step });
                wave += 1;
            }
        }
        waves.insert(name.to_owned(), wave);
    }
    for unit in &mut units {
        let own = waves.get(&unit.identity.service).copied().unwrap_or_default();
        let of_sidecars = unit.sidecars.iter().filter_map(|sidecar| waves.get(&sidecar.identity.service));
        // A sidecar waits for its owner, and here it starts with it.
        unit.wave = of_sidecars.map(|wave| wave - 1).fold(own, u32::max);
        unit.reruns = unit.identity.role == Role::Job && unit.service.octocompose.job == Some(JobPolicy::Always);
    }
    units.extend(steps);
    units.sort_by_key(|unit| unit.wave);
    Ok(units)
}

/// Waves only start things. So a service that a step must stop would run beside that step.
pub(super) fn refuse_stops(loaded: &Loaded, entry: &Entry) -> Result<()> {
    let mut steps = entry.service.octocompose.init.iter().filter(|_| entry.replicas() > 0);
    let Some(step) = steps.find(|step| !step.stops.is_empty()) else { return Ok(()) };
    let message = format!("{}: what is rendered can't stop {} for its step", entry.name, step.stops.join(", "));
    let hint = "deploy with `octoctl start`, or hand the controller what `octoctl render --as stack` prints";
    Err(Error::config(message).at(loaded.place(&["services", &entry.name, "octocompose"])).with_hint(hint))
}

/// What runs before the entry's units, in order. A service of `target` must not start without a step that it needs.
fn steps_of(runner: &Runner, entry: &Entry, target: &str) -> Result<Vec<UnitSpec>> {
    let is_rendered = entry.target() == target;
    let require = |unit: Option<UnitSpec>, step: &Step| match unit {
        None if is_rendered => Err(not_rendered(entry, step)),
        unit => Ok(unit),
    };
    let mut units = vec![];
    let own = &entry.service.octocompose;
    for (index, step) in own.validate.iter().enumerate() {
        let name = format!("{}-validate-{}", entry.name, index + 1);
        let unit = step_unit(runner, entry, &name, step, Map::new())?;
        if unit.is_none() && is_rendered {
            runner.site.reporter.warn(not_rendered(entry, step));
        }
        units.extend(unit.map(|unit| UnitSpec { reruns: true, ..unit }));
    }
    for (requirement, provider, steps) in entry.joins() {
        // The steps are the provider's, but may name secrets that only this consumer's entry has pinned.
        let mut provider = Entry::clone(runner.revision.entry(provider)?);
        provider.secrets.extend(entry.secrets.clone());
        for (index, step) in steps.iter().enumerate() {
            let name = format!("{}-join-{requirement}-{}", entry.name, index + 1);
            let env = Map::from([("OCTO_CONSUMER".to_owned(), entry.name.clone())]);
            units.extend(require(step_unit(runner, &provider, &name, step, env)?, step)?);
        }
    }
    for (index, step) in own.init.iter().enumerate() {
        let name = format!("{}-init-{}", entry.name, index + 1);
        units.extend(require(step_unit(runner, entry, &name, step, Map::new())?, step)?);
    }
    Ok(units)
}

fn not_rendered(entry: &Entry, step: &Step) -> Error {
    Error::config(format!("{}: the step `{}` runs on this machine, and can't be rendered", entry.name, step.tool))
        .with_hint(
            "use `run` or a tool with an image, leave it out with its `operators`, or deploy with `octoctl start`",
        )
}

/// `None` for a step that needs the caller's machine.
fn step_unit(runner: &Runner, entry: &Entry, name: &str, step: &Step, env: Map<String>) -> Result<Option<UnitSpec>> {
    let hash = digest(&(entry.hash(0), step, &env));
    let identity = Identity { name: name.to_owned(), role: Role::Step, hash, ..runner.member(entry, 0)? };
    let invocation = Invocation { filling: runner.filling(entry, &identity), instance: None, env, timeout: UNLIMITED };
    let unit = tool::unit_of(runner, step, &invocation)?;
    Ok(unit.map(|unit| UnitSpec { timeout: step.timeout, ..unit }))
}
