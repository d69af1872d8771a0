//! The keys whose signatures are accepted.

mod policy;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use octo_core::{Environment, Error, ErrorKind, Result, Timestamp, files, text};
use pgp::composed::{ArmorOptions, Deserializable, SignedPublicKey};
use serde::Serialize;

use crate::remote::http::{self, Http};
pub(crate) use policy::Refusal;

/// The largest file of keys.
const LIMIT: u64 = 4 << 20;

/// A publisher's OpenPGP public key, with its subkeys.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Key {
    /// Of the primary key, in upper-case hex.
    pub fingerprint: String,
    /// The names that its owner gave it, with control codes spelled out.
    pub user_ids: Vec<String>,
    /// When it stops being accepted.
    pub expires: Option<Timestamp>,
    /// Its owner has withdrawn it.
    pub revoked: bool,
    #[serde(skip)]
    certificate: SignedPublicKey,
    /// The URL that it was read from.
    #[serde(skip)]
    url: Option<String>,
}

/// A folder of trusted keys.
#[derive(Clone, Debug)]
pub struct Trust {
    dir: PathBuf,
    environment: Environment,
}

impl Trust {
    pub(crate) fn new(dir: PathBuf, environment: &Environment) -> Self {
        Self { dir, environment: environment.clone() }
    }

    /// The public keys in a file or at an HTTPS URL, armored or binary. This doesn't trust them.
    pub async fn read(&self, path_or_url: &str) -> Result<Vec<Key>> {
        let bytes = if path_or_url.contains("://") {
            let url = http::parse(path_or_url)?;
            if url.scheme() == "http" && !http::is_loopback(&url) {
                return Err(Error::untrusted(format!("{} could be replaced on its way here", http::shown(&url)))
                    .with_hint("use HTTPS, or download the key, compare its fingerprint, and add the file"));
            }
            // A client of its own, since a kept connection would belong to this caller's runtime.
            Http::new(&self.environment).get(&url, LIMIT, http::TRIES).await?
        } else {
            let (path, mut bytes) = (Path::new(path_or_url), vec![]);
            let read = std::fs::File::open(path).and_then(|file| file.take(LIMIT).read_to_end(&mut bytes));
            read.map_err(|cause| Error::io("read", path, &cause).with_kind(ErrorKind::Usage))?;
            bytes
        };
        let keys = parse(&bytes).ok_or_else(|| {
            Error::usage(format!("{path_or_url} holds no OpenPGP public key"))
                .with_hint("a publisher makes one with `gpg --armor --export`")
        })?;
        let url = Some(path_or_url.to_owned()).filter(|text| text.contains("://"));
        Ok(keys.into_iter().map(|key| Key { url: url.clone(), ..key }).collect())
    }

    /// Trusts `key`. One that is trusted already is brought up to date, and never loses a revocation.
    ///
    /// Once a key has been added from a URL, only such keys count for an include whose `key` is that URL.
    pub fn add(&self, key: &Key) -> Result<()> {
        let (path, mut certificate) = (self.path(key), key.certificate.clone());
        for known in files::read(&path)?.and_then(|bytes| parse(&bytes)).unwrap_or_default() {
            policy::merge(&mut certificate, known.certificate);
        }
        let armored = certificate.to_armored_bytes(ArmorOptions::default()).map_err(Error::failed)?;
        files::replace(&path, &armored, true)?;
        let Some(url) = &key.url else { return Ok(()) };
        let mut fingerprints = self.added_from(url)?;
        fingerprints.insert(key.fingerprint.clone());
        files::replace(&self.path_for(url), Vec::from_iter(fingerprints).join("\n").as_bytes(), true)
    }

    /// Whether `key` has come from a URL that has so far given other keys only.
    pub fn is_new_at_its_url(&self, key: &Key) -> Result<bool> {
        let known = key.url.as_deref().map(|url| self.added_from(url)).transpose()?.unwrap_or_default();
        Ok(!known.is_empty() && !known.contains(&key.fingerprint))
    }

