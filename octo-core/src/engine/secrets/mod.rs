//! Secrets' values: kept in the private store, put into text at the last moment, and masked in all else.

mod read;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};

pub(super) use read::{Reading, expand_local};

use super::Deployment;
use super::revision::Revision;
use crate::deferred::{MASK, Value};
use crate::model::Map;
use crate::{Error, Result, locked, text};

/// Masking anything shorter would only garble messages.
const SHORTEST_MASKED: usize = 4;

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
}

/// A deployment's secrets, for one command.
#[derive(Default)]
pub(super) struct Secrets {
    vault: Mutex<Vault>,
    /// The vault as it is stored; `None` if it isn't.
    stored: tokio::sync::Mutex<Option<Vault>>,
    /// Answers to `octoctl.prompts`, which never leave memory.
    answers: Mutex<Map<String>>,
    hidden: Mutex<BTreeSet<String>>,
}

/// The key under which an entry keeps the fingerprint of `value`.
pub(super) fn key_of(value: &Value) -> Option<String> {
    match value {
        Value::Secret(name) => Some(name.clone()),
        Value::Prompt(variable) => Some(format!("${variable}")),
        _ => None,
    }
}

impl Deployment {
    pub(super) async fn open_secrets(&self) -> Result<Secrets> {
        let stored: Option<Vault> = self.read("secrets").await?;
        let secrets = Secrets::offline(self);
        if let Some(vault) = &stored {
            vault
                .values
                .values()
                .filter_map(|value| STANDARD.decode(value).ok())
                .for_each(|value| secrets.hide_bytes(&value));
            *locked(&secrets.vault) = vault.clone();
        }
        *secrets.stored.lock().await = stored;
        Ok(secrets)
    }
}

impl Secrets {
    /// With nothing read from the store.
    pub fn offline(deployment: &Deployment) -> Self {
        let secrets = Self::default();
        locked(&secrets.vault).key = text::random(64, "0123456789abcdef");
        deployment.0.record.targets.values().flat_map(|choice| &choice.secret).for_each(|value| secrets.hide(value));
        secrets
    }

    /// Stores what has changed.
    pub async fn save(&self, deployment: &Deployment) -> Result<()> {
        let mut stored = self.stored.lock().await;
        let vault = locked(&self.vault).clone();
        if stored.as_ref() != Some(&vault) {
            deployment.write("secrets", &vault).await?;
            *stored = Some(vault);
        }
        Ok(())
    }

    /// Drops every value but `needed`, and stores the rest whatever was there.
    pub async fn purge(&self, deployment: &Deployment, needed: &[&String]) -> Result<()> {
        let mut vault = locked(&self.vault).clone();
        vault.values.retain(|fingerprint, _| needed.contains(&fingerprint));
        if vault.values.is_empty() {
            return deployment.0.store.delete("secrets").await;
        }
        deployment.write("secrets", &Vault { key: vault.key, values: vault.values, ..Vault::default() }).await
    }

    fn fingerprint(&self, value: &[u8]) -> String {
        let mut mac = Hmac::<sha2::Sha256>::new_from_slice(locked(&self.vault).key.as_bytes())
            .expect("any key length suits HMAC");
        mac.update(value);
        hex::encode(&mac.finalize().into_bytes()[..16])
    }

    /// Takes a value in, and gives its fingerprint.
    fn add(&self, value: &[u8]) -> String {
        let fingerprint = self.fingerprint(value);
        self.hide_bytes(value);
        locked(&self.vault).values.insert(fingerprint.clone(), STANDARD.encode(value));
        fingerprint
    }

    fn answer(&self, variable: &str, answer: String) -> String {
        let fingerprint = self.fingerprint(answer.as_bytes());
        self.hide_bytes(answer.as_bytes());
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
                self.hide(&crate::deferred::expand(computed, &lookup)?);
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

    /// Keeps what `revision` needs, and drops what only revisions outside `history` needed.
    pub fn retain(&self, revision: &Revision, history: &[u32]) {
        let mut needs: BTreeSet<String> = revision.secrets.values().cloned().collect();
        for entry in revision.entries.values() {
            needs.extend(entry.secrets.values().cloned());
            needs.extend((!entry.service.octocompose.init.is_empty()).then(|| entry.hash(0).to_owned()));
        }
        let vault = &mut *locked(&self.vault);
        vault.needed.insert(revision.number, needs);
        vault.needed.retain(|number, needs| history.contains(number) && !needs.is_empty());
        let needed: BTreeSet<&String> = vault.needed.values().flatten().chain(vault.kept.values()).collect();
        vault.values.retain(|fingerprint, _| needed.contains(fingerprint));
        vault.given.retain(|hash, _| needed.contains(hash));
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

    fn hide_bytes(&self, value: &[u8]) {
        let text = String::from_utf8_lossy(value);
        if text.trim().len() >= SHORTEST_MASKED {
            text.lines().filter(|line| line.len() >= 16).for_each(|line| self.hide(line));
            self.hide(text.trim());
            self.hide(&STANDARD_NO_PAD.encode(value));
            self.hide(&STANDARD_NO_PAD.encode(text.trim_end()));
            within_base64(text.trim().as_bytes()).filter(|part| part.len() >= 8).for_each(|part| self.hide(&part));
        }
    }

    fn hide(&self, text: &str) {
        if text.len() >= SHORTEST_MASKED {
            locked(&self.hidden).insert(text.to_owned());
        }
    }

    /// `text` with every known secret, plain or in base64, masked.
    pub fn mask(&self, text: &str) -> String {
        let hidden = locked(&self.hidden);
        let mut present: Vec<&String> = hidden.iter().filter(|secret| text.contains(*secret)).collect();
        present.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        present.into_iter().fold(crate::deferred::masked(text), |text, secret| text.replace(secret, MASK))
    }

    pub fn mask_error(&self, error: Error) -> Error {
        error.map_text(&|text| self.mask(text))
    }
}

/// A secret as it stands in text: without the newline that ends a file.
fn as_text(name: &str, value: Vec<u8>) -> Result<String> {
    let text =
        String::from_utf8(value).ok().filter(|text| !text.contains('\0') && !crate::deferred::has_reserved(text));
    let binary =
        || Error::config(format!("the secret `{name}` is not text")).with_hint("mount it with the service's `secrets`");
    let text = text.ok_or_else(binary)?;
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).to_owned())
}

/// What shows of `value` in the base64 of a longer text, such as `user:value`, for each of its three alignments.
fn within_base64(value: &[u8]) -> impl Iterator<Item = String> {
    (0..3_usize).filter_map(|before| {
        let encoded = STANDARD_NO_PAD.encode([&[0; 2][..before], value].concat());
        encoded.get((before * 8).div_ceil(6)..(before + value.len()) * 8 / 6).map(str::to_owned)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_inside_other_base64() {
        let secrets = Secrets::default();
        secrets.add(b"correct horse\n");
        for user in ["", "a", "ab", "abc"] {
            let encoded = STANDARD.encode(format!("{user}:correct horse@db"));
            let masked = secrets.mask(&encoded);
            assert!(masked.replace(MASK, "").len() <= encoded.len() - 16, "{masked}");
        }
    }
}
