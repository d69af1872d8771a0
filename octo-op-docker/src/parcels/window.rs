//! Reads and writes a volume or a path of the engine's host, through a container that never runs.
//!
//! The engine has no call that deletes a file, so that alone takes a program.

use std::path::Path;

use bollard::query_parameters::{ContainerArchiveInfoOptions, DownloadFromContainerOptions, UploadToContainerOptions};
use futures::TryStreamExt;
use octo_core::code::Item;
use octo_core::operator::front::Task;
use octo_core::{Error, Result, Timestamp, files, text};
use serde_json::{Value, json};

use crate::client::found;
use crate::front::PROGRAM;
use crate::labels;
use crate::project::Project;
use crate::store::{File, is_folder, modified_at, unpack};
use crate::tarball::add_file;

const MOUNT: &str = "/window";

/// One that isn't closed goes with `down`, or with the next for the same volume.
pub(super) struct Window<'a> {
    project: &'a Project,
    source: &'a str,
    container: String,
}

/// What is at a path.
pub(super) enum Entry {
    Folder,
    Other { modified: Timestamp },
}

fn window_name(volume: &str) -> String {
    format!("octocompose-window-{}", &text::sha256(volume)[..16])
}

/// Whether the engine has no `path`, or may not go there, so that it can't have left data there either. Its status is the
/// same for a failing disk, so only the words tell.
fn is_out_of_reach(error: &Error, path: &str) -> bool {
    let causes = ["no such file", "not a directory", "permission denied"].map(|cause| format!("{path}: {cause}"));
    causes.iter().chain([&format!("does not exist: {path}")]).any(|words| error.message().contains(words))
}

impl<'a> Window<'a> {
    pub async fn onto_volume(project: &'a Project, volume: &'a str) -> Result<Self> {
        let container = window_name(volume);
        project.delete(&container, false).await?;
        Self::open(project, volume, container, json!({"Type": "volume"})).await
    }

    /// Onto a folder of the host, for work on `volume`.
    pub async fn onto_folder(project: &'a Project, folder: &'a str, volume: &str) -> Result<Self> {
        let container = format!("{}-around", window_name(volume));
        project.delete(&container, false).await?;
        Self::open(project, folder, container, json!({"Type": "bind"})).await
    }

    /// `None` if the host has no such path.
    pub async fn onto_path(project: &'a Project, path: &'a str) -> Result<Option<Self>> {
        // A plan asks too, and holds no lock.
        let container = format!("octocompose-window-{}", text::random_id());
        match Self::open(project, path, container, json!({"Type": "bind", "ReadOnly": true})).await {
            Err(error) if is_out_of_reach(&error, path) => Ok(None),
            opened => opened.map(Some),
        }
    }

    async fn open(project: &'a Project, source: &'a str, name: String, mut mount: Value) -> Result<Self> {
        (mount["Source"], mount["Target"]) = (json!(source), json!(MOUNT));
        let labels = json!({labels::STAGING: project.name});
        let container = project.create_idle(&name, labels, json!({"Mounts": [mount]})).await?.unwrap_or(name);
        Ok(Self { project, source, container })
    }

    pub async fn close(self) -> Result<()> {
        self.project.delete(&self.container, false).await
    }

    fn inside(path: &Path) -> String {
        files::join(Path::new(MOUNT), path).display().to_string()
    }

    /// `None` if there is no such path. The engine answers the same if a prune has removed the window.
    async fn unless_missing<T>(&self, answer: Result<T, bollard::errors::Error>, what: &str) -> Result<Option<T>> {
        let answer = found(answer).map_err(self.project.client.fault(what))?;
        if answer.is_none() && self.project.inspect(&self.container).await?.is_none() {
            return Err(Error::unavailable(format!("can't {what}: something has removed the container for that"))
                .with_hint("run the command again"));
        }
        Ok(answer)
    }

