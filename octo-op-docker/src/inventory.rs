//! The engine's own view of a project, for Compose's commands.

use std::collections::{BTreeSet, HashMap};

use async_trait::async_trait;
use bollard::exec::StartExecOptions;
use bollard::models::{ContainerConfig, ContainerSummary, EventMessage};
use bollard::query_parameters::CommitContainerOptions;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use octo_core::event::Reporter;
use octo_core::model::{Map, Protocol};
use octo_core::operator::{
    Command, CommitOptions, Container, ContainerEvent, ContainerState, Containers, Health, ImageSummary, ProcessTable,
    Published, VolumeSummary, Writer,
};
use octo_core::{Error, Result, Timestamp};

use crate::client::{encoded, found, redirect};
use crate::containers::{of_compose, origin_in, own_name, short};
use crate::image::Reference;
use crate::instance::ENDLESS;
use crate::labels::{self, Record};
use crate::project::Project;
use crate::streams;

#[async_trait]
impl Containers for Project {
    async fn list(&self) -> Result<Vec<Container>> {
        Ok(described(Project::list(self, vec![self.labelled(labels::PROJECT)]).await?))
    }

    async fn list_all(&self) -> Result<Vec<Container>> {
        Ok(described(Project::list(self, vec![("label", labels::PROJECT.into())]).await?))
    }

    async fn remove_one_off(&self, id: &str) -> Result<()> {
        let api = self.client.api()?.clone().with_timeout(ENDLESS);
        found(api.stop_container(id, None).await).map_err(self.client.fault("stop a one-off"))?;
        self.delete(id, false).await
    }

    async fn spawn(&self, id: &str, command: &Command) -> Result<()> {
        let exec = self.create_exec(id, command, None).await?;
        let started =
            self.client.api()?.start_exec(&exec, Some(StartExecOptions { detach: true, ..Default::default() })).await;
        started.map(drop).map_err(self.client.fault("run the command"))
    }

    async fn top(&self, id: &str) -> Result<ProcessTable> {
        let answer = self.client.api()?.top_processes(id, None).await.map_err(self.client.fault("list processes"))?;
        let mut table = ProcessTable::default();
        table.titles = answer.titles.unwrap_or_default();
        table.rows = answer.processes.unwrap_or_default();
        Ok(table)
    }

    async fn export(&self, id: &str, to: Writer) -> Result<()> {
        self.pour(self.client.api()?.export_container(id), to, "export the container").await
    }

