//! Reports the project's containers as units, and tells when they change.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use bollard::models::{
    ContainerInspectResponse, ContainerState, ContainerStateStatusEnum as Status, ContainerSummaryStateEnum as Listed,
    HealthStatusEnum,
};
use bollard::query_parameters::EventsOptions;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use octo_core::model::Protocol;
use octo_core::operator::{Health, Instance, Published, State, Unit};
use octo_core::{Result, Timestamp};

use crate::client::filters;
use crate::containers::Container;
use crate::labels;
use crate::locked;
use crate::notes::Topic;
use crate::project::Project;

/// The events after which a container may look different. Each probe's `exec` events are left out.
/// The last three are Podman's.
const EVENTS: &str = "create start restart die stop destroy rename pause unpause oom health_status died cleanup remove";

/// Inspections that are known to be current. They are kept only while the engine's events are being read.
#[derive(Default)]
pub(crate) struct Inspections(Mutex<Known>);

#[derive(Default)]
struct Known {
    watchers: usize,
    /// An entry is made before its container is inspected, and a change removes it. So an answer that a change
    /// overtook is put in a slot that is no longer here.
    slots: HashMap<String, Slot>,
    /// Containers that this process is starting. The engine answers no inspection meanwhile.
    starting: HashSet<String>,
}

type Slot = Arc<std::sync::OnceLock<Arc<ContainerInspectResponse>>>;

/// Calls a function when dropped, so also when the work is cancelled.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Inspections {
    /// Call it before changing a container, and drop the result afterwards.
    pub fn changing(&self, id: &str) -> impl Drop {
        let id = id.to_owned();
        OnDrop(move || drop(locked(&self.0).slots.remove(&id)))
    }

    /// As `changing`, for a start.
    pub fn starting(&self, id: &str) -> impl Drop {
        let id = id.to_owned();
        locked(&self.0).starting.insert(id.clone());
        OnDrop(move || {
            let mut known = locked(&self.0);
            known.starting.remove(&id);
            known.slots.remove(&id);
        })
    }

    fn slot(&self, container: &Container) -> Slot {
        let mut known = locked(&self.0);
        if known.watchers == 0 {
            return Slot::default();
        }
        let slot = known.slots.entry(container.id.clone()).or_default();
        // A failed start sends no event, and the end of a removal may come after the last one.
        let lasting = !matches!(container.state, Listed::CREATED | Listed::REMOVING | Listed::RESTARTING);
        if slot.get().is_some_and(|seen| !lasting || status(seen).as_ref() != container.state.as_ref()) {
            *slot = Slot::default();
        }
        Arc::clone(slot)
    }
}

pub(crate) fn status(container: &ContainerInspectResponse) -> Status {
    container.state.as_ref().and_then(|state| state.status).unwrap_or(Status::EMPTY)
}

impl Project {
    pub async fn units(&self) -> Result<Vec<Unit>> {
        let containers = self.containers(None).await?;
        let looks: Vec<_> = containers.iter().map(|container| self.unit(container, &containers)).collect();
        let units: Vec<_> = stream::iter(looks).buffered(16).try_collect().await?;
        Ok(units.into_iter().flatten().collect())
    }

    async fn unit(&self, container: &Container, all: &[Container]) -> Result<Option<Unit>> {
        let mut unit = Unit::new(container.identity().clone(), []);
        unit.foreign = container.foreign;
        if container.state == Listed::CREATED && locked(&self.inspections.0).starting.contains(&container.id) {
            unit.instances.push(Instance::new(&container.id, State::Starting));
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
        unit.instances.push(self.instance(container, seen));
        unit.drift = drift(container, seen, all);
        Ok(Some(unit))
    }

    fn instance(&self, container: &Container, seen: &ContainerInspectResponse) -> Instance {
        let unknown = ContainerState::default();
        let state = seen.state.as_ref().unwrap_or(&unknown);
        let code = state.exit_code.unwrap_or_default() as i32;
        let error = state.error.clone().filter(|error| !error.is_empty());
        let stopped_by_us = || {
            let note = self.notes.get(Topic::Stopped, &container.id);
            note.is_some_and(|ended| ended.is_empty() || Some(ended) == state.finished_at)
        };
        let phase = match status(seen) {
            Status::RUNNING | Status::PAUSED => State::Running,
            Status::RESTARTING => State::Backoff,
            Status::STOPPING | Status::REMOVING => State::Stopping,
            _ if error.is_some() => State::Failed,
            _ if stopped_by_us() => State::Stopped,
            Status::EXITED => State::after(code),
            Status::DEAD => State::Failed,
            Status::CREATED | Status::EMPTY => State::Pending,
        };
        let mut instance = Instance::new(&container.id, phase);
        instance.restarts = seen.restart_count.unwrap_or_default() as u32;
        let started = state.started_at.as_ref().and_then(|time| time.parse::<Timestamp>().ok());
        instance.started = started.filter(|time| time.as_second() > 0);
        if phase == State::Running {
            instance.pid = state.pid.filter(|pid| *pid > 0 && self.is_local()).map(|pid| pid as u32);
            instance.ports = published(seen, self.client.endpoint.host());
            instance
                .ports
                .retain(|port| port.protocol != Protocol::Tcp || !container.record.fronted.contains(&port.target));
            instance.health = match state.health.as_ref().and_then(|health| health.status) {
                Some(HealthStatusEnum::STARTING) => Health::Starting,
                Some(HealthStatusEnum::HEALTHY) => Health::Healthy,
                Some(HealthStatusEnum::UNHEALTHY) => Health::Unhealthy,
                _ => Health::None,
            };
        } else {
            instance.exit_code = (instance.started.is_some() || error.is_some()).then_some(code);
            instance.reason = error.or((state.oom_killed == Some(true)).then(|| "OOMKilled".into()));
        }
        instance
    }

    pub async fn wake_ups(&self) -> Result<BoxStream<'static, ()>> {
        let api = self.client.api()?.clone();
        api.ping().await.map_err(self.client.fault("watch the engine"))?;
        let kinds = EVENTS.split(' ').map(|event| ("event", event.to_owned()));
        let filters = filters([("type", "container".into()), self.labelled(labels::PROJECT)].into_iter().chain(kinds));
        // The request is only sent later. Asking for the recent past closes that gap, even if the clocks differ.
        let since = Some((Timestamp::now().as_second() - 300).to_string());
        let (wake, woken) = tokio::sync::mpsc::channel(1);
        let inspections = Arc::clone(&self.inspections);
        locked(&inspections.0).watchers += 1;
        tokio::spawn(async move {
            let _watching = OnDrop(|| {
                let mut known = locked(&inspections.0);
                known.watchers -= 1;
                known.slots.clear();
            });
            let mut events = api.events(Some(EventsOptions { since, until: None, filters }));
            let read = async {
                while let Some(Ok(event)) = events.next().await {
                    locked(&inspections.0).slots.remove(&event.actor.and_then(|actor| actor.id).unwrap_or_default());
                    let _ = wake.try_send(());
                }
            };
            tokio::select! { () = read => {}, () = wake.closed() => {} }
        });
        Ok(stream::unfold(woken, async |mut woken| Some((woken.recv().await?, woken))).boxed())
    }

    pub fn is_local(&self) -> bool {
        self.client.endpoint.socket().is_some()
    }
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