    /// The fingerprints of the keys that have been added from `url`.
    fn added_from(&self, url: &str) -> Result<BTreeSet<String>> {
        let listed = files::read(&self.path_for(url))?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&listed).lines().map(str::to_owned).collect())
    }

    fn path_for(&self, url: &str) -> PathBuf {
        self.dir.join(format!("{}.url", text::sha256(url)))
    }

    /// Stops trusting the one key whose fingerprint ends in these hex digits, at least eight of them.
    pub fn remove(&self, fingerprint_or_suffix: &str) -> Result<Key> {
        let suffix = fingerprint_or_suffix.trim_start_matches("0x").replace(' ', "").to_uppercase();
        let mut found = self.list()?;
        found.retain(|key| key.fingerprint.ends_with(&suffix));
        let hint = "`octoctl trust list` shows the fingerprints";
        match found.pop() {
            None => Err(Error::not_found(format!("no trusted key ends in {suffix}")).with_hint(hint)),
            Some(key) if found.is_empty() && suffix.len() >= 8 => files::remove(&self.path(&key)).map(|()| key),
            Some(_) => Err(Error::usage(format!("`{suffix}` is too short to name one key")).with_hint(hint)),
        }
    }

    /// The trusted keys, sorted by fingerprint.
    pub fn list(&self) -> Result<Vec<Key>> {
        let entries = match self.dir.read_dir() {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(vec![]),
            other => other.map_err(|cause| Error::io("read", &self.dir, &cause))?,
        };
        let mut keys = vec![];
        for path in entries.flatten().map(|entry| entry.path()).filter(|path| path.extension() == Some("asc".as_ref()))
        {
            let Some(bytes) = files::read(&path)? else { continue };
            keys.extend(parse(&bytes).ok_or_else(|| {
                Error::state(format!("{} is damaged", path.display())).with_hint("delete it, and add the key again")
            })?);
        }
        keys.sort_by(|a, b| a.fingerprint.cmp(&b.fingerprint));
        Ok(keys)
    }

    /// Whether `signature` is a trusted key's good signature of the file at `content`, whose publisher has its key at
    /// `key_url`.
    pub(crate) async fn verify(
        &self,
        content: &Path,
        signature: &[u8],
        key_url: Option<&str>,
    ) -> Result<Result<(), Refusal>> {
        let publishers = key_url.map(|url| self.added_from(url)).transpose()?.unwrap_or_default();
        let (trust, content, signature) = (self.clone(), content.to_owned(), signature.to_owned());
        crate::remote::blocking(move || {
            let file = std::fs::File::open(&content).map_err(|cause| Error::io("read", &content, &cause))?;
            let verify = |keys: &[Key]| policy::verify(keys, &file, &signature, Timestamp::now());
            let is_publishers = |key: &Key| publishers.is_empty() || publishers.contains(&key.fingerprint);
            let (own, others): (Vec<_>, Vec<_>) = trust.list()?.into_iter().partition(is_publishers);
            Ok(match verify(&own) {
                Err(Refusal::Untrusted(_)) if verify(&others).is_ok() => Err(Refusal::OtherPublisher),
                verdict => verdict,
            })
        })
        .await
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.dir.join(format!("{}.asc", policy::fingerprint(&key.certificate)))
    }
}

fn parse(bytes: &[u8]) -> Option<Vec<Key>> {
    let keys: Vec<Key> = read_all::<SignedPublicKey>(bytes)?.into_iter().map(policy::describe).collect();
    (!keys.is_empty()).then_some(keys)
}

/// Everything in a binary file, or in each of a file's armored blocks.
fn read_all<T: Deserializable>(bytes: &[u8]) -> Option<Vec<T>> {
    const HEADER: &[u8] = b"-----BEGIN PGP ";
    let mut starts: Vec<usize> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(HEADER)).take(1000).collect();
    if starts.is_empty() {
        starts.push(0);
    }
    let mut items = vec![];
    for (start, end) in starts.iter().zip(starts[1..].iter().chain([&bytes.len()])) {
        for item in T::from_reader_many(&bytes[*start..*end]).ok()?.0 {
            items.push(item.ok()?);
        }
    }
    Some(items)
}
