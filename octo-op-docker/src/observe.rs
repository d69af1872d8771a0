//! Reports the project's containers as units.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bollard::models::{
    ContainerInspectResponse, ContainerState, ContainerStateStatusEnum as Status, ContainerSummaryStateEnum as Listed,
    HealthStatusEnum,
};
use futures::{StreamExt, TryStreamExt, stream};
use octo_core::model::Protocol;
use octo_core::operator::{Health, Instance, Published, State, Unit};
use octo_core::{Result, Timestamp};

use crate::anonymous;
use crate::containers::Container;
use crate::locked;
use crate::project::Project;

pub(crate) fn status(container: &ContainerInspectResponse) -> Status {
    container.state.as_ref().and_then(|state| state.status).unwrap_or(Status::EMPTY)
}

impl Project {
    pub async fn units(&self) -> Result<Vec<Unit>> {
        let containers = self.containers(None).await?;
        locked(&self.ends).retain(|id, _| containers.iter().any(|container| container.id == *id));
        let looks: Vec<_> = containers.iter().map(|container| self.unit(container, &containers)).collect();
        let units: Vec<_> = stream::iter(looks).buffered(16).try_collect().await?;
        Ok(units.into_iter().flatten().collect())
    }

    async fn unit(&self, container: &Container, all: &[Container]) -> Result<Option<Unit>> {
        let mut unit = Unit::new(container.identity().clone(), []);
        unit.foreign = container.foreign;
        unit.kept = container.record.kept;
        if container.foreign {
            unit.depends_on.clone_from(&container.depends_on);
        }
        unit.behind_front = container.record.behind_front;
        unit.origin.clone_from(&container.record.origin);
        if matches!(container.state, Listed::CREATED | Listed::EXITED) && self.inspections.is_starting(&container.id) {
            let mut instance = Instance::new(&container.id, State::Starting);
            instance.name = Some(container.proper_name().to_owned());
            unit.instances.push(instance);
            return Ok(Some(unit));
        }
        let slot = self.inspections.slot(container);
        let seen = match slot.get() {
            Some(seen) => seen,
            None => match self.inspect(&container.id).await? {
                Some(seen) => slot.get_or_init(|| Arc::new(seen)),
                None => return Ok(None),
            },
        };
        let was_told_to_stop = self.was_told_to_stop(&container.id, seen).await?;
        unit.instances.push(self.instance(container, seen, was_told_to_stop));
        // The engine carries on with a stop whose caller has gone, and doesn't show that.
        let is_stopping = status(seen) == Status::RUNNING && was_told_to_stop;
        unit.drift = is_stopping.then(|| "it was told to stop".to_owned()).or_else(|| drift(container, seen, all));
        let anonymous = anonymous::of(container, seen);
        for mount in seen.mounts.iter().flatten().filter(|mount| mount.rw != Some(false)) {
            unit.volumes.extend(mount.name.clone());
            unit.anonymous_volumes.extend(mount.destination.clone().filter(|path| anonymous.contains_key(path)));
        }
        Ok(Some(unit))
    }

    /// A stop is noted before it begins, so the ledger is read anew once for each end, and not at each look.
    async fn was_told_to_stop(&self, id: &str, seen: &ContainerInspectResponse) -> Result<bool> {
        let state = seen.state.clone().unwrap_or_default();
        let mut since = self.opened_at;
        if status(seen) != Status::RUNNING {
            let mut ends = locked(&self.ends);
            let end = ends.entry(id.to_owned()).or_insert((state.finished_at.clone(), Instant::now()));
            if end.0 != state.finished_at {
                *end = (state.finished_at.clone(), Instant::now());
            }
            since = end.1;
        }
        Ok(self.ledger_since(since).await?.has_stopped(id, &state))
    }

