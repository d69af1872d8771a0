//! What an image's files tell: whether it has a shell, and its users.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Begins the name of a layer's entry that removes a file of the layers below.
const WHITEOUT: &str = ".wh.";
/// The entry that removes all that those have in its folder.
const OPAQUE: &str = ".wh..wh..opq";
const LONGEST_TEXT: u64 = 256 << 10;
const MOST_LINKS: u32 = 16;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Files {
    pub shell: bool,
    /// The lines of `/etc/passwd` and `/etc/group`, without passwords.
    pub users: Vec<Account>,
    pub groups: Vec<Account>,
    /// Without a shell: the folders that have a file somewhere in them.
    filled: BTreeSet<PathBuf>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Account {
    name: String,
    id: u32,
    /// A user's group.
    group: Option<u32>,
}

enum Node {
    Folder,
    Link(PathBuf),
    /// With its text, if it may list accounts.
    File(String),
}

/// The entries of an archive, by their absolute paths.
#[derive(Default)]
pub(super) struct Tree(BTreeMap<PathBuf, Node>);

impl Tree {
    pub fn read(archive: impl Read) -> std::io::Result<Self> {
        let mut tree = Self::default();
        for entry in tar::Archive::new(archive).entries()? {
            let entry = entry?;
            let path = absolute(&entry.path()?);
            let node = match entry.header().entry_type() {
                tar::EntryType::Directory => Node::Folder,
                tar::EntryType::Symlink => Node::Link(entry.link_name()?.unwrap_or_default().into_owned()),
                _ if path.ends_with("passwd") || path.ends_with("group") => {
                    let mut bytes = vec![];
                    entry.take(LONGEST_TEXT).read_to_end(&mut bytes)?;
                    Node::File(String::from_utf8_lossy(&bytes).into_owned())
                }
                _ => Node::File(String::new()),
            };
            tree.0.insert(path, node);
        }
        Ok(tree)
    }

    fn remove(&mut self, top: &Path) {
        let inside = self.0.range(top.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(top));
        Vec::from_iter(inside.cloned()).iter().for_each(|path| drop(self.0.remove(path)));
    }

    fn lay(&mut self, mut layer: Self) {
        layer.0.retain(|path, _| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            match name.strip_prefix(WHITEOUT) {
                Some(_) if name == OPAQUE => self.remove(path.parent().unwrap_or(path)),
                Some(gone) => self.remove(&path.with_file_name(gone)),
                None => return true,
            }
            false
        });
        self.0.extend(layer.0);
    }

    /// The text of the file that `path` leads to.
    fn file(&self, path: &str) -> Option<&str> {
        let mut path = PathBuf::from(path);
        for _ in 0..MOST_LINKS {
            let link = |at: &Path| if let Some(Node::Link(to)) = self.0.get(at) { Some(to) } else { None };
            let Some((at, to)) = path.ancestors().filter_map(|at| Some((at, link(at)?))).last() else {
                return if let Node::File(text) = self.0.get(&path)? { Some(text) } else { None };
            };
            path = absolute(&at.with_file_name(to).join(path.strip_prefix(at).ok()?));
        }
        None
    }
}

/// `path` from the root, without `.` and `..`.
fn absolute(path: &Path) -> PathBuf {
    Path::new("/").join(octo_core::files::within_root(path))
}

/// The accounts in the text of `/etc/passwd` or `/etc/group`.
fn accounts(text: Option<&str>) -> Vec<Account> {
    let account = |line: &str| {
        let fields = Vec::from_iter(line.split(':'));
        let number = |position: usize| fields.get(position)?.parse().ok();
        Some(Account { name: fields[0].to_owned(), id: number(2)?, group: number(3) })
    };
    text.unwrap_or_default().lines().filter_map(account).collect()
}

impl Files {
    /// `layers` begins with the lowest.
    pub fn of(layers: Vec<Tree>) -> Self {
        let mut tree = Tree::default();
        layers.into_iter().for_each(|layer| tree.lay(layer));
        let shell = tree.file("/bin/sh").is_some();
        let files = tree.0.iter().filter(|(_, node)| !shell && !matches!(node, Node::Folder));
        let filled = files.flat_map(|(path, _)| path.ancestors().skip(1)).map(Path::to_owned).collect();
        Self { shell, users: accounts(tree.file("/etc/passwd")), groups: accounts(tree.file("/etc/group")), filled }
    }

    /// For an image with a shell, from archives that each hold that one file of `/etc`.
    pub fn with_shell(passwd: &Tree, group: &Tree) -> Self {
        let (users, groups) = (accounts(passwd.file("/passwd")), accounts(group.file("/group")));
        Self { shell: true, users, groups, filled: BTreeSet::new() }
    }

    /// The `UID:GID` of the user with this name or number.
    pub fn user(&self, name: &str) -> Option<String> {
        let user = self.users.iter().find(|user| user.name == name || name.parse() == Ok(user.id))?;
        Some(format!("{}:{}", user.id, user.group?))
    }

    pub fn group(&self, name: &str) -> Option<u32> {
        self.groups.iter().find(|group| group.name == name).map(|group| group.id)
    }

    pub fn has_any_in(&self, folder: &str) -> bool {
        self.filled.contains(Path::new(folder))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A text that begins with `->` is a link.
    fn layer(entries: &[(&str, &str)]) -> Tree {
        let node =
            |text: &str| text.strip_prefix("->").map_or_else(|| Node::File(text.into()), |to| Node::Link(to.into()));
        Tree(entries.iter().map(|(path, text)| (path.into(), node(text))).collect())
    }

    fn base() -> Tree {
        layer(&[
            ("/bin", "->usr/bin"),
            ("/usr/bin/sh", "->../../bin/dash"),
            ("/usr/bin/dash", ""),
            ("/etc/passwd", "old:x:1:1"),
        ])
    }

    #[test]
    fn the_top_layer_counts_and_links_are_followed() {
        let files = Files::of(vec![base(), layer(&[("/etc/passwd", "app:x:70:71::/:/bin/sh")])]);
        assert!(files.shell);
        assert_eq!(
            ["app", "70", "old"].map(|name| files.user(name)),
            [Some("70:71".into()), Some("70:71".into()), None]
        );
    }

    #[test]
    fn a_shell_that_a_later_layer_removes_is_gone() {
        for removal in ["/usr/bin/.wh.dash", "/usr/.wh.bin", "/usr/bin/.wh..wh..opq"] {
            let files = Files::of(vec![base(), layer(&[(removal, ""), ("/srv/site/index.html", "")])]);
            assert!(!files.shell, "{removal}");
            assert!(files.has_any_in("/srv") && !files.has_any_in("/data"));
        }
    }
}
