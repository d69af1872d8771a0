//! A deployment as it is, for people and programs.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;

use super::observer::{Observer, Seen, Snapshot};
use super::revision::{Entry, Revision};
use super::state::Intent;
use super::stop::known_services;
use super::{Deployment, InstanceStatus, ServiceStatus, Status};
use crate::model::Protocol;
use crate::operator::{Health, Published, State};
use crate::{ErrorKind, Result};

/// Verdicts and revisions change without a wake-up from the backend.
const REREAD: Duration = Duration::from_secs(1);

impl Deployment {
    /// The state and health of `services`, or of all. It writes nothing.
    pub async fn status(&self, services: &[String]) -> Result<Status> {
        let (stored, snapshot) = futures::try_join!(self.current_if_readable(), self.snapshot())?;
        self.status_of(services, &stored.0, stored.1.as_deref(), &snapshot).await
    }

    /// The status of all services while no change is under way. During one the error is [`Locked`](ErrorKind::Locked).
    pub async fn status_at_rest(&self) -> Result<Status> {
        let lock = self.0.store.lock(super::change::REPAIR).await?;
        let status = self.status(&[]).await;
        lock.release().await;
        status
    }

    /// The status now, and again whenever it differs. It goes on after an error.
    pub fn watch_status(&self, services: &[String]) -> BoxStream<'static, Result<Status>> {
        let (deployment, services) = (self.clone(), services.to_vec());
        let watching = async move {
            let observer = Observer::start(&deployment);
            let updates = observer.updates();
            futures::stream::unfold(
                (observer, updates, None::<Result<Arc<Snapshot>>>, None),
                move |(observer, mut updates, mut look, last)| {
                    let (deployment, services) = (deployment.clone(), services.clone());
                    async move {
                        loop {
                            look = tokio::time::timeout(REREAD, updates.next_look()).await.ok().or(look);
                            let status = match (look.clone(), deployment.current().await) {
                                (None, _) => continue,
                                (Some(Ok(snapshot)), Ok((intent, revision))) => {
                                    deployment.status_of(&services, &intent, revision.as_deref(), &snapshot).await
                                }
                                (Some(Err(error)), _) | (_, Err(error)) => Err(error),
                            };
                            if last.as_ref() != Some(&status) {
                                return Some((status.clone(), (observer, updates, look, Some(status))));
                            }
                        }
                    }
                },
            )
        };
        futures::stream::once(watching).flatten().boxed()
    }

    async fn current_if_readable(&self) -> Result<(Intent, Option<Arc<Revision>>)> {
        match self.current().await {
            Err(error) if error.kind() == ErrorKind::State => {
                self.reporter().warn(error);
                Ok(Default::default())
            }
            other => other,
        }
    }

    async fn status_of(
        &self,
        asked: &[String],
        intent: &Intent,
        revision: Option<&Revision>,
        snapshot: &Snapshot,
    ) -> Result<Status> {
        let has_reason =
            |seen: &Seen| seen.unit.problem.is_some() || seen.unit.instances.iter().any(|it| it.reason.is_some());
        if let Some(revision) = revision.filter(|_| snapshot.units().any(has_reason)) {
            self.learn_secrets(revision).await;
        }
        let service = |name: String| {
            let entry = revision.and_then(|revision| revision.entries.get(&name));
            let members: Vec<&Seen> = snapshot.members(&name).collect();
            let unknown = || Entry { name: name.clone(), hashes: vec![], ..Entry::default() };
            let mut status =
                self.service_status(&entry.cloned().unwrap_or_else(|| Arc::new(unknown())), &members, intent);
            if entry.is_none() {
                status.desired = members.iter().map(|seen| seen.unit.desired.unwrap_or(1)).sum();
            }
            let is_listed = !members.is_empty() || (entry.is_some() && !intent.removed.contains(&name));
            is_listed.then_some(status)
        };
        Ok(Status {
            project: self.project().to_owned(),
            destination: self.destination().to_owned(),
            revision: intent.current,
            outcome: intent.outcome(),
            charts: revision.map(|revision| revision.stack.charts.clone()).unwrap_or_default(),
            services: known_services(asked, revision, snapshot)?.into_iter().filter_map(service).collect(),
        })
    }

    fn service_status(&self, entry: &Entry, members: &[&Seen], intent: &Intent) -> ServiceStatus {
        let key = members.first().filter(|_| entry.hashes.is_empty()).map_or(entry.target(), |seen| &seen.target);
        let target = self.0.targets.get(key);
        let fronted = target.map(|target| target.placement.front_ports(&entry.service)).unwrap_or_default();
        // A unit that was replaced lingers until its change is good.
        let is_replaced = |seen: &Seen| {
            seen.unit.has_ended()
                && !entry.is_current(seen)
                && members.iter().any(|other| entry.is_current(other) || !other.unit.has_ended())
        };
        let shown = members.iter().filter(|seen| !is_replaced(seen));
        let mut reasons: Vec<String> =
            shown.clone().filter_map(|seen| seen.unit.problem.clone().or(seen.unit.drift.clone())).collect();
        let mut instances = vec![];
        for (unit, instance) in shown.flat_map(|seen| seen.unit.instances.iter().map(|instance| (&seen.unit, instance)))
        {
            let (health, reason) = self.health_of(entry, unit, instance);
            reasons.extend(
                reason.or(instance
                    .reason
                    .clone()
                    .filter(|_| !matches!(instance.state, State::Running | State::Completed | State::Stopped))),
            );
            let own = instance.ports.iter().filter(|port| {
                port.protocol != Protocol::Tcp || !fronted.iter().any(|front| front.target == port.target)
            });
            instances.push(InstanceStatus {
                id: instance.id.clone(),
                pid: instance.pid,
                state: instance.state,
                health,
                restarts: instance.restarts,
                exit_code: instance.exit_code,
                started: instance.started,
                ports: own.cloned().collect(),
            });
        }
        let running = || instances.iter().filter(|instance| instance.state == State::Running);
        let worst_first = [
            State::Backoff,
            State::Running,
            State::Starting,
            State::Stopping,
            State::Pending,
            State::Failed,
            State::Stopped,
            State::Completed,
        ];
        let completed = entry.is_job() && instances.iter().any(|instance| instance.state == State::Completed);
        let state = match worst_first
            .into_iter()
            .find(|state| instances.iter().any(|instance| instance.state == *state))
        {
            Some(State::Failed) if completed && target.is_some_and(|target| target.has_workloads()) => State::Completed,
            Some(state) => state,
            None if entry.service.octocompose.external => State::Running,
            None if entry.replicas() == 0
                || intent.stopped.contains(&entry.name)
                || members.iter().any(|seen| seen.unit.stopped) =>
            {
                State::Stopped
            }
            None => State::Pending,
        };
        let healths = [Health::Unhealthy, Health::Starting, Health::Unknown, Health::Healthy];
        let front = fronted.iter().map(|port| Published {
            target: port.target,
            protocol: Protocol::Tcp,
            host: port.host_ip.clone(),
            port: port.port,
        });
        let mut ports: Vec<Published> = vec![];
        for port in
            front.filter(|_| running().next().is_some()).chain(running().flat_map(|instance| instance.ports.clone()))
        {
            ports.extend((!ports.contains(&port)).then_some(port));
        }
        let on_every_node = members
            .first()
            .and_then(|seen| seen.unit.desired)
            .filter(|_| target.is_some_and(|target| entry.is_on_every_node(target)));
        let uses_image = target.is_some_and(|target| target.placement.capabilities.images);
        let program = || {
            entry.program.as_ref().map(|program| program.path.display().to_string()).or(entry
                .service
                .argv()
                .first()
                .map(|word| crate::deferred::masked(word)))
        };
        ServiceStatus {
            name: entry.name.clone(),
            operator: target.map(|target| target.placement.names[0].clone()).unwrap_or_default(),
            target: Some(key.to_owned()).filter(|key| !key.is_empty()),
            state,
            health: healths
                .into_iter()
                .find(|health| running().any(|instance| instance.health == *health))
                .unwrap_or_default(),
            desired: on_every_node.unwrap_or(entry.replicas()),
            ready: running().filter(|instance| matches!(instance.health, Health::Healthy | Health::None)).count()
                as u32,
            runs: if entry.service.octocompose.external {
                Some("external".to_owned())
            } else if uses_image {
                entry.service.image.clone()
            } else {
                program()
            },
            digest: entry
                .prepared
                .digest
                .clone()
                .or(entry.prepared.image_id.clone())
                .or(entry.program.as_ref().map(|program| program.sha256.clone())),
            ports,
            relations: entry
                .service
                .octocompose
                .requires
                .iter()
                .filter_map(|(name, bound)| Some((name.clone(), bound.from.clone()?)))
                .collect(),
            reason: intent
                .exposure_of(entry)
                .map(str::to_owned)
                .or(reasons.first().map(|it| self.masker().reason(entry, it))),
            instances,
        }
    }
}
