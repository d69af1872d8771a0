//! `build`, `pull`, `push`, `images`, `commit` and `export`.

use std::collections::BTreeSet;
use std::slice;

use futures::future::{join_all, try_join_all};
use octo_core::engine::{ImageOptions, Related};
use octo_core::operator::{CommitOptions, PrepareMode};
use octo_core::{Error, Project, Result};
use serde_json::json;

use super::args::{Build, Commit, Export, Images, Layout, Pull, Push};
use super::format::{ago, decimal_size, short_id};
use super::{Compose, index};
use crate::signals;

/// How Go spells a time that isn't known.
const NO_TIME: &str = "0001-01-01T00:00:00Z";

async fn selected(project: &Project, named: &[String], with_dependencies: bool) -> Result<Vec<String>> {
    let related = if with_dependencies { Related::Dependencies } else { Related::None };
    Ok(project.deployment().select(named, related).await?.unwrap_or_default())
}

impl Compose<'_> {
    pub(super) async fn build(&self, build: &Build) -> Result<()> {
        let named = &build.build.only.services;
        let mut images = build.build.images(self.session.engine.environment());
        images.ssh.extend(build.ssh.clone());
        images.provenance.clone_from(&build.provenance);
        images.sbom.clone_from(&build.sbom);
        let project = self.session.load(named).await?.with_images(images);
        let services = selected(&project, named, build.with_dependencies).await?;
        if self.session.interruptible(project.prepare(&services, build.build.mode())).await?.is_empty() {
            self.console.warn(&Error::config("no service has anything to build"));
        }
        Ok(())
    }

    pub(super) async fn pull(&self, pull: &Pull) -> Result<()> {
        let mut images = ImageOptions::default();
        images.pull_policy.clone_from(&pull.policy);
        let project = self.session.load(&pull.services.names).await?.with_images(images);
        let mut services = selected(&project, &pull.services.names, pull.include_deps).await?;
        services.retain(|name| !pull.ignore_buildable || project.stack().services[name].build.is_none());
        let due = project.due_pulls(&services).await?;
        let pulls = join_all(due.iter().map(|name| project.prepare(slice::from_ref(name), PrepareMode::Pull)));
        let results = self.session.interruptible(async { Ok(pulls.await) }).await?;
        self.unless_ignored(results.into_iter().filter_map(Result::err), pull.ignore_pull_failures)
    }

    pub(super) async fn push(&self, push: &Push) -> Result<()> {
        let project = self.session.load(&push.services.names).await?;
        let services = selected(&project, &push.services.names, push.include_deps).await?;
        let results = self
            .session
            .interruptible(async { Ok(join_all(services.iter().map(|it| project.push(it))).await) })
            .await?;
        for (service, _) in services.iter().zip(&results).filter(|(_, pushed)| matches!(pushed, Ok(false))) {
            self.console
                .note(&format!("{service} is left out: only a service with both `image` and `build` is pushed"));
        }
        self.unless_ignored(results.into_iter().filter_map(Result::err), push.ignore_push_failures)
    }

    fn unless_ignored(&self, errors: impl Iterator<Item = Error>, are_ignored: bool) -> Result<()> {
        if !are_ignored {
            return Error::all(errors);
        }
        errors.for_each(|error| self.console.warn(&error));
        Ok(())
    }

    pub(super) async fn images(&self, images: &Images) -> Result<()> {
        let deployment = self.attach(&images.services.names).await?;
        let mut filter = super::only(&images.services.names);
        filter.orphans = true;
        filter.one_offs = true;
        let containers = deployment.containers(&filter).await?;
        let found = try_join_all(containers.iter().map(|container| deployment.image_of(container))).await?;
        if images.quiet {
            return self
                .lines(BTreeSet::from_iter(containers.iter().map(|it| it.image_id.trim_start_matches("sha256:"))));
        }
        let rows =
            containers.iter().zip(found).map(|(it, image)| (it, split_name(&it.image), image.unwrap_or_default()));
        if images.format == Layout::Json {
            let spelled = |time: Option<octo_core::Timestamp>| time.map_or(NO_TIME.to_owned(), |time| time.to_string());
            let rows = Vec::from_iter(rows.map(|(container, (repository, tag), image)| {
                json!({"ID": container.image_id, "ContainerName": container.name, "Repository": repository, "Tag": tag,
                    "Platform": image.platform, "Size": image.size, "Created": spelled(image.created), "LastTagTime": spelled(image.tagged)})
            }));
            return self.console.json_line(&Some(rows).filter(|rows| !rows.is_empty()));
        }
        let line = |(container, (repository, tag), image): (
            &octo_core::operator::Container,
            (&str, &str),
            octo_core::operator::ImageSummary,
        )| {
            let [repository, tag] = [repository, tag].map(|part| if part.is_empty() { "<none>" } else { part });
            let age = image.created.map(ago).unwrap_or_default();
            let id = short_id(&container.image_id);
            [&container.name, repository, tag, &image.platform, id, &decimal_size(image.size), &age].join("\t")
        };
        self.table("CONTAINER\tREPOSITORY\tTAG\tPLATFORM\tIMAGE ID\tSIZE\tCREATED", rows.map(line))
    }

    pub(super) async fn commit(&self, commit: &Commit) -> Result<()> {
        let deployment = self.attach(slice::from_ref(&commit.service)).await?;
        let container = deployment.container(&commit.service, index(commit.index)).await?;
        let mut options = CommitOptions::default();
        options.name.clone_from(&commit.name);
        options.author.clone_from(&commit.author);
        options.message.clone_from(&commit.message);
        options.changes.clone_from(&commit.change);
        options.no_pause = !commit.pause;
        let image = deployment.commit(&container, &options).await?;
        self.console.note(&format!("{} is now the image {image}", container.name));
        Ok(())
    }

    pub(super) async fn export(&self, export: &Export) -> Result<()> {
        let deployment = self.attach(slice::from_ref(&export.service)).await?;
        let container = deployment.container(&export.service, index(export.index)).await?;
        let Some(path) = &export.output else {
            return deployment.export(&container, self.console.archive_output()?).await;
        };
        // An export that fails must leave an earlier one as it is.
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let unwritable = |cause: std::io::Error| Error::io("write", path, &cause);
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            let device = tokio::fs::OpenOptions::new().write(true).open(path).await.map_err(unwritable)?;
            return deployment.export(&container, Box::pin(device)).await;
        }
        let draft = tempfile::NamedTempFile::new_in(dir).map_err(unwritable)?;
        let file = tokio::fs::File::from_std(draft.reopen().map_err(unwritable)?);
        signals::until(&self.session.cancel()?, deployment.export(&container, Box::pin(file))).await?;
        draft.persist(path).map(drop).map_err(|failure| unwritable(failure.error))
    }
}

/// An image's repository and tag. One that has lost its name has neither.
fn split_name(image: &str) -> (&str, &str) {
    let (name, digest) = image.split_once('@').unzip();
    let name = name.unwrap_or(image);
    match name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        _ if image.starts_with("sha256:") => ("", ""),
        Some(parts) => parts,
        None => (name, if digest.is_some() { "" } else { "latest" }),
    }
}
