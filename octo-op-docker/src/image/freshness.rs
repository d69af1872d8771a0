//! Whether the image under a built service's name will do for its sources as they are now.
//!
//! Of our own builds a note tells. An image that someone else has built or pulled is run if it got the name after
//! the sources last changed, and is then noted like one of ours.

use bollard::models::ImageInspect;
use futures::TryStreamExt;
use octo_core::model::{Build, Map, Service};
use octo_core::{Result, Timestamp};
use serde::{Deserialize, Serialize};

use super::context::{Context, changed_at};
use super::registry::Reference;
use super::sources::Sources;
use super::{is_in_containerd, retain};
use crate::client::status;
use crate::notes::Topic;
use crate::project::Project;
use crate::streams;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Stale,
    /// The note says so.
    Fresh,
    /// It is someone else's, and newer than the sources.
    Newer,
    /// It is from a registry, and nothing tells when it was pulled.
    Undated,
}

/// The sources that an image stands for.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Note {
    image: String,
    fingerprint: String,
    keys: Option<String>,
    /// By name: the id that a base had, if the engine had it.
    bases: Map<Option<String>>,
    /// We didn't build it.
    is_adopted: bool,
    /// When it was last found to stand for them, by our clock.
    vouched_at: Option<Timestamp>,
}

impl Note {
    fn parse(text: &str) -> Option<Self> {
        let short = |(fingerprint, image): (&str, &str)| Self {
            fingerprint: fingerprint.into(),
            image: image.into(),
            ..Self::default()
        };
        serde_json::from_str(text).ok().or_else(|| text.split_once(' ').map(short))
    }

    fn is_of(&self, image: &ImageInspect) -> bool {
        image.id.as_ref() == Some(&self.image)
    }

    fn fits(&self, sources: &Sources, image: &ImageInspect) -> bool {
        let is_same = |(name, base): (&String, &Option<ImageInspect>)| match (base, self.bases.get(name)) {
            // Removing a base changes nothing that was built on it.
            (None, _) => true,
            (Some(base), Some(known)) => base.id == *known,
            (Some(base), None) => base.created <= image.created,
        };
        self.fingerprint == sources.fingerprint && sources.bases.iter().all(is_same)
    }
}

impl Project {
    /// Notes that `image` stands for `sources`, on the bases with these ids.
    pub(super) fn vouch(
        &self,
        name: &str,
        image: &ImageInspect,
        sources: &Sources,
        bases: Map<Option<String>>,
        is_adopted: bool,
    ) {
        let note = Note {
            image: image.id.clone().unwrap_or_default(),
            fingerprint: sources.fingerprint.clone(),
            keys: Some(sources.keys.clone()),
            bases,
            is_adopted,
            vouched_at: Some(Timestamp::now()),
        };
        self.notes.try_write(Topic::Built, name, &note);
    }

    /// Notes that an adopted image still stands for its sources, so that no earlier tag speaks for later ones.
    pub(super) fn vouch_again(&self, name: &str) {
        if let Some(note) = self.note_of(name).filter(|note| note.is_adopted) {
            self.notes.try_write(Topic::Built, name, &Note { vouched_at: Some(Timestamp::now()), ..note });
        }
    }

    fn note_of(&self, name: &str) -> Option<Note> {
        Note::parse(&self.notes.get(Topic::Built, name)?)
    }

    /// Whether it is known for which sources `image` stands.
    pub(super) fn is_noted(&self, name: &str, image: &ImageInspect) -> bool {
        self.note_of(name).is_some_and(|note| note.is_of(image))
    }

