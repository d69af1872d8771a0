//! All that can refuse a change before anything is touched.

use futures::StreamExt;

use super::runner::Runner;
use super::site::Site;
use super::transaction::Transaction;
use super::{action, code, ports, prompts, tool};
use crate::model::{Map, Moment};
use crate::plan::prechecks::Precheck;
use crate::plan::preview::Preview;
use crate::plan::world::World;
use crate::plan::writers::{Outsiders, Writers};
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::state::goal::Run;
use crate::{Error, Result};

/// What a change may write for itself, and for each service: the revision, the state, a unit's record and first logs.
const ROOM_FOR_CHANGE: usize = 64 << 10;
const ROOM_FOR_UNIT: usize = 32 << 10;
const STATE_FOR_SERVICE: usize = 1 << 10;

/// Refuses a change that can't be made as things are. It writes nothing, so a plan does it too.
///
/// It records in the goal the ended services that lose a volume, and gives a warning for each.
pub(crate) fn admit(
    world: &mut World,
    before: &DeploymentState,
    starting: &[&Entry],
    outsiders: Option<&Outsiders>,
) -> Result<Vec<Error>> {
    let losers = Writers { world, before, starting, outsiders }.check()?;
    for name in losers.keys() {
        world.state.goal.service_mut(name).run = Run::Stopped;
    }
    Ok(losers.into_values().collect())
}

/// Refuses a change for which this host lacks a port, or room on its disk.
pub(crate) fn check_host(site: &Site, transaction: &Transaction, world: &World, preview: &Preview) -> Result<()> {
    ports::refuse_taken(world, preview)?;
    if preview.changed().is_empty() || !site.repository.is_local() {
        return Ok(());
    }
    let state = STATE_FOR_SERVICE * (world.state.goal.services.len() + 16);
    let units = preview.starting(world).into_iter().map(|entry| {
        let files: usize = entry.files.iter().map(|file| file.content.len()).sum();
        (ROOM_FOR_UNIT + files) * entry.replicas() as usize
    });
    let needed = (ROOM_FOR_CHANGE + 4 * state + units.sum::<usize>()) as u64;
    if let Ok(disk) = nix::sys::statvfs::statvfs(&site.dir) {
        let blocks = if nix::unistd::geteuid().is_root() { disk.blocks_free() } else { disk.blocks_available() };
        let free = blocks.saturating_mul(disk.fragment_size());
        // A file system that tells no size has none that could be checked.
        if disk.blocks() > 0 && free < needed {
            let message = format!(
                "there is no space for this change: {} has {} KiB free, and it needs {} KiB",
                site.dir.display(),
                free >> 10,
                needed >> 10
            );
            return Err(Error::state(message).with_hint("free some disk space, then run the command again"));
        }
    }
    transaction.reserve(state)
}

/// Gets the answers that `starting` need, and lets each operator set up what their units share.
///
/// With `for_settings` every operator of the revision is asked, as a quota may change although no unit does.
pub(super) async fn prepare(runner: &Runner, world: &World, starting: &[&Entry], for_settings: bool) -> Result<()> {
    let mut passed = std::collections::BTreeSet::new();
    for entry in starting {
        code::check(&runner.site, entry, &mut passed).map_err(|error| error.context(&entry.name))?;
        prompts::ask_again(runner, entry).await?;
    }
    for (name, target) in runner.site.targets.iter() {
        let here = starting.iter().filter(|entry| entry.target() == name);
        let specs = here.map(|entry| runner.spec(entry, &entry.member(target, 0))).collect::<Result<Vec<_>>>()?;
        let has_settings = for_settings && runner.revision.entries.values().any(|entry| entry.target() == name);
        if (has_settings || !specs.is_empty()) && !world.snapshot.lost.contains_key(name) {
            target.operator.begin(&specs).await?;
        }
    }
    Ok(())
}

/// Runs the `validate` steps side by side, and then the old versions' actions in turn, while all of them still run.
pub(super) async fn run_checks(transaction: &mut Transaction, wanted: &Runner, checks: &[Precheck<'_>]) -> Result<()> {
    let mut validations = vec![];
    for service in checks.chunk_by(|one, next| one.service() == next.service()) {
        validations.push(async move {
            for check in service {
                if let Precheck::Validate { entry, step } = check {
                    let answer = tool::validate(wanted, entry, step).await;
                    let answer = answer.map_err(|error| error.context(format!("{} is not valid", entry.name)))?;
                    tool::relay(wanted, &entry.name, step, &answer);
                }
            }
            Ok(())
        });
    }
    let results: Vec<Result<()>> = futures::stream::iter(validations).buffered(8).collect().await;
    Error::all(results.into_iter().filter_map(Result::err))?;
    for check in checks {
        if let Precheck::BeforeUpgrade { revision, entry, action } = check {
            let runner = transaction.runner(revision).await?;
            runner.site.reporter.phase(&entry.name, crate::event::Phase::Preparing, format!("action {action}"));
            let ran = action::run_at_moment(
                &runner,
                entry,
                action,
                Moment::BeforeUpgrade,
                Map::new(),
                action::InstanceChoice::Any,
            )
            .await;
            let hint = format!(
                "nothing was changed; the action ran as revision {} has it, so apply a fix to it with no other edit to {}",
                revision.number, entry.name
            );
            ran.map_err(|error| error.with_hint(hint))?;
        }
    }
    Ok(())
}
