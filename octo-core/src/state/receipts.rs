//! Proof of work that no backend can show. Such work is due exactly when its receipt is missing.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::model::{Map, Moment, is_default};
use crate::operator::Identity;
use crate::revision::entry::Entry;

/// One service's receipts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Receipts {
    /// The versions that its data has gone through, oldest first. Only the last one counts, and going back uncovers an
    /// earlier one.
    #[serde(skip_serializing_if = "is_default")]
    pub versions: Vec<VersionReceipt>,
    /// The last revision in which it was good with its present data. Unlike the goal, this outlives `down`.
    #[serde(skip_serializing_if = "is_default")]
    pub good_in: Option<u32>,
    /// The `init` step that has begun and not been seen to end. It outlives a rollback, as its unit may.
    #[serde(skip_serializing_if = "is_default")]
    pub running: Option<RunningStep>,
    /// For each requirement, a hash of the `joined` steps that have run.
    #[serde(skip_serializing_if = "is_default")]
    pub joined: Map<String>,
    /// The replica and hash of each unit whose `post_start` hooks have run since it was last started.
    #[serde(skip_serializing_if = "is_default")]
    pub hooks: BTreeSet<(u32, String)>,
    /// The replicas that are members, if they join and leave through actions.
    #[serde(skip_serializing_if = "is_default")]
    pub members: Option<BTreeSet<u32>>,
    /// The replica whose action to join or leave has begun, and not been seen to end.
    #[serde(skip_serializing_if = "is_default")]
    pub moving: Option<u32>,
    /// If it has `rotate` actions: the value that it knows of each of its secrets.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: Map<KnownSecret>,
}

/// How far one version's `init` steps, and its run as a job, have got.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct VersionReceipt {
    pub hash: String,
    /// The revision in which they began.
    pub revision: u32,
    pub steps: usize,
    pub completed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunningStep {
    pub unit: String,
    pub stops: BTreeSet<String>,
    pub deadline: Option<Timestamp>,
}

/// Values of a secret, as fingerprints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct KnownSecret {
    pub value: String,
    /// A rotation to this value was cut short, and may have taken effect.
    pub attempted: Option<String>,
}

/// A secret that a service must be told of, with the fingerprints of its two values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rotation {
    pub secret: String,
    pub old: String,
    pub new: String,
    /// An earlier one was cut short, so the service may have either value.
    pub is_uncertain: bool,
}

impl Receipts {
    fn version(&self, entry: &Entry) -> Option<&VersionReceipt> {
        self.versions.last().filter(|last| last.hash == entry.hash(0))
    }

    /// The receipt of this version, which is begun if the data is another version's.
    pub fn version_mut(&mut self, entry: &Entry, revision: u32) -> &mut VersionReceipt {
        if self.version(entry).is_none() {
            self.versions.push(VersionReceipt { hash: entry.hash(0).to_owned(), revision, ..Default::default() });
        }
        let last = self.versions.len() - 1;
        &mut self.versions[last]
    }

    /// The index of the next `init` step that this version needs.
    pub fn due_init(&self, entry: &Entry) -> Option<usize> {
        let done = self.version(entry).map_or(0, |version| version.steps);
        (entry.replicas() > 0 && done < entry.service.octocompose.init.len()).then_some(done)
    }

    /// Whether the data is this version's. If not, a step or job of it that is found ended is from before a rollback.
    pub fn has_begun(&self, entry: &Entry) -> bool {
        self.version(entry).is_some()
    }

    /// Whether this version has `init` steps or is a job, and all of that is done.
    pub fn has_applied(&self, entry: &Entry) -> bool {
        let steps = entry.service.octocompose.init.len();
        self.version(entry).is_some_and(|version| version.steps >= steps && (version.completed || !entry.is_job()))
    }

    /// Whether the last `init` step or job that was begun has succeeded.
    pub fn is_at_rest(&self) -> bool {
        self.running.is_none() && self.versions.last().is_none_or(|last| last.steps > 0 || last.completed)
    }

    pub fn has_completed(&self, job: &Entry) -> bool {
        self.version(job).is_some_and(|version| version.completed)
    }

    /// Whether this version is a job that has yet to complete.
    pub fn is_job_due(&self, entry: &Entry) -> bool {
        entry.is_job() && entry.replicas() > 0 && !self.has_completed(entry)
    }

    /// The first requirement whose `joined` steps haven't run as they are now, with its provider.
    pub fn due_join<'a>(&self, entry: &'a Entry) -> Option<(&'a String, &'a str)> {
        let mut joins = entry.joins().filter(|_| entry.replicas() > 0);
        let due = joins.find(|(requirement, provider, steps)| {
            self.joined.get(*requirement) != Some(&entry.join_hash(provider, steps))
        });
        due.map(|(requirement, provider, _)| (requirement, provider))
    }

    pub fn has_hooked(&self, unit: &Identity) -> bool {
        self.hooks.contains(&(unit.replica, unit.hash.clone()))
    }

    /// The secrets of which the service knows, or may know, another value than `entry` has.
    pub fn due_rotations<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = Rotation> + 'a {
        let has_actions = entry.actions_on(Moment::Rotate).next().is_some();
        self.secrets.iter().filter(move |_| has_actions).filter_map(|(secret, known)| {
            let new = entry.secrets.get(secret)?;
            let old = known.attempted.iter().chain([&known.value]).find(|value| *value != new)?;
            Some(Rotation {
                secret: secret.clone(),
                old: old.clone(),
                new: new.clone(),
                is_uncertain: known.attempted.is_some(),
            })
        })
    }

    /// Takes away what was done after `revision`, in which the service is `entry`.
    pub fn go_back(&mut self, entry: Option<&Entry>, revision: u32) {
        let is_later = |last: &mut VersionReceipt| {
            last.revision > revision && entry.is_none_or(|entry| last.hash != entry.hash(0))
        };
        while self.versions.pop_if(is_later).is_some() {}
    }

    /// Records `entry`'s `init` steps, and its run as a job, as done in `revision`.
    pub fn vouch_for(&mut self, entry: &Entry, revision: u32) {
        let steps = entry.service.octocompose.init.len();
        if steps > 0 || entry.is_job() {
            let version = self.version_mut(entry, revision);
            version.steps = steps;
            version.completed = entry.is_job();
        }
    }

    /// Records all of `entry`'s work as done, for units that are found running with no record of their start.
    pub fn adopt(&mut self, entry: &Entry, revision: u32) {
        let steps = entry.service.octocompose.init.len();
        if steps > 0 || entry.is_job() {
            self.version_mut(entry, revision).steps = steps;
        }
        if !entry.service.post_start.is_empty() {
            self.hooks.extend((0..entry.replicas()).map(|replica| (replica, entry.hash(replica).to_owned())));
        }
    }

    /// Makes the `init` steps of every version due again, and the run of `entry` if it is a job.
    pub fn forget_steps(&mut self, entry: &Entry) {
        if entry.is_job() {
            // With a receipt, the unit that has ended would pass for the next run.
            self.versions.clear();
        }
        // The receipts stay, as they tell of irreversible steps on any other data.
        self.versions.iter_mut().for_each(|version| version.steps = 0);
    }

    /// The service's units are gone, so its next start is a first one. What describes its data stays.
    pub fn forget_units(&mut self) {
        if let Some(last) = self.versions.last_mut() {
            last.steps = 0;
            last.completed = false;
        }
        self.hooks.clear();
    }
}
