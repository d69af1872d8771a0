//! The kinds of object that we use, and what all objects have.

use std::fmt::Debug;

use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::autoscaling::v2::HorizontalPodAutoscaler;
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    ConfigMap, Event, LimitRange, PersistentVolumeClaim, Pod, PodTemplateSpec, ResourceQuota, Secret, Service,
    ServiceAccount,
};
use k8s_openapi::api::networking::v1::{Ingress, NetworkPolicy};
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::{ApiResource, ObjectMeta};
use octo_core::operator::Identity;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::names::UNITS;

/// An object of a namespace, of one of our [`Kind`]s.
pub(crate) trait Object:
    kube::Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Marks
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    const KIND: Kind;

    fn listed(&self) -> Listed<'_> {
        Listed { kind: Self::KIND, meta: self.meta() }
    }
}

macro_rules! kinds {
    ($($kind:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Kind { $($kind,)* }

        impl Kind {
            pub fn named(name: &str) -> Option<Self> {
                [$(Self::$kind),*].into_iter().find(|kind| kind.as_str() == name)
            }

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$kind => stringify!($kind),)* }
            }

            pub fn resource(self) -> ApiResource {
                match self { $(Self::$kind => ApiResource::erase::<$kind>(&()),)* }
            }
        }

        $(
            impl Object for $kind {
                const KIND: Kind = Kind::$kind;
            }

            impl Marks for $kind {
                fn marks(&self) -> &ObjectMeta {
                    &self.metadata
                }
            }
        )*
    };
}

kinds! {
    ResourceQuota,
    LimitRange,
    PersistentVolumeClaim,
    ConfigMap,
    Secret,
    Service,
    Pod,
    Event,
    Ingress,
    NetworkPolicy,
    HorizontalPodAutoscaler,
    ServiceAccount,
    Role,
    RoleBinding,
    Deployment,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    Job,
    CronJob,
    Lease,
}

impl Kind {
    pub const WORKLOADS: [Self; 5] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::Job, Self::CronJob];
    /// What a workload needs beside it, and what goes with it.
    pub const PARTS: [Self; 6] = [
        Self::Service,
        Self::ConfigMap,
        Self::Secret,
        Self::Ingress,
        Self::NetworkPolicy,
        Self::HorizontalPodAutoscaler,
    ];
    /// The further parts of a CronJob that runs its command in another pod.
    pub const RIGHTS: [Self; 3] = [Self::ServiceAccount, Self::Role, Self::RoleBinding];
    pub const QUOTAS: [Self; 2] = [Self::ResourceQuota, Self::LimitRange];
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

/// An object of any kind, by its metadata. It is shown as `Kind/name`.
#[derive(Clone, Copy)]
pub(crate) struct Listed<'a> {
    pub kind: Kind,
    pub meta: &'a ObjectMeta,
}

impl std::fmt::Display for Listed<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind, self.meta.name())
    }
}

/// Reads an object's metadata. What is missing is empty.
pub(crate) trait Marks {
    fn marks(&self) -> &ObjectMeta;

    fn name(&self) -> &str {
        self.marks().name.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.marks().uid.as_deref().unwrap_or_default()
    }

    fn label(&self, key: &str) -> &str {
        self.marks().labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str)
    }

    fn annotation(&self, key: &str) -> &str {
        self.marks().annotations.as_ref().and_then(|notes| notes.get(key)).map_or("", String::as_str)
    }

    fn created(&self) -> Option<Timestamp> {
        self.marks().creation_timestamp.as_ref().map(|time| time.0)
    }

    fn is_deleted(&self) -> bool {
        self.marks().deletion_timestamp.is_some()
    }

    fn is_owned_by(&self, uid: &str) -> bool {
        self.marks().owner_references.iter().flatten().any(|owner| owner.uid == uid)
    }

    /// The identities on a workload or a pod: its unit's, then the sidecars'.
    fn identities(&self) -> Vec<Identity> {
        serde_json::from_str(self.annotation(UNITS)).unwrap_or_default()
    }
}

impl Marks for ObjectMeta {
    fn marks(&self) -> &ObjectMeta {
        self
    }
}

impl Marks for Listed<'_> {
    fn marks(&self) -> &ObjectMeta {
        self.meta
    }
}

impl Marks for PodTemplateSpec {
    fn marks(&self) -> &ObjectMeta {
        static NONE: std::sync::LazyLock<ObjectMeta> = std::sync::LazyLock::new(ObjectMeta::default);
        self.metadata.as_ref().unwrap_or(&NONE)
    }
}
