//! The listing of a file or folder, with a hash of each file.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::data::{is_cache, is_data, may_be_data};
use super::{Kept, Selector};
use crate::operator::as_base64;
use crate::{Timestamp, files};

/// A file that was written this recently may be written again without getting a later time.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// Changes whenever a file is written or replaced.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Stamp(String);

impl Stamp {
    pub fn of(found: &Metadata) -> Self {
        Self(format!("{}-{}-{}.{}", found.ino(), found.len(), found.ctime(), found.ctime_nsec()))
    }
}

/// The hashes of files, by their stamps.
pub(super) type Index = BTreeMap<Stamp, String>;

/// A path, which need not be UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct RawPath(#[serde(with = "as_base64")] Vec<u8>);

impl RawPath {
    fn new(path: PathBuf) -> Self {
        Self(OsString::from(path).into_vec())
    }

    pub fn as_path(&self) -> &Path {
        OsStr::from_bytes(&self.0).as_ref()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    /// With its SHA-256.
    File(String),
    Link(RawPath),
    Folder,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Node {
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: Timestamp,
    /// Only a scan has it.
    #[serde(skip)]
    pub changed: Timestamp,
}

impl Node {
    pub fn is_folder(&self) -> bool {
        self.kind == Kind::Folder
    }

    /// Whether this, as it is found, can stand for `kept`.
    pub fn serves_as(&self, kept: &Self) -> bool {
        let is_executable = |node: &Self| node.mode & 0o111 != 0;
        self.kind == kept.kind && (is_executable(self) || !is_executable(kept))
    }
}

/// By the path from its root, which is the empty one. A folder comes before what is in it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tree(pub BTreeMap<RawPath, Node>);

impl Tree {
    pub fn id(&self) -> String {
        if let Some(Node { kind: Kind::File(hash), .. }) = self.0.values().next() {
            return hash.clone();
        }
        let listing = Vec::from_iter(self.0.iter().map(|(path, node)| (path, &node.kind)));
        crate::text::sha256(serde_json::to_vec(&listing).unwrap_or_default())
    }

    pub fn hashes(&self) -> impl Iterator<Item = &String> {
        self.0.values().filter_map(|node| if let Kind::File(hash) = &node.kind { Some(hash) } else { None })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Node)> {
        self.0.iter().map(|(path, node)| (path.as_path(), node))
    }

    pub fn get(&self, path: &Path) -> Option<&Node> {
        self.0.get(&RawPath::new(path.to_owned()))
    }
}

/// How much a scan reads before it gives up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bounds {
    pub entries: usize,
    pub bytes: u64,
}

/// A file or folder as it is now.
#[derive(Clone, Default)]
pub(crate) struct Scan {
    pub(super) tree: Tree,
    /// What is no part of the tree: git's own folder, volumes, databases, logs, sockets, and what can't be read.
    pub(super) left_out: Vec<PathBuf>,
    pub(super) index: Index,
    /// When anything in it was last written, renamed or removed.
    pub changed: Timestamp,
}

impl Scan {
    /// Reads `root`, at which `kept` is now, following a link only there. `None` if it is missing, unreadable, or beyond `bounds`.
    pub(super) fn of(root: &Path, kept: &Kept, known: &Index, bounds: Option<Bounds>) -> Option<Self> {
        let mut left_out = vec![];
        let selector = Selector::new(root, &kept.selection);
        let is_code = |path: &Path, found: &Metadata| {
            let is_foreign = if found.is_dir() { path.ends_with(".git") } else { is_data(path) };
            let is_apart =
                is_foreign || kept.except.iter().any(|other| other == path) || !selector.holds(path, found.is_dir());
            left_out.extend((is_apart && !is_cache(path)).then(|| path.to_owned()));
            !is_apart && !is_cache(path)
        };
        let mut unread = vec![];
        let scan = Self::of_all(root, is_code, known, bounds, &mut unread)?;
        Some(Self { left_out: [left_out, unread].concat(), ..scan })
    }

