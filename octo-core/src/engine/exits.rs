//! The ends of a deployment's processes, as they come.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;

use super::{Deployment, Exit, Project};
use crate::drive::effects::instance_name;
use crate::drive::observer::{Observer, Updates};
use crate::operator::{Role, State};
use crate::plan::snapshot::Snapshot;
use crate::{Error, Result, Timestamp};

/// The end of another command's change wakes nobody.
const REREAD: Duration = Duration::from_millis(250);

impl Deployment {
    /// Each end of an instance of `services`, those that are past first. The stream ends once none of them runs, and no
    /// change is under way that may start one.
    pub fn exits(&self, services: &[String]) -> BoxStream<'static, Result<Exit>> {
        let deployment = self.clone();
        let services = services.to_vec();
        let watching = async move {
            let observer = Observer::start(deployment.site());
            let updates = observer.updates();
            let watch = Watch {
                deployment,
                services,
                _observer: observer,
                updates,
                told: BTreeSet::new(),
                untold: VecDeque::new(),
                is_idle: false,
            };
            futures::stream::try_unfold(watch, |mut watch| async { Ok(watch.next().await?.map(|exit| (exit, watch))) })
        };
        self.hosted_stream(|| futures::stream::once(watching).flatten().boxed())
    }
}

impl Project {
    /// Refuses a service whose end can't be waited for, since its backend starts it again although its files don't say so.
    #[doc(hidden)]
    pub fn check_may_end(&self, name: &str) -> Result<()> {
        let service = self.stack().service(name)?;
        let target = self.deployment.site().target(service.target_name())?;
        if target.has_workloads() && !service.may_end() && service.octocompose.job.is_none() {
            return Err(Error::unsupported(format!("{} starts {name} again when it ends", target.placement.names[0]))
                .with_hint("give it `restart: \"no\"`"));
        }
        Ok(())
    }
}

struct Watch {
    deployment: Deployment,
    services: Vec<String>,
    _observer: Observer,
    updates: Updates,
    /// Each by its instance's id and the time at which its run began.
    told: BTreeSet<(String, Option<Timestamp>)>,
    untold: VecDeque<Exit>,
    /// Nothing ran at the last look.
    is_idle: bool,
}

impl Watch {
    async fn next(&mut self) -> Result<Option<Exit>> {
        loop {
            if let Some(exit) = self.untold.pop_front() {
                return Ok(Some(exit));
            }
            if !self.is_idle {
                let snapshot = self.updates.next_look().await?;
                self.take_in(&snapshot);
                continue;
            }
            let site = self.deployment.site().clone();
            let is_changing = site.repository.state().await.is_ok_and(|state| state.goal.change().is_some());
            // One whose command was killed starts nothing any more.
            if is_changing && self.deployment.status_at_rest().await.is_err() {
                tokio::time::sleep(REREAD).await;
                self.take_in(&site.snapshot().await?);
                continue;
            }
            self.take_in(&site.snapshot().await?);
            if self.is_idle && self.untold.is_empty() {
                return Ok(None);
            }
        }
    }

    fn take_in(&mut self, snapshot: &Snapshot) {
        self.is_idle = snapshot.lost.is_empty();
        for seen in self.services.iter().flat_map(|name| snapshot.members(name)) {
            self.is_idle &= !seen.has_processes() || seen.is_only_created();
            for instance in seen.unit.instances.iter().filter(|it| it.state.has_ended() || it.state == State::Backoff) {
                let Some(status) = instance.exit_code else { continue };
                if self.told.insert((instance.id.clone(), instance.started)) {
                    self.untold.push_back(Exit {
                        service: seen.unit.identity.service.clone(),
                        id: instance.id.clone(),
                        name: instance_name(self.deployment.site(), seen, instance),
                        status,
                        restarts: instance.state == State::Backoff,
                        is_job: seen.unit.identity.role == Role::Job,
                    });
                }
            }
        }
    }
}
