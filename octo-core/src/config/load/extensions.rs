//! Keys that begin with `x-`: two stand for ours, and the others are the user's.

use crate::config::keys::Kind;
use crate::config::merge::merge;
use crate::config::tree::Node;

/// The sections whose entries may have `octocompose`.
const SECTIONS: [&str; 2] = ["services", "volumes"];

/// Renames `x-octoctl` and `x-octocompose`, under which a file stays valid for Compose.
pub(super) fn rename_ours(document: &mut Node) {
    rename(document, "octoctl");
    for section in SECTIONS {
        let has_alias = |(_, entry): (&str, &Node)| entry.entry("x-octocompose").is_some();
        if document.entries_at(&[section]).any(has_alias)
            && let Some(entries) = document.get_mut(section)
        {
            entries.entries_mut().values_mut().for_each(|entry| rename(entry, "octocompose"));
        }
    }
}

/// Where both spellings stand, the plain one wins.
fn rename(node: &mut Node, key: &str) {
    let alias = format!("x-{key}");
    if node.entry(&alias).is_none() {
        return;
    }
    let Some(mut value) = node.remove(&alias) else { return };
    if let Some(plain) = node.remove(key) {
        merge(&mut value, plain, &Kind::Any);
    }
    node.insert(key, value);
}

/// The user's own keys at the top of `document` and in its sections' entries, in their places.
pub(super) fn of_user(document: &Node) -> Node {
    let own_keys = |node: &Node| {
        let entries = node.entries().filter(|(key, _)| key.starts_with("x-"));
        Node::map(entries.map(|(key, value)| (key, value.clone())), node.at)
    };
    let mut found = own_keys(document);
    for section in ["services", "networks", "volumes"] {
        let entries = document.entries_at(&[section]).map(|(name, entry)| (name, own_keys(entry)));
        let entries = entries.filter(|(_, keys)| keys.entries().next().is_some());
        found.insert(section, Node::map(entries, document.at));
    }
    found
}
