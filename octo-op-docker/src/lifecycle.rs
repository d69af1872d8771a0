//! Creates, starts, stops and removes containers.

use std::time::{Duration, Instant};

use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerStateStatusEnum as Status, ContainerUpdateBody,
    RestartPolicy, RestartPolicyNameEnum as Policy,
};
use bollard::query_parameters::{CreateContainerOptions, RemoveContainerOptions, StopContainerOptions};
use octo_core::model::Restart;
use octo_core::operator::{Identity, Role, UnitSpec};
use octo_core::{Backoff, Error, Result};
use serde_json::Value;

use crate::client::{PATIENCE, found, status};
use crate::containers::Container;
use crate::front::Holder;
use crate::project::Project;
use crate::translate::{self, Surroundings};
use crate::{anonymous, image, observe};

/// How often to look whether the engine has finished a request of a process that was killed.
const PAUSE: Duration = Duration::from_millis(50);

/// The streams that a one-off is attached to.
#[derive(Clone, Copy)]
pub(crate) struct Attached {
    pub stdin: bool,
    pub terminal: bool,
}

fn policy_of(container: &ContainerInspectResponse) -> Option<Policy> {
    container.host_config.as_ref()?.restart_policy.as_ref()?.name
}

impl Project {
    pub async fn bring_up(&self, unit: &UnitSpec) -> Result<()> {
        let _turn = self.replica_turn(&unit.identity).await;
        let id = self.make_ready(unit, None).await?;
        if unit.identity.role == Role::Service && !unit.behind_front {
            return self.start_as_heir(&unit.identity.service, &id, &self.name_of(unit), Holder::Replica).await;
        }
        self.start(&id, &self.name_of(unit)).await
    }

    /// A replica and its replacement take turns, since they pass one name between them.
    pub async fn replica_turn(&self, unit: &Identity) -> impl Drop {
        self.turn("replica", &format!("{}/{}", unit.service, unit.replica)).await
    }

