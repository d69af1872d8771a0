//! Secrets' values: kept in the private store, and put into text at the last moment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};

use super::DeploymentState;
use super::mask::Masker;
use super::repository::{Repository, SECRETS};
use crate::deferred::{self, Value};
use crate::model::Map;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::revision::hash::key_of;
use crate::{Error, Result, locked, text};

/// Stored under the key `secrets`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Vault {
    /// Keys the fingerprints, so that a hash on a label says nothing about a secret.
    key: String,
    /// Base64, by fingerprint.
    values: Map<String>,
    /// The fingerprints of the secrets that were generated or asked for, by name.
    kept: Map<String>,
    /// The variables that `init` gave, by the hash of the service they were given to.
    given: Map<Map<String>>,
    /// The fingerprints and hashes that each revision needs.
    needed: BTreeMap<u32, BTreeSet<String>>,
    /// The fingerprints that a restart has given to containers without a revision, by the hash of their service.
    #[serde(skip_serializing_if = "Map::is_empty")]
    in_place: Map<BTreeSet<String>>,
    /// The volumes that held data before this was first stored. Their passwords are not in here.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    older_data: BTreeSet<String>,
    /// The fingerprints of the values that are not masked in other text.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    unmasked: BTreeSet<String>,
}

/// A deployment's secrets, for one command.
pub(crate) struct Secrets {
    vault: Mutex<Vault>,
    /// The vault as it is stored; `None` if it isn't.
    stored: tokio::sync::Mutex<Option<Vault>>,
    /// Answers to `octoctl.prompts`, which never leave memory.
    answers: Mutex<Map<String>>,
    masker: Masker,
}

impl Secrets {
    /// With nothing read from the store.
    pub fn offline(masker: &Masker) -> Self {
        let vault = Vault { key: text::random(64, "0123456789abcdef"), ..Vault::default() };
        Self::new(vault, None, masker)
    }

    fn new(vault: Vault, stored: Option<Vault>, masker: &Masker) -> Self {
        Self { vault: vault.into(), stored: stored.into(), answers: Mutex::default(), masker: masker.clone() }
    }

    pub async fn open(repository: &Repository, masker: &Masker) -> Result<Self> {
        let Some(vault) = repository.read::<Vault>(SECRETS).await? else { return Ok(Self::offline(masker)) };
        for (fingerprint, value) in vault.values.iter().filter(|(it, _)| !vault.unmasked.contains(*it)) {
            STANDARD.decode(value).into_iter().for_each(|value| masker.learn(fingerprint, &value));
        }
        Ok(Self::new(vault.clone(), Some(vault), masker))
    }

    /// The volumes that held data before the secrets were first stored. Unset if they never were.
    pub async fn older_data(&self) -> Option<BTreeSet<String>> {
        self.stored.lock().await.as_ref().map(|vault| vault.older_data.clone())
    }

    /// Stores what has changed. `existing_data` is only awaited the first time.
    pub async fn save(
        &self,
        repository: &Repository,
        existing_data: impl Future<Output = Result<BTreeSet<String>>>,
    ) -> Result<()> {
        let mut stored = self.stored.lock().await;
        if stored.is_none() {
            let older_data = existing_data.await?;
            locked(&self.vault).older_data = older_data;
        }
        let vault = locked(&self.vault).clone();
        if stored.as_ref() != Some(&vault) {
            repository.write(SECRETS, &vault).await?;
            *stored = Some(vault);
        }
        Ok(())
    }

    /// The fingerprint of a secret that was generated or asked for.
    pub fn original(&self, name: &str) -> Option<String> {
        locked(&self.vault).kept.get(name).cloned()
    }

    /// Takes in a value that has no other source, and gives its fingerprint.
    pub fn add_original(&self, name: &str, value: &[u8]) -> String {
        let fingerprint = self.add(value);
        locked(&self.vault).kept.insert(name.to_owned(), fingerprint.clone());
        fingerprint
    }

    /// Takes in the generated and asked secrets that only `other` has. Tells whether there were any.
    pub fn adopt_originals(&self, other: &Self) -> bool {
        let mut lacking = locked(&other.vault).kept.clone();
        lacking.retain(|name, _| self.original(name).is_none());
        for name in lacking.keys() {
            other.bytes(name, &lacking).into_iter().for_each(|value| drop(self.add_original(name, &value)));
        }
        !lacking.is_empty()
    }

