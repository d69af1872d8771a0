//! `ps` and `port`.

use jiff::tz::TimeZone;
use octo_core::operator::{Container, ContainerState, Health, Published};
use octo_core::{Error, Result};
use serde_json::json;

use super::args::{Port, Ps};
use super::format::{Listing, Row, ago, joined_labels, short_id, shortened};
use super::{Compose, index, only, services_of};
use crate::console::style::address;

const CONTAINERS: Listing = Listing {
    columns: "{{.Name}}\t{{.Image}}\t{{.Command}}\t{{.Service}}\t{{.RunningFor}}\t{{.Status}}\t{{.Ports}}",
    headings: &[
        ("ID", "CONTAINER ID"),
        ("RunningFor", "CREATED"),
        ("CreatedAt", "CREATED AT"),
        ("LocalVolumes", "LOCAL VOLUMES"),
    ],
};

impl Compose<'_> {
    pub(super) async fn ps(&self, ps: &Ps) -> Result<()> {
        let mut states = ps.status.clone();
        match &ps.filter {
            Some((key, state)) if key == "status" => states.push(state.clone()),
            Some((key, _)) => {
                return Err(Error::usage(format!("there is no filter `{key}`")).with_hint("write status=STATE"));
            }
            None => {}
        }
        let mut filter = only(&ps.services.names);
        filter.orphans = ps.orphans;
        filter.one_offs = ps.all || !states.is_empty();
        let mut containers = self.attach(&ps.services.names).await?.containers(&filter).await?;
        containers.retain(|it| match states.is_empty() {
            true => ps.all || it.state.is_live(),
            false => states.iter().any(|state| state == it.state.as_str()),
        });
        if ps.quiet {
            return self.lines(containers.iter().map(|container| &container.instance.id));
        }
        if ps.only_services {
            return self.lines(services_of(&containers));
        }
        let rows = Vec::from_iter(containers.iter().map(|container| row(container, ps.no_trunc)));
        self.text(&CONTAINERS.render(&ps.template.format, &row(&Container::default(), false), &rows)?)
    }

    pub(super) async fn port(&self, port: &Port) -> Result<()> {
        let deployment = self.attach(std::slice::from_ref(&port.service)).await?;
        let container = deployment.container(&port.service, index(port.index)).await?;
        if !container.state.is_live() {
            return Err(Error::not_found(format!("{} is not running", port.service)));
        }
        let protocol = port.protocol.to_lowercase();
        let is_meant = |it: &&Published| it.target == port.port && it.protocol.as_str() == protocol && it.port > 0;
        let missing = || Error::not_found(format!("{} doesn't publish {}/{protocol}", container.name, port.port));
        let found = container.ports.iter().find(is_meant).ok_or_else(missing)?;
        self.lines([address(&found.host, found.port)])
    }

    pub(super) fn lines(&self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        self.text(&lines.into_iter().map(|line| format!("{}\n", line.as_ref())).collect::<String>())
    }

    /// Whole lines, or nothing.
    pub(super) fn text(&self, text: &str) -> Result<()> {
        if text.is_empty() { Ok(()) } else { self.console.document(text) }
    }
}

fn row(container: &Container, is_whole: bool) -> Row {
    let cut = |text: &str, most| if is_whole { text.to_owned() } else { shortened(text, most) };
    let id = |id: &str| if is_whole { id } else { short_id(id) }.to_owned();
    let publisher = |port: &Published| json!({"URL": port.host, "TargetPort": port.target, "PublishedPort": port.port, "Protocol": port.protocol});
    let created =
        container.created.map(|time| time.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S %z %Z").to_string());
    let image =
        container.image.split_once('@').filter(|_| !is_whole).map_or(container.image.as_str(), |(name, _)| name);
    let mounts = container.volumes.iter().chain(&container.binds);
    let has_health =
        container.state == ContainerState::Running && !matches!(container.health, Health::None | Health::Unknown);
    let fields = json!({
        "ID": id(&container.instance.id),
        "Name": container.name,
        "Names": container.name,
        "Project": container.project,
        "Service": container.service,
        "Image": id(image),
        "Command": json!(cut(&container.command, 20)).to_string(),
        "CreatedAt": created.unwrap_or_default(),
        "RunningFor": container.created.map(ago).unwrap_or_default(),
        "State": container.state,
        "Status": container.status,
        "Health": if has_health { container.health.as_str() } else { "" },
        "ExitCode": container.exit_code.unwrap_or(0),
        "Ports": ports(&container.ports),
        "Publishers": Vec::from_iter(container.ports.iter().map(publisher)),
        "Labels": joined_labels(&container.labels),
        "Mounts": Vec::from_iter(mounts.map(|name| cut(name, 15))).join(","),
        "LocalVolumes": container.volumes.len().to_string(),
        "Networks": container.networks.join(","),
        // Compose doesn't ask the engine for these either.
        "Size": "0B",
        "Engine": "",
    });
    Row { fields, labels: container.labels.clone() }
}

/// Ports that keep their number come first, and those in a row are one range.
fn ports(ports: &[Published]) -> String {
    let (kept, mapped): (Vec<_>, Vec<_>) = ports.iter().partition(|port| port.port == 0 || port.port == port.target);
    let mut ranges: Vec<(&Published, u16)> = vec![];
    for port in kept {
        let continues = |(first, last): &&mut (&Published, u16)| {
            (&first.host, first.protocol) == (&port.host, port.protocol) && last.checked_add(1) == Some(port.target)
        };
        match ranges.iter_mut().find(continues) {
            Some((_, last)) => *last = port.target,
            None => ranges.push((port, port.target)),
        }
    }
    let spelled = |(first, last): (&Published, u16)| {
        let end = if last == first.target { String::new() } else { format!("-{last}") };
        let outside =
            if first.port == 0 { String::new() } else { format!("{}{end}->", address(&first.host, first.port)) };
        format!("{outside}{}{end}/{}", first.target, first.protocol)
    };
    Vec::from_iter(ranges.into_iter().chain(mapped.into_iter().map(|port| (port, port.target))).map(spelled)).join(", ")
}