    /// Does all that comes before the start of a unit's container, or what is left of that, and gives its id.
    pub async fn make_ready(&self, unit: &UnitSpec, attached: Option<Attached>) -> Result<String> {
        let (identity, name) = (&unit.identity, self.name_of(unit));
        let mut around = self.surroundings(unit).await?;
        around.attached = attached;
        for (key, network) in &unit.networks {
            self.ensure_network(key, network, unit.fixed_addresses.get(key)).await?;
        }
        let deadline = Instant::now() + Duration::from_secs(PATIENCE);
        while Instant::now() < deadline {
            let siblings = self.containers(Some(&identity.service)).await?;
            let own = siblings.iter().find(|container| container.identity().name == identity.name);
            if own.is_none_or(|own| own.record.shares != around.shares()) {
                let same_replica = |other: &&Container| {
                    let other = other.identity();
                    identity.role.is_member() && other.role.is_member() && other.replica == identity.replica
                };
                // The holder of the name was applied last.
                let predecessor = own.or(siblings.iter().filter(same_replica).min_by_key(|other| other.is_aside()));
                let may_be_heir = identity.role.is_member()
                    && predecessor.is_none()
                    && siblings.iter().any(|other| anonymous::is_surplus(other, unit));
                // Two new replicas must not choose the same volumes.
                let _turn = if may_be_heir { Some(self.turn("heir", &identity.service).await) } else { None };
                if identity.role.is_member() {
                    around.inherited = self.left_by(identity).await?;
                }
                if may_be_heir {
                    around.inherited.extend(self.left_by_surplus(unit).await?);
                }
                if let Some(predecessor) = predecessor {
                    let seen = self.inspect(&predecessor.id).await?;
                    around.inherited.extend(seen.iter().flat_map(|seen| anonymous::of(predecessor, seen)));
                }
                around
                    .inherited
                    .retain(|_, volume| !unit.renews_volumes && !anonymous::is_passed_on(volume, identity, &siblings));
                // A container is tied for good to the ones whose namespaces it shares.
                if let Some(stale) = own {
                    self.discard(stale).await?;
                }
                if let Some(id) = self.create_container(unit, &name, &around).await? {
                    let endpoints = translate::endpoints(self, unit, &around);
                    let joined =
                        translate::at_creation(&endpoints, around.version).iter().map(|(name, _)| name.clone());
                    self.join_networks(&id, unit, &around, &joined.collect::<Vec<_>>()).await?;
                    self.upload_files(&id, unit).await?;
                    return Ok(id);
                }
            } else if let Some(own) = own
                && let Some(seen) = self.inspect(&own.id).await?
            {
                if anonymous::has_heir(own, &seen, &siblings) {
                    self.discard(own).await?;
                } else if self.finish(own, &seen, unit, &around).await? {
                    return Ok(own.id.clone());
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
        Err(Error::failed(format!("the engine holds the name {name} for a container that it doesn't list"))
            .with_hint("try again; if that doesn't help, restart the engine"))
    }

    /// Brings a container that exists in line. `false` means that it is going away.
    async fn finish(
        &self,
        container: &Container,
        seen: &ContainerInspectResponse,
        unit: &UnitSpec,
        around: &Surroundings,
    ) -> Result<bool> {
        let (id, _changing) = (&container.id, self.inspections.changing(&container.id));
        let joined: Vec<String> = observe::networks(seen).cloned().collect();
        // Before API 1.54, connecting a container ignores the MAC address that it should have there.
        let would_lose_address = |(name, endpoint): &(String, Value)| {
            !joined.contains(name) && endpoint["MacAddress"].is_string() && !around.version.has(54)
        };
        if translate::endpoints(self, unit, around).iter().any(would_lose_address) {
            return self.discard(container).await.map(|()| false);
        }
        match observe::status(seen) {
            Status::REMOVING => return Ok(false),
            Status::DEAD => return self.delete(id, false).await.map(|()| false),
            Status::EXITED if unit.keeps_files => {}
            // Compose binds these, so that a restart reads an edit.
            Status::CREATED | Status::EXITED
                if !container.adopted && unit.files.iter().any(|file| file.origin.is_some()) =>
            {
                let mut around = around.clone();
                around.image = self.image_to_run(unit).await?;
                self.stage_files(unit, &around).await?;
                self.upload_files(id, unit).await?;
            }
            Status::CREATED if !container.adopted => self.upload_files(id, unit).await?,
            Status::PAUSED => self.client.api()?.unpause_container(id).await.map_err(self.client.fault("unpause"))?,
            // A killed process may have asked for a stop that the engine is still carrying out.
            Status::RUNNING if self.ledger().await?.has_stopped(id, &seen.state.clone().unwrap_or_default()) => {
                self.halt(container, None).await?
            }
            _ => {}
        }
        if unit.service.restart_policy() == Restart::Always && policy_of(seen) == Some(Policy::UNLESS_STOPPED) {
            self.warn_unless_outage(self.set_policy(container, Policy::ALWAYS).await)?;
        }
        self.lay_parcels(unit).await?;
        self.take_name(container, &self.name_of(unit)).await?;
        self.join_networks(id, unit, around, &joined).await?;
        Ok(true)
    }

    /// `None` means that the name is in use, as when a killed process asked for the same container a moment ago.
    async fn create_container(&self, unit: &UnitSpec, name: &str, around: &Surroundings) -> Result<Option<String>> {
        let mut around = around.clone();
        around.image = self.image_to_run(unit).await?;
        self.ensure_volumes(unit, &around).await?;
        self.lay_parcels(unit).await?;
        around.parcels = self.places_of_parcels(unit).await?;
        around.staged = self.stage_files(unit, &around).await?;
        let mut body = translate::container(self, unit, &around)?;
        if around.version.podman {
            self.choose_from_ranges(&mut body, unit.identity.replica).await?;
        }
        self.vacate(name, |record| record.identity.name == unit.identity.name).await?;
        self.create_named(name, image::platform_to_run(unit), &body).await
    }

    pub async fn create_named(&self, name: &str, platform: Option<&str>, body: &Value) -> Result<Option<String>> {
        let options = CreateContainerOptions { name: Some(name.into()), platform: platform.unwrap_or_default().into() };
        match self.client.sending(body)?.create_container(Some(options), ContainerCreateBody::default()).await {
            Ok(created) => {
                // Such as a limit that the kernel can't enforce.
                for warning in created.warnings {
                    self.reporter.warn(Error::failed(format!("{name}: {warning}")));
                }
                Ok(Some(created.id))
            }
            Err(error) if status(&error).is_some() && error.to_string().contains("is already in use") => Ok(None),
            Err(error) => Err(self.client.fault(format!("create {name}"))(error)),
        }
    }

    pub async fn start(&self, id: &str, name: &str) -> Result<()> {
        let _starting = self.inspections.starting(id);
        let started = self.client.api()?.start_container(id, None).await;
        started.map_err(self.client.fault(format!("start {name}"))).map_err(|error| {
            let taken = ["port is already allocated", "address already in use"];
            match taken.iter().any(|words| error.message().contains(words)) {
                true => error.with_hint("another program or container holds that port: stop it, or publish another"),
                false => error,
            }
        })
    }

    /// `grace`, in seconds, overrides the container's own.
    pub async fn stop_unit(&self, unit: &Identity, grace: Option<i32>) -> Result<()> {
        let siblings = self.containers(Some(&unit.service)).await?;
        match siblings.iter().find(|container| container.identity().name == unit.name) {
            Some(container) => self.halt(container, grace).await,
            None => Ok(()),
        }
    }

    pub async fn resume_unit(&self, unit: &Identity) -> Result<()> {
        let _turn = self.replica_turn(unit).await;
        let siblings = self.containers(Some(&unit.service)).await?;
        let container = siblings.iter().find(|container| container.identity().name == unit.name);
        let container = container.ok_or_else(|| Error::not_found(format!("the container of {} is gone", unit.name)))?;
        if self.inspect(&container.id).await?.is_some_and(|seen| anonymous::has_heir(container, &seen, &siblings)) {
            let message = format!("another replica has got the anonymous volumes of {}", container.proper_name());
            return Err(Error::failed(message).with_hint("`up` finishes the change that gave them to it"));
        }
        self.take_name(container, container.proper_name()).await?;
        self.start(&container.id, container.proper_name()).await
    }

    pub async fn remove_unit(&self, unit: &Identity) -> Result<()> {
        // Stopping may take long, and other one-offs of the service must not wait for that.
        let _turn = match unit.role.is_member() {
            true => Some(self.replica_turn(unit).await),
            false => None,
        };
        let siblings = self.containers(Some(&unit.service)).await?;
        for container in siblings.iter().filter(|container| container.identity().name == unit.name) {
            self.bequeath_name(container, &siblings).await?;
            self.discard(container).await?;
        }
        self.unstage_files(unit).await
    }

    async fn halt(&self, container: &Container, grace: Option<i32>) -> Result<()> {
        let (id, _changing) = (&container.id, self.inspections.changing(&container.id));
        let Some(seen) = self.inspect(id).await? else { return Ok(()) };
        if matches!(observe::status(&seen), Status::DEAD | Status::REMOVING) {
            return Ok(());
        }
        // `always` would bring it back at boot: beside its successor, or during the migration that it makes way for.
        let is_always = policy_of(&seen) == Some(Policy::ALWAYS) && !container.foreign;
        // The engine may refuse that between two runs of one that keeps crashing.
        let keeps_policy = is_always && self.set_policy(container, Policy::UNLESS_STOPPED).await.is_err();
        if observe::status(&seen) != Status::EXITED {
            self.stop_running(container, &seen, grace).await?;
        }
        if keeps_policy {
            self.warn_unless_outage(self.set_policy(container, Policy::UNLESS_STOPPED).await)?;
        }
        // A one-off goes without the lock.
        if container.identity().role.is_member() && seen.mounts.iter().flatten().any(|mount| mount.name.is_some()) {
            self.review_abandoned_shelves().await?;
        }
        Ok(())
    }

    async fn stop_running(
        &self,
        container: &Container,
        seen: &ContainerInspectResponse,
        grace: Option<i32>,
    ) -> Result<()> {
        let id = &container.id;
        if container.identity().role == Role::Service && !container.record.behind_front {
            self.note_addresses(&container.identity().service, seen, Holder::Replica);
        }
        self.note_stop(id, seen).await?;
        // The engine answers when the container has ended. A negative grace period has no end.
        let options = StopContainerOptions { t: grace, signal: None };
        let grace = grace.map(i64::from).or(seen.config.as_ref().and_then(|config| config.stop_timeout)).unwrap_or(10);
        let patience = Duration::from_secs(u64::try_from(grace).unwrap_or(u32::MAX.into()) + PATIENCE);
        let stopping = self.inspections.stopping(id, seen);
        let stopped = self.client.api()?.clone().with_timeout(patience).stop_container(id, Some(options)).await;
        drop(stopping);
        found(stopped).map_err(self.client.fault(format!("stop {}", container.proper_name())))?;
        // Its restart policy may have begun another run meanwhile.
        let started = |seen: &ContainerInspectResponse| seen.state.clone().and_then(|state| state.started_at);
        match self.inspect(id).await? {
            Some(stopped) if started(&stopped) != started(seen) => self.note_stop(id, &stopped).await,
            _ => Ok(()),
        }
    }

    async fn set_policy(&self, container: &Container, policy: Policy) -> Result<()> {
        let restart_policy = Some(RestartPolicy { name: Some(policy), maximum_retry_count: None });
        let body = ContainerUpdateBody { restart_policy, ..Default::default() };
        // An older Podman has no such call.
        let updated = found(self.client.api()?.update_container(&container.id, body).await);
        let what = format!("give {} the restart policy {policy}", container.proper_name());
        updated.map(drop).map_err(self.client.fault(what))
    }

    /// Before the stop, so that nobody who watches takes it for a crash.
    async fn note_stop(&self, id: &str, seen: &ContainerInspectResponse) -> Result<()> {
        let started = seen.state.clone().and_then(|state| state.started_at).unwrap_or_default();
        let present: Vec<String> = self.containers(None).await?.into_iter().map(|container| container.id).collect();
        let id = id.to_owned();
        self.try_edit_ledger(move |ledger| {
            ledger.forget_stops_but_of(&present);
            ledger.note_stop(&id, &started);
        })
        .await
    }

    /// Stops and removes a container. Only a one-off's anonymous volumes go with it.
    async fn discard(&self, container: &Container) -> Result<()> {
        self.halt(container, None).await?;
        let member = container.identity().role.is_member();
        if let Some(seen) = self.inspect(&container.id).await? {
            if member {
                self.detach(container, &seen).await?;
            }
            self.tell_left_behind(&seen).await?;
        }
        self.delete(&container.id, !member).await
    }

    /// Removes a container at once, or waits for the removal that is under way.
    pub async fn delete(&self, id: &str, anonymous_volumes: bool) -> Result<()> {
        let _changing = self.inspections.changing(id);
        let deadline = Instant::now() + Duration::from_secs(PATIENCE);
        let mut backoff = Backoff::new(Duration::from_millis(2), PAUSE);
        loop {
            let options = RemoveContainerOptions { force: true, v: anonymous_volumes, link: false };
            match found(self.client.api()?.remove_container(id, Some(options)).await) {
                Err(error) if status(&error) == Some(409) && Instant::now() < deadline => backoff.wait().await,
                other => return other.map(drop).map_err(self.client.fault(format!("remove the container {id}"))),
            }
        }
    }
}
