//! Compares a folder with its kept content, and tells the service's own files from another version's.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::data;
use super::tree::{Kind, Node, Scan, Tree};

/// How a file or folder compares with its kept content.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Standing {
    /// What a folder holds that may be the service's own, and so stays in sight as it is. By the path in there.
    pub extras: Vec<PathBuf>,
    /// The records of the kept content that have since been changed or removed, and stay so.
    pub rewritten: Vec<PathBuf>,
    /// What a folder holds that came with another revision.
    pub hidden: Vec<PathBuf>,
    /// The files whose content differs, and the folders in which something was added or removed.
    pub differing: Vec<PathBuf>,
}

impl Standing {
    /// It can't stand for that content.
    pub fn is_changed(&self) -> bool {
        !self.differing.is_empty()
    }

    /// `others` gives the listings that the path has in any revision.
    pub(super) fn of(present: &Scan, wanted: &Tree, is_workplace: bool, others: impl FnOnce() -> Vec<Tree>) -> Self {
        let is_record = |path: &Path, node: &Node| {
            is_workplace && matches!(node.kind, Kind::File(_)) && data::may_be_data(path, node.mode)
        };
        let mut standing = Self::default();
        for (path, node) in wanted.iter() {
            let found = present.tree.get(path);
            let is_same = found.is_some_and(|found| found.serves_as(node));
            if is_record(path, node) && found.is_none_or(|found| is_record(path, found)) {
                standing.extras.extend(found.map(|_| path.to_owned()));
                standing.rewritten.extend((!is_same).then(|| path.to_owned()));
            } else if !is_same {
                let is_file = |node: &Node| matches!(node.kind, Kind::File(_));
                let is_edit = is_file(node) && found.is_some_and(is_file);
                standing.differing.push(if is_edit { path } else { path.parent().unwrap_or(path) }.to_owned());
            }
        }

        let added = Vec::from_iter(present.tree.iter().filter(|(path, _)| wanted.get(path).is_none()));
        let others = if added.is_empty() { vec![] } else { others() };
        // A new folder is shown or hidden as a whole.
        let topmost = |path: &Path| {
            let is_in_kept =
                |step: &&Path| step.parent().and_then(|parent| wanted.get(parent)).is_some_and(Node::is_folder);
            path.ancestors().find(is_in_kept).filter(|step| wanted.get(step).is_none()).map(Path::to_owned)
        };
        let mut unknown = BTreeSet::from_iter(present.left_out.iter().filter_map(|path| topmost(path)));
        let mut records = BTreeSet::new();
        let mut code = BTreeSet::new();
        for (path, node) in &added {
            if others.iter().all(|other| other.get(path).is_none()) {
                unknown.extend(topmost(path));
            } else if is_record(path, node) {
                records.extend(topmost(path));
            } else if !node.is_folder() {
                code.extend(topmost(path));
            }
        }
        let shown = &unknown | &(&records - &code);
        let hidden =
            added.iter().map(|(path, _)| *path).filter(|path| !path.ancestors().any(|step| shown.contains(step)));
        standing.hidden = hidden.map(Path::to_owned).collect();
        standing.differing.extend(standing.hidden.iter().filter_map(|path| path.parent()).map(Path::to_owned));
        standing.extras.extend(shown);
        standing
    }
}
