//! Gets secrets and configs into a container through the API, so that a remote engine needs none of our files.
//!
//! A file is copied into the container where that works. It doesn't with `read_only`, and under a mount the file
//! would be hidden, or left among the user's data. Such files are *staged*: copied into a volume of the unit's own,
//! from which each is bound to its path.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bollard::query_parameters::{DownloadFromContainerOptions, UploadToContainerOptions};
use futures::TryStreamExt;
use octo_core::operator::{Identity, UnitFile, UnitSpec};
use octo_core::{Error, Result, Timestamp, text};
use serde_json::json;

use crate::client::{PATIENCE, Version, found};
use crate::image::platform_to_run;
use crate::labels;
use crate::project::Project;
use crate::translate::{Image, Surroundings};

/// Where a volume is mounted while it is filled.
const STAGE: &str = "/.octocompose";
/// What the engine mounts in every container.
const ALWAYS_MOUNTED: [&str; 4] = ["/dev", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];
/// Podman's stock `mounts.conf` on Fedora and RHEL mounts the host's subscriptions here.
const PODMAN_SECRETS: &str = "/run/secrets";

fn needs_staging(file: &UnitFile, unit: &UnitSpec, image: &Image, version: Version) -> bool {
    let service = &unit.service;
    let tmpfs = service.tmpfs.iter().filter_map(|entry| entry.split(':').next());
    let mounts = service.volumes.iter().map(|mount| mount.target.as_str()).chain(tmpfs).chain(ALWAYS_MOUNTED);
    let mut mounts =
        mounts.chain(image.volumes.iter().map(String::as_str)).chain(version.podman.then_some(PODMAN_SECRETS));
    // In most images the one is a link to the other.
    let real = |path: &Path| path.strip_prefix("/var/run").map_or(path.to_owned(), |rest| Path::new("/run").join(rest));
    service.read_only
        || !service.volumes_from.is_empty()
        || mounts.any(|mount| real(&file.path).starts_with(real(Path::new(mount))))
}

impl Project {
    fn staging_volume(&self, unit: &Identity) -> String {
        format!("{}_files_{}", self.name, unit.name)
    }

    /// Fills the unit's volume of files, if it needs one. Gives each file's path on the engine's host and in the unit.
    pub async fn stage_files(&self, unit: &UnitSpec, around: &Surroundings) -> Result<Vec<(String, PathBuf)>> {
        let staged = unit.files.iter().filter(|file| needs_staging(file, unit, &around.image, around.version));
        let files: Vec<_> = staged.enumerate().map(|(index, file)| (PathBuf::from(index.to_string()), file)).collect();
        if files.is_empty() {
            return Ok(vec![]);
        }
        let name = self.staging_volume(&unit.identity);
        let volume = self.create_volume(&json!({"Name": name, "Labels": {labels::STAGING: self.name}})).await?;
        self.fill(&name, &name, &files, unit, around).await?;
        let source = |name: &Path| format!("{}/{}", volume.mountpoint, name.display());
        Ok(files.iter().map(|(name, file)| (source(name), file.path.clone())).collect())
    }

    /// Copies files into `source`, a volume or a folder of the engine's host, through a container that never runs.
    pub async fn fill(
        &self,
        purpose: &str,
        source: &str,
        files: &[(PathBuf, &UnitFile)],
        unit: &UnitSpec,
        around: &Surroundings,
    ) -> Result<()> {
        let filler = self.create_filler(purpose, source, unit, around).await?;
        let copied = self.copy(&filler, STAGE, files, unit, &around.image).await;
        self.delete(&filler, true).await.and(copied)
    }