    fn instance(&self, container: &Container, seen: &ContainerInspectResponse, was_told_to_stop: bool) -> Instance {
        let unknown = ContainerState::default();
        let state = seen.state.as_ref().unwrap_or(&unknown);
        let code = state.exit_code.unwrap_or_default() as i32;
        let error = state.error.clone().filter(|error| !error.is_empty());
        let started = state.started_at.as_ref().and_then(|time| time.parse::<Timestamp>().ok());
        let started = started.filter(|time| time.as_second() > 0);
        let phase = match status(seen) {
            Status::RUNNING | Status::PAUSED => State::Running,
            Status::RESTARTING => State::Backoff,
            Status::STOPPING | Status::REMOVING => State::Stopping,
            _ if error.is_some() => State::Failed,
            _ if was_told_to_stop => State::Stopped,
            Status::EXITED if self.inspections.was_stopped(container, started) => State::Stopped,
            Status::EXITED => State::after(code),
            Status::DEAD => State::Failed,
            Status::CREATED | Status::EMPTY => State::Pending,
        };
        let mut instance = Instance::new(&container.id, phase);
        instance.name = Some(container.proper_name().to_owned());
        instance.restarts = seen.restart_count.unwrap_or_default() as u32;
        instance.started = started;
        if phase == State::Running {
            self.inspections.seen_running(&container.id);
            instance.pid = state.pid.filter(|pid| *pid > 0 && self.is_local()).map(|pid| pid as u32);
            instance.ports = published(seen, self.client.endpoint.host());
            instance
                .ports
                .retain(|port| port.protocol != Protocol::Tcp || !container.record.fronted.contains(&port.target));
            instance.paused = status(seen) == Status::PAUSED;
            let failures = state.health.as_ref().and_then(|health| health.failing_streak);
            instance.health = match state.health.as_ref().and_then(|health| health.status) {
                // A pause makes it so until its next probe.
                Some(HealthStatusEnum::UNHEALTHY) if failures == Some(0) => Health::Starting,
                Some(HealthStatusEnum::STARTING) => Health::Starting,
                Some(HealthStatusEnum::HEALTHY) => Health::Healthy,
                Some(HealthStatusEnum::UNHEALTHY) => Health::Unhealthy,
                _ => Health::None,
            };
            instance.failing_since = failing_since(seen).filter(|_| instance.health == Health::Starting);
        } else {
            instance.exit_code = (instance.started.is_some() || error.is_some()).then_some(code);
            instance.reason = error.or((state.oom_killed == Some(true)).then(|| "OOMKilled".into()));
        }
        instance
    }

    /// Whether the engine's paths, ports and processes are this program's too. In an agent's container they aren't.
    pub fn is_local(&self) -> bool {
        self.client.endpoint.socket().is_some() && self.meant_engine.is_none()
    }
}

/// When the first of the latest probes began, if as many as its `retries` have failed. The engine keeps five.
fn failing_since(seen: &ContainerInspectResponse) -> Option<Timestamp> {
    let retries = seen.config.as_ref()?.healthcheck.as_ref()?.retries.filter(|retries| *retries > 0).unwrap_or(3);
    let probes = seen.state.as_ref()?.health.as_ref()?.log.as_ref()?;
    let failed = probes.iter().rev().take_while(|probe| probe.exit_code != Some(0));
    let began = failed.take(5).nth(retries.min(5) as usize - 1)?.start?;
    Timestamp::from_nanosecond(began.unix_timestamp_nanos()).ok()
}

/// Where a container's ports are published. One bound to every address is found at `engine_host`.
pub(crate) fn published(seen: &ContainerInspectResponse, engine_host: &str) -> Vec<Published> {
    let mut ports = vec![];
    for (key, bindings) in seen.network_settings.iter().flat_map(|settings| &settings.ports).flatten() {
        let (target, protocol) = key.split_once('/').unwrap_or((key, "tcp"));
        for binding in bindings.iter().flatten() {
            let mut port = Published::default();
            port.target = target.parse().unwrap_or_default();
            port.protocol = Protocol::ALL.iter().copied().find(|known| known.as_str() == protocol).unwrap_or_default();
            port.port = binding.host_port.as_deref().and_then(|port| port.parse().ok()).unwrap_or_default();
            port.host = match binding.host_ip.as_deref().unwrap_or_default() {
                // The twin of an IPv4 binding, which old engines give another port.
                "::" if bindings.iter().flatten().count() > 1 => continue,
                "" | "0.0.0.0" | "::" => engine_host.to_owned(),
                address => address.to_owned(),
            };
            ports.push(port);
        }
    }
    ports.sort_by_key(|port| (port.target, port.protocol, port.port));
    ports
}

/// The names of the networks that a container is in.
pub(crate) fn networks(seen: &ContainerInspectResponse) -> impl Iterator<Item = &String> {
    seen.network_settings.iter().flat_map(|settings| &settings.networks).flat_map(HashMap::keys)
}

fn drift(container: &Container, seen: &ContainerInspectResponse, all: &[Container]) -> Option<String> {
    match status(seen) {
        Status::PAUSED => return Some("it was paused".into()),
        Status::RUNNING => {}
        _ => return None,
    }
    let current = |id: &String| all.iter().any(|other| other.id == *id && !other.is_aside());
    if !container.record.shares.iter().all(current) {
        return Some("the container whose namespace it shares was replaced".into());
    }
    let left = container.record.networks.iter().find(|name| !networks(seen).any(|joined| joined == *name))?;
    Some(format!("it was disconnected from the network {left}"))
}
