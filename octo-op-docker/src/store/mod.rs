//! The deployment's store, at the engine: one history, one set of secrets and one lock, whoever calls.
//!
//! Each request for files costs the engine a process. So all documents are read at once, and then only checked by their
//! times, and what is stored side by side goes in one request.

mod bundle;
mod direct;
mod folder;
mod lease;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use async_trait::async_trait;
use octo_core::model::Map;
use octo_core::store::{Lock, Store};
use octo_core::{Error, Result, Timestamp, text};

use self::bundle::{Blob, Bundle, Content, Fault, Pair};
pub(crate) use self::folder::{File, is_folder, modified_at, unpack};
use self::folder::{Reader, Stored};
use crate::locked;
use crate::project::Project;

const DOCUMENTS: &str = "documents";
/// A larger value gets a file of its own.
const LARGEST_BUNDLED: usize = 256 << 10;

/// What an operator knows of its store.
#[derive(Default)]
pub(crate) struct Documents {
    /// Held during each request, so that there is one at a time.
    known: tokio::sync::Mutex<Option<Known>>,
    /// An edit is gone when its caller is, so that it can't overwrite a later one.
    waiting: Mutex<Vec<Weak<Edit>>>,
    /// The container that stands for the lock, while that is held. Writes go through it, so they fail if it is lost.
    claim: Mutex<Option<String>>,
    reader: Mutex<Option<Reader>>,
}

struct Known {
    groups: Map<Pair>,
    read_at: Instant,
    /// When each group was last found unchanged.
    checked_at: Map<Instant>,
}

struct Edit {
    key: String,
    value: Option<Vec<u8>>,
    result: OnceLock<Result<()>>,
}

/// Keys with the same first word are kept together.
fn group_of(key: &str) -> &str {
    key.split('-').next().unwrap_or(key)
}

fn slot_path(group: &str, slot: usize) -> String {
    format!("{DOCUMENTS}/{group}.{slot}.tgz")
}

fn blob_path(group: &str, number: u32) -> String {
    format!("blobs/{group}.{number}")
}

impl Project {
    async fn read_documents(&self) -> Result<Known> {
        let known = self.read_documents_once().await?;
        // Each file of a pair may have been caught in another write.
        match known.groups.values().any(|pair| pair.current() == Err(Fault::Damaged)) {
            true => self.read_documents_once().await,
            false => Ok(known),
        }
    }

    async fn read_documents_once(&self) -> Result<Known> {
        let read_at = Instant::now();
        let mut groups: Map<Pair> = Map::new();
        for file in self.read_all_stored(DOCUMENTS).await? {
            let name = file.name.trim_start_matches(DOCUMENTS).trim_start_matches('/');
            let Some((group, _)) = name.split_once('.') else { continue };
            let Some(slot) = (0..2).find(|slot| slot_path(group, *slot) == file.name) else { continue };
            groups.entry(group.to_owned()).or_default().0[slot] = Some((file.stamp(), Content::decode(&file.content)));
        }
        Ok(Known { groups, read_at, checked_at: Map::new() })
    }

