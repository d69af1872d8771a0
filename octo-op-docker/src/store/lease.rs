//! The deployment's lock. A claim to it is a container that never runs, and whose name counts its holder's heartbeats.
//!
//! Whoever creates a claim and then lists no other has the lock. Of two who try at once, at least one sees the other.
//! A claim whose name stands still is removed by the next caller, so no two clocks are ever compared.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bollard::query_parameters::RenameContainerOptions;
use nix::errno::Errno;
use nix::unistd::Pid;
use octo_core::model::Map;
use octo_core::store::Lock;
use octo_core::{Backoff, Error, Result, text};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::client::status;
use crate::project::Project;
use crate::{labels, locked};

const HEARTBEAT: Duration = Duration::from_millis(500);
/// How long a claim must stand still to count as dead.
const EXPIRY: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
const AFTER_A_TIE: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500)).with_jitter();
/// How long the end of a command waits for an engine that has gone silent.
const RELEASE_LIMIT: Duration = Duration::from_secs(20);

/// The label [`labels::HOLDER`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Holder {
    words: String,
    /// Equal for two processes that can see each other.
    machine: Option<String>,
    process: i32,
}

impl Holder {
    fn is_known_dead(&self) -> bool {
        let is_here = self.machine.is_some() && self.machine == this_machine();
        is_here && nix::sys::signal::kill(Pid::from_raw(self.process), None) == Err(Errno::ESRCH)
    }
}

fn this_machine() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

struct Claim {
    id: String,
    name: String,
    holder: Holder,
}

pub(super) struct Lease {
    project: Arc<Project>,
    /// The claim's id, or its first name while that isn't known. Unset once it is removed.
    claim: Option<String>,
    lost: CancellationToken,
    heartbeat: Option<AbortOnDropHandle<()>>,
}

impl Project {
    async fn claims(&self) -> Result<Vec<Claim>> {
        let listed = self.list(vec![self.labelled(labels::LOCK)]).await?.into_iter();
        let claim = |it: bollard::models::ContainerSummary| {
            let holder = serde_json::from_str(it.labels?.get(labels::HOLDER)?).unwrap_or_default();
            Some(Claim { id: it.id?, name: it.names?.concat(), holder })
        };
        Ok(listed.filter_map(claim).collect())
    }

    pub(super) async fn take_lease(&self, holder: &str) -> Result<Lease> {
        let project = self.shared().ok_or_else(|| Error::failed("the operator is gone"))?;
        let holder = Holder { words: holder.to_owned(), machine: this_machine(), process: Pid::this().as_raw() };
        let labels = json!({labels::LOCK: self.name, labels::HOLDER: json!(holder).to_string()});
        let mut backoff = AFTER_A_TIE;
        loop {
            let (vacancy, _) = futures::join!(self.await_vacancy(), self.folder_of_projects());
            vacancy?;
            let name = format!("octocompose-lock-{}", text::random_id());
            let lost = CancellationToken::new();
            let mut lease = Lease { project: project.clone(), claim: Some(name.clone()), lost, heartbeat: None };
            let Some(id) = self.create_window(&name, labels.clone()).await? else { continue };
            lease.claim = Some(id.clone());
            if matches!(self.claims().await?.as_slice(), [only] if only.id == id) {
                *locked(&self.documents.claim) = Some(id.clone());
                let beat = beat(project, id, name, lease.lost.clone());
                lease.heartbeat = Some(AbortOnDropHandle::new(tokio::spawn(beat)));
                return Ok(lease);
            }
            self.delete(&id, false).await?;
            lease.claim = None;
            backoff.wait().await;
        }
    }

    /// Returns when there is no claim, and fails as soon as one shows that it is alive.
    async fn await_vacancy(&self) -> Result<()> {
        let mut first_seen: Map<(String, Instant)> = Map::new();
        loop {
            let asked = Instant::now();
            let mut is_vacant = true;
            for claim in self.claims().await? {
                let (name, since) = first_seen.entry(claim.id.clone()).or_insert((claim.name.clone(), Instant::now()));
                if claim.holder.is_known_dead() || (*name == claim.name && asked.duration_since(*since) > EXPIRY) {
                    self.delete(&claim.id, false).await?;
                } else if *name != claim.name {
                    return Err(Error::locked(&claim.holder.words));
                } else {
                    is_vacant = false;
                }
            }
            if is_vacant {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

async fn beat(project: Arc<Project>, id: String, name: String, lost: CancellationToken) {
    for count in 1_u64.. {
        tokio::time::sleep(HEARTBEAT).await;
        let Ok(api) = project.client.api() else { return };
        let renamed = api.rename_container(&id, RenameContainerOptions { name: format!("{name}-{count}") }).await;
        // Nobody takes the lock without removing this claim, so an engine that is only slow costs nothing.
        if renamed.is_err_and(|error| status(&error) == Some(404)) {
            return lost.cancel();
        }
    }
}

impl Lease {
    /// Stops holding the lock, and gives the work that removes its claim.
    fn give_up(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        let claim = self.claim.take()?;
        self.heartbeat = None;
        locked(&self.project.documents.claim).take_if(|held| *held == claim);
        let project = self.project.clone();
        // One that stays expires.
        Some(async move { drop(tokio::time::timeout(RELEASE_LIMIT, project.delete(&claim, false)).await) })
    }
}

#[async_trait]
impl Lock for Lease {
    async fn release(mut self: Box<Self>) {
        let project = self.project.clone();
        let settled = async {
            let _ = project.erase_earlier_secrets().await;
            // A write that needs no lock may be passing through the claim.
            project.documents.known.lock().await
        };
        let _idle = tokio::time::timeout(RELEASE_LIMIT, settled).await;
        if let Some(removal) = self.give_up() {
            removal.await;
        }
    }

    async fn lost(&self) {
        self.lost.cancelled().await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((removal, runtime)) = self.give_up().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(removal);
        }
    }
}
