//! The files that a mirror goes back to when a change fails: those of the revision that was last proven.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::laying::Laid;

/// Where each displaced file was, and where it is.
pub(super) type Moves = Vec<(PathBuf, PathBuf)>;

/// What was laid when a change was last seen to succeed, and what has happened since.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct WayBack {
    pub laid: Laid,
    pub displaced: Moves,
    /// By revision. One may have succeeded unseen, as when the agent finishes it or its command fails for another service.
    attempts: BTreeMap<u32, Attempt>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Attempt {
    laid: Laid,
    /// How many files had been displaced by then.
    displaced: usize,
}

impl WayBack {
    pub fn to(laid: Laid) -> Self {
        Self { laid, ..Self::default() }
    }

    /// Whether it may lead to other files than `present`.
    pub fn leads_from(&self, present: &Laid) -> bool {
        self.all().any(|laid| laid != present && !laid.is_empty())
    }

    pub fn all(&self) -> impl Iterator<Item = &Laid> {
        self.attempts.values().map(|attempt| &attempt.laid).chain([&self.laid])
    }

    pub fn note(&mut self, revision: u32, laid: &Laid) {
        self.attempts.insert(revision, Attempt { laid: laid.clone(), displaced: self.displaced.len() });
    }

    /// The files of the revision `proven`, with those that were displaced since.
    pub fn at(mut self, proven: u32) -> (Laid, Moves) {
        match self.attempts.remove(&proven) {
            Some(Attempt { laid, displaced }) => (laid, self.displaced.into_iter().skip(displaced).collect()),
            None => (self.laid, self.displaced),
        }
    }
}
