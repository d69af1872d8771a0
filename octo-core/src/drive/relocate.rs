//! Moves the history that an earlier release has kept in the state folder to the backend, if it is that of what runs.

use std::collections::BTreeSet;

use super::site::Site;
use crate::state::lock::Holder;
use crate::state::relocation::{Phase, Relocation, SUPERSEDED};
use crate::state::repository::Repository;
use crate::state::secrets::Secrets;
use crate::store::FileStore;
use crate::{Error, ErrorKind, Result};

/// For whoever has just taken the lock. `has_files` says that the command brings a version of its own.
pub(super) async fn relocate(site: &Site, holder: &Holder, has_files: bool) -> Result<()> {
    let Some(relocation) = site.repository.relocation.as_deref() else { return Ok(()) };
    if relocation.phase()? == Phase::Done {
        return Ok(());
    }
    // A command of the earlier release may be at work.
    let _earlier = holder.lock(&FileStore(site.dir.clone()), &site.author(), &site.reporter, None).await?;
    let folder = Repository::in_folder(&site.dir);
    let has_rival = relocation.has_rival().await? || !matches!(relocation.phase()?, Phase::Unmoved { .. });
    let (state, secrets) = match futures::try_join!(folder.state(), Secrets::open(&folder, &site.masker)) {
        Err(error) if error.kind() == ErrorKind::State && has_rival => return supersede(site, relocation, None).await,
        // It stays where the user can mend it.
        Err(error) if error.kind() == ErrorKind::State => return Ok(()),
        read => read?,
    };
    let history = folder.kept_revisions(&state).await?;
    let entries = || history.iter().flat_map(|revision| revision.entries.values());
    let snapshot = site.partial_snapshot().await?;
    let running = snapshot.units().filter(|it| it.unit.identity.role.is_member() && !it.unit.foreign);
    let unknown = running.filter(|seen| !history.is_empty() && !entries().any(|entry| seen.is_of(entry)));
    let others: BTreeSet<&String> = unknown.map(|seen| &seen.unit.identity.service).collect();
    let mut theirs = entries().filter(|entry| others.contains(&entry.name));
    let may_have_other_secrets = theirs.any(|entry| entry.secrets.keys().any(|key| secrets.original(key).is_some()));
    if has_rival {
        return supersede(site, relocation, Some(&secrets).filter(|_| !may_have_other_secrets)).await;
    }
    // Without files, a command would bring back this folder's version over a later one.
    let is_declined = may_have_other_secrets || (!others.is_empty() && !has_files);
    relocation.decline(is_declined);
    if is_declined {
        let services = Vec::from_iter(others.into_iter().cloned()).join(", ");
        let warning = Error::state(format!(
            "another state folder has deployed {services} since, so this one's history is not used"
        ));
        site.reporter
            .warn(warning.with_hint("run `octoctl start` with that one first, which shares its history and secrets"));
        return Ok(());
    }
    relocation.carry_out().await?;
    site.reporter.note(format!("moved the history and secrets of {} to {}", site.project, site.destination));
    Ok(())
}

/// The backend has another caller's history. It gets those of this one's `own` secrets that it lacks.
async fn supersede(site: &Site, relocation: &Relocation, own: Option<&Secrets>) -> Result<()> {
    let shared = site.open_secrets().await?;
    if own.is_some_and(|own| shared.adopt_originals(own)) {
        site.save_secrets(&shared).await?;
    }
    relocation.set_aside()?;
    site.reporter.note(format!(
        "{} has a history already; this state folder's own is kept in {}",
        site.destination,
        site.dir.join(SUPERSEDED).display()
    ));
    Ok(())
}
