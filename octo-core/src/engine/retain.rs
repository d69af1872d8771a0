//! Tells each operator what the kept revisions run from, so that it keeps that and removes the rest.
//!
//! A failure here is only a warning: it costs disk space, and the next change tries again.

use std::sync::Arc;

use super::options::Cancel;
use crate::drive::driver::Driver;
use crate::drive::site::Site;
use crate::model::Map;
use crate::operator::{Prepared, Retained};
use crate::revision::Revision;
use crate::state::lock::Holder;
use crate::{ErrorKind, Result};

/// For the end of a change, which has come to `result`.
pub(super) async fn after_change<T>(driver: &Driver, result: &Result<T>, cancel: &Cancel) {
    let is_due = match result {
        Ok(_) => driver.has_touched(),
        // A change that fails may have built something first. These must end at once.
        Err(error) => !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Unavailable),
    };
    let tidy = async {
        match (is_due && !driver.site.surroundings.is_dry_run, driver.transaction.is_locked()) {
            (false, _) => {}
            (true, true) => retain(&driver.site, None).await,
            (true, false) => unless_busy(&driver.site).await,
        }
        Ok(())
    };
    // The change keeps its result if this is cancelled.
    let _ = cancel.guard(tidy).await;
}

/// Whether these services already have these images, so that there is nothing new to keep or to let go.
pub(super) async fn are_deployed(site: &Site, images: &Map<Prepared>) -> bool {
    let Ok((_, Some(revision))) = site.repository.current().await else { return false };
    images
        .iter()
        .all(|(name, image)| revision.entries.get(name).is_some_and(|it| it.prepared.image_id == image.image_id))
}

/// For one who doesn't hold the lock. Whoever does will see to it.
pub(super) async fn unless_busy(site: &Site) {
    if let Ok(lock) = site.lock(&Holder::Background, None).await {
        retain(site, None).await;
        lock.release().await;
    }
}

/// For the holder of the lock, who is about to run something of a revision that is not in the history.
pub(super) async fn beside(site: &Site, revision: &Arc<Revision>) {
    retain(site, Some(revision)).await;
}

async fn retain(site: &Site, unstored: Option<&Arc<Revision>>) {
    let Ok(mut revisions) = history(site).await else { return };
    revisions.extend(unstored.cloned());
    for (name, target) in site.targets.iter() {
        let entries = revisions.iter().flat_map(|revision| revision.entries.values());
        let mut kept: Vec<Retained> = entries
            .filter(|entry| entry.target() == name && entry.prepared != Prepared::default())
            .map(|entry| Retained {
                name: entry.name.clone(),
                prepared: entry.prepared.clone(),
                parcels: entry.parcels.values().cloned().collect(),
            })
            .collect();
        kept.sort_by(|one, other| one.name.cmp(&other.name));
        kept.dedup();
        match target.operator.retain(&kept).await {
            Err(error) if error.kind() != ErrorKind::Unavailable => {
                site.reporter.warn(site.masker.error(error.context("can't tidy up after earlier revisions")));
            }
            _ => {}
        }
    }
}

/// Every kept revision. One that can't be read just now must not pass for one that needs nothing.
async fn history(site: &Site) -> Result<Vec<Arc<Revision>>> {
    let state = site.repository.state().await?;
    let reads: Vec<_> = state.revisions.iter().map(|it| site.repository.revision(Some(it.revision))).collect();
    futures::future::join_all(reads).await.into_iter().filter_map(Result::transpose).collect()
}
