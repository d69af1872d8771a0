//! Has the operators pull or build the services' images.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};

use super::{AT_ONCE, Depth, Pinning};
use crate::drive::site::Site;
use crate::files::{self, Scratch};
use crate::model::{Map, Service};
use crate::operator::target::Target;
use crate::operator::{Prepare, PrepareMode, Prepared};
use crate::revision::entry::Entry;
use crate::state::secrets::Secrets;
use crate::{Result, text};

pub(super) async fn fetch_all(pinning: &Pinning<'_>, entries: &mut [Entry]) -> Result<()> {
    // One service may run the image that another builds.
    for builds in [true, false] {
        let chosen = entries.iter_mut().filter(|entry| entry.service.build.is_some() == builds);
        let fetches: Vec<_> = chosen.map(|entry| fetch(pinning, entry)).collect();
        futures::stream::iter(fetches).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    }
    Ok(())
}

async fn fetch(pinning: &Pinning<'_>, entry: &mut Entry) -> Result<()> {
    if entry.service.octocompose.external {
        return Ok(());
    }
    let site = pinning.project.deployment.site();
    let same_image = |before: &&Entry| {
        (&before.service.image, &before.service.build, before.target())
            == (&entry.service.image, &entry.service.build, entry.target())
    };
    let request = Prepare {
        name: entry.name.clone(),
        service: entry.service.clone(),
        mode: if pinning.depth == Depth::Look { PrepareMode::Look } else { PrepareMode::Ensure },
        previous: pinning.before(&entry.name).filter(same_image).map(|before| before.prepared.clone()),
        ..Prepare::default()
    };
    entry.prepared = prepare(site, site.target(entry.target())?, request, pinning.secrets, &entry.secrets).await?;
    entry.pending.extend(entry.prepared.pending.take().map(|work| format!("its image is known after a {work}")));
    Ok(())
}

pub(in crate::engine) fn build_secrets(service: &Service) -> BTreeSet<String> {
    service.build.iter().flat_map(|build| &build.secrets).map(|reference| reference.source.clone()).collect()
}

/// Has the operator prepare a service, lending it the secrets of its build as files.
pub(crate) async fn prepare(
    site: &Site,
    target: &Target,
    mut request: Prepare,
    secrets: &Secrets,
    pinned: &Map<String>,
) -> Result<Prepared> {
    let keys = build_secrets(&request.service);
    let lent = (!keys.is_empty() && request.mode != PrepareMode::Look)
        .then(|| Scratch(site.dir.join(format!("build-{}", text::random_id()))));
    for (key, dir) in keys.iter().filter_map(|key| Some((key, &lent.as_ref()?.0))) {
        let path = dir.join(text::sha256(key));
        files::replace(&path, &secrets.bytes(key, pinned)?, false)?;
        request.secrets.insert(key.clone(), path);
    }
    target.operator.prepare(&request, &site.reporter).await.map_err(|error| error.context(&request.name))
}
