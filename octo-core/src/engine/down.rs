//! Taking services down, which needs the stack's files only to delete their volumes.

use std::collections::BTreeSet;

use futures::future::try_join_all;

use super::change::Change;
use super::observer::Snapshot;
use super::origin::{Caller, Files, Provenance};
use super::revision::Revision;
use super::secrets::Secrets;
use super::state::Intent;
use super::stop::{Halt, known_services};
use super::volumes::Deletion;
use super::{Cancel, Deployment, DownOptions, TakenDown};
use crate::Result;
use crate::event::{EventKind, Phase};
use crate::operator::Layout;

impl Deployment {
    /// [`Deployment::take_down`] for all that the files stand for.
    pub async fn down(&self, volumes: bool) -> Result<()> {
        self.take_down(&DownOptions { volumes, ..DownOptions::default() }).await.map(drop)
    }

    /// Stops and removes services, dependants first. Generated secrets go only with the last volume.
    pub async fn take_down(&self, options: &DownOptions) -> Result<TakenDown> {
        let change = Change::begin(self, "down", &Cancel::default()).await?;
        let result = change.guard(self.take_down_locked(&change, options)).await;
        change.end(result).await
    }

    async fn take_down_locked(&self, change: &Change, options: &DownOptions) -> Result<TakenDown> {
        let runner = self.runner_if_readable(change).await?;
        let revision = runner.as_ref().map(|runner| &*runner.revision);
        let intent = change.intent().await;
        let before = change.observer.now().await?;
        // Before anything is touched, since it refuses files that don't load.
        let deletion = if options.volumes { Some(Deletion::new(self, &intent, options).await?) } else { None };
        let provenance = Provenance { intent: &intent, revision, snapshot: &before };
        let names = self.to_take_down(options, provenance)?;

        change.announce("Taking down");
        // Recorded first, so that a control loop leaves alone what an interrupted `down` has removed.
        self.even_if_full(change.update(|intent| intent.stopped.extend(names.clone())).await)?;
        let halt = Halt { change, runners: runner.iter().collect(), force: false };
        halt.services(&Vec::from_iter(names.clone()), &before).await?;
        remove_units(change, &names).await?;
        // A probe's unit may have appeared meanwhile.
        let rest = remove_units(change, &names).await?;
        let removed: Vec<String> = before.services.keys().filter(|name| names.contains(*name)).cloned().collect();
        for name in &removed {
            self.reporter().phase(name, Phase::Removed, "");
            self.emit(EventKind::Removed, Some(name), None, format!("{name} removed"));
        }

        let spared = revision.iter().flat_map(|revision| revision.entries.keys()).filter(|name| !names.contains(*name));
        let scheduled = spared.filter(|name| provenance.is_only_scheduled(name));
        let left: BTreeSet<String> = rest.services.keys().chain(scheduled).cloned().collect();
        let is_whole = left.is_empty();
        let forget = |intent: &mut Intent| if is_whole { intent.forget_all() } else { intent.forget(&names) };
        self.even_if_full(change.update(forget).await)?;
        self.even_if_full(self.settle_agent(revision.filter(|_| !is_whole)).await)?;
        self.refuse_strays().await?;

        let mut report = TakenDown { removed, left: Vec::from_iter(left), ..TakenDown::default() };
        if let Some(deletion) = &deletion {
            // First, since a step that runs again does less harm than one that is skipped.
            self.even_if_full(
                change.update(|intent| intent.forget_data_of(deletion.services(), deletion.last())).await,
            )?;
            deletion.carry_out(&rest, &mut report).await?;
        }
        if is_whole {
            self.tear_down(change, deletion.as_ref(), &mut report).await?;
        }
        Ok(report)
    }

