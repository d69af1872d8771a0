//! `logs` and `events`.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use jiff::tz::TimeZone;
use octo_core::engine::ServiceLine;
use octo_core::operator::LogOptions;
use octo_core::{Deployment, Error, Result, Timestamp};
use serde_json::json;

use super::args::{Events, Lines, Logs};
use super::{Compose, index, only, services_of};
use crate::commands::{Printer, Tail};
use crate::console::style::one_line;

/// A container's name without its project's.
pub fn short_name<'a>(name: &'a str, project: &str) -> &'a str {
    let rest = name.strip_prefix(project).and_then(|rest| rest.strip_prefix('-'));
    rest.filter(|rest| rest.rsplit_once('-').is_some_and(|(_, number)| number.parse::<u32>().is_ok())).unwrap_or(name)
}

impl Compose<'_> {
    pub(super) fn printer(&self, deployment: &Deployment, lines: Lines, timestamps: bool) -> Printer {
        let project = deployment.project().to_owned();
        let mut printer = Printer::new(self.console, !lines.no_log_prefix, timestamps);
        printer.label = Box::new(move |line| format!("{} ", short_name(&line.instance, &project)));
        printer.time_digits = 9;
        printer
    }

    pub(super) async fn logs(&self, logs: &Logs) -> Result<()> {
        let named = &logs.services.names;
        let mut filter = only(named);
        filter.index = index(logs.index);
        if filter.index.is_some() && named.len() != 1 {
            return Err(Error::usage("`--index` needs exactly one service"));
        }
        let deployment = self.attach(named).await?;
        let containers = deployment.containers(&filter).await?;
        let services = services_of(&containers);
        if services.is_empty() {
            return Ok(());
        }
        let mut printer = self.printer(&deployment, logs.lines, logs.timestamps);
        printer.width =
            containers.iter().map(|it| short_name(&it.name, deployment.project()).len() + 1).max().unwrap_or(0);
        let mut options = LogOptions::default();
        options.since = logs.period.since;
        options.tail = logs.tail.filter(|lines| *lines < usize::MAX);
        let until = logs.period.until;
        let one = filter.index.and(containers.first()).map(|container| container.name.clone());
        let is_meant = move |line: &ServiceLine| {
            until.is_none_or(|until| line.line.time <= until)
                && one.as_ref().is_none_or(|name| **name == *line.instance)
        };
        let mut tail = Tail::new(&deployment, printer, options).of(&services).only(is_meant);
        tail.copy(false).await?;
        if logs.follow {
            let left = until
                .map_or(Duration::MAX, |until| Timestamp::now().duration_until(until).try_into().unwrap_or_default());
            // A backend that is lost is waited for.
            let all_have_ended = async {
                while deployment.exits(&services).try_for_each(|_| async { Ok(()) }).await.is_err() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            };
            tail.until_closed(tokio::time::timeout(left, all_have_ended)).await;
            tail.catch_up().await;
        }
        Ok(())
    }

    pub(super) async fn events(&self, events: &Events) -> Result<()> {
        let services = &events.services.names;
        let deployment = self.attach(services).await?;
        let mut stream = deployment.container_events(services, events.period.since, events.period.until).await?;
        while !self.console.is_closed()
            && let Some(event) = stream.next().await.transpose()?
        {
            if events.json {
                self.console.json_line(&json!({"time": event.time, "type": "container", "service": event.service,
                    "id": event.id, "action": event.action, "attributes": event.attributes}))?;
                continue;
            }
            let time = event.time.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S%.6f");
            let attributes =
                Vec::from_iter(event.attributes.iter().map(|(name, value)| format!("{name}={value}"))).join(", ");
            self.console.line(one_line(&format!("{time} container {} {} ({attributes})", event.action, event.id)))?;
        }
        Ok(())
    }
}
