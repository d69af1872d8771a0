//! What a mirror is to hold after a command, worked out before any of its files is touched.

use std::collections::BTreeSet;
use std::path::Path;

use super::laying::{Fate, Laid};
use super::{Mirror, listed};
use crate::code::{self, Access, Item, ItemKind, Parcel};
use crate::engine::pin::parcels::{as_written, not_sent, under_running};
use crate::engine::server::shipment::{Purpose, STACK};
use crate::event::Reporter;
use crate::model::Map;
use crate::revision::hash::digest;
use crate::{Error, Result};

impl Mirror {
    /// What the folder of running services is to hold after a command that brings these `parcels`.
    pub(super) fn wanted(&self, earlier: &Laid, parcels: Vec<&Parcel>, reporter: &Reporter) -> Result<Laid> {
        let mut laid = earlier.clone();
        laid.extend(listed(parcels));
        if self.manifest.purpose != Purpose::Refresh {
            laid.retain(|name, _| !self.manifest.absent.contains(name));
        }
        self.leave_data(earlier, &mut laid, reporter).map(|()| laid)
    }

    /// For the errand's `laid`.
    pub(super) fn versions_of_written(&self, laid: &Laid) -> Map<String> {
        let written = self.manifest.content.iter().filter(|parcel| parcel.access != Access::Read);
        let version = |parcel: &Parcel| {
            let items =
                laid.get(&parcel.name).filter(|items| items.iter().any(|item| item.kind != ItemKind::Folder))?;
            let name = as_written(Path::new(&parcel.name), Path::new(STACK));
            Some((name, digest(&Vec::from_iter(items.iter().map(Item::identity)))))
        };
        written.filter_map(version).collect()
    }

    /// Takes those files out of `after` whose place a service's data has, so that the record says what was really laid.
    fn leave_data(&self, before: &Laid, after: &mut Laid, reporter: &Reporter) -> Result<()> {
        let laying = self.laying(before, after)?;
        for path in laying.unsent(&self.live()) {
            reporter.warn(code::seed_warning(as_written(path, Path::new(STACK))));
        }
        let own = self.manifest.content.iter().filter(|parcel| parcel.access == Access::Own);
        let left = Vec::from_iter(own.filter(|it| laying.fate(&self.live(), Path::new(&it.name)) == Fate::Prevails));
        for parcel in left {
            let path = Path::new(&parcel.name);
            // The caller may have no such file, and the name of a database says as much.
            if parcel.items.iter().any(|item| item.hash().is_some()) && !code::is_data(path) {
                reporter.warn(not_sent(&as_written(path, Path::new(STACK))));
            }
            after.remove(&parcel.name);
            after.extend(before.get(&parcel.name).map(|items| (parcel.name.clone(), items.clone())));
        }
        Ok(())
    }

    /// What services have written among their code counts as an edit, so a plan must see it.
    pub(super) fn carry_writes(&self, draft: &Path, before: &Laid, after: &Laid) -> Result<()> {
        let laying = self.laying(before, after)?;
        let is_data =
            |it: &&Parcel| it.access != Access::Read && it.items.first().is_some_and(|it| it.hash().is_none());
        let (data, code): (Vec<_>, Vec<_>) = self.manifest.content.iter().partition(is_data);
        for parcel in code {
            // A bound folder lists the folders of data in it, and leaves out what those hold.
            let root = Path::new(&parcel.name);
            let is_listed = |folder: &&Path| parcel.items.iter().any(|item| root.join(&item.path) == **folder);
            let skipped = data.iter().map(|it| Path::new(&it.name)).filter(is_listed).collect();
            let carried = laying.carry_writes(&self.live(), draft, root, &skipped);
            carried.map_err(|cause| Error::io("copy", &self.live().join(root), &cause))?;
        }
        Ok(())
    }

    pub(super) fn refuse_change_of_spared(&self, before: &Laid, after: &Laid) -> Result<()> {
        if self.manifest.spared.is_empty() {
            return Ok(());
        }
        let (laying, live) = (self.laying(before, after)?, self.live());
        for path in laying.changed(&live) {
            let has_it = |(_, names): &(&String, &BTreeSet<String>)| names.iter().any(|name| path.starts_with(name));
            if let Some((service, _)) = self.manifest.spared.iter().find(has_it) {
                return Err(under_running(&as_written(path, Path::new(STACK)), service));
            }
        }
        Ok(())
    }

    /// Paths in a mirror go by the stack's folder, so a file that has moved to another one would find no data.
    pub(super) fn refuse_moved_data(&self, before: &Laid) -> Result<()> {
        let tail = |name: &str| as_written(Path::new(name), Path::new(STACK)).trim_start_matches(['.', '/']).to_owned();
        let is_wanted = |name: &String| {
            self.manifest.parcels().any(|it| it.name == *name)
                || self.manifest.spared.values().any(|it| it.contains(name))
        };
        let has_data =
            |place: &Path| place.is_file() || place.read_dir().is_ok_and(|mut inside| inside.next().is_some());
        for parcel in self.manifest.content.iter().filter(|it| it.access != Access::Read) {
            let new = self.live().join(&parcel.name);
            let earlier = before.keys().filter(|name| !is_wanted(name) && tail(name) == tail(&parcel.name));
            if let Some(old) = earlier.map(|name| self.live().join(name)).find(|old| !new.exists() && has_data(old)) {
                let name = as_written(Path::new(&parcel.name), Path::new(STACK));
                return Err(Error::usage(format!(
                    "{name} would be new on the server, where its data may be {}",
                    old.display()
                ))
                .with_hint(format!(
                    "run `octoctl stop`, and move that to {}; or to begin anew, rename it",
                    new.display()
                )));
            }
        }
        Ok(())
    }
}
