//! Verified downloads, and the cache that serves them offline.
//!
//! `blobs/SHA256` is a file's content. `urls/HASH` says what a URL gave last, and with which signature. Nothing in
//! the cache is believed: each use verifies it again.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use octo_core::event::Reporter;
use octo_core::plugin::Fetch;
use octo_core::{Error, ErrorKind, Result, files, text};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use url::Url;

use crate::remote::trust::Refusal;
use crate::remote::{Remote, blocking, http};

pub(crate) const SIGNATURE_LIMIT: u64 = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Text,
    /// Large: its progress is reported, and it isn't downloaded again while its signature stays the same.
    Program,
}

/// A file with a known checksum.
pub(crate) struct Blob {
    pub path: PathBuf,
    pub sha256: String,
}

impl Blob {
    pub async fn at(path: &Path) -> Result<Self> {
        let path = path.to_owned();
        blocking(move || {
            let mut hash = Sha256::new();
            let read = File::open(&path).and_then(|mut file| std::io::copy(&mut file, &mut hash));
            read.map_err(|cause| Error::io("read", &path, &cause))?;
            Ok(Self { path, sha256: hex::encode(hash.finalize()) })
        })
        .await
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        std::fs::read(&self.path).map_err(|cause| Error::io("read", &self.path, &cause))
    }
}

/// What a URL gave last.
#[derive(Serialize, Deserialize)]
struct Record {
    sha256: String,
    /// In hex.
    signature: Option<String>,
}

/// A checksum as users write it, in lower case.
pub(crate) fn checksum(text: &str) -> Result<String> {
    let digits = text.trim().trim_start_matches("sha256:").to_lowercase();
    let valid = digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    valid.then_some(digits).ok_or_else(|| Error::config(format!("`{text}` is not a sha256: that has 64 hex digits")))
}

pub(crate) fn mismatch(name: &str, expected: &str, found: &str) -> Error {
    Error::untrusted(format!("{name} doesn't match its sha256"))
        .with_details([format!("expected {expected}"), format!("found    {found}")])
        .with_hint("it was altered or replaced; ask its publisher before you change the checksum")
}

/// `URL.asc`, before any query.
pub(crate) fn signature_url(url: &Url) -> Url {
    let mut signature = url.clone();
    signature.set_path(&format!("{}.asc", url.path()));
    signature
}

/// The error for `refusal`, or a warning if the request is insecure.
fn refuse(request: &Fetch, refusal: Refusal, reporter: &Reporter) -> Result<()> {
    let error = Error::untrusted(format!("{} {refusal}", http::shown(&http::parse(&request.url)?)));
    if request.insecure && !matches!(refusal, Refusal::Altered) {
        reporter.warn(error.context("INSECURE").with_hint("it is used unverified, because of --insecure"));
        return Ok(());
    }
    Err(error.with_hint(match (refusal, &request.key) {
        (Refusal::Untrusted(_), Some(key)) => format!("if you trust its publisher: octoctl trust add {key}"),
        (Refusal::Untrusted(_), None) => "get the publisher's key, and run `octoctl trust add KEY`".into(),
        (Refusal::OtherPublisher, Some(key)) => format!("if its publisher has a new key: octoctl trust add {key}"),
        (Refusal::Unsigned, _) => "give its `sha256`, or have it signed; --insecure uses it unverified".into(),
        (Refusal::Expired(..), _) => "if its publisher has extended the key, run `octoctl trust add` again".into(),
        _ => "don't use it; ask its publisher for a newly signed copy".to_owned(),
    }))
}

impl Remote {
    /// The verified file, from the server or else the cache.
    pub(crate) async fn download(&self, request: &Fetch, kind: Kind, reporter: &Reporter) -> Result<Blob> {
        let url = http::parse(&request.url)?;
        if let Some(expected) = request.sha256.as_deref().map(checksum).transpose()? {
            if let Some(blob) = self.pinned(request, &expected, reporter).await? {
                return Ok(blob);
            }
            let (draft, found) = self.transfer(&url, kind, http::TRIES, reporter).await?;
            return if found == expected {
                self.keep(draft, found)
            } else {
                Err(mismatch(&http::shown(&url), &expected, &found))
            };
        }
        let tries = if self.record_path(request).exists() { 1 } else { http::TRIES };
        match self.download_signed(request, &url, kind, tries, reporter).await {
            Err(offline) if offline.kind() == ErrorKind::Unavailable => {
                let Some(blob) = self.cached(request, reporter).await? else { return Err(offline) };
                reporter.warn(offline.with_hint("the copy from last time is used"));
                Ok(blob)
            }
            other => other,
        }
    }

    /// The verified file if the cache has it, without the network and without writing.
    pub(crate) async fn cached(&self, request: &Fetch, reporter: &Reporter) -> Result<Option<Blob>> {
        if let Some(expected) = &request.sha256 {
            return self.pinned(request, &checksum(expected)?, reporter).await;
        }
        let Some((blob, signature)) = self.last(request).await else { return Ok(None) };
        self.accept(request, &blob.path, signature.as_deref(), reporter).await?;
        Ok(Some(blob))
    }

