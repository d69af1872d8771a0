//! Puts programs into `programs/SHA256` of the cache, whole or not at all.
//!
//! A program of this host is copied there too, so that a rollback still finds the old one.

mod archive;
mod source;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use octo_core::event::Reporter;
use octo_core::model::{Binary, platform};
use octo_core::plugin::{Fetch, Install, Installed};
use octo_core::{Error, ErrorKind, Result, files};

use crate::remote::fetch::{Blob, Kind, checksum, mismatch};
use crate::remote::{Remote, blocking, http};

pub(crate) async fn install(remote: &Remote, request: &Install, reporter: &Reporter) -> Result<Option<Installed>> {
    let (installer, program) = (Installer { remote, request, reporter }, &request.program);
    let host = format!("{}_{}", platform().0, platform().1);
    match (program.binary.get(&host), &program.source) {
        (Some(binary), _) => installer.binary(binary).await,
        (None, Some(source)) => installer.source(source).await,
        (None, None) => {
            let others = octo_core::text::suggest("", program.binary.keys().map(String::as_str));
            Err(Error::config(format!("it has no binary for {host}, and no source")).with_hint(others))
        }
    }
}

struct Installer<'a> {
    remote: &'a Remote,
    request: &'a Install,
    reporter: &'a Reporter,
}

impl Installer<'_> {
    async fn binary(&self, binary: &Binary) -> Result<Option<Installed>> {
        let local = binary.path.as_ref().filter(|path| binary.url.is_none() || path.exists());
        let origin = match (local, &binary.url) {
            (Some(path), _) => path.display().to_string(),
            (None, Some(url)) => http::shown(&http::parse(url)?),
            (None, None) => return Err(Error::config("its binary needs a `url` or a `path`")),
        };
        let expected = match (&binary.sha256, &binary.sha256_url) {
            (Some(sha256), _) => Some(checksum(sha256)?),
            (None, Some(url)) => {
                let Some(list) = self.fetch(url, None, Kind::Text).await? else { return Ok(None) };
                let name = origin.rsplit('/').next().unwrap_or_default();
                let listed = listed_checksum(&String::from_utf8_lossy(&list.read()?), name);
                Some(listed.ok_or_else(|| Error::untrusted(format!("its sha256Url has no checksum for {name}")))?)
            }
            (None, None) => None,
        };
        let blob = match local {
            Some(path) => Blob::at(path).await.map_err(|error| error.with_kind(ErrorKind::Config))?,
            None => match self.fetch(binary.url.as_deref().unwrap_or_default(), expected.clone(), Kind::Program).await?
            {
                Some(blob) => blob,
                None => return Ok(None),
            },
        };
        if let Some(expected) = expected.filter(|expected| *expected != blob.sha256) {
            return Err(mismatch(&origin, &expected, &blob.sha256));
        }
        match archive::Format::of(&blob.path)? {
            Some(format) => self.unpack(blob, format, binary.binary.as_deref()).await,
            None => self.copy(blob).await,
        }
    }

    async fn fetch(&self, url: &str, sha256: Option<String>, kind: Kind) -> Result<Option<Blob>> {
        let mut fetch = Fetch::default();
        (fetch.url, fetch.sha256, fetch.insecure) = (url.to_owned(), sha256, self.request.insecure);
        if self.request.cached_only {
            return self.remote.cached(&fetch, self.reporter).await;
        }
        self.remote.download(&fetch, kind, self.reporter).await.map(Some)
    }

    fn folder(&self, sha256: &str) -> PathBuf {
        self.remote.cache.join("programs").join(sha256)
    }

    /// Where the plain executable with this checksum is kept. It has the program's name, which `ps` shows.
    fn plain_path(&self, sha256: &str) -> PathBuf {
        self.folder(sha256).join(self.request.name.replace('/', "_"))
    }

    /// That executable, if it is there and intact.
    async fn plain(&self, sha256: &str) -> Option<Installed> {
        Blob::at(&self.plain_path(sha256)).await.ok().filter(|found| found.sha256 == sha256).map(installed)
    }

    async fn copy(&self, blob: Blob) -> Result<Option<Installed>> {
        let found = self.plain(&blob.sha256).await;
        if found.is_some() || self.request.cached_only {
            return Ok(found);
        }
        files::create_private_dir(&self.folder(&blob.sha256))?;
        let (from, to, drafts) = (blob.path.clone(), self.plain_path(&blob.sha256), self.remote.drafts()?);
        let write = move || -> std::io::Result<()> {
            let mut draft = tempfile::NamedTempFile::new_in(drafts)?;
            std::io::copy(&mut File::open(from)?, draft.as_file_mut())?;
            draft.as_file().set_permissions(Permissions::from_mode(0o755))?;
            draft.as_file().sync_all()?;
            Ok(draft.into_temp_path().persist(to)?)
        };
        let folder = self.folder(&blob.sha256);
        blocking(move || write().map_err(|cause| Error::io("write to", &folder, &cause))).await?;
        let changed = || Error::failed(format!("{} changed while it was copied", blob.path.display()));
        self.plain(&blob.sha256).await.ok_or_else(changed).map(Some)
    }

    async fn unpack(&self, blob: Blob, format: archive::Format, inner: Option<&str>) -> Result<Option<Installed>> {
        let folder = self.folder(&blob.sha256);
        if !folder.exists() {
            if self.request.cached_only {
                return Ok(None);
            }
            files::create_private_dir(&self.remote.cache.join("programs"))?;
            let (draft, folder) = (self.draft_folder()?, folder.clone());
            blocking(move || {
                archive::unpack(&blob.path, format, draft.path())?;
                match fs::rename(draft.path(), &folder) {
                    // Another command may have been quicker.
                    Err(cause) if !folder.exists() => Err(Error::io("create", &folder, &cause)),
                    _ => Ok(()),
                }
            })
            .await?;
        }
        let path = archive::executable(&folder, inner, &self.request.name)?;
        // Zip files made on Windows carry no modes.
        if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o100 == 0) {
            if self.request.cached_only {
                return Ok(None);
            }
            let changed = fs::set_permissions(&path, Permissions::from_mode(0o755));
            changed.map_err(|cause| Error::io("change", &path, &cause))?;
        }
        Ok(Some(installed(Blob::at(&path).await?)))
    }

    fn draft_folder(&self) -> Result<tempfile::TempDir> {
        let drafts = self.remote.drafts()?;
        tempfile::tempdir_in(&drafts).map_err(|cause| Error::io("write to", &drafts, &cause))
    }
}

fn installed(blob: Blob) -> Installed {
    let mut installed = Installed::default();
    (installed.path, installed.sha256) = (blob.path, blob.sha256);
    installed
}

/// The checksum of `name` in the output of `sha256sum`, or the only one in a file that has just one.
fn listed_checksum(list: &str, name: &str) -> Option<String> {
    let entry = |line: &str| {
        let (digits, file) = line.trim().split_once(char::is_whitespace).unwrap_or((line, ""));
        let file = Path::new(file.trim().trim_start_matches('*')).file_name().map(ToOwned::to_owned);
        Some((checksum(digits).ok()?, file))
    };
    let entries: Vec<_> = list.lines().filter_map(entry).collect();
    let wanted = entries.iter().find(|(_, file)| entries.len() == 1 || file.as_deref() == Some(name.as_ref()));
    wanted.map(|(sha256, _)| sha256.clone())
}
