//! Which rotations are safe, and which services they are about.

use super::{ApplyOptions, Project, pin};
use crate::model::{Moment, Mount, MountKind, Service};
use crate::operator::target::anonymous_data;
use crate::state::DeploymentState;
use crate::{Error, Result};

/// A database keeps the password that it was first given, so a new one would lock its clients out.
pub(crate) async fn check_rotation(project: &Project, state: &DeploymentState, options: &ApplyOptions) -> Result<()> {
    for secret in options.rotate.iter().filter(|_| !options.force_rotate) {
        if project.secret_source(secret)?.generate.is_some()
            && let Some(name) = keeper_of(project, secret, state).await?
        {
            let message = format!("{name} gets the secret `{secret}`, and its volume may hold the old value");
            let remedy = if project.stack().services.contains_key(&name) {
                format!("give {name} an action with `on: [rotate]` that tells it")
            } else {
                format!("give the files or the profile that have {name}, with an action of it that has `on: [rotate]`")
            };
            let hint = format!(
                "{remedy}; or add --force if it takes a new value when it starts, or if you will tell it yourself"
            );
            return Err(Error::usage(message).with_hint(hint));
        }
    }
    Ok(())
}

/// A service that has the secret and a volume, and no `rotate` action. The history knows those of other files and inactive profiles.
async fn keeper_of(project: &Project, secret: &str, state: &DeploymentState) -> Result<Option<String>> {
    let holds_data = |mount: &Mount| mount.kind.unwrap_or_default() == MountKind::Volume || mount.is_writable_bind();
    let has_volume = |service: &Service| service.volumes.iter().any(holds_data) || !service.volumes_from.is_empty();
    let is_told = |name: &String| {
        let actions =
            project.stack().services.get(name).into_iter().flat_map(|service| service.octocompose.actions.values());
        actions.into_iter().any(|action| action.on.contains(&Moment::Rotate))
    };
    let mut services = project.stack().services.iter().filter(|(name, _)| !is_told(name));
    if let Some((name, _)) =
        services.find(|(name, it)| has_volume(it) && pin::secret_keys(project, name).contains(secret))
    {
        return Ok(Some(name.clone()));
    }
    let data = project.deployment.site().existing_data().await?;
    let revisions = project.deployment.site().repository.kept_revisions(state).await?;
    let mut users = revisions
        .iter()
        .flat_map(|it| it.entries.values())
        .filter(|it| it.secrets.contains_key(secret) && !is_told(&it.name));
    let keeper =
        users.find(|it| it.volumes.keys().any(|key| data.contains(key)) || data.contains(&anonymous_data(&it.name)));
    Ok(keeper.map(|entry| entry.name.clone()))
}

/// A rotation that names no service is about those that get the secrets, if any do.
pub(crate) fn narrowed_to_rotation(project: &Project, options: &ApplyOptions) -> ApplyOptions {
    let mut options = options.clone();
    if options.services.is_empty() && !options.rotate.is_empty() {
        let is_user = |name: &&String| pin::secret_keys(project, name).iter().any(|key| options.rotate.contains(key));
        options.services = project.stack().services.keys().filter(is_user).cloned().collect();
    }
    options
}
