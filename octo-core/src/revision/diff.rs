//! What differs between two configurations, field by field.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::Revision;
use super::content::Content;
use super::entry::Entry;
use crate::model::{Map, report};
use crate::{deferred, text};

/// What a value that came from a variable or an env file is shown as.
pub(crate) const HIDDEN: &str = "<hidden>";

/// The keys of a service that say what runs and where. They hold no password, so their values are always shown.
const PUBLIC: [&str; 11] = [
    "container_name",
    "deploy",
    "expose",
    "hostname",
    "image",
    "platform",
    "ports",
    "restart",
    "user",
    "volumes",
    "working_dir",
];

type Path = Vec<String>;

/// Two revisions, for a person.
pub(crate) struct Comparison<'a> {
    pub old: &'a Revision,
    pub new: &'a Revision,
    /// Show the values that came from variables and env files too.
    pub reveal: bool,
}

impl Comparison<'_> {
    /// All that differs, with what was pinned for each service.
    pub fn all(&self) -> Vec<FieldChange> {
        let in_both = |name: &String| self.old.entries.contains_key(name) && self.new.entries.contains_key(name);
        let shown = |revision: &Revision| {
            let mut shown = revision.show();
            shown["services"]
                .as_object_mut()
                .into_iter()
                .for_each(|services| services.retain(|name, _| !in_both(name)));
            shown
        };
        let mut changes = self.between(&shown(self.old), &shown(self.new), &[]);
        for name in self.old.entries.keys().filter(|name| in_both(name)) {
            let within =
                |change: FieldChange| FieldChange { path: format!("services.{name}.{}", change.path), ..change };
            changes.extend(self.service(name).into_iter().map(within));
        }
        changes.extend(self.between(&objects_form(self.old), &objects_form(self.new), &[]));
        changes
    }

    /// What differs in one service.
    pub fn service(&self, name: &str) -> Vec<FieldChange> {
        let Some((old, new)) = self.old.entries.get(name).zip(self.new.entries.get(name)) else { return vec![] };
        let mut changes = self.between(&pinned_form(old), &pinned_form(new), &["services", name]);
        for (key, fingerprint) in &new.secrets {
            if old.secrets.get(key).is_some_and(|before| before != fingerprint) {
                let path = format!("secret.{}", key.trim_start_matches('$'));
                changes.push(field_change(path, Some(deferred::MASK.into()), Some(deferred::MASK.into())));
            }
        }
        // A bound file may hold a secret, of which even a hash says too much.
        let sources = BTreeSet::from_iter(old.parcels.keys().chain(new.parcels.keys()));
        for source in sources.into_iter().filter(|source| old.parcels.get(*source) != new.parcels.get(*source)) {
            let masked = |entry: &Entry| entry.parcels.get(source).map(|_| deferred::MASK.to_owned());
            changes.push(field_change(format!("content.{source}"), masked(old), masked(new)));
        }
        changes
    }

    /// The values that differ under the keys `above`. Lists of plain values count as one.
    fn between(&self, old: &Json, new: &Json, above: &[&str]) -> Vec<FieldChange> {
        let before = leaves(old);
        let after = leaves(new);
        let paths: BTreeSet<&Path> = before.keys().chain(after.keys()).collect();
        let change = |path: &Path| {
            let whole: Vec<&str> = above.iter().copied().chain(path.iter().map(String::as_str)).collect();
            let old = before.get(path).copied();
            let new = after.get(path).copied();
            let (old, new) = (
                old.map(|value| self.show(&whole, (value, self.old), (new, self.new))),
                new.map(|value| self.show(&whole, (value, self.new), (old, self.old))),
            );
            field_change(path.join("."), old, new)
        };
        paths.into_iter().filter(|path| before.get(*path) != after.get(*path)).map(change).collect()
    }

    /// `value`, which stands at `path` in the revision `side`, where the other side has `counterpart`.
    fn show(
        &self,
        path: &[&str],
        (value, side): (&Json, &Revision),
        (counterpart, other): (Option<&Json>, &Revision),
    ) -> String {
        let counterparts = counterpart.map_or(&[][..], items);
        // What a hidden value replaces, or is replaced by, is as private.
        let is_private = counterparts.iter().any(|item| self.hides(item, path, other));
        let is_hidden = |item: &Json| self.hides(item, path, side) || (is_private && !counterparts.contains(item));
        let shown = |item: &Json| if is_hidden(item) { HIDDEN.into() } else { item.clone() };
        let shown = value.as_array().map_or_else(|| shown(value), |items| items.iter().map(shown).collect());
        deferred::masked(&plain(&shown))
    }

    fn hides(&self, value: &Json, path: &[&str], side: &Revision) -> bool {
        let is_public = match path {
            ["services", _, "deploy", "labels", ..] => false,
            ["services", _, key, ..] => PUBLIC.contains(key) || !value.is_string(),
            _ => path == ["name"],
        };
        if self.reveal || is_public {
            return false;
        }
        // Where it isn't known which values came from variables, any that a service is given may have.
        let is_given =
            path.iter().any(|key| ["args", "command", "entrypoint", "env", "environment", "test"].contains(key));
        // `Revision::show` writes `$` as `$$`.
        let spellings = [plain(value), plain(value).replace("$$", "$")];
        (side.from_variables.is_none() && is_given)
            || spellings.iter().any(|text| self.old.has_from_variable(text) || self.new.has_from_variable(text))
    }
}

