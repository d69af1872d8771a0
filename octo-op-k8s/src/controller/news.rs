//! What happens to a Stack, as an Event on it and as a line of the controller's log.

use k8s_openapi::api::core::v1::{Event as Notice, EventSource};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use kube::api::{ObjectMeta, PartialObjectMetaExt};
use octo_core::Timestamp;
use octo_core::event::{Event, EventKind, Reporter};
use tokio::sync::mpsc;

use super::definitions::Stack;
use super::dispatch::Shared;
use super::resources::Meta;
use super::status::shorten;
use crate::api::{MANAGER, Marks, creating};

/// Events beyond this many that wait are only logged.
const BACKLOG: usize = 1000;
const MESSAGE_LIMIT: usize = 1000;

#[derive(Clone)]
pub(super) struct News {
    reporter: Reporter,
    events: mpsc::Sender<Notice>,
}

pub(super) struct Outbox(mpsc::Receiver<Notice>);

impl News {
    pub fn new(reporter: &Reporter) -> (Self, Outbox) {
        let (events, waiting) = mpsc::channel(BACKLOG);
        (Self { reporter: reporter.clone(), events }, Outbox(waiting))
    }

    pub fn tell(&self, stack: &ObjectMeta, reason: &str, message: &str) {
        self.send(stack, "Normal", reason, message);
    }

    pub fn warn(&self, stack: &ObjectMeta, reason: &str, message: &str) {
        self.send(stack, "Warning", reason, message);
    }

    /// Passes on what the engine tells of a whole stack. Kubernetes has events of its own for each pod.
    pub fn relay(&self, stack: &ObjectMeta, event: &Event) {
        match event.kind {
            EventKind::Updated => self.tell(stack, "Updated", &event.message),
            EventKind::Action => self.tell(stack, "Action", &event.message),
            EventKind::Failed => self.warn(stack, "Failed", &event.message),
            EventKind::RolledBack => self.warn(stack, "RolledBack", &event.message),
            _ => {}
        }
    }

    fn send(&self, stack: &ObjectMeta, kind: &str, reason: &str, message: &str) {
        let message = shorten(message, MESSAGE_LIMIT);
        // On one line, so that an author's text can't pass for another stack's news.
        self.reporter.note(format!("{}: {reason}: {}", stack.path(), message.replace('\n', " ")));
        let now = Some(Time(Timestamp::now()));
        let generate_name = Some(format!("{}-", stack.name()));
        let _ = self.events.try_send(Notice {
            metadata: ObjectMeta { generate_name, namespace: stack.namespace.clone(), ..ObjectMeta::default() },
            involved_object: stack.clone().into_response_partial::<Stack>().object_ref(&()),
            type_: Some(kind.to_owned()),
            reason: Some(reason.to_owned()),
            message: Some(message),
            source: Some(EventSource { component: Some(MANAGER.to_owned()), host: None }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Notice::default()
        });
    }
}

impl Outbox {
    pub async fn deliver(mut self, shared: &Shared) {
        while let Some(event) = &self.0.recv().await {
            let create = |client| async move {
                kube::Api::namespaced(client, event.metadata.home()).create(&creating(), event).await
            };
            // The log has it too, and the status says where things stand.
            let _ = shared.resources.0.call_once(create).await;
        }
    }
}
