//! `ls`.

use std::path::PathBuf;
use std::time::Duration;

use futures::StreamExt;
use octo_core::engine::Listing;
use octo_core::operator::State;
use octo_core::ssh::Address;
use octo_core::{Deployment, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Session;
use crate::args::Json;
use crate::console::table::{cell, table};

/// How long it waits for one backend.
const GLANCE: Duration = Duration::from_secs(10);
const UNREACHABLE: &str = "unreachable";
const NOT_SELECTED: &str = "not selected";

#[derive(Serialize, Deserialize)]
struct Row {
    project: String,
    destination: String,
    dir: String,
    state_dir: PathBuf,
    state: String,
}

impl Row {
    fn new(listing: Listing, state: String) -> Self {
        let Listing { project, destination, dir, state_dir, .. } = listing;
        Self { project, destination, dir: dir.to_string_lossy().into_owned(), state_dir, state }
    }
}

impl Session {
    pub(super) async fn list(&self, json: Json) -> Result<()> {
        let rows = self.rows().await;
        if json.on {
            return self.console.json(&rows);
        }
        let rows = rows.iter().map(|row| [&row.project, &row.state, &row.destination, &row.dir].map(cell));
        self.console.write(table(["PROJECT", "STATE", "DESTINATION", "FOLDER"], rows, self.console.palette()))
    }

    async fn rows(&self) -> Vec<Row> {
        let mut found = vec![];
        let mut servers = vec![];
        let (at_destination, of_processes) =
            tokio::join!(timeout(GLANCE, self.engine.deployments_at(&self.source)), self.server_of_processes());
        servers.extend(of_processes);
        match at_destination {
            Ok(Ok(at_destination)) => found.extend(at_destination.into_iter().map(|(listing, it)| (listing, Ok(it)))),
            Ok(Err(error)) if let Some(server) = error.server() => servers = vec![server],
            // A server of processes needs no Docker.
            Ok(Err(error)) if error.kind() == ErrorKind::Unsupported && !servers.is_empty() => {}
            Ok(Err(error)) => self.console.warn(&error),
            Err(_) => self.console.warn(&octo_core::Error::unavailable("the destination doesn't answer")),
        }
        for listing in self.engine.deployments() {
            found.retain(|(other, _)| other.state_dir != listing.state_dir);
            let opened = self.engine.reopen(&listing.state_dir).await;
            let server = opened.as_ref().err().and_then(octo_core::Error::server);
            servers.extend(server.filter(|server| !servers.contains(server)));
            found.push((listing, opened));
        }
        let mut rows = vec![];
        for server in servers {
            if let Some(theirs) = self.rows_on(&server).await {
                found.retain(|(_, opened)| {
                    opened.as_ref().err().and_then(octo_core::Error::server).as_ref() != Some(&server)
                });
                rows.extend(theirs);
            }
        }
        let glances = Vec::from_iter(found.into_iter().map(|(listing, opened)| glance(listing, opened)));
        rows.extend(futures::stream::iter(glances).buffered(16).collect::<Vec<_>>().await);
        rows.sort_by(|one, other| (&one.project, &one.destination).cmp(&(&other.project, &other.destination)));
        rows
    }

    /// The server that the options name, if it may have processes beside its containers.
    #[cfg(feature = "baremetal")]
    async fn server_of_processes(&self) -> Option<Address> {
        let address = self.engine.server_in(&self.source)?;
        let has_octoctl = octo_op_baremetal::server::has_octoctl(&address, self.engine.environment());
        timeout(GLANCE, has_octoctl).await.unwrap_or_default().then_some(address)
    }

    #[cfg(not(feature = "baremetal"))]
    async fn server_of_processes(&self) -> Option<Address> {
        None
    }

    /// The stacks of processes on a server.
    #[cfg(feature = "baremetal")]
    async fn rows_on(&self, address: &Address) -> Option<Vec<Row>> {
        let server = self.server(address.clone(), self.engine.pack_nothing(address));
        server.ask(&["ls", "--json"]).await.inspect_err(|error| self.console.warn(error)).ok()
    }

    #[cfg(not(feature = "baremetal"))]
    async fn rows_on(&self, _: &Address) -> Option<Vec<Row>> {
        None
    }
}

async fn glance(listing: Listing, opened: Result<Deployment>) -> Row {
    Row::new(listing, counts(opened).await)
}

/// How many of a deployment's services are in each state.
async fn counts(opened: Result<Deployment>) -> String {
    // The caller's variables or context lead to another engine or cluster now, so this one wasn't asked.
    if opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Usage) {
        return NOT_SELECTED.into();
    }
    let status = async { opened?.status(&[]).await };
    let Ok(Ok(status)) = timeout(GLANCE, status).await else { return UNREACHABLE.into() };
    let counts = State::ALL.iter().filter_map(|state| {
        let count = status.services.iter().filter(|service| service.state == *state).count();
        (count > 0).then(|| format!("{count} {state}"))
    });
    counts.collect::<Vec<_>>().join(", ")
}
