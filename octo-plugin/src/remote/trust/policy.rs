//! Which signatures count. The `pgp` crate only does the mathematics.

use std::fs::File;
use std::io::{BufReader, Seek};

use octo_core::Timestamp;
use pgp::composed::{DetachedSignature, SignedPublicKey, SignedPublicSubKey};
use pgp::crypto::hash::HashAlgorithm;
use pgp::packet::{Signature, SignatureType};
use pgp::types::{KeyDetails, PublicParams, SignedUser, Tag, VerifyingKey};

use super::Key;

/// How far a publisher's clock may be ahead, in seconds.
const CLOCK_SKEW: i64 = 3600;

/// Why a file isn't accepted. The text completes "the file …".
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("has no signature and no sha256")]
    Unsigned,
    #[error("has a signature file that is not a detached OpenPGP signature")]
    Unreadable,
    #[error("is signed by the key {0}, which is not trusted")]
    Untrusted(String),
    #[error("is signed by a trusted key, but not by the one that was added from its `key`")]
    OtherPublisher,
    #[error("is signed with {0}, which is too weak")]
    Weak(String),
    #[error("is signed by the key {0}, which is revoked")]
    Revoked(String),
    #[error("is signed by the key {0}, which expired on {1:.0}")]
    Expired(String, Timestamp),
    #[error("has a signature that {0}")]
    Invalid(&'static str),
    #[error("doesn't match its signature: it was altered after it was signed")]
    Altered,
}

pub(super) fn fingerprint(certificate: &SignedPublicKey) -> String {
    hex::encode_upper(certificate.primary_key.fingerprint().as_bytes())
}

pub(super) fn describe(certificate: SignedPublicKey) -> Key {
    let primary = &certificate.primary_key;
    let users = certificate.details.users.iter().filter(|user| certification(&certificate, user).is_some());
    let user_ids =
        users.map(|user| octo_core::text::printable(&String::from_utf8_lossy(user.id.id())).replace(['\n', '\t'], " "));
    let expires = self_signatures(&certificate).filter_map(|own| expiry(primary, own)).min();
    Key {
        fingerprint: fingerprint(&certificate),
        user_ids: user_ids.collect(),
        expires,
        revoked: certificate.details.revocation_signatures.iter().any(|sig| sig.verify_key(primary).is_ok()),
        certificate,
        url: None,
    }
}

/// The newest statement by which the owner claims a name, unless it withdraws it.
fn certification<'a>(certificate: &SignedPublicKey, user: &'a SignedUser) -> Option<&'a Signature> {
    let own = |sig: &&Signature| sig.verify_certification(&certificate.primary_key, Tag::UserId, &user.id).is_ok();
    newest(user.signatures.iter().filter(own)).filter(|sig| sig.typ() != Some(SignatureType::CertRevocation))
}

/// Where the primary key's expiry and uses are stated: the newest claim of a name, and the newest direct signature.
fn self_signatures(certificate: &SignedPublicKey) -> impl Iterator<Item = &Signature> {
    let details = &certificate.details;
    let named = newest(details.users.iter().filter_map(|user| certification(certificate, user)));
    let direct =
        newest(details.direct_signatures.iter().filter(|sig| sig.verify_key(&certificate.primary_key).is_ok()));
    named.into_iter().chain(direct)
}

fn newest<'a>(signatures: impl Iterator<Item = &'a Signature>) -> Option<&'a Signature> {
    signatures.max_by_key(|sig| sig.created().map(|time| time.as_secs()))
}

fn expiry(key: &impl KeyDetails, binding: &Signature) -> Option<Timestamp> {
    let lifetime = binding.key_expiration_time()?.as_secs()?;
    Timestamp::from_second(i64::from(key.created_at().as_secs()) + i64::from(lifetime)).ok()
}

/// Adds to `certificate` what only the `known` copy of it has. An old copy then can't undo a revocation.
pub(super) fn merge(certificate: &mut SignedPublicKey, known: SignedPublicKey) {
    fn union(into: &mut Vec<Signature>, known: Vec<Signature>) {
        let missing: Vec<_> = known.into_iter().filter(|sig| !into.contains(sig)).collect();
        into.splice(..0, missing);
    }
    let details = &mut certificate.details;
    union(&mut details.revocation_signatures, known.details.revocation_signatures);
    union(&mut details.direct_signatures, known.details.direct_signatures);
    for user in known.details.users {
        match details.users.iter_mut().find(|same| same.id.id() == user.id.id()) {
            Some(same) => union(&mut same.signatures, user.signatures),
            None => details.users.push(user),
        }
    }
    for subkey in known.public_subkeys {
        match certificate.public_subkeys.iter_mut().find(|same| same.key.fingerprint() == subkey.key.fingerprint()) {
            Some(same) => union(&mut same.signatures, subkey.signatures),
            None => certificate.public_subkeys.push(subkey),
        }
    }
}