    fn to_take_down(&self, options: &DownOptions, provenance: Provenance<'_>) -> Result<BTreeSet<String>> {
        let Provenance { revision, snapshot, .. } = provenance;
        let loaded = match &self.0.caller {
            Some(Caller { files: Files::Loaded(loaded), .. }) => Some(loaded),
            _ => None,
        };
        let is_declared = |name: &String| loaded.is_some_and(|loaded| loaded.declares(name));
        // One that the files declare may be down already, and still have volumes.
        let undeclared: Vec<String> = options.services.iter().filter(|name| !is_declared(name)).cloned().collect();
        known_services(&undeclared, revision, snapshot)?;

        let all = known_services(&[], revision, snapshot)?;
        let evicts = self.removes_orphans(options.remove_orphans);
        let mut names = BTreeSet::from_iter(options.services.clone());
        match (options.services.is_empty(), evicts) {
            (true, true) => names.extend(all),
            (true, false) => names.extend(self.covered(all, provenance)?),
            (false, true) => {
                let (_, orphans) = self.split_orphans(all, provenance);
                names.extend(orphans);
            }
            (false, false) => {}
        }
        Ok(names)
    }

    /// Removes what the services shared, once none is left.
    async fn tear_down(&self, change: &Change, deletion: Option<&Deletion<'_>>, report: &mut TakenDown) -> Result<()> {
        for (name, target) in &self.0.targets {
            let takes_all = match deletion {
                Some(deletion) => deletion.takes_all_of(name, report).await?,
                None => false,
            };
            target.operator.teardown(takes_all).await?;
            // A one-off that was cut short may have left its secrets.
            if let Layout::Host { files, .. } = &target.placement.layout
                && files.starts_with(&target.state_dir)
            {
                crate::files::remove(files)?;
            }
        }
        // Last, as data must never outlive its password. What the last notifications need stays.
        if let Some(deletion) = deletion {
            deletion.confirm(report).await?;
            if report.kept_volumes.is_empty() {
                let clear = |intent: &mut Intent| {
                    intent.joined.clear();
                    intent.members.clear();
                    intent.scale.retain(|name, _| !deletion.services().contains(name));
                };
                self.even_if_full(change.update(clear).await)?;
                let secrets = self.open_secrets().await.unwrap_or_else(|_| Secrets::offline(self));
                let for_notifications =
                    Vec::from_iter(deletion.last().into_iter().flat_map(|last| last.secrets.values()));
                report.deleted_secrets =
                    secrets.purge(self, |name| deletion.takes_secret(name), &for_notifications).await?;
            }
        }
        self.forget()
    }
}

/// Removes the units of `services` as they are now, and gives the units of all others.
async fn remove_units(change: &Change, services: &BTreeSet<String>) -> Result<Snapshot> {
    let snapshot = change.observer.now().await?;
    let units = services.iter().flat_map(|name| snapshot.all_of(name));
    try_join_all(units.map(|seen| change.remove_unit(seen)).collect::<Vec<_>>()).await?;
    let others = snapshot.services.iter().filter(|(name, _)| !services.contains(*name));
    Ok(Snapshot { services: others.map(|(name, units)| (name.clone(), units.clone())).collect() })
}

impl Intent {
    /// Nothing should run. What describes the data stays.
    fn forget_all(&mut self) {
        let Self { revisions, joined, members, scale, origin, .. } = std::mem::take(self);
        *self = Self { revisions, joined, members, scale, origin, ..Self::default() };
    }

    /// These services shouldn't exist, until they are started again.
    fn forget(&mut self, services: &BTreeSet<String>) {
        self.removed.extend(services.iter().cloned());
        self.initialised.retain(|name, _| !services.contains(name));
    }

    /// These services lose their data, so the steps that filled it are due again.
    fn forget_data_of(&mut self, services: &BTreeSet<String>, revision: Option<&Revision>) {
        self.members.retain(|name, _| !services.contains(name));
        for entry in revision.iter().flat_map(|revision| revision.entries.values()) {
            for (requirement, bound) in &entry.service.octocompose.requires {
                if bound.from.as_ref().is_some_and(|provider| services.contains(provider)) {
                    self.joined.remove(&format!("{}/{requirement}", entry.name));
                }
            }
        }
    }
}
