//! `ls`, `top`, `stats` and `volumes`.

use futures::future::{join_all, try_join_all};
use octo_core::model::Map;
use octo_core::operator::{Container, Usage, VolumeSummary};
use octo_core::{Error, ErrorKind, Result};
use serde_json::json;

use super::args::{Layout, Ls, Stats, Volumes};
use super::format::{Listing, Row, align, binary_size, decimal_size, joined_labels, short_id};
use super::{Compose, only};

const STATS: Listing = Listing {
    columns: "{{.ID}}\t{{.Name}}\t{{.CPUPerc}}\t{{.MemUsage}}\t{{.MemPerc}}\t{{.NetIO}}\t{{.BlockIO}}\t{{.PIDs}}",
    headings: &[
        ("ID", "CONTAINER ID"),
        ("CPUPerc", "CPU %"),
        ("MemUsage", "MEM USAGE / LIMIT"),
        ("MemPerc", "MEM %"),
        ("NetIO", "NET I/O"),
        ("BlockIO", "BLOCK I/O"),
    ],
};
const VOLUMES: Listing = Listing { columns: "{{.Driver}}\t{{.Name}}", headings: &[("Name", "VOLUME NAME")] };
const CONFIG_FILES: &str = "com.docker.compose.project.config_files";

impl Compose<'_> {
    pub(super) async fn ls(&self, ls: &Ls) -> Result<()> {
        let pattern = |(key, pattern): &(String, String)| match key.as_str() {
            "name" => regex_lite::Regex::new(pattern).map_err(|cause| Error::usage(format!("`--filter`: {cause}"))),
            _ => Err(Error::usage(format!("there is no filter `{key}`")).with_hint("write name=PATTERN")),
        };
        let patterns: Vec<_> = ls.filter.iter().map(pattern).collect::<Result<_>>()?;
        let all = self.session.engine.all_containers(&self.session.source).await;
        let mut projects: Map<Vec<Container>> = Map::new();
        for container in all.map_err(|error| error.with_hint("`octoctl ls` works on any operator"))? {
            let is_named = patterns.is_empty() || patterns.iter().any(|pattern| pattern.is_match(&container.project));
            if is_named && (ls.all || container.state.is_live()) {
                projects.entry(container.project.clone()).or_default().push(container);
            }
        }
        if ls.quiet {
            return self.lines(projects.keys());
        }
        let rows = projects.iter().map(|(name, containers)| [name.clone(), counts(containers), files(containers)]);
        match ls.format {
            Layout::Json => self.console.json_line(&Vec::from_iter(
                rows.map(|[name, status, files]| json!({"Name": name, "Status": status, "ConfigFiles": files})),
            )),
            Layout::Table => self.table("NAME\tSTATUS\tCONFIG FILES", rows.map(|row| row.join("\t"))),
        }
    }

    /// A table of Compose's own, as opposed to the docker CLI's.
    pub(super) fn table(&self, headings: &str, rows: impl Iterator<Item = String>) -> Result<()> {
        self.text(&align(&Vec::from_iter([headings.to_owned()].into_iter().chain(rows)).join("\n"), 20, 3))
    }

    pub(super) async fn top(&self, services: &[String]) -> Result<()> {
        let deployment = self.attach(services).await?;
        let mut filter = only(services);
        filter.one_offs = true;
        let mut containers = deployment.containers(&filter).await?;
        containers.retain(|container| container.state.is_live());
        let tables = try_join_all(containers.iter().map(|container| deployment.top(container))).await?;
        let Some(first) = tables.first() else { return Ok(()) };
        let mut text = format!("SERVICE\t#\t{}\n", first.titles.join("\t"));
        for (container, table) in containers.iter().zip(&tables) {
            text.extend(
                table
                    .rows
                    .iter()
                    .map(|row| format!("{}\t{}\t{}\n", container.service, container.number, row.join("\t"))),
            );
        }
        self.text(&align(&text, 4, 2))
    }

    pub(super) async fn stats(&self, stats: &Stats) -> Result<()> {
        let services = stats.service.as_slice();
        let deployment = self.attach(services).await?;
        let mut filter = only(services);
        filter.orphans = true;
        filter.one_offs = true;
        while !self.console.is_closed() {
            let mut containers = deployment.containers(&filter).await?;
            containers.retain(|container| stats.all || container.state.is_live());
            let mut rows = vec![];
            for (container, usage) in
                containers.iter().zip(join_all(containers.iter().map(|it| deployment.usage(it))).await)
            {
                match usage {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    usage => rows.push(usage_row(container, &usage?, stats.no_trunc)),
                }
            }
            let text = STATS.render(
                &stats.template.format,
                &usage_row(&Container::default(), &Usage::default(), false),
                &rows,
            )?;
            if stats.no_stream {
                return self.text(&text);
            }
            if self.console.is_terminal() {
                self.console.write("\x1b[H\x1b[2J")?;
            }
            self.text(&text)?;
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
        Ok(())
    }

    pub(super) async fn volumes(&self, volumes: &Volumes) -> Result<()> {
        let services = &volumes.services.names;
        let found = self.attach(services).await?.volumes(services).await?;
        if volumes.quiet {
            return self.lines(found.iter().map(|volume| &volume.name));
        }
        let rows = Vec::from_iter(found.iter().map(volume_row));
        self.text(&VOLUMES.render(&volumes.template.format, &volume_row(&VolumeSummary::default()), &rows)?)
    }
}

