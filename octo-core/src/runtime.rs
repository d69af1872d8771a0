//! The tokio runtime that an engine's connections, timers and tasks belong to.
//!
//! A connection makes progress only while the runtime that opened it is driven. A caller's may be idle or gone by the
//! time another thread uses the same handle, so the engine doesn't use it.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use futures::Stream;
use tokio::runtime::{Builder, Handle};

static SHARED: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    let runtime = Builder::new_multi_thread().worker_threads(2).thread_name("octocompose").enable_all().build();
    runtime.expect("the system has no thread or descriptor left")
});

/// By default the one that all engines of this process share. It is started when it is first needed.
#[derive(Clone, Default)]
pub(crate) struct Runtime(Option<Handle>);

impl Runtime {
    pub fn given(handle: Handle) -> Self {
        Self(Some(handle))
    }

    pub fn handle(&self) -> &Handle {
        self.0.as_ref().unwrap_or_else(|| SHARED.handle())
    }

    /// A future or stream that any executor can poll, and whose resources are this runtime's.
    pub fn host<T>(&self, work: T) -> Hosted<T> {
        // Boxed, or every caller's future would be as large, and a debug build's stack too small.
        Hosted { work: Some(Box::pin(work)), handle: self.handle().clone() }
    }
}

pub(crate) struct Hosted<T> {
    /// Taken only by the drop.
    work: Option<Pin<Box<T>>>,
    handle: Handle,
}

impl<T: Future> Future for Hosted<T> {
    type Output = T::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T::Output> {
        let Self { work, handle } = self.get_mut();
        let _entered = handle.enter();
        work.as_mut().map_or(Poll::Pending, |work| work.as_mut().poll(context))
    }
}

impl<T: Stream> Stream for Hosted<T> {
    type Item = T::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T::Item>> {
        let Self { work, handle } = self.get_mut();
        let _entered = handle.enter();
        work.as_mut().map_or(Poll::Ready(None), |work| work.as_mut().poll_next(context))
    }
}

impl<T> Drop for Hosted<T> {
    fn drop(&mut self) {
        // Work that is dropped half way spawns its clean-up, such as the release of a lock.
        let _entered = self.handle.enter();
        self.work = None;
    }
}
