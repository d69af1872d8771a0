//! What happens to a Stack, as an Event on it and as a line of the controller's log.

use std::sync::Arc;

use octo_core::Timestamp;
use octo_core::event::{Event, EventKind, Reporter};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::dispatch::Shared;
use super::resources::{Meta, STACKS};
use super::status::shorten;
use crate::api::MANAGER;
use crate::json::Json;

/// Events beyond this many that wait are only logged.
const BACKLOG: usize = 1000;
const MESSAGE_LIMIT: usize = 1000;

#[derive(Clone)]
pub(super) struct News {
    reporter: Reporter,
    events: mpsc::Sender<Value>,
}

pub(super) struct Outbox(mpsc::Receiver<Value>);

impl News {
    pub fn new(reporter: &Reporter) -> (Self, Outbox) {
        let (events, waiting) = mpsc::channel(BACKLOG);
        (Self { reporter: reporter.clone(), events }, Outbox(waiting))
    }

    pub fn tell(&self, stack: &Meta, reason: &str, message: &str) {
        self.send(stack, "Normal", reason, message);
    }

    pub fn warn(&self, stack: &Meta, reason: &str, message: &str) {
        self.send(stack, "Warning", reason, message);
    }

    /// Passes on what the engine tells of a whole stack. Kubernetes has events of its own for each pod.
    pub fn relay(&self, stack: &Meta, event: &Event) {
        match event.kind {
            EventKind::Updated => self.tell(stack, "Updated", &event.message),
            EventKind::Action => self.tell(stack, "Action", &event.message),
            EventKind::Failed => self.warn(stack, "Failed", &event.message),
            EventKind::RolledBack => self.warn(stack, "RolledBack", &event.message),
            _ => {}
        }
    }

    fn send(&self, stack: &Meta, kind: &str, reason: &str, message: &str) {
        let (message, now) = (shorten(message, MESSAGE_LIMIT), format!("{:.0}", Timestamp::now()));
        // On one line, so that an author's text can't pass for another stack's news.
        self.reporter.note(format!("{}/{}: {reason}: {}", stack.namespace, stack.name, message.replace('\n', " ")));
        let mut subject = STACKS.reference(stack);
        subject["namespace"] = stack.namespace.as_str().into();
        let _ = self.events.try_send(json!({
            "metadata": {"generateName": format!("{}-", stack.name)},
            "involvedObject": subject,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }));
    }
}

impl Outbox {
    pub async fn deliver(mut self, shared: Arc<Shared>) {
        while let Some(event) = self.0.recv().await {
            // The log has it too, and the status says where things stand.
            let _ = shared.resources.create_event(event["involvedObject"]["namespace"].text(), &event).await;
        }
    }
}
