//! A resource as it is read from the server, without parsing what its author can nest.
//!
//! The record of managers is as deep as the spec. Parsed, one Stack that is too deep would spoil every listing.

use std::borrow::Cow;

use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use octo_core::model::Map;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

/// With `BRIEF`, only the metadata is asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Sparse<const BRIEF: bool> {
    #[serde(deserialize_with = "without_managers")]
    pub metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

fn without_managers<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    let mut fields = Map::<Box<RawValue>>::deserialize(from)?;
    fields.remove("managedFields");
    reread(&fields).map_err(D::Error::custom)
}

/// `value` as another type, by way of its text.
pub(super) fn reread<T: DeserializeOwned>(value: &impl Serialize) -> serde_json::Result<T> {
    serde_json::from_str(&serde_json::to_string(value)?)
}

impl<const BRIEF: bool> Sparse<BRIEF> {
    /// Those of one namespace, or of all.
    pub fn api(client: kube::Client, resource: &ApiResource, namespace: Option<&str>) -> kube::Api<Self> {
        match namespace {
            Some(namespace) => kube::Api::namespaced_with(client, namespace, resource),
            None => kube::Api::all_with(client, resource),
        }
    }
}

impl<const BRIEF: bool> kube::Resource for Sparse<BRIEF> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn metadata_api() -> bool {
        BRIEF
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