/// A change that shows as one even if both of its sides are masked alike.
fn field_change(path: String, old: Option<String>, new: Option<String>) -> FieldChange {
    let new = new.map(|new| if old.as_ref() == Some(&new) { format!("{new} (another value)") } else { new });
    FieldChange { path, old, new }
}

/// The items of a list, or the value alone.
fn items(value: &Json) -> &[Json] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn plain(value: &Json) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn leaves(value: &Json) -> BTreeMap<Path, &Json> {
    let mut leaves = BTreeMap::new();
    let mut waiting = vec![(Path::new(), value)];
    while let Some((path, value)) = waiting.pop() {
        let below = |key: String| [path.as_slice(), &[key]].concat();
        match value {
            Json::Object(fields) => waiting.extend(fields.iter().map(|(key, value)| (below(key.clone()), value))),
            Json::Array(items) if items.iter().any(Json::is_object) => {
                waiting.extend(items.iter().enumerate().map(|(index, item)| (below(index.to_string()), item)));
            }
            Json::Null => {}
            leaf => drop(leaves.insert(path, leaf)),
        }
    }
    leaves
}

/// Every text of `entry` that a comparison may show.
pub(crate) fn texts_of(entry: &Entry) -> Vec<String> {
    let form = pinned_form(entry);
    let values = leaves(&form).into_values().flat_map(items);
    values.filter_map(Json::as_str).map(str::to_owned).collect()
}

/// The revision's further objects by their hashes, since any may hold a secret.
fn objects_form(revision: &Revision) -> Json {
    let named = revision.objects.values().flatten().map(|object| {
        let [kind, name] = [&object["kind"], &object["metadata"]["name"]].map(|part| part.as_str().unwrap_or_default());
        (format!("manifests.{kind}/{name}"), text::sha256(object.to_string())[..12].to_owned())
    });
    named.collect()
}

fn pinned_form(entry: &Entry) -> Json {
    let short = |hash: &str| hash.trim_start_matches("sha256:").chars().take(12).collect::<String>();
    let content = entry.files.iter().filter_map(|file| {
        let hash = match &file.content {
            Content::Text(content) => text::sha256(&**content),
            Content::Bytes(content) => text::sha256(content),
            Content::Stored { hash, .. } => hash.clone(),
            Content::Secret | Content::External(_) => return None,
        };
        Some((file.reference.source.clone(), short(&hash)))
    });
    let inputs = entry.inputs.iter().map(|(path, hash)| (path.clone(), short(hash)));
    let mut form = serde_json::to_value(&entry.service).unwrap_or_default();
    // They are bound files, and may hold secrets as those do.
    for (target, files) in &entry.service.octocompose.kubernetes.files {
        form["octocompose"]["kubernetes"]["files"][target] =
            short(&text::sha256(serde_json::json!(files).to_string())).into();
    }
    let scripts = entry.code.iter().flat_map(|code| code.kept_scripts());
    let kept = entry.bound().iter().chain(scripts).map(|kept| (kept.path.display().to_string(), short(&kept.id)));
    form["content"] = serde_json::json!(content.chain(inputs).chain(kept).collect::<Map<String>>());
    form["image_id"] = entry.prepared.image_id.as_deref().map(short).into();
    form["program"] = entry.program.as_ref().map(|program| short(&program.sha256)).into();
    if let Some(code) = &entry.code {
        if let Some(program) = &code.program {
            form["program"] =
                format!("{} ({})", program.link.as_ref().unwrap_or(&program.file).display(), short(&program.version))
                    .into();
        }
        let folder = code.folder.as_ref().map(|folder| {
            let id = text::sha256(folder.id.as_deref().unwrap_or_default());
            format!("{} ({})", code.working_dir.as_ref().unwrap_or(&folder.path).display(), short(&id))
        });
        form["folder"] = folder.or(code.working_dir.as_ref().map(|dir| dir.display().to_string())).into();
        form["on_path"] = serde_json::json!(code.lookups);
    }
    form["volume"] = serde_json::json!(entry.volumes);
    form["network"] = serde_json::json!(entry.networks);
    form["joined"] = serde_json::json!(entry.joined);
    form
}

report! {
    /// One value that differs.
    pub struct FieldChange {
        /// Its keys, joined by dots.
        path: String,
        /// Unset if it is new.
        old: Option<String>,
        /// Unset if it goes.
        new: Option<String>,
    }
}
