//! A deployment as a dashboard shows it: its status, what its services use, and what is being done to them.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};

use super::{Deployment, ServiceStatus, Status, containers};
use crate::drive::listening::Sockets;
use crate::event::{Live, Phase, Progress, Wait};
use crate::model::Map;
use crate::operator::{Container, ContainerState, Published, State, Usage};
use crate::{Error, ErrorKind, Result};

const SAMPLING: Duration = Duration::from_secs(2);
const MEASURED_AT_ONCE: usize = 16;

/// A deployment at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct View {
    /// The revision that should run; unset if there has been none.
    pub revision: Option<u32>,
    /// Sorted by name.
    pub services: Vec<ServiceView>,
    /// Why edits aren't in effect, and why the rest can't be told.
    pub troubles: Vec<Error>,
}

/// One service of a [`View`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ServiceView {
    /// A process that declares no port has those on which it is found to listen.
    pub status: ServiceStatus,
    /// The CPU time and memory of its running instances together, if their operator tells.
    pub usage: Option<Usage>,
    /// Unset while it is at rest.
    pub activity: Option<Activity>,
}

/// What a service is going through.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activity {
    /// It can't go on yet.
    Waiting(Wait),
    /// A phase, and more about it or nothing.
    Working(Phase, String),
}

enum News {
    Status(Result<Status>),
    Sample(Sample),
    Progress(Progress),
}

/// What no event tells of.
#[derive(Default)]
struct Sample {
    usage: Map<Usage>,
    listening: Map<Vec<Published>>,
    /// By service.
    dependencies: Map<Vec<String>>,
}

#[derive(Default)]
struct Viewer {
    asked: Vec<String>,
    status: Status,
    outage: Option<Error>,
    sample: Sample,
    activities: Map<Activity>,
    live: Live,
}

impl Deployment {
    /// The view of `services`, or of all, now and whenever it may differ. `progress` is what this engine's reporter is told.
    pub fn watch_view(
        &self,
        services: &[String],
        progress: impl Stream<Item = Progress> + Send + 'static,
    ) -> BoxStream<'static, View> {
        let news = [
            self.watch_status(services).map(News::Status).boxed(),
            self.hosted_stream(|| samples(self.clone()).boxed()).map(News::Sample).boxed(),
            progress.map(News::Progress).boxed(),
        ];
        let mut viewer = Viewer { asked: services.to_vec(), ..Viewer::default() };
        let view = move |batch: Vec<News>| {
            batch.into_iter().for_each(|news| viewer.hear(news));
            viewer.view()
        };
        stream::select_all(news).ready_chunks(1000).map(view).boxed()
    }
}

impl Viewer {
    fn hear(&mut self, news: News) {
        match news {
            News::Status(Ok(status)) => {
                self.status = status;
                self.outage = None;
            }
            News::Status(Err(error)) => self.outage = Some(error),
            News::Sample(sample) => self.sample = sample,
            News::Progress(Progress::Live(live)) => {
                self.activities.retain(|name, _| live.busy.contains(name) || !self.live.busy.contains(name));
                self.live = live;
            }
            News::Progress(Progress::Service { name, phase, detail, wait }) => match phase {
                // The change ends with it, and no more is told of the others.
                Phase::Failed => self.activities.clear(),
                Phase::Ready | Phase::Completed | Phase::Stopped | Phase::Removed => {
                    drop(self.activities.remove(&name))
                }
                _ => {
                    drop(self.activities.insert(name, wait.map_or(Activity::Working(phase, detail), Activity::Waiting)))
                }
            },
            News::Progress(_) => {}
        }
    }

    fn view(&self) -> View {
        let known = Map::from_iter(self.status.services.iter().map(|service| (service.name.clone(), service)));
        let mut names = BTreeSet::from_iter(known.keys());
        let coming = self.live.busy.iter().chain(self.live.held.keys()).chain(&self.live.failed);
        names.extend(coming.filter(|name| self.asked.is_empty() || self.asked.contains(name)));
        let service = |name: &String| {
            let unstarted = || ServiceStatus { name: name.clone(), ..ServiceStatus::default() };
            let mut status = known.get(name).map_or_else(unstarted, |status| (*status).clone());
            if self.outage.is_some() {
                status = ServiceStatus { state: State::Unknown, desired: status.desired, ..unstarted() };
            }
            let runs = status.instances.iter().any(|instance| instance.state == State::Running);
            status.ports.extend(self.sample.listening.get(name).filter(|_| runs).into_iter().flatten().cloned());
            let usage = self.sample.usage.get(name).filter(|_| runs).cloned();
            let activity = self.activity(&status, &known);
            if status.state == State::Pending && status.instances.is_empty() && activity.is_none() {
                status.reason.get_or_insert_with(|| "it has no instance".to_owned());
            }
            ServiceView { activity, usage, status }
        };
        View {
            revision: self.status.revision,
            services: names.into_iter().map(service).collect(),
            troubles: self.outage.iter().chain(&self.live.troubles).cloned().collect(),
        }
    }