    /// What is known, with `group` as it has been at some time `since`.
    async fn refresh<'a>(&self, known: &'a mut Option<Known>, group: &str, since: Instant) -> Result<&'a mut Known> {
        if let Some(known) = known.as_mut().filter(|it| *it.checked_at.get(group).unwrap_or(&it.read_at) < since) {
            let pair = known.groups.get(group).cloned().unwrap_or_default();
            let asked = Instant::now();
            let spare = pair.spare();
            if self.stamp_of(&slot_path(group, spare)).await? == pair.0[spare].as_ref().map(|(stamp, _)| *stamp) {
                known.checked_at.insert(group.to_owned(), asked);
            } else {
                *known = self.read_documents().await?;
            }
        }
        match known {
            Some(known) => Ok(known),
            None => Ok(known.insert(self.read_documents().await?)),
        }
    }

    async fn current(&self, known: &Known, group: &str) -> Result<Bundle> {
        let fault = match known.groups.get(group).map_or(Ok(None), Pair::current) {
            Ok(bundle) => return Ok(bundle.cloned().unwrap_or_default()),
            Err(fault) => fault,
        };
        let files = format!("{} on the engine's host", self.host_path(&format!("{DOCUMENTS}/{group}.*")).await?);
        Err(match fault {
            Fault::Damaged => Error::state(format!("{files} are damaged")).with_hint(
                "restore them from a backup, or remove them and run `octoctl start`; running services and volumes are kept",
            ),
            Fault::Newer(format) => Error::state(format!("{files} have format {format}, which this version can't read"))
                .with_hint("use the newer octoctl that wrote them"),
        })
    }

    /// The value of `key` as it has been at some time `since`.
    pub async fn value_since(&self, key: &str, since: Instant) -> Result<Option<Vec<u8>>> {
        let group = group_of(key);
        let mut known = self.documents.known.lock().await;
        let mut bundle = self.current(self.refresh(&mut known, group, since).await?, group).await?;
        while let Some(blob) = bundle.blobs.get(key).cloned() {
            let path = blob_path(group, blob.number);
            let content = self.read_stored(&path).await?.map(|file| file.content).unwrap_or_default();
            if text::sha256(&content) == blob.sha256 {
                return Ok(Some(content));
            }
            // Another caller may have replaced it meanwhile.
            bundle = self.current(self.refresh(&mut known, group, Instant::now()).await?, group).await?;
            if bundle.blobs.get(key) == Some(&blob) {
                return Err(Error::state(format!("{} on the engine's host is damaged", self.host_path(&path).await?)));
            }
        }
        Ok(bundle.values.remove(key))
    }

    async fn edit(&self, key: &str, value: Option<Vec<u8>>) -> Result<()> {
        let edit = Arc::new(Edit { key: key.to_owned(), value, result: OnceLock::new() });
        locked(&self.documents.waiting).push(Arc::downgrade(&edit));
        // Others that are made at this moment join the same request.
        tokio::task::yield_now().await;
        let mut known = self.documents.known.lock().await;
        if let Some(result) = edit.result.get() {
            return result.clone();
        }
        let edits: Vec<Arc<Edit>> = {
            let mut waiting = locked(&self.documents.waiting);
            waiting.retain(|edit| edit.upgrade().is_some_and(|edit| edit.result.get().is_none()));
            waiting.iter().filter_map(Weak::upgrade).collect()
        };
        let result = self.write_edits(&mut known, &edits).await;
        edits.iter().for_each(|edit| drop(edit.result.set(result.clone())));
        result
    }

    async fn write_edits(&self, known: &mut Option<Known>, edits: &[Arc<Edit>]) -> Result<()> {
        let began = Instant::now();
        let mut request = Request::default();
        for group in BTreeSet::from_iter(edits.iter().map(|edit| group_of(&edit.key))) {
            let known = self.refresh(known, group, began).await?;
            let before = self.current(known, group).await?;
            let pair = known.groups.get(group).cloned().unwrap_or_default();
            let mut bundle = before.clone();
            let mut taken = pair.blob_numbers();
            for Edit { key, value, .. } in edits.iter().map(AsRef::as_ref).filter(|it| group_of(&it.key) == group) {
                bundle.values.remove(key);
                bundle.blobs.remove(key);
                match value {
                    Some(value) if value.len() > LARGEST_BUNDLED => {
                        let number = (0..).find(|number| taken.insert(*number)).unwrap_or_default();
                        request.add_blob(group, number, value);
                        bundle.blobs.insert(key.clone(), Blob { number, sha256: text::sha256(value) });
                    }
                    Some(value) => drop(bundle.values.insert(key.clone(), value.clone())),
                    None => {}
                }
            }
            if !bundle.has_content_of(&before) {
                request.replace(group, pair, bundle)?;
            }
        }
        self.send(known, request).await
    }

    /// Overwrites the earlier copy of the secrets if some were deleted. Otherwise it stays, in case the power fails.
    async fn erase_earlier_secrets(&self) -> Result<()> {
        const SECRETS: &str = "secrets";
        let mut known = self.documents.known.lock().await;
        let with_earlier_copy = |known: &Known| {
            let pair = known.groups.get(SECRETS)?;
            let bundle = pair.current().ok()??;
            let size = |bundle: &Bundle| bundle.values.values().map(Vec::len).sum::<usize>();
            (size(pair.whole(pair.spare())?) > size(bundle)).then(|| (pair.clone(), bundle.clone()))
        };
        if known.as_ref().and_then(with_earlier_copy).is_none() {
            return Ok(());
        }
        let present = self.refresh(&mut known, SECRETS, Instant::now()).await?;
        let Some((pair, bundle)) = with_earlier_copy(present) else { return Ok(()) };
        let mut request = Request::default();
        request.replace(SECRETS, pair, bundle)?;
        self.send(&mut known, request).await
    }

    async fn send(&self, known: &mut Option<Known>, request: Request) -> Result<()> {
        if request.written.is_empty() {
            return Ok(());
        }
        let claim = locked(&self.documents.claim).clone();
        self.write_stored(claim.as_deref(), &request.files).await?;
        known.iter_mut().for_each(|known| known.groups.extend(request.written.clone()));
        Ok(())
    }
}

/// Files to write, in order, and what the groups will then be.
#[derive(Default)]
struct Request {
    files: Vec<Stored>,
    written: Map<Pair>,
}

impl Request {
    fn add_blob(&mut self, group: &str, number: u32, content: &[u8]) {
        let modified = Timestamp::now().as_second().unsigned_abs();
        self.files.push(Stored { name: blob_path(group, number), modified, content: content.to_owned() });
    }

    fn replace(&mut self, group: &str, mut pair: Pair, mut bundle: Bundle) -> Result<()> {
        // By the clock, so that a history which was begun anew repeats no stamp.
        bundle.sequence = Timestamp::now().as_second().unsigned_abs().max(bundle.sequence + 1);
        let slot = pair.spare();
        let content = bundle.encode().map_err(Error::failed)?;
        let file = Stored { name: slot_path(group, slot), modified: bundle.sequence, content };
        let blobs = pair.blob_numbers();
        pair.0[slot] = Some((file.stamp(), Content::Whole(bundle)));
        self.files.push(file);
        blobs.difference(&pair.blob_numbers()).for_each(|number| self.add_blob(group, *number, b""));
        self.written.insert(group.to_owned(), pair);
        Ok(())
    }
}

#[async_trait]
impl Store for Project {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.value_since(key, Instant::now()).await
    }

    async fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        self.edit(key, Some(content.to_owned())).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.edit(key, None).await
    }

    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>> {
        // The holder's first wish is the state, so that is fetched meanwhile.
        let (lease, _) = futures::join!(self.take_lease(holder), self.value_since("state", self.opened_at));
        let lease = lease?;
        if let Ok(Some(direct)) = self.direct().await {
            direct.remove_drafts();
        }
        // On a full disk they stay where they are, and are found there.
        let _ = self.move_earlier_notes().await;
        Ok(Box::new(lease))
    }
}
