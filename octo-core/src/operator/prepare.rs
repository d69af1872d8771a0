//! What a service runs from: asking for it, and keeping it.

use std::path::PathBuf;

use crate::model::{Healthcheck, Map, Service, record, words};

record! {
    /// A request to [`Operator::prepare`](super::Operator::prepare).
    pub struct Prepare {
        /// The service's name.
        name: String,
        /// It may hold placeholders, except in `image` and `build`.
        service: Service,
        mode: PrepareMode,
        /// What the last good revision found, if the service's `image` and `build` are the same.
        previous: Option<Prepared>,
        /// For each secret in `build.secrets`, by key: a file that holds its value until the call returns.
        /// Empty with [`PrepareMode::Look`].
        secrets: Map<PathBuf>,
        /// Its [bases](super::Operator::build_bases), by service. They have been prepared.
        bases: Map<Base>,
    }

    /// A service whose image another needs.
    pub struct Base {
        image: Option<String>,
        /// With [`PrepareMode::Look`]: that image would be pulled or built first.
        pending: bool,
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
    /// `pull_policy`, and the others do that one thing whatever is there.
    pub enum PrepareMode {
        Look = "look",
        Ensure = "ensure",
        Pull = "pull",
        Build = "build",
        BuildAndPush = "build-and-push",
    }
}
