//! What is refused before a change has touched anything: by the namespace's Pod Security level, or to keep data.

use octo_core::model::Mount;
use octo_core::operator::{Role, UnitSpec};
use octo_core::{Error, Result};

use crate::api::{Kind, Marks, unless};
use crate::inputs::same_version;
use crate::locked;
use crate::manifest::{self, Inputs, anonymous, claims, members};
use crate::names::{ANONYMOUS_PATHS, VOLUME};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::volumes::keeps_data;

/// A Pod Security Standard.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Level {
    Privileged,
    Baseline,
    Restricted,
}

impl Cluster {
    /// The level that the namespace enforces now. The namespace is created if it is missing.
    pub async fn read_level(&self) -> Result<Level> {
        let namespace = self.api.open_namespace().await?.unwrap_or_default();
        let level = match namespace.metadata.label("pod-security.kubernetes.io/enforce") {
            "restricted" => Level::Restricted,
            "baseline" => Level::Baseline,
            _ => Level::Privileged,
        };
        Ok(*locked(&self.level).insert(level))
    }

    pub async fn is_restricted(&self) -> Result<bool> {
        let known = *locked(&self.level);
        Ok(Level::Restricted == if let Some(level) = known { level } else { self.read_level().await? })
    }

    /// Refuses a count or kind with which a service would leave its anonymous volumes, or share one.
    fn keeps_anonymous(&self, unit: &UnitSpec, snapshot: &Snapshot) -> Result<()> {
        let old = snapshot.workloads_of(&unit.identity.name).into_iter();
        let old = old.filter_map(|old| serde_json::from_str::<anonymous::Paths>(old.annotation(ANONYMOUS_PATHS)).ok());
        let paths = Vec::from_iter(old.flat_map(|paths| paths.into_values()).flat_map(|paths| paths.into_values()));
        if paths.is_empty() || !anonymous::paths(unit).is_empty() {
            return Ok(());
        }
        let (service, paths) = (&unit.identity.service, paths.join(", "));
        if !anonymous::can_last(unit, None) && anonymous::first_wanted(unit).is_some() {
            return Err(Error::config(format!(
                "{service} has an anonymous volume at {paths}, and can't have one for each replica"
            ))
            .with_hint("set `octocompose.kubernetes.kind: StatefulSet`, or name the volume"));
        }
        if unit.prepared.config.is_none() {
            let warning = Error::failed(format!(
                "{service}: this version starts with {paths} empty; its claim keeps what is there"
            ));
            self.reporter.warn(warning.with_hint("a version whose image was read gets that again"));
        }
        Ok(())
    }

    pub async fn review(&self, unit: &UnitSpec, level: Level, snapshot: &Snapshot) -> Result<()> {
        let (unit, kind) = &self.as_it_runs(unit, snapshot);
        let wanted = claims::of(&self.scope, unit, kind.unwrap_or_else(|| manifest::kind_of(unit)));
        for claim in &wanted {
            keeps_data(unit, claim, snapshot)?;
            if snapshot.claim(claim.name()).is_none() {
                can_fill(unit, claim.annotation(VOLUME))?;
            }
        }
        self.keeps_anonymous(unit, snapshot)?;
        if same_version(unit, snapshot).is_some() {
            return Ok(());
        }
        refuse_fleeting(unit, *kind)?;
        let standard = match level {
            Level::Privileged => return Ok(()),
            Level::Baseline => "\"baseline:",
            Level::Restricted => "\"restricted:",
        };
        let content = self.content(unit, snapshot).await?;
        let inputs = Inputs { content, is_restricted: level == Level::Restricted, ..Inputs::default() };
        let workload = manifest::translate(&self.scope, unit, &inputs)?.workload;
        let warnings = unless(&[403], self.api.warnings_about(&workload).await)?.unwrap_or_default();
        let Some(violation) = warnings.iter().find(|warning| warning.contains(standard)) else { return Ok(()) };
        let message =
            format!("{}: the namespace {} would refuse its pods", unit.identity.service, self.scope.namespace);
        Err(Error::config(format!("{message}: {}", violation.trim_start_matches("would ")))
            .with_hint("run it as a `user` other than root, without `privileged`, `cap_add` and paths of the node"))
    }
}

/// Refuses an image's `VOLUME` that no claim can stand for. Only here is the image known.
pub(crate) fn refuse_fleeting(unit: &UnitSpec, running_as: Option<Kind>) -> Result<()> {
    let is_fleeting = unit.identity.role == Role::Service && !anonymous::can_last(unit, running_as);
    let Some(path) = anonymous::first_wanted(unit).filter(|_| is_fleeting) else { return Ok(()) };
    let message = format!("{}: its image's volume at {path} would last only as long as its pod", unit.identity.service);
    Err(Error::config(message).with_hint(anonymous::NAME_OR_TMPFS))
}

/// Refuses a new volume that would hide files of an image which has no shell to copy them.
fn can_fill(unit: &UnitSpec, key: &str) -> Result<()> {
    for member in members(unit) {
        let Some(image) = member.prepared.config.as_ref().filter(|image| !image.shell) else { continue };
        let is_filled = |mount: &&Mount| {
            let is_bare = mount.volume.as_ref().is_some_and(|options| options.nocopy || options.subpath.is_some());
            mount.named_volume() == Some(key) && !is_bare && image.has_files.get(&mount.target) == Some(&true)
        };
        if let Some(mount) = member.service.volumes.iter().find(is_filled) {
            let (service, target) = (&member.identity.service, &mount.target);
            return Err(Error::config(format!(
                "{service}: its image has files in {target}, and no `/bin/sh` to fill a volume"
            ))
            .with_hint(format!("use an image with a shell, or mount a volume at {target} with `nocopy: true`")));
        }
    }
    Ok(())
}