    async fn commit(&self, id: &str, options: &CommitOptions) -> Result<String> {
        let name = options.name.as_deref().map(Reference::parse).transpose()?;
        let named = name.iter().flat_map(|name| [("repo", name.repository), ("tag", name.version)]);
        let told = [("author", &options.author), ("comment", &options.message)];
        let told = told.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?)));
        let changes = options.changes.iter().map(|change| ("changes", change.as_str()));
        let pairs = [("container", id), ("pause", if options.no_pause { "0" } else { "1" })]
            .into_iter()
            .chain(named)
            .chain(told)
            .chain(changes);
        // bollard's options have room for one change.
        let path = format!(
            "/commit?{}",
            Vec::from_iter(pairs.map(|(key, value)| format!("{key}={}", encoded(value)))).join("&")
        );
        let api = self
            .client
            .api()?
            .clone()
            .with_timeout(ENDLESS)
            .with_request_modifier(move |request| redirect(request, &path));
        let committed = api.commit_container(CommitContainerOptions::default(), ContainerConfig::default()).await;
        Ok(committed.map_err(self.client.fault("make an image of the container"))?.id)
    }

    async fn events(
        &self,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<BoxStream<'static, Result<ContainerEvent>>> {
        let wanted = [self.labelled(labels::PROJECT), ("type", "container".into())];
        let events =
            streams::events(self.client.api()?, since, until, wanted).map_err(self.client.fault("read events"));
        Ok(events.try_filter_map(|message| std::future::ready(Ok(event(message)))).boxed())
    }

    async fn image(&self, name: &str) -> Result<Option<ImageSummary>> {
        let path = format!("/images/{}/json", name.split('/').map(encoded).collect::<Vec<_>>().join("/"));
        let Some(image) = self.client.get(path, "inspect an image").await? else { return Ok(None) };
        let text = |pointer: &str| image.pointer(pointer).and_then(|it| it.as_str()).filter(|it| !it.is_empty());
        let mut summary = ImageSummary::default();
        summary.id = text("/Id").unwrap_or_default().to_owned();
        summary.platform = Vec::from_iter(["/Os", "/Architecture", "/Variant"].into_iter().filter_map(text)).join("/");
        summary.size = image["Size"].as_u64().unwrap_or_default();
        summary.created = text("/Created").and_then(|time| time.parse().ok());
        summary.tagged = text("/Metadata/LastTagTime").and_then(|time| time.parse().ok());
        Ok(Some(summary))
    }

    async fn untag(&self, name: &str) -> Result<bool> {
        let Some(id) = self.find_image(name).await?.and_then(|image| image.id) else { return Ok(false) };
        // With our own tag on it too, the engine would not object.
        if self.is_used(&id).await? {
            return Ok(false);
        }
        self.remove_image(name).await?;
        self.release(&id).await?;
        Ok(self.find_image(name).await?.is_none())
    }

    async fn push(&self, name: &str, reporter: &Reporter) -> Result<()> {
        Project::push(self, name, reporter).await
    }

    async fn digest(&self, name: &str) -> Result<String> {
        self.digest_in_registry(name)
            .await?
            .ok_or_else(|| Error::failed(format!("the registry gives no digest for {name}")))
    }

    async fn volumes(&self) -> Result<Vec<VolumeSummary>> {
        let summary = |volume: bollard::models::Volume| {
            let mut summary = VolumeSummary::default();
            summary.name = volume.name;
            summary.driver = volume.driver;
            summary.scope = volume.scope.map(|scope| scope.to_string()).unwrap_or_default();
            summary.mountpoint = volume.mountpoint;
            summary.labels = without_ours(volume.labels);
            summary
        };
        Ok(self.volumes_with(labels::PROJECT).await?.into_iter().map(summary).collect())
    }

    async fn networks(&self) -> Result<BTreeSet<String>> {
        Ok(self.list_networks(self.labelled(labels::PROJECT)).await?.into_iter().filter_map(|it| it.name).collect())
    }
}

fn without_ours(labels: HashMap<String, String>) -> Map<String> {
    labels.into_iter().filter(|(name, _)| !name.starts_with(labels::OWN_PREFIX)).collect()
}

fn described(listed: Vec<ContainerSummary>) -> Vec<Container> {
    let is_front =
        |summary: &ContainerSummary| summary.labels.as_ref().is_some_and(|it| it.contains_key(labels::FRONT));
    let (fronts, others): (Vec<_>, Vec<_>) = listed.into_iter().partition(is_front);
    let mut containers = Vec::from_iter(others.into_iter().filter_map(describe));
    // One that was replaced stands aside until its change is good.
    containers.retain(|it| it.state.is_live() || !it.name.starts_with(&format!("{}_", short(&it.instance.id))));
    for front in fronts.into_iter().filter_map(describe) {
        let is_behind =
            |it: &&mut Container| (&it.project, &it.service) == (&front.project, &front.service) && !it.one_off;
        for replica in containers.iter_mut().filter(is_behind).filter(|it| it.state.is_live()) {
            let published = || front.ports.iter().filter(|port| port.port > 0);
            replica
                .ports
                .retain(|own| !published().any(|port| (port.target, port.protocol) == (own.target, own.protocol)));
            replica.ports.extend(published().cloned());
        }
    }
    containers
}