/// Such as `exited(1), running(2)`.
fn counts(containers: &[Container]) -> String {
    let mut counts: Map<usize> = Map::new();
    containers.iter().for_each(|container| *counts.entry(container.state.to_string()).or_default() += 1);
    Vec::from_iter(counts.iter().map(|(state, count)| format!("{state}({count})"))).join(", ")
}

fn files(containers: &[Container]) -> String {
    let mut all: Vec<String> = vec![];
    for container in containers {
        let labelled = container.labels.get(CONFIG_FILES).filter(|files| !files.is_empty());
        let of_origin =
            container.origin.iter().flat_map(|it| it.files.iter().map(|file| it.dir.join(file).display().to_string()));
        let own: Vec<String> =
            labelled.map_or_else(|| of_origin.collect(), |files| files.split(',').map(str::to_owned).collect());
        all.extend(Vec::from_iter(own.into_iter().filter(|file| !all.contains(file))));
    }
    all.join(",")
}

fn usage_row(container: &Container, usage: &Usage, is_whole: bool) -> Row {
    let id = &container.instance.id;
    let share = if usage.memory_limit == 0 { 0.0 } else { usage.memory as f64 / usage.memory_limit as f64 * 100.0 };
    let fields = json!({
        "Container": id,
        "ID": if is_whole { id } else { short_id(id) },
        "Name": container.name,
        "CPUPerc": format!("{:.2}%", usage.cpu_percent),
        "MemUsage": format!("{} / {}", binary_size(usage.memory), binary_size(usage.memory_limit)),
        "MemPerc": format!("{share:.2}%"),
        "NetIO": format!("{} / {}", decimal_size(usage.received), decimal_size(usage.sent)),
        "BlockIO": format!("{} / {}", decimal_size(usage.read), decimal_size(usage.written)),
        "PIDs": usage.tasks.to_string(),
    });
    Row { fields, labels: container.labels.clone() }
}

fn volume_row(volume: &VolumeSummary) -> Row {
    let mut fields = json!({"Name": volume.name, "Driver": volume.driver, "Scope": volume.scope,
        "Mountpoint": volume.mountpoint, "Labels": joined_labels(&volume.labels)});
    for unknown in ["Availability", "Group", "Links", "Size", "Status"] {
        fields[unknown] = "N/A".into();
    }
    Row { fields, labels: volume.labels.clone() }
}
