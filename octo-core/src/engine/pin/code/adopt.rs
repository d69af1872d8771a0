//! Tells whether a unit whose revision has no record of its code still runs what the folder holds.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use super::Reader;
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::{Error, Timestamp};

impl Reader<'_> {
    /// The first release pinned no code. Its units are not replaced for that alone.
    pub(super) fn adopt(&mut self, entry: &mut Entry, state: &DeploymentState) {
        let Some((code, previous)) = entry.code.as_mut().zip(self.pinning.previous) else { return };
        let Some(before) = previous.entries.get(&entry.name).filter(|it| it.generation == entry.generation) else {
            return;
        };
        let is_unchanged = match &before.code {
            Some(earlier) => earlier.adopted == Some(code.version()),
            None => {
                let deployed = state.first_deployed(&entry.name);
                let is_switched = |path: &Path| {
                    let links =
                        path.ancestors().filter_map(|step| step.symlink_metadata().ok()).filter(Metadata::is_symlink);
                    links.filter_map(|link| link.modified().ok()).any(|made| Timestamp::try_from(made).ok() > deployed)
                };
                let program = code.own_program();
                let bound = code.bound.iter().map(|kept| &kept.path);
                let unhashed = program.map(|it| &it.file).into_iter().chain(bound).chain(&code.scripts);
                let mut named =
                    unhashed.clone().chain(program.and_then(|it| it.link.as_ref())).chain([&self.folder.named]);
                let is_older = |path: &PathBuf| self.scans.get(path, None).is_none_or(|it| Some(it.changed) < deployed);
                previous.stack.dir == self.folder.named
                    && !named.any(|path| is_switched(path))
                    && unhashed.clone().all(is_older)
            }
        };
        code.adopted = is_unchanged.then(|| code.version());
        if before.code.is_none() && code.kept().next().is_some() && (!is_unchanged || before.inputs != entry.inputs) {
            let message =
                format!("{} has no way back: the release that deployed it kept no copy of its files", entry.name);
            let warning = Error::failed(message).with_hint("if this update fails, put the earlier ones back yourself");
            self.pinning.project.deployment.site().reporter.warn(warning);
        }
    }
}