    /// The answers to prompts, by variable.
    pub fn answers(&self) -> Map<String> {
        locked(&self.answers).clone()
    }

    /// Keeps what `revision` and the receipts need, and drops what only revisions outside the history needed.
    pub fn retain(&self, revision: &Revision, state: &DeploymentState) {
        let mut needs: BTreeSet<String> = revision.secrets.values().cloned().collect();
        for entry in revision.entries.values() {
            needs.extend(entry.secrets.values().cloned());
            needs.extend((!entry.service.octocompose.init.is_empty()).then(|| entry.hash(0).to_owned()));
        }
        let known = state.receipts.values().flat_map(|receipts| receipts.secrets.values());
        needs.extend(known.flat_map(|known| known.attempted.iter().chain([&known.value])).cloned());
        let vault = &mut *locked(&self.vault);
        vault.needed.insert(revision.number, needs);
        vault.needed.retain(|number, needs| state.summary(*number).is_some() && !needs.is_empty());
        // A failed change may go back to a container that `revision` replaces.
        let rereads = state.goal.services.values().filter_map(|service| service.reread.as_deref());
        let hashes = BTreeSet::from_iter(revision.entries.values().map(|entry| entry.hash(0)).chain(rereads));
        vault.in_place.retain(|hash, _| hashes.contains(hash.as_str()));
        let held = vault.needed.values().chain(vault.in_place.values()).flatten();
        let needed: BTreeSet<&String> = held.chain(vault.kept.values()).collect();
        vault.values.retain(|fingerprint, _| needed.contains(fingerprint));
        vault.unmasked.retain(|fingerprint| needed.contains(fingerprint));
        vault.given.retain(|hash, _| needed.contains(hash));
    }

    /// Keeps the secrets of `present` for as long as the containers of `deployed` may have them, so that they are masked.
    pub fn note_in_place(&self, deployed: &Entry, present: &Entry) {
        if present.secrets != deployed.secrets {
            let fingerprints = present.secrets.values().cloned().collect();
            locked(&self.vault).in_place.insert(deployed.hash(0).to_owned(), fingerprints);
        }
    }

    /// Whether it holds a secret that was generated or asked for, and so has no other source.
    pub fn holds_originals(&self) -> bool {
        !locked(&self.vault).kept.is_empty()
    }

    /// Drops the generated secrets that `goes` accepts, and gives their names. It drops every other value but
    /// `needed` too, and stores the rest whatever was there.
    pub async fn purge(
        &self,
        repository: &Repository,
        goes: impl Fn(&str) -> bool,
        needed: &[&String],
    ) -> Result<Vec<String>> {
        let Vault { key, mut values, kept, .. } = locked(&self.vault).clone();
        let (dropped, kept): (Map<String>, Map<String>) = kept.into_iter().partition(|(name, _)| goes(name));
        values.retain(|fingerprint, _| needed.contains(&fingerprint) || kept.values().any(|it| it == fingerprint));
        if values.is_empty() {
            repository.store.delete(SECRETS).await?;
        } else {
            repository.write(SECRETS, &Vault { key, values, kept, ..Vault::default() }).await?;
        }
        Ok(dropped.into_keys().collect())
    }

    fn fingerprint(&self, value: &[u8]) -> String {
        let mut mac = Hmac::<sha2::Sha256>::new_from_slice(locked(&self.vault).key.as_bytes())
            .expect("any key length suits HMAC");
        mac.update(value);
        hex::encode(&mac.finalize().into_bytes()[..16])
    }

    /// Takes a value in, and gives its fingerprint.
    pub fn add(&self, value: &[u8]) -> String {
        let fingerprint = self.fingerprint(value);
        self.masker.learn(&fingerprint, value);
        locked(&self.vault).values.insert(fingerprint.clone(), STANDARD.encode(value));
        fingerprint
    }

    /// Takes in the value of a variable that may be a secret, and gives its fingerprint. Most are none, so only an
    /// error that quotes its service masks it.
    pub fn add_variable(&self, value: &str) -> String {
        // `as_text` takes this off again, and so leaves a newline of the value's own.
        let stored = format!("{value}\r\n");
        let fingerprint = self.fingerprint(stored.as_bytes());
        let vault = &mut *locked(&self.vault);
        if vault.values.insert(fingerprint.clone(), STANDARD.encode(stored)).is_none() {
            vault.unmasked.insert(fingerprint.clone());
        }
        fingerprint
    }