    fn activity(&self, status: &ServiceStatus, all: &Map<&ServiceStatus>) -> Option<Activity> {
        let name = &status.name;
        if let Some(activity) = self.activities.get(name) {
            return Some(activity.clone());
        }
        // That is all that can be told of another command's change.
        let is_unready = |other: &&String| {
            all.get(*other)
                .is_some_and(|it| it.state != State::Completed && (it.ready == 0 || it.state != State::Running))
        };
        let needed = self
            .sample
            .dependencies
            .get(name)
            .filter(|_| status.state == State::Pending && status.instances.is_empty());
        let awaited = self.live.held.get(name).or(needed.into_iter().flatten().find(is_unready));
        let is_next = self.live.busy.contains(name) && self.activities.is_empty();
        let preparing = is_next.then(|| Activity::Working(Phase::Preparing, String::new()));
        awaited.map(|other| Activity::Waiting(Wait::Dependency(other.clone()))).or(preparing)
    }
}

fn samples(deployment: Deployment) -> impl Stream<Item = Sample> {
    stream::unfold((deployment, BTreeSet::new(), Duration::ZERO), |(deployment, mut silent, pause)| async move {
        tokio::time::sleep(pause).await;
        // The status tells of a backend that doesn't answer.
        let sample = sample(&deployment, &mut silent).await.unwrap_or_default();
        Some((sample, (deployment, silent, SAMPLING)))
    })
}

/// The `silent` targets can't tell what an instance uses, and aren't asked again.
async fn sample(deployment: &Deployment, silent: &mut BTreeSet<String>) -> Result<Sample> {
    let site = deployment.site();
    let mut sample = Sample::default();
    if let Some(revision) = site.repository.current().await?.1 {
        let entries = revision.entries.values();
        sample
            .dependencies
            .extend(entries.map(|it| (it.name.clone(), it.service.depends_on.keys().cloned().collect())));
        let is_silent_process = |target: &String, name: &String| {
            site.target(target).is_ok_and(|it| it.placement.layout.is_host())
                && revision.entries.get(name).is_some_and(|entry| entry.service.container_ports().is_empty())
        };
        if site.targets.values().any(|target| target.placement.layout.is_host()) {
            let snapshot = site.partial_snapshot().await?;
            let sockets = Sockets::default();
            for seen in snapshot.units().filter(|it| is_silent_process(&it.target, &it.unit.identity.service)) {
                let operator = &*site.target(&seen.target)?.operator;
                let ports =
                    seen.unit.instances.iter().filter_map(|it| it.pid).flat_map(|pid| sockets.of(pid, operator));
                sample.listening.entry(seen.unit.identity.service.clone()).or_default().extend(ports);
            }
        }
    }
    let mut running = containers::list(deployment).await?;
    running.retain(|it| it.state == ContainerState::Running && !it.one_off && !silent.contains(&it.target));
    let measures = Vec::from_iter(running.into_iter().map(|instance| measure(deployment, instance)));
    let measured: Vec<_> = stream::iter(measures).buffer_unordered(MEASURED_AT_ONCE).collect().await;
    for (instance, usage) in measured {
        match usage {
            Ok(usage) => {
                let sum = sample.usage.entry(instance.service).or_default();
                sum.cpu_percent += usage.cpu_percent;
                sum.memory += usage.memory;
            }
            Err(error) if error.kind() == ErrorKind::Unsupported => drop(silent.insert(instance.target)),
            // It has just ended.
            Err(_) => {}
        }
    }
    Ok(sample)
}

async fn measure(deployment: &Deployment, instance: Container) -> (Container, Result<Usage>) {
    let usage = async { deployment.site().target(&instance.target)?.operator.usage(&instance.instance).await }.await;
    (instance, usage)
}
