//! The values of the secrets whose source is `kubernetes: NAME/KEY`.

use k8s_openapi::api::core::v1::Secret;
use octo_core::{Error, Result};

use crate::api::{Api, Marks};
use crate::inventory::Inventory;

/// The Secret's name, and the key.
pub(crate) fn split(place: &str) -> Result<(&str, &str)> {
    let is_name = |name: &str| !name.is_empty() && crate::names::existing(name) == name;
    place.split_once('/').filter(|(name, key)| is_name(name) && !key.is_empty()).ok_or_else(|| {
        Error::config(format!("`{place}` names no key of a Secret")).with_hint("write `kubernetes: NAME/KEY`")
    })
}

/// A Secret that the stack brings counts before the one that it is about to replace.
pub(crate) async fn read(api: &Api, inventory: &Inventory, place: &str) -> Result<Vec<u8>> {
    let (name, key) = split(place)?;
    let secret = match inventory.secrets()?.into_iter().find(|secret| secret.name() == name) {
        Some(brought) => Some(brought),
        None => api.get::<Secret>(name).await?,
    };
    let Secret { data, string_data, .. } = secret.ok_or_else(|| {
        Error::not_found(format!("there is no Secret {name} in the namespace"))
            .with_hint("create it; `octoctl render --as stack --reveal` prints the one of a rendered Stack")
    })?;
    let text = string_data.unwrap_or_default().remove(key).map(String::into_bytes);
    let value = text.or_else(|| Some(data?.remove(key)?.0));
    value.ok_or_else(|| Error::not_found(format!("the Secret {name} has no key `{key}`")).with_hint("add it"))
}
