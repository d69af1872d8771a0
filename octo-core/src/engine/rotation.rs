//! Which rotations are safe, and which services they are about.

use super::state::Intent;
use super::volumes::anonymous_data;
use super::{ApplyOptions, Project};
use crate::model::{Mount, MountKind, Service};
use crate::{Error, Result};

impl Project {
    /// A database keeps the password that it was first given, so a new one would lock its clients out.
    pub(super) async fn check_rotation(&self, intent: &Intent, options: &ApplyOptions) -> Result<()> {
        for secret in options.rotate.iter().filter(|_| !options.force_rotate) {
            if self.secret_source(secret)?.generate.is_some()
                && let Some(name) = self.keeper_of(secret, intent).await?
            {
                let message = format!("{name} gets the secret `{secret}`, and its volume may hold the old value");
                let hint =
                    format!("add --force if {name} takes a new value when it starts, or if you will tell it yourself");
                return Err(Error::usage(message).with_hint(hint));
            }
        }
        Ok(())
    }

    /// A service that has the secret and a volume. The history knows those of other files and inactive profiles.
    async fn keeper_of(&self, secret: &str, intent: &Intent) -> Result<Option<String>> {
        let holds_data =
            |mount: &Mount| mount.kind.unwrap_or_default() == MountKind::Volume || mount.is_writable_bind();
        let has_volume = |service: &Service| service.volumes.iter().any(holds_data) || !service.volumes_from.is_empty();
        let mut services = self.stack().services.iter();
        if let Some((name, _)) = services.find(|(name, it)| has_volume(it) && self.secret_keys(name).contains(secret)) {
            return Ok(Some(name.clone()));
        }
        let data = self.deployment.existing_data().await?;
        let revisions = self.deployment.kept_revisions(intent).await;
        let mut users =
            revisions.iter().flat_map(|it| it.entries.values()).filter(|it| it.secrets.contains_key(secret));
        let keeper = users
            .find(|it| it.volumes.keys().any(|key| data.contains(key)) || data.contains(&anonymous_data(&it.name)));
        Ok(keeper.map(|entry| entry.name.clone()))
    }

    /// A rotation that names no service is about those that get the secrets, if any do.
    pub(super) fn narrowed_to_rotation(&self, options: &ApplyOptions) -> ApplyOptions {
        let mut options = options.clone();
        if options.services.is_empty() && !options.rotate.is_empty() {
            let is_user = |name: &&String| self.secret_keys(name).iter().any(|key| options.rotate.contains(key));
            options.services = self.stack().services.keys().filter(is_user).cloned().collect();
        }
        options
    }
}
