//! A detached apply that has nothing to do. It takes no lock, which on a container engine is most of its time.

use super::pin::Depth;
use super::{ApplyOptions, Project, agent, apply, change, open};
use crate::Result;
use crate::drive::effects;
use crate::plan::preview::Preview;
use crate::plan::report::Applied;
use crate::plan::world::Authority;
use crate::state::DeploymentState;
use crate::state::goal::Phase;
use crate::state::history::Outcome;
use crate::state::lock::Holder;

/// The result of the apply, if it would touch no unit and store nothing.
pub(super) async fn apply(project: &Project, holder: &Holder, options: &ApplyOptions) -> Result<Option<Applied>> {
    let deployment = &project.deployment;
    if !may_be_settled(project, options) {
        return Ok(None);
    }
    let mut driver = change::onlooker(deployment, Authority::Change).await?;
    let stored = driver.world.state.clone();
    let has_agent = |revision: &_| agent::has_work(&driver.site, &stored, revision);
    if stored.outcome() != Some(Outcome::Good) || driver.world.wanted().is_none_or(|it| has_agent(it)) {
        return Ok(None);
    }
    let Some(claim) = apply::stage(project, &mut driver, holder, options, Depth::Look).await? else { return Ok(None) };
    let world = &driver.world;
    let preview = Preview::of(world, driver.now());
    let is_idle = preview.failure.is_none() && preview.changed().is_empty() && world.orders.adoptions.is_empty();
    if !is_idle || at_rest(&world.state) != stored {
        return Ok(None);
    }
    claim.warn(project);
    effects::tell_kept(&driver.site, world, &preview);
    open::remember(deployment, |_| true)?;
    apply::write_lock_file(project);
    Ok(Some(Applied { revision: stored.goal.revision.unwrap_or_default(), ..Applied::default() }))
}

/// A look must cost little, since it is made again if there is work after all.
fn may_be_settled(project: &Project, options: &ApplyOptions) -> bool {
    let stack = project.stack();
    let asks_others = !stack.octoctl.prompts.is_empty() || stack.secrets.values().any(|secret| secret.tool.is_some());
    let is_plain = options.detach && !options.force && options.rotate.is_empty() && options.base.is_none();
    let site = project.deployment.site();
    let is_on_engine = site.targets.len() == 1 && site.targets.values().all(|it| it.operator.containers().is_some());
    let has_run = open::recorded(&project.deployment).is_some();
    is_plain && is_on_engine && has_run && !asks_others && stack.charts.is_empty()
}

fn at_rest(state: &DeploymentState) -> DeploymentState {
    let mut state = state.clone();
    state.goal.phase = Phase::default();
    state
}
