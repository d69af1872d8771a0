//! Processes of a project that outlived their records.

use super::Deployment;
use crate::{Error, Result};

impl Deployment {
    /// Refuses to go on while processes of the project run that none of its operators has a record of.
    pub(super) async fn refuse_strays(&self) -> Result<()> {
        let mut errors = vec![];
        for target in self.0.targets.values() {
            let siblings = self.0.targets.values().filter(|other| other.placement.names == target.placement.names);
            let ours: Vec<String> = siblings.map(|sibling| sibling.operator.destination().id).collect();
            let strays = target.operator.strays().await?.into_iter();
            let strays = strays.filter(|stray| stray.destination.as_ref().is_none_or(|id| !ours.contains(id)));
            errors.extend(strays.map(|stray| Error::failed(stray.description).with_hint(stray.hint)));
        }
        Error::all(errors)
    }
}
