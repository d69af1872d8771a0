//! Keeps earlier files from doing what `rollback` refuses: to run old code on data that has moved on for good.

use std::sync::Arc;

use super::world::World;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::history::{Migration, Outcome};
use crate::{Error, Result};

/// The last irreversible step that another version of the service has begun on its present data, with its revision.
pub(crate) fn last_irreversible<'a>(world: &'a World, entry: &Entry) -> Option<(u32, &'a Migration)> {
    let versions = world.state.receipts(&entry.name).versions.iter().rev();
    versions.take_while(|version| version.hash != entry.hash(0)).find_map(|version| {
        let mut steps = world.state.irreversible_after(version.revision.saturating_sub(1));
        steps.find(|(_, step)| step.service == entry.name)
    })
}

/// Refuses to start one of `starting` with code that it had before its irreversible step, which came with other code.
/// Code that the history doesn't know may run: nothing says that it is older.
pub(crate) fn refuse(world: &World, starting: &[&Entry], history: &[Arc<Revision>]) -> Result<()> {
    for entry in starting {
        let name = &entry.name;
        let Some((migrated, step)) = last_irreversible(world, entry) else { continue };
        let has_this_code = |it: &&Arc<Revision>| it.entries.get(name).is_some_and(|other| has_same_code(other, entry));
        let numbers = Vec::from_iter(history.iter().filter(has_this_code).map(|revision| revision.number));
        let is_good = |number: &u32| world.state.summary(*number).is_some_and(|it| it.outcome == Outcome::Good);
        // The step's own code, and any that has been good since, is known to fit the data.
        if numbers.iter().any(|number| *number == migrated || (*number > migrated && is_good(number))) {
            continue;
        }
        let earlier = numbers.iter().filter(|number| **number < migrated);
        if let Some(number) = earlier.max_by_key(|number| (is_good(number), **number)) {
            let message = format!(
                "{name} would run the code of revision {number} again, but `{}` ran after that, and is irreversible",
                step.step
            );
            let hint = format!(
                "restore the data first if the old version can't read it, then run `octoctl rollback {number} --force`"
            );
            return Err(Error::failed(message).with_hint(hint));
        }
    }
    Ok(())
}

fn has_same_code(one: &Entry, other: &Entry) -> bool {
    let program = |entry: &Entry| Some(entry.code.as_ref()?.own_program()?.version.clone());
    // The first release didn't record it.
    let is_same_program = program(one).zip(program(other)).is_none_or(|(one, other)| one == other);
    is_same_program
        && one.service.image == other.service.image
        && one.prepared.image_id == other.prepared.image_id
        && one.program == other.program
        && one.inputs.values().eq(other.inputs.values())
        && one.service.argv().first() == other.service.argv().first()
}