    /// As [`Scan::of`], of all that `is_part` accepts. What can't be read is added to `unread`.
    pub(super) fn of_all(
        root: &Path,
        is_part: impl FnMut(&Path, &Metadata) -> bool,
        known: &Index,
        bounds: Option<Bounds>,
        unread: &mut Vec<PathBuf>,
    ) -> Option<Self> {
        let mut scan = Self::default();
        for (path, found) in list(root, is_part, bounds, unread)? {
            let changed = Timestamp::new(found.ctime(), found.ctime_nsec() as i32).unwrap_or_default();
            scan.changed = scan.changed.max(changed);
            let Ok(kind) = kind_of(&files::join(root, &path), &found, known) else {
                unread.push(path);
                continue;
            };
            // Whole seconds are those of a file system whose tick is far longer.
            let is_settled = found.ctime_nsec() != 0 && changed < Timestamp::now() - CLOCK_TICK;
            if let Kind::File(hash) = &kind
                && is_settled
            {
                scan.index.insert(Stamp::of(&found), hash.clone());
            }
            let modified = Timestamp::new(found.mtime(), found.mtime_nsec() as i32).unwrap_or_default();
            let node = Node { kind, mode: found.mode() & 0o777, uid: found.uid(), gid: found.gid(), modified, changed };
            scan.tree.0.insert(RawPath::new(path), node);
        }
        Some(scan).filter(|scan| !scan.tree.0.is_empty())
    }

    pub fn id(&self) -> String {
        self.tree.id()
    }

    pub fn has(&self, inside: &Path) -> bool {
        self.tree.get(inside).is_some()
    }

    /// The files of code outside `root` that its links lead to. A link to a folder is as often one to data.
    pub fn linked_files(&self, root: &Path, is_workplace: bool) -> Vec<PathBuf> {
        let real_root = files::real_path(root);
        let links = self.tree.0.iter().filter(|(_, node)| matches!(node.kind, Kind::Link(_)));
        let targets = links.filter_map(|(path, _)| root.join(path.as_path()).canonicalize().ok());
        let is_code = |target: &PathBuf| {
            let is_record = |found: &Metadata| is_workplace && may_be_data(target, found.mode());
            target.metadata().is_ok_and(|found| found.is_file() && !is_record(&found)) && !is_data(target)
        };
        targets.filter(|target| !target.starts_with(&real_root)).filter(is_code).collect()
    }

    /// When one of its files was last written. A folder's own time also changes with the caches and logs in it.
    pub(super) fn written(&self) -> Timestamp {
        self.tree.0.values().filter(|node| !node.is_folder()).map(|node| node.changed).max().unwrap_or_default()
    }

    /// Whether a copy would lack more than git's own folder.
    pub fn has_data(&self) -> bool {
        self.left_out.iter().any(|path| !path.ends_with(".git"))
    }
}

/// All that is in `root`, before any of it is read.
fn list(
    root: &Path,
    mut is_part: impl FnMut(&Path, &Metadata) -> bool,
    bounds: Option<Bounds>,
    unread: &mut Vec<PathBuf>,
) -> Option<Vec<(PathBuf, Metadata)>> {
    let mut listed = vec![];
    let mut bytes = 0;
    let mut waiting = vec![(PathBuf::new(), root.metadata().ok()?)];
    while let Some((path, found)) = waiting.pop() {
        if !is_part(&path, &found) {
            continue;
        }
        if found.is_dir() {
            let Ok(entries) = root.join(&path).read_dir() else {
                unread.push(path);
                continue;
            };
            waiting.extend(entries.flatten().filter_map(|it| Some((path.join(it.file_name()), it.metadata().ok()?))));
        }
        bytes += found.len();
        listed.push((path, found));
        if bounds.is_some_and(|bounds| listed.len() + waiting.len() > bounds.entries || bytes > bounds.bytes) {
            return None;
        }
    }
    Some(listed)
}

fn kind_of(path: &Path, found: &Metadata, known: &Index) -> io::Result<Kind> {
    if found.is_dir() {
        Ok(Kind::Folder)
    } else if found.is_symlink() {
        Ok(Kind::Link(RawPath::new(fs::read_link(path)?)))
    } else if found.is_file() {
        known.get(&Stamp::of(found)).cloned().map_or_else(|| hash_file(path), Ok).map(Kind::File)
    } else {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub(crate) fn hash_file(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut File::open(path)?, &mut hasher)?;
    Ok(hex::encode(hasher.finalize()))
}
