//! Reads the engine's events: to tell when containers change, to spare inspections, and to know who ended a container.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bollard::Docker;
use bollard::models::{ContainerInspectResponse, ContainerSummaryStateEnum as Listed, EventMessage};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use octo_core::operator::Role;
use octo_core::{Result, Timestamp};
use tokio::sync::{mpsc, watch};

use crate::containers::Container;
use crate::observe::status;
use crate::project::Project;
use crate::streams;
use crate::{labels, locked};

/// The events after which a container may look different. Each probe's `exec` events are left out.
/// The last three are Podman's.
const EVENTS: &str =
    "create start restart kill die stop destroy rename pause unpause oom health_status died cleanup remove";
/// SIGINT, SIGQUIT and SIGTERM. Their `kill` event comes before the container's end, and `stop` only after it.
const STOP_SIGNALS: [&str; 3] = ["2", "3", "15"];
/// A connection to another host can die without a sign, so events are asked for anew this often.
const RENEWAL: Duration = Duration::from_secs(60);

/// What is known of the project's containers from watching them.
#[derive(Default)]
pub(crate) struct Inspections {
    known: Mutex<Known>,
    /// Tells that a container can be inspected again. Its last event may have come before that.
    released: watch::Sender<()>,
}

#[derive(Default)]
struct Known {
    watchers: usize,
    /// Inspections that are current, kept only while events are being read. An entry is made before its container is
    /// inspected, and a change removes it. So an answer that a change overtook is put in a slot that is no longer here.
    slots: HashMap<String, Slot>,
    /// Containers that this process is starting. The engine answers no inspection meanwhile.
    starting: HashSet<String>,
    /// Those that it is stopping, as they were just before. An inspection would wait, and hold up the look at the others.
    stopping: HashMap<String, Slot>,
    running: HashSet<String>,
    /// Containers that ran when the engine was lost, and have not been seen running since.
    lost: HashSet<String>,
    /// When anyone last told a container to stop, by the engine's clock.
    told_to_stop: HashMap<String, Timestamp>,
}

