//! Undoes drift, for callers that bring their own loop.

use std::time::Duration;

use super::{Deployment, agent, change};
use crate::drive::driver::Driver;
use crate::model::Map;
use crate::plan::preview::Preview;
use crate::plan::reason::Reason;
use crate::plan::report::{Action, Applied, Plan};
use crate::plan::world::Authority;
use crate::state::lock::Holder;
use crate::{Error, Result};

pub(super) async fn drift(deployment: &Deployment) -> Result<Plan> {
    let mut driver = deployment.driver(Holder::Background, Authority::Repair);
    driver.transaction.read(&mut driver.world).await;
    change::survey(&mut driver).await?;
    let preview = Preview::of(&driver.world, driver.now());
    let mut plan = change::explain(&mut driver, &preview, None, false).await?;
    plan.services.retain(|planned| planned.action != Action::Keep);
    Ok(plan)
}

pub(super) async fn repair(deployment: &Deployment, driver: &mut Driver) -> Result<Applied> {
    change::survey(driver).await?;
    driver.world.wanted().ok_or_else(|| deployment.site().not_started())?;
    let repaired = driver.run().await;
    agent::settle(deployment, &driver.world).await?;
    driver.world.snapshot.require_all().and(repaired)
}

/// Keeps a deployment at its goal, one pass at a time. It remembers what it waits for, and spaces out its repairs.
///
/// It has the lock only within a pass, and only while steps are in flight.
pub struct Repairer {
    deployment: Deployment,
    driver: Driver,
    /// Whether the agent has been seen to since the last step.
    is_settled: bool,
}

/// What one pass of a [`Repairer`] has found and done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Repairs {
    /// The services that were found to differ from the goal in this pass.
    pub drifted: Map<Reason>,
    /// The services that still differ.
    pub drift: Map<Reason>,
    /// The services that are as they should be again.
    pub repaired: Vec<String>,
    /// The repairs and changes that have failed.
    pub errors: Vec<Error>,
    /// How soon the next pass is due, even if nothing happens at the backend.
    pub again_in: Option<Duration>,
    /// Another command had the lock, or the last pass has just failed. What is seen now may be work in progress.
    pub is_locked_out: bool,
}

impl Repairer {
    pub(super) fn new(deployment: &Deployment) -> Self {
        Self {
            deployment: deployment.clone(),
            driver: deployment.driver(Holder::Background, Authority::Repair),
            is_settled: false,
        }
    }

    /// Looks, and does what can be done without waiting for a service. Call it whenever something may have changed.
    pub async fn pass(&mut self) -> Result<Repairs> {
        self.deployment.clone().hosted(self.look_and_repair()).await
    }

    async fn look_and_repair(&mut self) -> Result<Repairs> {
        let site = self.deployment.site();
        let again_in = site.masked(self.driver.run_until_idle()).await?;
        let news = std::mem::take(&mut self.driver.news);
        self.is_settled &= !news.has_concluded && news.operations.is_empty();
        if !self.is_settled && self.driver.world.wanted().is_some() {
            site.masked(agent::settle(&self.deployment, &self.driver.world)).await?;
            self.is_settled = true;
        }
        Ok(Repairs {
            drifted: news.drifted,
            drift: self.driver.drift(),
            repaired: news.repaired,
            errors: news.errors.into_iter().map(|error| site.masker.error(error)).collect(),
            again_in,
            is_locked_out: self.driver.is_held_back(),
        })
    }
}
