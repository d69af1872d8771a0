//! The finalizer: takes a deleted Stack's services down in order, and keeps its volumes.

use kube::api::ObjectMeta;
use octo_core::engine::DownOptions;
use octo_core::{ErrorKind, Result};

use super::definitions::Stack;
use super::dispatch::Shared;
use super::resources::Meta;
use super::status::Verdict;
use super::tenant::Tenant;
use super::worker::{Board, in_turn};
use crate::api::{Api, Kind, Marks};
use crate::names::PART_OF;

pub(super) async fn remove(board: &mut Board<'_>, stack: &Stack) -> Result<()> {
    let (shared, meta) = (board.shared, &stack.metadata);
    if !meta.has_finalizer() {
        return Ok(());
    }
    if !is_orphaning(shared, meta).await? {
        board.show(&Verdict::Deleting, None, None, |_| {}).await?;
        let mut everything = DownOptions::default();
        everything.remove_orphans = true;
        match in_turn(shared, async { Tenant::attach(shared, stack, None).await?.take_down(&everything).await }).await {
            Ok(_) => shared.news.tell(meta, "Removed", "the services were removed; volumes and their secrets stay"),
            Err(error) if matches!(error.kind(), ErrorKind::Locked | ErrorKind::Unavailable) && !is_doomed(&error) => {
                return Err(error);
            }
            // Holding on would only keep the Stack, and perhaps its namespace, from ever going.
            Err(error) => shared.news.warn(meta, "Abandoned", &format!("{error}; the cluster removes what is left")),
        }
    }
    Ok(shared.resources.set_finalizer(meta, false).await?)
}

/// Whether the namespace is going too, so that no lock can be had in it.
fn is_doomed(error: &octo_core::Error) -> bool {
    error.key() == Some("namespace")
}

/// Whether it was deleted with `--cascade=orphan`. The mark of that goes once the cluster has taken the owner
/// reference off its objects, and so off its lock.
async fn is_orphaning(shared: &Shared, stack: &ObjectMeta) -> Result<bool> {
    if stack.finalizers.iter().flatten().any(|finalizer| finalizer == "orphan") {
        return Ok(true);
    }
    let api = Api::new(shared.resources.0.access.clone(), stack.home());
    let locks = api.list_metadata(Kind::Lease, &format!("{PART_OF}={}", stack.name())).await?;
    Ok(!locks.is_empty() && !locks.iter().any(|lock| lock.is_owned_by(stack.uid())))
}