/// Passes if one of the file's signatures does. Otherwise a trusted key's fault is told before an unknown key.
pub(super) fn verify(keys: &[Key], content: &File, signatures: &[u8], now: Timestamp) -> Result<(), Refusal> {
    let mut refusal = Refusal::Unreadable;
    for DetachedSignature { signature } in super::read_all(signatures).unwrap_or_default().iter().take(16) {
        let mut verdicts = vec![];
        for key in keys {
            let primary = &key.certificate.primary_key;
            if names(signature, primary) {
                let may_sign = self_signatures(&key.certificate).any(|own| own.key_flags().sign());
                let allowed =
                    || may_sign.then_some(()).ok_or(Refusal::Invalid("was made by a key not meant for signing"));
                verdicts.push(
                    check(signature, primary, content, now).and_then(|()| usable(key, now)).and_then(|()| allowed()),
                );
            }
            for subkey in key.certificate.public_subkeys.iter().filter(|subkey| names(signature, &subkey.key)) {
                let checked = check(signature, &subkey.key, content, now).and_then(|()| usable(key, now));
                verdicts.push(checked.and_then(|()| usable_subkey(key, subkey, now)));
            }
        }
        if verdicts.is_empty() && matches!(refusal, Refusal::Unreadable) {
            let long = signature.issuer_fingerprint().first().map(|issuer| hex::encode_upper(issuer.as_bytes()));
            let issuer = long.or_else(|| signature.issuer_key_id().first().map(hex::encode_upper));
            refusal = Refusal::Untrusted(issuer.unwrap_or_else(|| "of an unnamed publisher".into()));
        }
        for verdict in verdicts {
            match verdict {
                Ok(()) => return Ok(()),
                Err(fault) => refusal = fault,
            }
        }
    }
    Err(refusal)
}

fn names(signature: &Signature, key: &impl KeyDetails) -> bool {
    signature.issuer_fingerprint().contains(&&key.fingerprint())
        || signature.issuer_key_id().contains(&&key.legacy_key_id())
}

/// The signature itself.
fn check(signature: &Signature, key: &impl VerifyingKey, mut content: &File, now: Timestamp) -> Result<(), Refusal> {
    use HashAlgorithm::{Sha3_256, Sha3_512, Sha224, Sha256, Sha384, Sha512};
    match signature.hash_alg().ok_or(Refusal::Unreadable)? {
        Sha224 | Sha256 | Sha384 | Sha512 | Sha3_256 | Sha3_512 => {}
        weak => return Err(Refusal::Weak(format!("the hash {weak}"))),
    }
    strong(key)?;
    if content.rewind().is_err() || signature.verify(key, BufReader::new(content)).is_err() {
        return Err(Refusal::Altered);
    }
    let made = i64::from(signature.created().ok_or(Refusal::Invalid("has no date"))?.as_secs());
    let lifetime = signature.signature_expiration_time().and_then(|lifetime| lifetime.as_secs());
    if made > now.as_second() + CLOCK_SKEW {
        Err(Refusal::Invalid("is dated in the future"))
    } else if lifetime.is_some_and(|lifetime| made + i64::from(lifetime) <= now.as_second()) {
        Err(Refusal::Invalid("has expired"))
    } else {
        Ok(())
    }
}

fn strong(key: &impl KeyDetails) -> Result<(), Refusal> {
    use pgp::ser::Serialize;
    match key.public_params() {
        // The modulus of 2048 bits, and a few bytes for the lengths and the exponent.
        PublicParams::RSA(params) if params.write_len() < 256 + 5 => {
            Err(Refusal::Weak("an RSA key under 2048 bits".into()))
        }
        PublicParams::DSA(_) => Err(Refusal::Weak("a DSA key".into())),
        _ => Ok(()),
    }
}

fn usable(key: &Key, now: Timestamp) -> Result<(), Refusal> {
    match key.expires {
        _ if key.revoked => Err(Refusal::Revoked(key.fingerprint.clone())),
        Some(end) if end <= now => Err(Refusal::Expired(key.fingerprint.clone(), end)),
        _ if self_signatures(&key.certificate).next().is_none() => {
            Err(Refusal::Invalid("was made by a key that its owner hasn't signed"))
        }
        _ => strong(&key.certificate.primary_key),
    }
}

fn usable_subkey(key: &Key, subkey: &SignedPublicSubKey, now: Timestamp) -> Result<(), Refusal> {
    let (primary, name) = (&key.certificate.primary_key, hex::encode_upper(subkey.key.fingerprint().as_bytes()));
    let own = subkey.signatures.iter().filter(|sig| sig.verify_subkey_binding(primary, &subkey.key).is_ok());
    if own.clone().any(|sig| sig.typ() == Some(SignatureType::SubkeyRevocation)) {
        return Err(Refusal::Revoked(name));
    }
    // The subkey must agree to belong to the primary, or anybody could claim another's signatures.
    let agreed = |back: &Signature| back.verify_primary_key_binding(&subkey.key, primary).is_ok();
    let binding = newest(own).filter(|sig| sig.key_flags().sign() && sig.embedded_signature().is_some_and(agreed));
    match expiry(&subkey.key, binding.ok_or(Refusal::Invalid("was made by a subkey not meant for signing"))?) {
        Some(end) if end <= now => Err(Refusal::Expired(name, end)),
        _ => Ok(()),
    }
}
