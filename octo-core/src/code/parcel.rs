//! A file or folder of the project, listed for its way to another machine.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use memchr::memmem;
use serde::{Deserialize, Serialize};

use super::tree::{Bounds, Index, Kind, Scan};
use crate::model::InlineFile;
use crate::state::mask::TELLING;
use crate::{Error, Result, Timestamp, files, text};

const BOUNDS: Bounds = Bounds { entries: 200_000, bytes: 1 << 30 };

/// A file or folder, by its content.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parcel {
    /// Equal for equal content under one name, in any checkout. 32 hex digits.
    pub id: String,
    /// What it is a version of: its path from the stack's folder.
    pub name: String,
    /// What services may do to it.
    pub access: Access,
    /// Where it is on this host.
    #[serde(skip)]
    pub root: PathBuf,
    /// The files of the stack's secrets, some of which it may hold.
    #[serde(skip)]
    pub(crate) secrets: Vec<PathBuf>,
    /// The values of the stack's secrets, which other files may repeat.
    #[serde(skip)]
    pub(crate) secret_values: Vec<String>,
    /// One of its files that git doesn't track, where it is bound for a cluster.
    #[serde(skip)]
    pub untracked: Option<PathBuf>,
    /// A folder comes before what is in it.
    pub items: Vec<Item>,
}

crate::model::debug_only!(Parcel: id, name, access, root);

/// What services may do to a [`Parcel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// Nothing but read it, so its files may be shared with other parcels.
    Read,
    /// Write to it. Another version takes its place all the same, and what they wrote is kept aside.
    Write,
    /// Write to it, which makes it their data: no other version takes its place then.
    Own,
}

/// One entry of a [`Parcel`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Item {
    /// From the parcel's root, whose own is empty.
    pub path: PathBuf,
    /// What it is.
    pub kind: ItemKind,
    /// Permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written.
    pub modified: Timestamp,
}

/// What an [`Item`] is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    /// A file with this SHA-256.
    File(String),
    /// A symbolic link to this path.
    Link(PathBuf),
    /// A folder.
    Folder,
}

impl Item {
    /// The SHA-256 of a file.
    pub fn hash(&self) -> Option<&str> {
        if let ItemKind::File(hash) = &self.kind { Some(hash) } else { None }
    }

    /// Whether its owner may run it, and whether all may read it. The other bits of a mode differ with the umask.
    pub(crate) const TELLING_BITS: u32 = 0o104;

    /// What two checkouts of one commit agree on.
    pub fn version(&self) -> (&ItemKind, u32) {
        (&self.kind, self.mode & Self::TELLING_BITS)
    }

    /// Whether a file of this time is still the one that was made of it. An archive carries only whole seconds.
    pub fn has_time(&self, modified: Timestamp) -> bool {
        modified.subsec_nanosecond() == 0 && modified.as_second() == self.modified.as_second()
    }

    /// Its path and version.
    pub fn identity(&self) -> (&Path, (&ItemKind, u32)) {
        (&self.path, self.version())
    }
}

impl Parcel {
    /// The file or folder at `root`, which services only read.
    pub fn at(root: &Path) -> Result<Self> {
        Self::of(&root.to_string_lossy(), root, Access::Read, &|_| true)
    }

