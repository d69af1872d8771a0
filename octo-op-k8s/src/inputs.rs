//! What the translation of a unit needs from the cluster.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use octo_core::code::Parcel;
use octo_core::model::Map;
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};

use crate::api::{Kind, Marks};
use crate::drift;
use crate::manifest::bound::{self, BoundFile, Content, Files};
use crate::manifest::hosts::Host;
use crate::manifest::{self, Count, External, Inputs, anonymous, claims, files_name, members};
use crate::names::{ANONYMOUS_PATHS, FOLDER, STACK, UNIT, tag};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::workload::Workload;

/// The workload that has this very version of `unit`.
pub(crate) fn same_version<'a>(unit: &UnitSpec, snapshot: &'a Snapshot) -> Option<&'a Workload> {
    let identities = manifest::identities(unit);
    snapshot.workloads_of(&unit.identity.name).into_iter().find(|it| !it.is_deleted() && it.identities() == identities)
}

impl Cluster {
    /// `unit` with its anonymous volumes, and the kind that it goes on as, whichever it would get anew.
    pub fn as_it_runs(&self, unit: &UnitSpec, snapshot: &Snapshot) -> (UnitSpec, Option<Kind>) {
        let same = same_version(unit, snapshot);
        // The first release gave anonymous volumes no claims, and chose other kinds.
        if let Some(old) = same.filter(|it| unit.prepared.config.is_none() && it.annotation(ANONYMOUS_PATHS).is_empty())
        {
            return (unit.clone(), Some(old.kind()));
        }
        let kind = same.map(Workload::kind).filter(|kind| *kind == Kind::StatefulSet);
        (anonymous::lasting(&self.scope, unit, kind), kind)
    }

    pub async fn inputs(&self, unit: &UnitSpec, kind: Option<Kind>, snapshot: &Snapshot) -> Result<Inputs> {
        let mut inputs = Inputs {
            content: self.content(unit, snapshot).await?,
            hosts: snapshot.services().filter_map(Host::of).collect(),
            is_restricted: self.is_restricted().await?,
            count: self.count(unit, snapshot),
            kind,
            ..Inputs::default()
        };
        inputs.hosts.extend(self.dead_end(unit, snapshot).await?);
        let missing = |kind: Kind, name: &str| {
            Error::failed(format!("the external {kind} {name} is not in the namespace {}", self.scope.namespace))
                .with_hint("create it, or remove `external`")
        };
        for (kind, name) in BTreeSet::from_iter(External::all(unit).map(|external| (external.kind, external.name))) {
            let found = self.api.metadata(kind, &name).await?.ok_or_else(|| missing(kind, &name))?;
            if let [only] = drift::data_keys(&found).as_slice() {
                inputs.only_keys.insert(name, only.clone());
            }
        }
        for (key, name) in claims::external(&self.scope, unit) {
            let kind = Kind::PersistentVolumeClaim;
            let claim = self.api.metadata(kind, &name).await?.ok_or_else(|| missing(kind, &name))?;
            inputs.in_subfolder.extend((!claim.annotation(FOLDER).is_empty()).then_some(key));
        }
        Ok(inputs)
    }

    fn count(&self, unit: &UnitSpec, snapshot: &Snapshot) -> Count {
        let wants_own = unit.service.octocompose.kubernetes.autoscale.is_some();
        let is_dropped = |scaler: &dyn Marks| {
            !wants_own && scaler.label(STACK) == self.scope.id && scaler.label(UNIT) == tag(&unit.identity.name)
        };
        let stays_autoscaled = |old: &&Workload| {
            let mut scalers = snapshot.autoscalers_of(old.listed()).peekable();
            snapshot.is_autoscaled(old) && (scalers.peek().is_none() || scalers.any(|scaler| !is_dropped(scaler)))
        };
        let old = snapshot.workloads_of(&unit.identity.name).into_iter().find(stays_autoscaled);
        // An autoscaler leaves a workload without pods alone.
        old.map(Workload::desired).filter(|count| *count > 0).map_or(Count::Own, |count| Count::Kept(count as u32))
    }

    /// The project's files that the unit binds, by source.
    pub async fn content(&self, unit: &UnitSpec, snapshot: &Snapshot) -> Result<Map<Content>> {
        for id in members(unit).flat_map(|member| member.parcels.values()) {
            self.shelf.recall(id).await?;
        }
        let mut content = self.shelf.content_of(unit)?;
        // A controller's stack reads no file of this host.
        let sources = Vec::from_iter(bound::copied_paths(unit).filter(|_| self.scope.owner.is_none()));
        let mut earlier = if sources.is_empty() { None } else { self.earlier_copies(unit, snapshot).await? };
        for source in sources {
            let files = match earlier.as_mut().and_then(|copies| copies.get(source).cloned()) {
                Some(files) => Files { files, ..Files::default() },
                None => Files::of(source, &Parcel::at(source.as_ref())?.inline()?)?,
            };
            content.insert(source.to_owned(), Content::Copied(files));
        }
        Ok(content)
    }

    /// The copies that a version of the first release has in the cluster, which a rollback needs.
    async fn earlier_copies(&self, unit: &UnitSpec, snapshot: &Snapshot) -> Result<Option<Map<Vec<BoundFile>>>> {
        let name = files_name(&self.scope, &manifest::identities(unit));
        let sound = |kind| snapshot.find(kind, &name).filter(|live| drift::of_object(*live).is_none());
        let Some(index) = sound(Kind::ConfigMap).or(sound(Kind::Secret)) else { return Ok(None) };
        let Ok(mut copies) = serde_json::from_str::<Map<Vec<BoundFile>>>(index.annotation(bound::INDEX)) else {
            return Ok(None);
        };
        let mut data = Map::new();
        if let Some(plain) = self.api.get::<ConfigMap>(&name).await?.filter(|_| sound(Kind::ConfigMap).is_some()) {
            data.extend(plain.data.into_iter().flatten().map(|(key, text)| (key, text.into_bytes())));
            data.extend(plain.binary_data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0)));
        }
        if let Some(secret) = self.api.get::<Secret>(&name).await?.filter(|_| sound(Kind::Secret).is_some()) {
            data.extend(secret.data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0)));
        }
        for file in copies.values_mut().flatten() {
            let Some(content) = data.get(&file.key) else { return Ok(None) };
            file.content.clone_from(content);
        }
        Ok(Some(copies))
    }
}
