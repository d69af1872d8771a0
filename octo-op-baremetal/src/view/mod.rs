//! Shows a process its revision's program and inputs, where the user's own have changed since.
//!
//! Each start compares them. While they are the same nothing is done, so the process sees later edits. Otherwise it
//! gets copies, which lie at their own paths below the unit's `root`, in one of two [ways](Way).

mod build;
mod write_back;

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use octo_core::code::{Code, CodeStore, Folder, Kept, Standing};
use octo_core::{Environment, Error, Result, files, text};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::program::Program;
use crate::sys::mount;

/// One unit's sight of its code.
#[derive(Clone, Serialize, Deserialize)]
pub struct View {
    pub code: Code,
    /// The unit's own. It exists only while there are copies.
    pub dir: PathBuf,
    /// Where writes are kept that can't go to the user's folder.
    pub written: PathBuf,
}

/// What was built. It is stored last, so without it no process has been in the copies.
#[derive(Serialize, Deserialize)]
struct Ledger {
    way: Way,
    /// The real paths that have a copy.
    copied: Vec<PathBuf>,
    /// What is covered, if the copies are mounted.
    mounts: Vec<PathBuf>,
    is_workplace_copied: bool,
    /// The kept paths that differ from their copies.
    changed: Vec<PathBuf>,
    /// Whom the unit runs as.
    account: Option<Account>,
    /// By a hash of the real path.
    entries: BTreeMap<String, Entry>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Way {
    /// The copies cover the changed paths, for this unit alone. All else is as it was.
    Mounted,
    /// Without mounts: `root` links to all that has no copy, and the command's paths lead into it.
    Linked {
        /// It works in there too, as more than its program has changed.
        moves_in: bool,
    },
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Folder,
    /// A file or link of the revision, as it was laid out.
    Copy {
        length: u64,
        modified: Option<SystemTime>,
    },
    /// It leads to the real path.
    Link,
}

impl Entry {
    fn of(found: &Metadata) -> Self {
        if found.is_dir() { Self::Folder } else { Self::Copy { length: found.len(), modified: found.modified().ok() } }
    }
}

/// A kept file or folder, where it is now, and how it stands.
struct Root {
    kept: Kept,
    place: PathBuf,
    standing: Standing,
}

impl View {
    /// Whether any start may need copies.
    pub fn has_kept(&self) -> bool {
        !self.code.kept.is_empty()
    }

    /// Makes this process, which has one thread and is about to become `program`, see the right code.
    ///
    /// A command sees what its unit's processes see.
    pub fn enter(&self, program: &mut Program) -> Result<()> {
        let store = CodeStore::new(&self.code.store);
        let place_of = self.follow_folder(&store, program)?;
        let file = self.code.program.as_deref().map(&place_of);
        if !program.is_command {
            self.leave()?;
            let compare = |kept: &Kept| {
                let place = place_of(&kept.path);
                Ok(Root { standing: store.compare(kept, &place)?, kept: kept.clone(), place })
            };
            let roots = self.code.kept.iter().map(compare).collect::<Result<_>>()?;
            self.build(&store, roots, file.as_deref(), program)?;
        }
        let ledger = self.ledger()?;
        if let Some(ledger) = ledger.as_ref().filter(|ledger| ledger.way == Way::Mounted) {
            self.mount(ledger).map_err(|cause| Error::io("mount the copies in", &self.dir, &cause))?;
        }
        let linked = ledger.filter(|ledger| ledger.way != Way::Mounted);
        let word = program.argv.iter().position(|word| *word == self.code.word);
        if let Some(ledger) = &linked {
            let moves = ledger.copied.iter().map(|path| (path.clone(), self.copy_of(path)));
            program.redirect(&Vec::from_iter(moves));
            if ledger.way == (Way::Linked { moves_in: true }) {
                program.dir = self.copy_of(&program.dir);
            }
        }
        if let Some((index, file)) = word.zip(file) {
            let is_changed =
                linked.is_some_and(|ledger| ledger.changed.iter().any(|changed| file.starts_with(changed)));
            self.name_program(program, index, &if is_changed { self.copy_of(&file) } else { file });
        }
        Ok(())
    }

    /// Points `program` at the stack's folder where that is now. Gives what does so for a pinned path.
    fn follow_folder(&self, store: &CodeStore, program: &mut Program) -> Result<impl Fn(&Path) -> PathBuf + use<>> {
        // Copies alone would start it without its data.
        let locate = |folder: Folder| match folder.locate(store) {
            Some(place) => Ok((place, folder)),
            None => Err(Error::failed(format!("its folder {} is gone", folder.path.display()))),
        };
        let found = self.code.folder.clone().map(locate).transpose()?;
        if let Some((place, folder)) = &found {
            let names = [&folder.named, &folder.path].into_iter().filter(|name| files::real_path(name) != *place);
            program.redirect(&Vec::from_iter(names.map(|name| (name.clone(), place.clone()))));
            if !program.dir.starts_with(place) {
                program.dir = folder.follow(&program.dir, place);
            }
        }
        Ok(move |path: &Path| {
            found.as_ref().map_or_else(|| path.to_owned(), |(place, folder)| folder.follow(path, place))
        })
    }

    /// Has the word at `index` name `file`, unless it leads there or to a copy of it.
    fn name_program(&self, program: &mut Program, index: usize, file: &Path) {
        let environment = Environment::from_iter(program.env.clone());
        let found = environment.find_program(&program.argv[index], &program.dir);
        let leads_to =
            |place: &Path| found.as_ref().is_some_and(|found| files::real_path(found) == files::real_path(place));
        if file.exists() && !leads_to(file) && !leads_to(&self.copy_of(file)) {
            // A program may go by the name of a link to it, as Python does in a virtual environment.
            let link = found.filter(|found| index == 0 && found.is_symlink());
            program.called = link.map(|link| link.display().to_string());
            program.argv[index] = file.display().to_string();
        }
    }

    fn mount(&self, ledger: &Ledger) -> std::io::Result<()> {
        mount::isolate()?;
        for (index, folder) in ledger.copied.iter().enumerate().filter(|(_, it)| it.is_dir()) {
            mount::bind(folder, &self.uncovered(index))?;
        }
        // A command that comes later may find one of them deleted.
        ledger.mounts.iter().filter(|path| path.exists()).try_for_each(|path| mount::bind(&self.copy_of(path), path))
    }

    /// Whether the unit's processes work in a mirror of their folder, whether or not that is mounted.
    pub fn is_mirror(&self) -> bool {
        self.ledger().ok().flatten().is_some_and(|ledger| ledger.is_workplace_copied)
    }

    fn root(&self) -> PathBuf {
        self.dir.join("root")
    }

    fn copy_of(&self, path: &Path) -> PathBuf {
        files::join(&self.root(), path.strip_prefix("/").unwrap_or(path))
    }

    /// Where the unit still reaches the real folder that its copy of this index covers.
    fn uncovered(&self, index: usize) -> PathBuf {
        self.dir.join(format!("real-{index}"))
    }

    fn ledger_file(&self) -> PathBuf {
        self.dir.join("ledger")
    }

    fn ledger(&self) -> Result<Option<Ledger>> {
        let damaged = |_| {
            Error::state(format!("{} is damaged", self.ledger_file().display()))
                .with_hint("save what the service wrote in that folder, and remove it")
        };
        files::read(&self.ledger_file())?.map(|bytes| serde_json::from_slice(&bytes).map_err(damaged)).transpose()
    }
}

fn key_of(path: &Path) -> String {
    text::sha256(path.as_os_str().as_encoded_bytes())[..24].to_owned()
}