    /// Lists what is at `root`, without git's own folder, sockets and the like, and what isn't `wanted`.
    pub(crate) fn of(name: &str, root: &Path, access: Access, wanted: &dyn Fn(&Path) -> bool) -> Result<Self> {
        let is_plain = |found: &Metadata| found.is_file() || found.is_dir() || found.is_symlink();
        let is_part = |path: &Path, found: &Metadata| is_plain(found) && !path.ends_with(".git") && wanted(path);
        let mut unread = vec![];
        let scan = Scan::of_all(root, is_part, &Index::new(), Some(BOUNDS), &mut unread);
        if let Some(path) = unread.first() {
            let error = Error::config(format!("can't read {}, to send it", files::join(root, path).display()));
            return Err(error.with_hint("make it readable, or move it out of that folder"));
        }
        let scan = scan.ok_or_else(|| {
            Error::config(format!("{} is no file or folder of at most 1 GiB and 200,000 entries", root.display()))
                .with_hint("put it there by other means, and name its absolute path")
        })?;
        let mut items = vec![];
        for (path, node) in scan.tree.iter() {
            let kind = match &node.kind {
                Kind::File(hash) => ItemKind::File(hash.clone()),
                Kind::Link(target) => ItemKind::Link(target.as_path().to_owned()),
                Kind::Folder => ItemKind::Folder,
            };
            let (mode, uid, gid, modified) = (node.mode, node.uid, node.gid, node.modified);
            items.push(Item { path: path.to_owned(), kind, mode, uid, gid, modified });
        }
        let identities = Vec::from_iter(items.iter().map(Item::identity));
        let listing = serde_json::to_vec(&(name, access, identities))
            .map_err(|_| Error::config(format!("a name in {} is not UTF-8, so it can't be sent", root.display())))?;
        let id = text::sha256(listing)[..32].to_owned();
        Ok(Self {
            id,
            name: name.to_owned(),
            access,
            root: root.to_owned(),
            secrets: vec![],
            secret_values: vec![],
            untracked: None,
            items,
        })
    }

    pub(crate) fn empty_folder(name: &str) -> Self {
        let folder = Item {
            path: PathBuf::new(),
            kind: ItemKind::Folder,
            mode: 0o755,
            uid: 0,
            gid: 0,
            modified: Timestamp::now(),
        };
        Self {
            id: String::new(),
            name: name.to_owned(),
            access: Access::Own,
            root: PathBuf::new(),
            secrets: vec![],
            secret_values: vec![],
            untracked: None,
            items: vec![folder],
        }
    }

    /// One of its files that is a secret's or holds one, holds variables, or holds a private key.
    pub fn first_secret(&self) -> Result<Option<PathBuf>> {
        for item in self.items.iter().filter(|item| item.hash().is_some()) {
            if self.is_secret(item)? {
                return Ok(Some(files::join(&self.root, &item.path)));
            }
        }
        Ok(None)
    }

    pub(crate) fn is_secret(&self, file: &Item) -> Result<bool> {
        let path = files::join(&self.root, &file.path);
        let content = self.read(file)?;
        let mut values = self.secret_values.iter().filter(|value| value.len() >= TELLING);
        let holds_one = values.any(|value| memmem::find(&content, value.as_bytes()).is_some());
        Ok(holds_one || self.secrets.contains(&path) || looks_secret(&path, &content))
    }

    /// Its items with their content.
    pub fn inline(&self) -> Result<Vec<InlineFile>> {
        let inline = |item: &Item| {
            let mut file = match &item.kind {
                ItemKind::File(_) => InlineFile::holding(self.read(item)?),
                ItemKind::Link(to) => InlineFile { link: Some(to.to_string_lossy().into()), ..InlineFile::default() },
                ItemKind::Folder => InlineFile::default(),
            };
            file.path = item.path.to_string_lossy().into();
            file.mode = item.hash().map(|_| format!("0{:o}", item.mode & 0o777));
            Ok(file)
        };
        self.items.iter().map(inline).collect()
    }

    /// The content of one of its files, as it was listed. Other items have none.
    pub fn read(&self, item: &Item) -> Result<Vec<u8>> {
        let ItemKind::File(hash) = &item.kind else { return Ok(vec![]) };
        let path = files::join(&self.root, &item.path);
        files::read(&path)?.filter(|content| text::sha256(content) == *hash).ok_or_else(|| {
            Error::failed(format!("{} has changed while it was being sent", path.display()))
                .with_hint("run the command again")
        })
    }
}

/// Whether a file holds variables or a private key.
pub(crate) fn looks_secret(path: &Path, content: &[u8]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_sample = [".example", ".sample", ".template", ".dist"].iter().any(|end| name.ends_with(end));
    let is_env = name.ends_with(".env") || (name.starts_with(".env.") && !is_sample);
    is_env || memmem::find(content, b"PRIVATE KEY-----\n").is_some()
}

/// The warning for a file that a service has written to, and that gives way to another version.
pub fn displaced_warning(name: impl std::fmt::Display, kept: impl std::fmt::Display) -> Error {
    Error::failed(format!("{name} had been changed on the server; that is kept in {kept} there"))
        .with_hint("keep a service's data in a volume, or in a file that git doesn't track")
}