    async fn create_filler(
        &self,
        purpose: &str,
        source: &str,
        unit: &UnitSpec,
        around: &Surroundings,
    ) -> Result<String> {
        // What a killed process left has the same name, and is replaced.
        let name = filler_name(purpose);
        let body = json!({
            "Image": around.image.reference,
            "Entrypoint": ["/never-run"],
            "Labels": {labels::STAGING: self.name, labels::PROJECT: ""},
            "HostConfig": {"Binds": [format!("{source}:{STAGE}")], "NetworkMode": "none"},
        });
        let deadline = Instant::now() + Duration::from_secs(PATIENCE);
        while self.create_named(&name, platform_to_run(unit), &body).await?.is_none() && Instant::now() < deadline {
            self.delete(&name, true).await?;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(name)
    }

    /// Copies the files that aren't staged into a container that doesn't run.
    pub async fn upload_files(&self, id: &str, unit: &UnitSpec) -> Result<()> {
        if unit.files.is_empty() {
            return Ok(());
        }
        let image = self.image_to_run(unit).await?;
        let version = self.client.version().await?;
        let direct = unit.files.iter().filter(|file| !needs_staging(file, unit, &image, version));
        let files: Vec<_> = direct.map(|file| (file.path.components().skip(1).collect(), file)).collect();
        if files.is_empty() { Ok(()) } else { self.copy(id, "/", &files, unit, &image).await }
    }

    async fn copy(
        &self,
        id: &str,
        to: &str,
        files: &[(PathBuf, &UnitFile)],
        unit: &UnitSpec,
        image: &Image,
    ) -> Result<()> {
        let (uid, gid) = self.ids_of(id, unit.service.user.as_deref().unwrap_or(&image.user)).await?;
        let mut archive = tar::Builder::new(vec![]);
        for (path, file) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(file.content.len() as u64);
            header.set_mode(file.mode);
            header.set_uid(file.uid.unwrap_or(uid).into());
            header.set_gid(file.gid.unwrap_or(gid).into());
            header.set_mtime(Timestamp::now().as_second().unsigned_abs());
            let added = archive.append_data(&mut header, path, file.content.as_slice());
            added.map_err(|cause| Error::config(format!("can't put a file at {}: {cause}", file.path.display())))?;
        }
        let archive = archive.into_inner().map_err(Error::failed)?;
        let options = UploadToContainerOptions {
            path: to.into(),
            no_overwrite_dir_non_dir: Some("true".into()),
            ..Default::default()
        };
        let sent = self.client.api()?.upload_to_container(id, Some(options), bollard::body_full(archive.into())).await;
        sent.map_err(self.client.fault(format!("copy secrets and configs to {}", self.name_of(unit))))
    }

    /// The numbers that `USER[:GROUP]` stands for in a container. An unknown name is left for the start to report.
    async fn ids_of(&self, id: &str, user: &str) -> Result<(u32, u32)> {
        let (user, group) = user.split_once(':').unwrap_or((user, ""));
        if let (Ok(uid), Ok(gid)) = (user.parse(), group.parse()) {
            return Ok((uid, gid));
        }
        let account = if user.is_empty() { vec![] } else { self.account(id, "/etc/passwd", user).await? };
        let number = |fields: &[String], index: usize| fields.get(index).and_then(|field| field.parse().ok());
        let gid = match group.parse() {
            Ok(gid) => Some(gid),
            Err(_) if group.is_empty() => number(&account, 3),
            Err(_) => number(&self.account(id, "/etc/group", group).await?, 2),
        };
        Ok((user.parse().ok().or(number(&account, 2)).unwrap_or(0), gid.unwrap_or(0)))
    }

    /// The fields of the line of a container's `/etc/passwd` or `/etc/group` that has this name or number.
    async fn account(&self, id: &str, table: &str, who: &str) -> Result<Vec<String>> {
        let content = self.read_file(id, table).await?.unwrap_or_default();
        let text = String::from_utf8_lossy(&content);
        let mut lines = text.lines().map(|line| line.split(':').map(str::to_owned).collect::<Vec<_>>());
        Ok(lines.find(|fields| fields.len() > 2 && (fields[0] == who || fields[2] == who)).unwrap_or_default())
    }

    /// The content of a container's file, if there is one.
    pub async fn read_file(&self, id: &str, path: &str) -> Result<Option<Vec<u8>>> {
        let options = DownloadFromContainerOptions { path: path.into() };
        let chunks = self.client.api()?.download_from_container(id, Some(options)).try_collect::<Vec<_>>().await;
        let archive = found(chunks).map_err(self.client.fault(format!("read {path}")))?.unwrap_or_default().concat();
        let mut archive = tar::Archive::new(archive.as_slice());
        let Some(mut entry) = archive.entries().into_iter().flatten().flatten().next() else { return Ok(None) };
        let mut content = vec![];
        Ok(entry.read_to_end(&mut content).ok().map(|_| content))
    }

    /// Removes the volume of a unit whose container is gone.
    pub async fn unstage_files(&self, unit: &Identity) -> Result<()> {
        let volume = self.staging_volume(unit);
        if !self.delete_volume(&volume).await? {
            self.delete(&filler_name(&volume), true).await?;
            self.delete_volume(&volume).await?;
        }
        Ok(())
    }

    /// Removes whatever killed processes left of staging.
    pub async fn remove_staged_files(&self) -> Result<()> {
        for id in self.list(vec![self.labelled(labels::STAGING)]).await?.into_iter().filter_map(|filler| filler.id) {
            self.delete(&id, true).await?;
        }
        for volume in self.volumes_with(labels::STAGING).await? {
            self.delete_volume(&volume.name).await?;
        }
        Ok(())
    }
}

fn filler_name(volume: &str) -> String {
    format!("octocompose-filler-{}", &text::sha256(volume)[..16])
}
