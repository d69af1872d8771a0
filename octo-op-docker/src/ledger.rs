//! What every caller must know and the engine has no place for, since labels can't be changed. It is in the store.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use octo_core::code::{Access, Item};
use octo_core::model::Map;
use octo_core::store::Store;
use octo_core::{Error, ErrorKind, Result, text};
use serde::{Deserialize, Serialize};

use crate::anonymous::Detached;
use crate::locked;
use crate::notes::Topic;
use crate::project::Project;

const KEY: &str = "ledger";

/// Fields are only ever added.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Ledger {
    /// By the hash of a container's id: when the run began that we stopped, or are stopping.
    stopped: Map<String>,
    /// By name: the anonymous volumes of the containers that we removed.
    pub detached: Map<Detached>,
    /// By id: the parcels that have arrived whole, each with what it is a version of.
    pub parcels: Map<String>,
    /// By id: those of them that are files which a service may write to.
    pub writable: Map<Writable>,
    /// By bound source: the path of the engine's host that stands for it.
    pub places: Map<PathBuf>,
    /// By volume: which creation of it is meant, and the parcel that was last laid over it.
    pub laid: Map<(Option<String>, String)>,
    /// By volume that has replaced files which a replica may have open: the folder that it stands for.
    pub shelved: Map<String>,
    /// By id: Compose's containers that count as ours.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub adopted: Map<crate::labels::Record>,
}

/// A file as it was sent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Writable {
    pub name: String,
    pub access: Access,
    pub item: Item,
}

impl Ledger {
    pub fn note_stop(&mut self, container: &str, started: &str) {
        self.stopped.insert(text::sha256(container), started.to_owned());
    }

    pub fn forget_stops_but_of(&mut self, containers: &[String]) {
        let kept: Vec<String> = containers.iter().map(text::sha256).collect();
        self.stopped.retain(|container, _| kept.contains(container));
    }

    /// Whether we have asked for the end of the container's present or last run.
    pub fn has_stopped(&self, container: &str, state: &bollard::models::ContainerState) -> bool {
        // The first release noted when the run ended.
        let times = [&state.started_at, &state.finished_at.clone().filter(|_| state.running != Some(true))];
        self.stopped
            .get(&text::sha256(container))
            .is_some_and(|noted| times.iter().any(|it| it.as_ref() == Some(noted)))
    }
}

type Change = Arc<dyn Fn(&mut Ledger) + Send + Sync>;

/// The changes that have yet to be stored. Those that are made side by side go in one request.
#[derive(Default)]
pub(crate) struct Unsaved {
    changes: Mutex<Vec<Change>>,
    saving: tokio::sync::Mutex<()>,
}

impl Project {
    /// The ledger as it has been at some time `since`.
    pub async fn ledger_since(&self, since: Instant) -> Result<Ledger> {
        let changes = locked(&self.unsaved.changes).clone();
        let mut ledger = self.stored_ledger(since).await?;
        self.add_earlier_notes(&mut ledger);
        changes.iter().for_each(|change| change(&mut ledger));
        Ok(ledger)
    }

    pub async fn ledger(&self) -> Result<Ledger> {
        self.ledger_since(Instant::now()).await
    }

    async fn stored_ledger(&self, since: Instant) -> Result<Ledger> {
        match self.value_since(KEY, since).await {
            // Damage must not keep services from being seen and stopped.
            Err(error) if error.kind() == ErrorKind::State => Ok(Ledger::default()),
            stored => Ok(stored?.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()),
        }
    }

    /// Stores a change, which must do no harm if it is made twice.
    pub async fn edit_ledger(&self, change: impl Fn(&mut Ledger) + Send + Sync + 'static) -> Result<()> {
        locked(&self.unsaved.changes).push(Arc::new(change));
        let _turn = self.unsaved.saving.lock().await;
        let changes = locked(&self.unsaved.changes).clone();
        if changes.is_empty() {
            return Ok(());
        }
        let stored = self.stored_ledger(Instant::now()).await?;
        let mut ledger = stored.clone();
        self.add_earlier_notes(&mut ledger);
        changes.iter().for_each(|change| change(&mut ledger));
        if ledger != stored {
            self.put(KEY, &serde_json::to_vec(&ledger).map_err(Error::state)?).await?;
        }
        locked(&self.unsaved.changes).drain(..changes.len());
        [Topic::Stopped, Topic::Anonymous].into_iter().try_for_each(|topic| self.notes.forget_all(topic))
    }

    /// As [`Project::edit_ledger`], for work that must go on even with a full disk.
    pub async fn try_edit_ledger(&self, change: impl Fn(&mut Ledger) + Send + Sync + 'static) -> Result<()> {
        self.edit_ledger(change)
            .await
            .or_else(|error| if error.kind() == ErrorKind::State { Ok(()) } else { Err(error) })
    }

    /// Moves what the first release kept in the state folder.
    pub async fn move_earlier_notes(&self) -> Result<()> {
        let mut earlier = Ledger::default();
        self.add_earlier_notes(&mut earlier);
        if earlier == Ledger::default() { Ok(()) } else { self.edit_ledger(|_| {}).await }
    }

    fn add_earlier_notes(&self, ledger: &mut Ledger) {
        for (container, ended) in self.notes.by_hash(Topic::Stopped) {
            ledger.stopped.entry(container).or_insert(ended);
        }
        for note in self.notes.all(Topic::Anonymous).into_iter().filter(|note| !note.is_empty()) {
            let volume = serde_json::from_str(&note).unwrap_or(Detached { name: note, owner: None });
            ledger.detached.entry(volume.name.clone()).or_insert(volume);
        }
    }
}