    pub async fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        let client = &self.project.client;
        let options = ContainerArchiveInfoOptions { path: Self::inside(path) };
        let stat = client.api()?.get_container_archive_info(&self.container, Some(options)).await;
        let stat = self.unless_missing(stat, &format!("look at {} in {}", path.display(), self.source)).await?;
        Ok(stat.map(|it| if is_folder(&it) { Entry::Folder } else { Entry::Other { modified: modified_at(&it) } }))
    }

    /// The file at `path`, or that folder and all in it.
    pub async fn read(&self, path: &Path) -> Result<Vec<File>> {
        let client = &self.project.client;
        let what = format!("read {} in {}", path.display(), self.source);
        let options = DownloadFromContainerOptions { path: Self::inside(path) };
        let chunks = client.api()?.download_from_container(&self.container, Some(options)).try_collect::<Vec<_>>();
        let archive = self.unless_missing(chunks.await, &what).await?.unwrap_or_default().concat();
        unpack(&archive).map_err(|cause| Error::unavailable(format!("can't {what}: {cause}")))
    }

    /// Whether the source is a folder with nothing in it, or a file without content. Only its beginning is read.
    pub async fn is_empty(&self) -> Result<bool> {
        const ENOUGH: usize = 16 << 10;
        let client = &self.project.client;
        let options = DownloadFromContainerOptions { path: MOUNT.into() };
        let mut chunks = client.api()?.download_from_container(&self.container, Some(options));
        let mut archive = vec![];
        while let Some(chunk) = chunks.try_next().await.map_err(client.fault(format!("read {}", self.source)))? {
            archive.extend(chunk);
            if archive.len() > ENOUGH {
                return Ok(false);
            }
        }
        Ok(unpack(&archive).is_ok_and(|files| matches!(files.as_slice(), [only] if only.content.is_empty())))
    }

    /// Removes files and empty folders of a volume, in this order.
    pub async fn remove(&self, paths: &[&Path]) -> Result<()> {
        const LIST: &str = "leaving.json";
        let (project, name) = (self.project, format!("{}-remover", window_name(self.source)));
        let body = json!({
            "Image": project.front_image().await?,
            "Entrypoint": [PROGRAM],
            "Cmd": Task::Remove(Path::new("/").join(LIST)).arguments()?,
            "User": "0:0",
            "Labels": {labels::STAGING: project.name, labels::PROJECT: ""},
            "HostConfig": {"Mounts": [{"Type": "volume", "Source": self.source, "Target": MOUNT}], "NetworkMode": "none"},
        });
        let list = json!(Vec::from_iter(paths.iter().map(|path| Self::inside(path)))).to_string();
        let mut archive = tar::Builder::new(vec![]);
        add_file(&mut archive, LIST, 0o600, list.as_bytes()).map_err(Error::failed)?;
        let archive = bollard::body_full(archive.into_inner().map_err(Error::failed)?.into());

        project.delete(&name, false).await?;
        project.create_named(&name, None, &body).await?;
        let (api, fault) = (project.client.api()?, project.client.fault(format!("remove files from {}", self.source)));
        let run = async {
            let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
            api.upload_to_container(&name, Some(options), archive).await?;
            api.start_container(&name, None).await?;
            api.wait_container(&name, None).try_next().await.map(drop)
        };
        run.await.map_err(fault).and(project.delete(&name, false).await)
    }

    /// Unless it `may_change_kinds`, no file replaces a folder of its name, with the data in it.
    pub async fn unpack(&self, archive: Vec<u8>, may_change_kinds: bool) -> Result<()> {
        self.unpack_at(MOUNT, archive, may_change_kinds).await
    }

    /// Gives the volume itself the owner and mode of `folder`. The engine skips that entry of an archive.
    pub async fn set_root(&self, folder: &Item) -> Result<()> {
        let mut archive = tar::Builder::new(vec![]);
        super::append(&mut archive, Path::new(&MOUNT[1..]), folder, &[]).map_err(Error::failed)?;
        self.unpack_at("/", archive.into_inner().map_err(Error::failed)?, false).await
    }

    async fn unpack_at(&self, folder: &str, archive: Vec<u8>, may_change_kinds: bool) -> Result<()> {
        let client = &self.project.client;
        let options = UploadToContainerOptions {
            path: folder.into(),
            no_overwrite_dir_non_dir: Some((!may_change_kinds).to_string()),
            ..Default::default()
        };
        let body = bollard::body_full(archive.into());
        let sent = client.api()?.upload_to_container(&self.container, Some(options), body).await;
        sent.map_err(client.fault(format!("copy files to {}", self.source)))
    }
}