pub(crate) type Slot = Arc<std::sync::OnceLock<Arc<ContainerInspectResponse>>>;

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
        OnDrop(move || drop(locked(&self.known).slots.remove(&id)))
    }

    /// As `changing`, for a start.
    pub fn starting(&self, id: &str) -> impl Drop {
        let id = id.to_owned();
        locked(&self.known).starting.insert(id.clone());
        OnDrop(move || {
            let mut known = locked(&self.known);
            known.starting.remove(&id);
            known.lost.remove(&id);
            known.slots.remove(&id);
            self.released.send_replace(());
        })
    }

    /// As `changing`, for the stop of a container that was `seen` just now.
    pub fn stopping(&self, id: &str, seen: &ContainerInspectResponse) -> impl Drop {
        let id = id.to_owned();
        locked(&self.known).stopping.insert(id.clone(), Arc::new(Arc::new(seen.clone()).into()));
        OnDrop(move || {
            let mut known = locked(&self.known);
            known.stopping.remove(&id);
            known.slots.remove(&id);
            self.released.send_replace(());
        })
    }

    async fn tell_releases(&self, wake: &mpsc::Sender<()>) {
        let mut releases = self.released.subscribe();
        while releases.changed().await.is_ok() {
            let _ = wake.try_send(());
        }
    }

    pub fn is_starting(&self, id: &str) -> bool {
        locked(&self.known).starting.contains(id)
    }

    pub fn slot(&self, container: &Container) -> Slot {
        let mut known = locked(&self.known);
        if let Some(slot) = known.stopping.get(&container.id) {
            return Arc::clone(slot);
        }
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

    pub fn seen_running(&self, id: &str) {
        let mut known = locked(&self.known);
        if known.watchers > 0 {
            known.lost.remove(id);
            known.running.insert(id.to_owned());
        }
    }

    /// Whether `docker stop`, or the engine going down, ended the run that began at `started`. An inspection doesn't
    /// tell: a server that is stopped exits with status 0, like a program whose work is done.
    pub fn was_stopped(&self, container: &Container, started: Option<Timestamp>) -> bool {
        let known = locked(&self.known);
        known.told_to_stop.get(&container.id).is_some_and(|told| Some(*told) >= started)
            || (container.identity().role == Role::Service && known.lost.contains(&container.id))
    }

    /// Takes note of an event, and says whether it concerns the project.
    fn hear(&self, event: EventMessage) -> bool {
        let (mut known, actor) = (locked(&self.known), event.actor.unwrap_or_default());
        let attribute = |name| actor.attributes.as_ref()?.get(name).map(String::as_str);
        let id = actor.id.clone().unwrap_or_default();
        match event.action.as_deref().unwrap_or_default() {
            "connect" | "disconnect" => return known.slots.remove(attribute("container").unwrap_or(&id)).is_some(),
            "kill" if !attribute("signal").is_some_and(|signal| STOP_SIGNALS.contains(&signal)) => return false,
            "kill" | "stop" => {
                let time = event.time_nano.and_then(|time| Timestamp::from_nanosecond(time.into()).ok());
                known.told_to_stop.extend(time.map(|time| (id.clone(), time)));
            }
            "die" | "died" => drop(known.running.remove(&id)),
            "destroy" | "remove" => {
                known.running.remove(&id);
                known.lost.remove(&id);
                known.told_to_stop.remove(&id);
            }
            _ => {}
        }
        known.slots.remove(&id);
        true
    }

    /// Reads the events that pass `wanted`, until the engine is lost.
    async fn listen(&self, api: &Docker, wanted: Vec<(&str, String)>, renewal: Duration, wake: &mpsc::Sender<()>) {
        // The request is only sent later. Asking for the recent past closes that gap, even if the clocks differ.
        let mut since = Timestamp::now() - Duration::from_secs(300);
        loop {
            let mut events = streams::events(api, Some(since), None, wanted.clone());
            let read = async {
                while let Some(Ok(event)) = events.next().await {
                    since = event.time.and_then(|time| Timestamp::from_second(time).ok()).unwrap_or(since);
                    if self.hear(event) {
                        let _ = wake.try_send(());
                    }
                }
            };
            if tokio::time::timeout(renewal, read).await.is_ok() {
                let known = &mut *locked(&self.known);
                return known.lost.extend(known.running.drain());
            }
        }
    }
}

impl Project {
    pub async fn wake_ups(&self) -> Result<BoxStream<'static, ()>> {
        let api = self.client.api()?.clone();
        api.ping().await.map_err(self.client.fault("watch the engine"))?;
        let of = |kind: &str, events: &str| {
            let events = events.split(' ').map(|event| ("event", event.to_owned()));
            events.chain([("type", kind.to_owned())]).collect::<Vec<_>>()
        };
        // A network's events have no labels to choose them by.
        let networks = of("network", "connect disconnect");
        let containers = [of("container", EVENTS), vec![self.labelled(labels::PROJECT)]].concat();
        let renewal = if self.is_local() { Duration::MAX } else { RENEWAL };
        let (wake, woken) = mpsc::channel(1);
        let inspections = Arc::clone(&self.inspections);
        locked(&inspections.known).watchers += 1;
        tokio::spawn(async move {
            let _watching = OnDrop(|| {
                let mut known = locked(&inspections.known);
                known.watchers -= 1;
                known.slots.clear();
            });
            tokio::select! {
                () = inspections.listen(&api, containers, renewal, &wake) => {}
                () = inspections.listen(&api, networks, renewal, &wake) => {}
                () = inspections.tell_releases(&wake) => {}
                () = wake.closed() => {}
            }
        });
        Ok(stream::unfold(woken, async |mut woken| Some((woken.recv().await?, woken))).boxed())
    }
}
