//! The steps of a stack as units, and the order of all its units, for a tool that deploys what is rendered.

use crate::drive::runner::Runner;
use crate::drive::tool::{self, Invocation, UNLIMITED};
use crate::model::{JobPolicy, Map, Step};
use crate::operator::{Identity, Role, UnitSpec};
use crate::revision::entry::Entry;
use crate::revision::hash::digest;
use crate::revision::order;
use crate::{Error, Result};

/// `units` of the target `target`, and those of their steps, each with its wave.
pub(super) fn with_steps(runner: &Runner, target: &str, mut units: Vec<UnitSpec>) -> Result<Vec<UnitSpec>> {
    let entries = &runner.revision.entries;
    let mut waves: Map<u32> = Map::new();
    let mut steps = vec![];
    for name in order::start_order(entries.iter().map(|(name, entry)| (name, &entry.service))) {
        let entry = &entries[name];
        let needed = entry.service.depends_on.keys().filter_map(|other| waves.get(other));
        let mut wave = needed.max().map_or(1, |last| last + 1);
        if entry.replicas() > 0 {
            for step in steps_of(runner, entry)?.into_iter().filter(|step| step.service.target_name() == target) {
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

/// What runs before the entry's units, in order.
fn steps_of(runner: &Runner, entry: &Entry) -> Result<Vec<UnitSpec>> {
    let mut units = vec![];
    let own = &entry.service.octocompose;
    for (index, step) in own.validate.iter().enumerate() {
        let name = format!("{}-validate-{}", entry.name, index + 1);
        let unit = step_unit(runner, entry, &name, step, Map::new())?;
        units.extend(unit.map(|unit| UnitSpec { reruns: true, ..unit }));
    }
    for (requirement, provider, steps) in entry.joins() {
        // The steps are the provider's, but may name secrets that only this consumer's entry has pinned.
        let mut provider = Entry::clone(runner.revision.entry(provider)?);
        provider.secrets.extend(entry.secrets.clone());
        for (index, step) in steps.iter().enumerate() {
            let name = format!("{}-join-{requirement}-{}", entry.name, index + 1);
            let env = Map::from([("OCTO_CONSUMER".to_owned(), entry.name.clone())]);
            units.extend(step_unit(runner, &provider, &name, step, env)?);
        }
    }
    for (index, step) in own.init.iter().enumerate() {
        if !step.stops.is_empty() {
            let message =
                format!("{}: what is rendered doesn't stop {} for its step", entry.name, step.stops.join(", "));
            runner.site.reporter.warn(Error::config(message).with_hint(WITH_ENGINE));
        }
        units.extend(step_unit(runner, entry, &format!("{}-init-{}", entry.name, index + 1), step, Map::new())?);
    }
    Ok(units)
}

const WITH_ENGINE: &str = "deploy with `octoctl start`, or hand the controller what `render --as stack` prints";

/// `None`, with a warning, for a step that needs the caller's machine.
fn step_unit(runner: &Runner, entry: &Entry, name: &str, step: &Step, env: Map<String>) -> Result<Option<UnitSpec>> {
    let hash = digest(&(entry.hash(0), step, &env));
    let identity = Identity { name: name.to_owned(), role: Role::Step, hash, ..runner.member(entry, 0)? };
    let invocation = Invocation { filling: runner.filling(entry, &identity), instance: None, env, timeout: UNLIMITED };
    let unit = tool::unit_of(runner, step, &invocation)?;
    if unit.is_none() {
        let message = format!("{}: the step `{}` runs on this machine, and is not rendered", entry.name, step.tool);
        runner.site.reporter.warn(Error::config(message).with_hint("use `run`, or a tool with an image"));
    }
    Ok(unit.map(|unit| UnitSpec { timeout: step.timeout, ..unit }))
}