    /// The cached file with this checksum. A lock may have that from a signature, and doesn't outlast its revocation.
    async fn pinned(&self, request: &Fetch, sha256: &str, reporter: &Reporter) -> Result<Option<Blob>> {
        let Some(blob) = self.blob(sha256).await else { return Ok(None) };
        if let Some(signature) = self.record(request).filter(|it| it.sha256 == sha256).and_then(|it| it.signature) {
            let signature = hex::decode(signature).unwrap_or_default();
            if let Err(revoked @ Refusal::Revoked(_)) = self.trust.verify(&blob.path, &signature, None).await? {
                refuse(request, revoked, reporter)?;
            }
        }
        Ok(Some(blob))
    }

    async fn download_signed(
        &self,
        request: &Fetch,
        url: &Url,
        kind: Kind,
        tries: u32,
        reporter: &Reporter,
    ) -> Result<Blob> {
        let at = request.signature.as_deref().map_or_else(|| Ok(signature_url(url)), http::parse)?;
        let signature = || async {
            match self.http.get(&at, SIGNATURE_LIMIT, tries).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                other => other.map(Some),
            }
        };
        if kind == Kind::Program
            && let Some((blob, Some(known))) = self.last(request).await
            && signature().await?.as_ref() == Some(&known)
        {
            return self.accept(request, &blob.path, Some(&known), reporter).await.map(|()| blob);
        }
        let (draft, sha256) = self.transfer(url, kind, tries, reporter).await?;
        let signature = signature().await?;
        self.accept(request, draft.path(), signature.as_deref(), reporter).await?;
        let blob = self.keep(draft, sha256.clone())?;
        let record = serde_json::to_vec(&Record { sha256, signature: signature.map(hex::encode) });
        files::replace(&self.record_path(request), &record.map_err(Error::failed)?, false)?;
        Ok(blob)
    }

    async fn accept(&self, request: &Fetch, file: &Path, signature: Option<&[u8]>, reporter: &Reporter) -> Result<()> {
        let verdict = match signature {
            Some(signature) => self.trust.verify(file, signature, request.key.as_deref()).await?,
            None => Err(Refusal::Unsigned),
        };
        verdict.or_else(|refusal| refuse(request, refusal, reporter))
    }

    fn record_path(&self, request: &Fetch) -> PathBuf {
        self.cache.join("urls").join(text::sha256(&request.url))
    }

    fn record(&self, request: &Fetch) -> Option<Record> {
        serde_json::from_slice(&std::fs::read(self.record_path(request)).ok()?).ok()
    }

    async fn last(&self, request: &Fetch) -> Option<(Blob, Option<Vec<u8>>)> {
        let record = self.record(request)?;
        let blob = self.blob(&checksum(&record.sha256).ok()?).await?;
        Some((blob, record.signature.map(hex::decode).transpose().ok()?))
    }

    async fn blob(&self, sha256: &str) -> Option<Blob> {
        Blob::at(&self.cache.join("blobs").join(sha256)).await.ok().filter(|blob| blob.sha256 == sha256)
    }

    fn keep(&self, draft: NamedTempFile, sha256: String) -> Result<Blob> {
        let folder = self.cache.join("blobs");
        files::create_private_dir(&folder)?;
        let path = folder.join(&sha256);
        draft.persist(&path).map_err(|failure| Error::io("write", &path, &failure.error))?;
        Ok(Blob { path, sha256 })
    }

    /// The folder for unfinished work, cleared of what killed commands left there over a day ago.
    pub(crate) fn drafts(&self) -> Result<PathBuf> {
        let folder = self.cache.join("drafts");
        files::create_private_dir(&folder)?;
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > Duration::from_secs(86_400)) {
                let _ = files::remove(&entry.path());
            }
        }
        Ok(folder)
    }

    /// Downloads into a file that is removed when dropped, and gives its checksum.
    pub(crate) async fn transfer(
        &self,
        url: &Url,
        kind: Kind,
        tries: u32,
        reporter: &Reporter,
    ) -> Result<(NamedTempFile, String)> {
        let limit: u64 = if kind == Kind::Text { 16 << 20 } else { 2 << 30 };
        let name = url.path().rsplit('/').next().unwrap_or_default();
        let attempt = || async {
            let mut response = self.http.open(url).await?;
            let total = response.content_length();
            let folder = self.drafts()?;
            let unwritable = |cause| Error::io("write to", &folder, &cause);
            let mut draft = NamedTempFile::new_in(&folder).map_err(unwritable)?;
            let (mut hash, mut done, mut told) = (Sha256::new(), 0, Instant::now());
            while let Some(chunk) = response.chunk().await.map_err(|cause| http::unreachable(&cause))? {
                done += chunk.len() as u64;
                if done.max(total.unwrap_or(0)) > limit {
                    return Err(http::too_large(limit));
                }
                hash.update(&chunk);
                draft.write_all(&chunk).map_err(unwritable)?;
                if kind == Kind::Program && told.elapsed() > Duration::from_millis(100) {
                    told = Instant::now();
                    reporter.transfer(name, done, total);
                }
            }
            if kind == Kind::Program {
                reporter.transfer(name, done, Some(done));
            }
            Ok((draft, hex::encode(hash.finalize())))
        };
        http::retry(tries, attempt).await.map_err(|error| error.context(format!("can't fetch {}", http::shown(url))))
    }
}
