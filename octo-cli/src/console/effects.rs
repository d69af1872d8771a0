//! Progress as Docker Compose tells it: a line for each container, network, volume or image.

use octo_core::event::{Effect, Progress, Resource, Verb};
use octo_core::{Error, Timestamp};
use serde_json::{Value, json};

use super::Console;
use super::style::{Tone, one_line};
use crate::args::Level;
use crate::locked;

/// What is shown of it, and how.
#[derive(Clone, Copy)]
pub struct Effects {
    /// Each line is JSON, warnings and errors too.
    pub is_json: bool,
    pub is_quiet: bool,
    pub hides_transfers: bool,
    /// Builds' output, and other remarks.
    pub hides_notes: bool,
    pub to_stdout: bool,
}

impl Console {
    pub(super) fn report_as_compose(&self, effects: Effects, progress: Progress) {
        match progress {
            Progress::Warning(warning) => self.warn(&warning),
            _ if effects.is_quiet => {}
            Progress::Effect(effect) => self.tell_effect(effects, &effect),
            Progress::Note(text) if !effects.hides_notes => self.note(&text),
            Progress::Debug(text) if !effects.is_json => self.tell(Level::Debug, &one_line(&text)),
            Progress::Transfer { subject, done, total, .. } if !effects.hides_transfers && !effects.is_json => {
                locked(&self.0.board).transfer(&subject, done, total);
            }
            _ => {}
        }
    }

    fn tell_effect(&self, effects: Effects, effect: &Effect) {
        let Some(text) = word(effect.verb, effect.is_done) else { return };
        match (effect.verb, effect.is_done) {
            (Verb::Restart, false) => drop(locked(&self.0.restarting).insert(effect.name.clone())),
            (Verb::Start, false) if locked(&self.0.restarting).remove(&effect.name) => return,
            _ => {}
        }
        let kind = match effect.resource {
            Resource::Network => "Network",
            Resource::Volume => "Volume",
            Resource::Image => "Image",
            _ => "Container",
        };
        let id = format!("{kind} {}", effect.name);
        let line = if effects.is_json {
            let mut event = json!({"id": id, "status": if effect.is_done { "Done" } else { "Working" }, "text": text});
            // Programs tell a pull that brought something by the events of its layers.
            if effect.verb == Verb::Download {
                event["parent_id"] = event["id"].take();
                event["id"] = "layers".into();
            }
            event.to_string()
        } else {
            let palette = if effects.to_stdout { self.0.out } else { self.0.err };
            format!(
                " {} {} ",
                one_line(&id),
                palette.paint(if effect.is_done { Tone::Good } else { Tone::Plain }, text)
            )
        };
        if effects.to_stdout {
            // Progress that can't be shown must not end the work.
            let _ = self.line(line);
        } else {
            self.tell(Level::Info, &line);
        }
    }
}

fn word(verb: Verb, is_done: bool) -> Option<&'static str> {
    let (begun, done) = match verb {
        Verb::Keep => (None, "Running"),
        Verb::Create => (Some("Creating"), "Created"),
        Verb::Recreate => (Some("Recreate"), "Recreated"),
        Verb::Start => (Some("Starting"), "Started"),
        Verb::Await => (Some("Waiting"), "Healthy"),
        Verb::Complete => (Some("Waiting"), "Exited"),
        Verb::Restart => (Some("Restarting"), "Restarted"),
        Verb::Stop => (Some("Stopping"), "Stopped"),
        Verb::Kill => (Some("Killing"), "Killed"),
        Verb::Pause => (None, "Paused"),
        Verb::Unpause => (None, "Unpaused"),
        Verb::Remove => (Some("Removing"), "Removed"),
        Verb::Pull => (Some("Pulling"), "Pulled"),
        Verb::Download => (Some("Downloading"), "Download complete"),
        Verb::Build => (Some("Building"), "Built"),
        Verb::Push => (Some("Pushing"), "Pushed"),
        _ => return None,
    };
    if is_done { Some(done) } else { begun }
}

pub(super) fn json_of_remark(level: &str, text: &str) -> String {
    json!({"level": level, "msg": text, "time": Timestamp::now()}).to_string()
}

pub(super) fn json_of_error(error: &Error) -> Value {
    json!({"error": true, "message": error.report(false).trim_start_matches("error: ").trim_end()})
}