    pub(super) async fn judge(
        &self,
        name: &str,
        service: &Service,
        build: &Build,
        image: &ImageInspect,
        sources: &Sources,
    ) -> Result<Verdict> {
        let note = self.note_of(name);
        let is_noted = note.as_ref().is_some_and(|note| note.is_of(image));
        let fits = note.as_ref().is_some_and(|note| note.fits(sources, image));
        if is_noted && fits {
            return Ok(Verdict::Fresh);
        }
        // Without its note, nothing tells from which sources one of octoctl's builds came. Another is cheap.
        let is_our_build =
            retain::is_built_by_octoctl(image) || (is_noted && note.as_ref().is_some_and(|it| !it.is_adopted));
        if is_our_build || !super::has_name(image, name) {
            return Ok(Verdict::Stale);
        }
        if fits {
            return Ok(Verdict::Newer);
        }
        let lead = self.client.info().await?.clock_lead;
        let has_same_keys = note.as_ref().is_some_and(|note| note.keys.as_ref() == Some(&sources.keys));
        let named_at = match note.filter(|_| is_noted) {
            // It stands for other sources, unless the user has built it again since. A pull that gave it again says
            // nothing, and neither do the times of files: keys come from variables too, and a folder may be older.
            Some(note) => {
                let tagged = self.last_event(name, image, &["tag"]).await?;
                let is_tagged_since = tagged.zip(note.vouched_at).is_some_and(|(tagged, at)| tagged > at + lead);
                if !(is_tagged_since && has_same_keys) {
                    return Ok(Verdict::Stale);
                }
                tagged
            }
            None => self.named_at(name, image).await?,
        };
        let has_new_base = sources.bases.values().flatten().any(|base| base.created > image.created);
        let mut last_change = sources.folders().filter_map(Context::last_change).max();
        if has_own_keys(build) && !has_same_keys {
            last_change = last_change.max(self.last_change_of_stack());
        }
        let is_newer = named_at.max(image.created.map(timestamp)) > last_change.map(|time| time + lead);
        // Podman and the containerd store list a digest for a local build too.
        let is_digest_proof = !is_in_containerd(image) && !self.client.version().await?.podman;
        let is_from_registry = service.image.is_some() && is_digest_proof && super::digest_in(name, image).is_some();
        Ok(match named_at {
            _ if is_newer && (!has_new_base || is_from_registry) => Verdict::Newer,
            None if is_from_registry => Verdict::Undated,
            _ => Verdict::Stale,
        })
    }

    /// When the image got the name, by the engine's clock, if that is still known.
    async fn named_at(&self, name: &str, image: &ImageInspect) -> Result<Option<Timestamp>> {
        // The engine keeps one such time for all of an image's tags, and none for a pull.
        let tagged = image.metadata.as_ref().and_then(|metadata| metadata.last_tag_time).map(timestamp);
        let has_one_tag = image.repo_tags.as_ref().is_some_and(|tags| tags.len() == 1);
        let tagged = tagged.filter(|time| has_one_tag && *time > Timestamp::UNIX_EPOCH);
        let known = self.last_event(name, image, &["pull", "tag"]).await?.max(tagged);
        let lead = self.client.info().await?.clock_lead;
        Ok(known.or_else(|| Some(self.pulled_at(name)? + lead)))
    }

    /// The time of the last event of these kinds that gave the image the name. The engine keeps only its latest events.
    async fn last_event(&self, name: &str, image: &ImageInspect, kinds: &[&str]) -> Result<Option<Timestamp>> {
        let now = Timestamp::now() + self.client.info().await?.clock_lead;
        let kinds = kinds.iter().map(|kind| ("event", kind.to_string()));
        let wanted = kinds.chain([("type", "image".into())]);
        let events = streams::events(self.client.api()?, Some(streams::EARLIEST), Some(now), wanted);
        let events = match events.try_collect::<Vec<_>>().await {
            // A proxy in front of the socket may refuse them.
            Err(error) if status(&error).is_some() => vec![],
            other => other.map_err(self.client.fault("read the engine's events"))?,
        };
        let times = events.into_iter().filter_map(|event| {
            let actor = event.actor?;
            // A pull has the name as its id, and a tag has it as an attribute.
            let named = if actor.id == image.id { actor.attributes?.remove("name")? } else { actor.id? };
            Timestamp::from_nanosecond(event.time_nano.filter(|_| Reference::same(&named, name))?.into()).ok()
        });
        Ok(times.max())
    }

    /// When a file that may hold the stack's keys last changed.
    fn last_change_of_stack(&self) -> Option<Timestamp> {
        let files = self.dir.read_dir().ok()?.flatten().map(|entry| entry.path());
        let may_hold_keys = |path: &std::path::PathBuf| {
            [".yaml", ".yml", ".toml", ".env"].iter().any(|end| path.to_string_lossy().ends_with(end))
        };
        files.filter(may_hold_keys).flat_map(std::fs::metadata).map(|found| changed_at(&found)).max()
    }
}

/// Whether the stack says more of a build than where it is.
fn has_own_keys(build: &Build) -> bool {
    let mut bare = Build::default();
    bare.context.clone_from(&build.context);
    bare.dockerfile = build.dockerfile.clone().filter(|name| name == "Dockerfile");
    *build != bare
}

fn timestamp(time: bollard::models::BollardDate) -> Timestamp {
    Timestamp::from_nanosecond(time.unix_timestamp_nanos()).unwrap_or(Timestamp::MIN)
}
