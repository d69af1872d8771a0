//! Follows a collection: a listing, then its changes, and a new listing whenever changes may have been missed.

use std::sync::Arc;
use std::time::Duration;

use futures::{AsyncBufReadExt, StreamExt};
use octo_core::Backoff;
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::dispatch::Shared;
use super::resources::{Brief, Collection, Meta};
use crate::api::Reply;

/// The server ends a watch after this many seconds, so one that is silent for longer has lost its connection.
const LIFE: u64 = 240;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) enum Change {
    /// All that exist, in this namespace or in all.
    Listed(Option<String>, Vec<Meta>),
    Written(Meta),
    Deleted(Meta),
}

#[derive(Deserialize)]
struct Line {
    #[serde(rename = "type")]
    kind: String,
    object: Brief,
}

pub(super) async fn follow(shared: Arc<Shared>, collection: Collection, tell: impl Fn(Change) + Sync) {
    let mut backoff = super::backoff(1, LONGEST_PAUSE);
    loop {
        if let Err(refusal) = follow_once(&shared, &collection, &tell, &mut backoff).await
            && backoff.is_fresh()
        {
            shared.reporter.warn(refusal.error.context(format!("can't watch {}", collection.path)));
        }
        backoff.wait().await;
    }
}

/// Returns when a new listing is needed.
async fn follow_once(
    shared: &Shared,
    collection: &Collection,
    tell: &(impl Fn(Change) + Sync),
    backoff: &mut Backoff,
) -> Reply<()> {
    let listing = shared.resources.list(collection).await?;
    let mut version = listing.metadata.resource_version;
    let all = listing.items.into_iter().flatten().map(|item| item.metadata).collect();
    tell(Change::Listed(collection.namespace.clone(), all));
    loop {
        let mut lines = Box::pin(shared.resources.watch(collection, &version, LIFE).await?).lines();
        backoff.reset();
        loop {
            let line = match timeout(Duration::from_secs(LIFE + 30), lines.next()).await {
                Ok(Some(Ok(line))) => serde_json::from_str::<Line>(&line).ok(),
                Ok(None) => break,
                _ => None,
            };
            // An error line says that the server no longer has the changes since `version`.
            let Some(Line { kind, object }) = line.filter(|line| line.kind != "ERROR") else { return Ok(()) };
            version.clone_from(&object.metadata.resource_version);
            match kind.as_str() {
                "BOOKMARK" => {}
                "DELETED" => tell(Change::Deleted(object.metadata)),
                _ => tell(Change::Written(object.metadata)),
            }
        }
        // A proxy that ends every watch at once must not be hammered.
        sleep(Duration::from_millis(100)).await;
    }
}
