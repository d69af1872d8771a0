//! The engine's side of a store that an operator program keeps.

use std::sync::Arc;

use octo_core::store::{Lock, Store};
use octo_core::{Result, async_trait};
use serde::de::IgnoredAny;

use super::client::Program;
use super::connection::Call;
use super::wire::{Bytes, Request};

pub(super) struct RemoteStore(pub Arc<Program>);

#[async_trait]
impl Store for RemoteStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.call::<Option<Bytes>>(Request::Get { key: key.into() }).await?.map(|content| content.0))
    }

    async fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        self.0.order(Request::Put { key: key.into(), content: Bytes(content.to_vec()) }).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.0.order(Request::Delete { key: key.into() }).await
    }

    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>> {
        let (IgnoredAny, call) = self.0.hold(Request::Lock { holder: holder.into() }).await?;
        Ok(Box::new(RemoteLock(call)))
    }
}

struct RemoteLock(Call);

#[async_trait]
impl Lock for RemoteLock {
    async fn release(self: Box<Self>) {
        let _ = self.0.connection.call::<IgnoredAny>(&Request::Unlock { lock: self.0.id }).await;
    }

    async fn lost(&self) {
        // The end of the program loses the lock too.
        let _ = self.0.connection.call::<IgnoredAny>(&Request::Lost { lock: self.0.id }).await;
    }
}
