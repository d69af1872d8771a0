//! Looks at fronts and edits them, wherever they run. For an edit the caller has the deployment's lock.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, timeout};

use super::control;
use super::helpers::{FRONT_LIMIT, Helpers};
use super::site::Site;
use crate::model::{Map, Restart};
use crate::operator::Identity;
use crate::operator::front::{self, Backend, Condition, Edit, Front, Fronts, Reply, Request, Routing};
use crate::wording::for_caller;
use crate::{Backoff, Error, Result};

/// What the fronts were seen to do.
#[derive(Default)]
pub(crate) struct Observed {
    /// By service.
    pub routing: Map<Routing>,
    /// The targets whose fronts can't be told.
    pub lost: Map<Error>,
}

pub(crate) async fn observe(site: &Site) -> Observed {
    let homes = site.targets.iter().filter_map(|(name, target)| Some((name, target.operator.fronts()?)));
    let looks: Vec<_> = homes.map(|(name, fronts)| observe_at(site, name, fronts)).collect();
    let (routing, looks) = futures::join!(observe_here(site), join_all(looks));
    let mut observed = Observed { routing, lost: Map::new() };
    for (target, look) in looks {
        match look {
            Ok(routing) => observed.routing.extend(routing),
            Err(error) => drop(observed.lost.insert(target.clone(), error)),
        }
    }
    observed
}

async fn observe_at<'a>(
    site: &Site,
    target: &'a String,
    fronts: Arc<dyn Fronts>,
) -> (&'a String, Result<Map<Routing>>) {
    let mut look = site.patiently(target, fronts.observe()).await;
    for routing in look.iter_mut().flat_map(Map::values_mut) {
        // A target may have been renamed since.
        routing.front.home.get_or_insert_default().target.clone_from(target);
    }
    (target, look)
}

async fn observe_here(site: &Site) -> Map<Routing> {
    let condition = match ask(site, None, "", &Request::Show).await {
        Ok(Some(Reply::Shown(routing))) => return routing,
        Ok(_) if !Routing::is_any_stored(&site.dir) => return Map::new(),
        Ok(_) if timeout(FRONT_LIMIT, control::is_outdated(&site.dir)).await == Ok(true) => Condition::Outdated,
        Ok(_) => Condition::Closed("the front doesn't run".into()),
        Err(error) => Condition::Closed(error.message().into()),
    };
    let mut stored = Routing::read_all(&site.dir);
    stored.values_mut().for_each(|routing| routing.condition = condition.clone());
    stored
}

/// Why a unit that should be behind the front gets nothing from it, if that is so.
pub(crate) fn trouble(routing: Option<&Routing>, unit: &str) -> Option<String> {
    let leads_there = |routing: &Routing| match routing.condition {
        Condition::Outdated => routing.admitted.contains_key(unit),
        _ => routing.backends.get(unit).is_some_and(|backend| backend.host.is_some() || !backend.routes.is_empty()),
    };
    match routing.map(|routing| (&routing.condition, leads_there(routing))) {
        None => Some(for_caller("it can't be reached, as it has no front; `octoctl start` mends that")),
        Some((Condition::Closed(why), _)) => {
            Some(for_caller(&format!("it can't be reached, as {why}; `octoctl start` mends that")))
        }
        Some((_, false)) => Some(format!("the front doesn't lead to {unit}")),
        Some((_, true)) => None,
    }
}

pub(super) fn fronts_of(site: &Site, target: &str) -> Result<Arc<dyn Fronts>> {
    site.target(target)?.operator.fronts().ok_or_else(|| Error::unsupported("this operator runs no front"))
}

/// Asks the service's front at the target `home`, or this host's, if it runs.
async fn ask(site: &Site, home: Option<&str>, service: &str, request: &Request) -> Result<Option<Reply>> {
    if let Some(target) = home {
        return fronts_of(site, target)?.ask(service, request).await;
    }
    let answer = timeout(FRONT_LIMIT, front::socket(&site.dir).ask::<Result<Reply>>(request)).await;
    answer.map_err(|_| Error::failed("the front doesn't answer"))?.transpose()
}

/// Edits the service's front, if it runs.
pub(crate) async fn edit(site: &Site, front: &Front, service: &str, edit: Edit) -> Result<Option<Reply>> {
    ask(site, front.target(), service, &Request::Edit(service.to_owned(), Box::new(edit))).await
}

/// One service's front, for the length of a step.
pub(super) struct FrontClient {
    pub helpers: Helpers,
    pub service: String,
    /// The front that it had when the step began.
    pub held: Option<Front>,
}

impl FrontClient {
    /// Returns once the front is `wanted`, and leads to none but the `kept` units.
    pub async fn hold(&self, wanted: &Front, kept: &BTreeSet<String>, restart: Restart) -> Result<()> {
        let site = &self.helpers.site;
        if self.held.as_ref().is_some_and(|held| held.target() != wanted.target()) {
            self.release().await?;
        }
        if let Some(target) = wanted.target() {
            fronts_of(site, target)?.open(&self.service, wanted, restart).await?;
        }
        self.insist(wanted, Edit::Hold(wanted.clone(), kept.clone())).await
    }

    /// Frees the service's ports, and its name.
    pub async fn release(&self) -> Result<()> {
        let site = &self.helpers.site;
        let Some(held) = &self.held else { return Ok(()) };
        if let Some(target) = held.target() {
            return fronts_of(site, target)?.close(&self.service).await;
        }
        if front::socket(&site.dir).is_open().await || self.helpers.has_outdated_agent().await? {
            return self.insist(held, Edit::Release).await;
        }
        Routing::remove(&site.dir, &self.service)
    }

    /// Returns once the front passes traffic to this ready unit.
    pub async fn admit(&self, target: &str, unit: &Identity, backend: Backend) -> Result<()> {
        let held = self.held.as_ref().ok_or_else(|| Error::failed(format!("{} has no front", self.service)))?;
        self.insist(held, Edit::Admit { unit: unit.name.clone(), target: target.to_owned(), backend }).await
    }

    /// Passes nothing more to the unit, and waits for what it has to end, at most `limit`.
    ///
    /// A front that is broken must not keep a unit running, so that is only a warning.
    pub async fn drain(&self, unit: &Identity, limit: Duration) {
        let site = &self.helpers.site;
        let Some(held) = &self.held else { return };
        let began = Instant::now();
        let mut pauses = Backoff::new(Duration::from_millis(2), Duration::from_millis(50));
        loop {
            match edit(site, held, &self.service, Edit::Withdraw(unit.name.clone())).await {
                Ok(Some(Reply::Open(1..))) if began.elapsed() < limit => pauses.wait().await,
                Ok(_) => return,
                Err(error) => return site.reporter.warn(error.context(&self.service)),
            }
        }
    }

    /// Makes an edit that must take effect.
    async fn insist(&self, front: &Front, change: Edit) -> Result<()> {
        let answer = match front.target() {
            Some(_) => edit(&self.helpers.site, front, &self.service, change).await,
            None => self.helpers.summon_front(&Request::Edit(self.service.clone(), Box::new(change))).await.map(Some),
        };
        let answer = answer.and_then(|reply| reply.ok_or_else(|| Error::failed("its front has ended")));
        answer.map(drop).map_err(|error| error.context(&self.service))
    }
}