    pub fn answer(&self, variable: &str, answer: String) -> String {
        let fingerprint = self.fingerprint(answer.as_bytes());
        self.masker.learn(&fingerprint, answer.as_bytes());
        locked(&self.answers).insert(variable.to_owned(), answer);
        fingerprint
    }

    /// The value of the secret or prompt `key`, whose fingerprint is in `pinned`.
    pub fn bytes(&self, key: &str, pinned: &Map<String>) -> Result<Vec<u8>> {
        if let Some(variable) = key.strip_prefix('$') {
            let unknown =
                || Error::usage(format!("{variable} is asked for and never stored")).with_hint("run `octoctl start`");
            return locked(&self.answers).get(variable).map(|answer| answer.clone().into_bytes()).ok_or_else(unknown);
        }
        let value =
            pinned.get(key).and_then(|fingerprint| STANDARD.decode(locked(&self.vault).values.get(fingerprint)?).ok());
        value.ok_or_else(|| {
            Error::state(format!("the value of the secret `{key}` is not in the store"))
                .with_hint("run `octoctl start` to read it again")
        })
    }

    /// `text` with the secrets in `pinned`, and with what `other` gives for the remaining placeholders.
    pub fn expand(&self, text: &str, pinned: &Map<String>, other: &dyn Fn(&Value) -> Option<String>) -> Result<String> {
        let mut known = BTreeMap::new();
        for value in crate::deferred::values(text) {
            if let Some(key) = key_of(&value).filter(|key| pinned.contains_key(key)) {
                known.insert(value, as_text(&key, self.bytes(&key, pinned)?)?);
            }
        }
        let lookup = |value: &Value| known.get(value).cloned().or_else(|| other(value));
        for part in crate::deferred::parts(text) {
            if let crate::deferred::Part::Computed(computed) = part
                && crate::deferred::is_secret(computed)
            {
                self.masker.hide(crate::deferred::expand(computed, &lookup)?.as_bytes());
            }
        }
        crate::deferred::expand(text, &lookup)
    }

    pub fn given(&self, hash: &str) -> Map<String> {
        locked(&self.vault).given.get(hash).cloned().unwrap_or_default()
    }

    pub fn give(&self, hash: &str, variables: Map<String>) {
        if !variables.is_empty() {
            locked(&self.vault).given.entry(hash.to_owned()).or_default().extend(variables);
        }
    }

    /// Makes the generated secrets those of `revision` again, so that a rotation that was rolled back stays so.
    pub fn return_to(&self, revision: &Revision) {
        let vault = &mut *locked(&self.vault);
        for (name, fingerprint) in revision.entries.values().flat_map(|entry| &entry.secrets) {
            if let Some(kept) = vault.kept.get_mut(name).filter(|_| vault.values.contains_key(fingerprint)) {
                kept.clone_from(fingerprint);
            }
        }
    }

    /// Has the masker learn what `revision` computes from the secrets.
    pub fn teach_masker(&self, revision: &Revision) {
        for entry in revision.entries.values().filter(|entry| !entry.secrets.is_empty()) {
            let mut service = serde_json::to_value(&entry.service).unwrap_or_default();
            let mut expand = |text: &str| Ok(self.expand(text, &entry.secrets, &|_| None).unwrap_or_default());
            let _ = deferred::map_json(&mut service, &mut expand);
        }
    }
}

/// Ends the key of a value that is a secret's, in text that doesn't name that secret. Nothing rotates it.
pub(crate) const REPEATED: &str = ".repeated";
/// Ends the key of a variable that a process has from its caller. Nothing rotates that either.
pub(crate) const INHERITED: &str = ".inherited";

/// A secret as it stands in text: without the newline that ends a file.
pub(crate) fn as_text(name: &str, value: Vec<u8>) -> Result<String> {
    let text =
        String::from_utf8(value).ok().filter(|text| !text.contains('\0') && !crate::deferred::has_reserved(text));
    let binary =
        || Error::config(format!("the secret `{name}` is not text")).with_hint("mount it with the service's `secrets`");
    let text = text.ok_or_else(binary)?;
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).to_owned())
}
