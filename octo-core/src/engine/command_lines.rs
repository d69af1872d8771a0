//! Command lines as a backend repeats them, which may hold secrets.

use crate::Result;
use crate::drive::site::Site;
use crate::state::mask::Masker;

/// Makes them fit to be shown.
pub(super) struct CommandLines {
    masker: Masker,
    /// False if the secrets can't be read, or one is the answer to a prompt, which is stored nowhere.
    knows_all: bool,
}

impl CommandLines {
    pub async fn of(site: &Site) -> Self {
        Self { masker: site.masker.clone(), knows_all: learn(site).await.unwrap_or(false) }
    }

    pub fn shown(&self, line: &str) -> String {
        let masked = self.masker.text(line);
        match masked.split_once(' ') {
            Some((program, _)) if !self.knows_all => format!("{program} …"),
            _ => masked,
        }
    }
}

async fn learn(site: &Site) -> Result<bool> {
    let state = site.repository.state().await?;
    let Some(revision) = site.repository.revision(state.last_revision()).await? else {
        // A one-off may have had some.
        return site.open_secrets().await.map(|_| true);
    };
    site.open_secrets().await?.teach_masker(&revision);
    site.masker.expect_answers(&revision);
    Ok(revision.entries.values().flat_map(|entry| &entry.hashes).all(|hash| site.masker.knows_answers_of(hash)))
}
