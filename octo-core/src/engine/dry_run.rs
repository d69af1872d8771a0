//! Changes that are told, and not made.

use super::{Deployment, change};
use crate::drive::driver::Driver;
use crate::drive::effects;
use crate::drive::site::Site;
use crate::event::{Resource, Verb};
use crate::operator::Layout;
use crate::plan::preview::Preview;
use crate::plan::world::Authority;
use crate::state::lock::Holder;
use crate::{Error, Result};

/// For work that has no dry run.
pub(super) fn refuse(site: &Site, work: &str) -> Result<()> {
    if site.surroundings.is_dry_run {
        return Err(Error::unsupported(format!("{work} has no dry run")).with_hint("nothing was done"));
    }
    Ok(())
}

/// A driver for `command`, which calls [`foretell`] instead of running it in a dry run. It has the lock otherwise.
pub(super) async fn driver(
    deployment: &Deployment,
    command: &str,
    authority: Authority,
    cancel: &super::Cancel,
) -> Result<Driver> {
    if deployment.site().surroundings.is_dry_run {
        return change::onlooker(deployment, authority).await;
    }
    deployment.lock(Holder::command(command), authority, cancel).await
}

/// In a dry run, tells what the edited goal would take, and gives the services that it would touch.
pub(super) fn foretell(driver: &Driver) -> Option<Vec<String>> {
    driver.site.surroundings.is_dry_run.then(|| {
        let preview = Preview::of(&driver.world, driver.now());
        effects::foretell(&driver.site, &driver.world, &preview);
        preview.changed()
    })
}

/// Tells of the networks and volumes that operators would make for `preview`.
pub(super) async fn foretell_resources(driver: &Driver, preview: &Preview) -> Result<()> {
    let starting = preview.starting(&driver.world);
    for (name, target) in driver.site.targets.iter() {
        let (Some(engine), Layout::Network { .. }) = (target.operator.containers(), &target.placement.layout) else {
            continue;
        };
        let mut networks = engine.networks().await?;
        let mut volumes = std::collections::BTreeSet::new();
        for entry in starting.iter().filter(|entry| entry.target() == name) {
            for network in entry.networks.values().filter(|it| !it.external && networks.insert(it.name.clone())) {
                driver.site.reporter.done(Resource::Network, &network.name, Verb::Create);
            }
            for (key, volume) in entry.volumes.iter().filter(|(key, it)| !it.external && volumes.insert(*key)) {
                if target.lacks_volume(key, volume).await? {
                    driver.site.reporter.done(Resource::Volume, &volume.name, Verb::Create);
                }
            }
        }
    }
    Ok(())
}
