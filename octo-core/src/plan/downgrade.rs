//! Keeps earlier files from doing what `rollback` refuses: to run old code on data that has moved on for good.

use std::sync::Arc;

use super::world::World;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::history::Migration;
use crate::{Error, Result};

/// The last irreversible step that another version of the service has begun on its present data, with its revision.
pub(crate) fn last_irreversible<'a>(world: &'a World, entry: &Entry) -> Option<(u32, &'a Migration)> {
    let versions = world.state.receipts(&entry.name).versions.iter().rev();
    versions.take_while(|version| version.hash != entry.hash(0)).find_map(|version| {
        let mut steps = world.state.irreversible_after(version.revision.saturating_sub(1));
        steps.find(|(_, step)| step.service == entry.name)
    })
}

/// Refuses to start one of `starting` in a version from before its irreversible step. One that only sets other options
/// for the same code may run, as may any that the history doesn't know: nothing says that it is older.
pub(crate) fn refuse(world: &World, starting: &[&Entry], history: &[Arc<Revision>]) -> Result<()> {
    for entry in starting {
        let name = &entry.name;
        let Some((migrated, step)) = last_irreversible(world, entry) else { continue };
        let versions = || history.iter().filter_map(|revision| Some((revision.number, revision.entries.get(name)?)));
        let is_same_code = versions().any(|(number, version)| number == migrated && has_same_code(version, entry));
        let earlier = versions().find(|(number, version)| *number < migrated && version.hash(0) == entry.hash(0));
        if let Some((number, _)) = earlier.filter(|_| !is_same_code) {
            let message = format!(
                "{name} would be as in revision {number} again, but `{}` ran after that, and is irreversible",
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
    one.service.image == other.service.image
        && one.prepared.image_id == other.prepared.image_id
        && one.program == other.program
        && one.inputs == other.inputs
        && one.service.argv() == other.service.argv()
        && one.service.octocompose.init == other.service.octocompose.init
}