fn describe(summary: ContainerSummary) -> Option<Container> {
    let labels = summary.labels?;
    labels.get(labels::HASH)?;
    let record = Record::of(&labels);
    let mut container = Container::default();
    container.instance.id = summary.id?;
    container.name = own_name(&summary.names?)?;
    container.project = labels.get(labels::PROJECT).filter(|name| !name.is_empty())?.clone();
    container.service = labels.get(labels::SERVICE)?.clone();
    container.number = labels.get(labels::NUMBER).and_then(|number| number.parse().ok()).unwrap_or(1);
    container.one_off = labels.get(labels::ONE_OFF).is_some_and(|word| word.eq_ignore_ascii_case("true"));
    container.depends_on = labels::dependencies(&labels);
    container.origin =
        record.as_ref().and_then(|it| it.origin.clone()).or_else(|| origin_in(&labels, record.is_none()));
    container.may_hold_secrets = record.as_ref().is_some_and(Record::may_hold_secrets);
    container.foreign = record.is_none();
    container.instance.unit =
        record.map(|it| it.identity).or_else(|| of_compose(&container.instance.id, &labels)).unwrap_or_default();
    container.image = summary.image.unwrap_or_default();
    container.image_id = summary.image_id.unwrap_or_default();
    container.command = summary.command.unwrap_or_default();
    container.created = summary.created.and_then(|second| Timestamp::from_second(second).ok());
    let state = summary.state.map(|state| state.to_string()).unwrap_or_default();
    container.state =
        ContainerState::ALL.iter().copied().find(|it| it.as_str() == state).unwrap_or(ContainerState::Running);
    container.status = summary.status.unwrap_or_default();
    // A listing has both only in its text, and an inspection of each container would take most of the time.
    let remark = container.status.split_once('(').and_then(|(_, rest)| rest.split_once(')')).map(|(remark, _)| remark);
    match (container.state, remark) {
        (ContainerState::Running, Some("healthy")) => container.health = Health::Healthy,
        (ContainerState::Running, Some("unhealthy")) => container.health = Health::Unhealthy,
        (ContainerState::Running, Some("health: starting" | "starting")) => container.health = Health::Starting,
        (ContainerState::Exited | ContainerState::Dead, Some(status)) => container.exit_code = status.parse().ok(),
        _ => {}
    }
    for listed in summary.ports.into_iter().flatten() {
        let mut port = Published::default();
        port.target = listed.private_port;
        let protocol = listed.typ.map(|protocol| protocol.to_string()).unwrap_or_default();
        port.protocol = Protocol::ALL.iter().copied().find(|it| it.as_str() == protocol).unwrap_or_default();
        port.host = listed.ip.unwrap_or_default();
        port.port = listed.public_port.unwrap_or_default();
        container.ports.push(port);
    }
    container.ports.sort_by_key(|port| (port.target, port.protocol, port.host.clone(), port.port));
    for mount in summary.mounts.into_iter().flatten() {
        match mount.name.filter(|name| !name.is_empty()) {
            Some(name) => container.volumes.push(name),
            None => container.binds.extend(mount.source),
        }
    }
    container.networks =
        summary.network_settings.and_then(|it| it.networks).into_iter().flat_map(HashMap::into_keys).collect();
    container.networks.sort();
    container.labels = without_ours(labels);
    Some(container)
}

fn event(message: EventMessage) -> Option<ContainerEvent> {
    let actor = message.actor?;
    let attributes = actor.attributes?;
    if attributes.get(labels::ONE_OFF).is_some_and(|word| word == "True") || attributes.contains_key(labels::FRONT) {
        return None;
    }
    let mut event = ContainerEvent::default();
    event.time = Timestamp::from_nanosecond(message.time_nano?.into()).ok()?;
    event.id = actor.id?;
    event.service = attributes.get(labels::SERVICE)?.clone();
    event.action = message.action?;
    event.may_hold_secrets = Record::of(&attributes).is_none_or(|it| it.may_hold_secrets());
    event.attributes = without_ours(attributes);
    event.attributes.retain(|name, _| !name.starts_with("com.docker.compose."));
    Some(event)
}
