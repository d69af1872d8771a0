//! What a service runs from: asking for it, and keeping it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::model::{Healthcheck, ImageConfig, Map, Service, record, words};

record! {
    /// A request to [`Operator::prepare`](super::Operator::prepare).
    pub struct Prepare {
        /// The service's name.
        name: String,
        /// It may hold placeholders, except in `image` and `build`.
        service: Service,
        mode: PrepareMode,
        /// With [`PrepareMode::Look`] and [`PrepareMode::Ensure`].
        builds: BuildPolicy,
        /// What the last good revision found, if the service's `image` and `build` are the same.
        previous: Option<Prepared>,
        /// For each secret in `build.secrets`, by key: a file that holds its value until the call returns.
        /// Empty with [`PrepareMode::Look`].
        secrets: Map<PathBuf>,
        /// Its [bases](super::Operator::build_bases), by service. They have been prepared.
        bases: Map<Base>,
        /// The ids of its [parcels](super::Parcels), which have been received.
        parcels: BTreeSet<String>,
        /// Set if it runs as it is, from an image that an earlier release didn't pin.
        unpinned: Option<Unpinned>,
    }

    /// A service whose image another needs.
    pub struct Base {
        image: Option<String>,
        /// With [`PrepareMode::Look`]: that image would be pulled or built first.
        pending: bool,
        prepared: Prepared,
    }

    /// What a service will run from. It is kept with the revision, so that a rollback runs the same.
    pub struct Prepared {
        /// The image's id at the backend. It is part of the unit's hash.
        image_id: Option<String>,
        /// The image's digest in its registry.
        digest: Option<String>,
        /// The platform that it was chosen for, if the service names none and the caller has a default.
        platform: Option<String>,
        /// The image's own health check.
        healthcheck: Option<Healthcheck>,
        /// For a backend with a [registry](super::Capabilities::registry): the name by which it pulls this very image.
        reference: Option<String>,
        /// For such a backend: what was read from the image.
        config: Option<ImageConfig>,
        /// For such a backend: the id that the image has on the engine which pushed it.
        pushed: Option<String>,
        /// For such a backend: the TCP ports at which the stack's own text reaches or opens it, beyond those that the
        /// service or its image lists. The engine sets them, and they are part of the unit's hash. The first
        /// release left them unset.
        ports: Option<BTreeSet<u16>>,
        /// For such a backend: each parcel that it has stored, with the image that holds it if it is large.
        parcels: Map<Option<String>>,
        /// With [`PrepareMode::Look`]: what would be done first, such as `pull` or `build`.
        /// With [`PrepareMode::Pull`]: what is needed instead, if nothing was pulled.
        pending: Option<String>,
    }

    /// What one service of a kept revision runs from.
    pub struct Retained {
        /// The service's name.
        name: String,
        prepared: Prepared,
        /// The ids of its [parcels](super::Parcels).
        parcels: Vec<String>,
    }
}

words! {
    /// How far [`Operator::prepare`](super::Operator::prepare) goes: `look` writes nothing, `ensure` follows
    /// `pull_policy`, `render` does so without writing to the backend, and the others do that one thing whatever is there.
    pub enum PrepareMode {
        Look = "look",
        Ensure = "ensure",
        Pull = "pull",
        Build = "build",
        BuildAndPush = "build-and-push",
        Render = "render",
    }

    /// When an image is built unasked: if it is missing or its sources have `changed`, only if it is `missing`, or `never`.
    pub enum BuildPolicy {
        Changed = "changed",
        Missing = "missing",
        Never = "never",
    }

    /// What is to become of such a service's instances. If they are `kept`, an empty answer leaves them so. If they are
    /// `replaced` or `stopped`, an error refuses that. `previous` is what would run in their place.
    pub enum Unpinned {
        Kept = "kept",
        Replaced = "replaced",
        Stopped = "stopped",
    }
}

impl Prepared {
    /// The `healthcheck` of `service` over its image's.
    pub fn healthcheck_of(&self, service: &Service) -> Healthcheck {
        service.healthcheck.clone().unwrap_or_default().over(&self.healthcheck.clone().unwrap_or_default())
    }
}
