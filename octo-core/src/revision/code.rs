//! What a service runs from on this host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::hash::digest;
use crate::code::{Folder, Kept};
use crate::model::{Map, is_default};

/// The part of an entry that was found on this host, and not in the stack's files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PinnedCode {
    /// The stack's folder, for a process that works in it.
    #[serde(skip_serializing_if = "is_default")]
    pub folder: Option<Folder>,
    /// Its `working_dir`, with all links followed.
    #[serde(skip_serializing_if = "is_default")]
    pub working_dir: Option<PathBuf>,
    #[serde(skip_serializing_if = "is_default")]
    pub program: Option<PinnedProgram>,
    /// The other programs that its command names, as PATH leads to them.
    #[serde(skip_serializing_if = "is_default")]
    pub lookups: Map<PathBuf>,
    /// The variables that it has from whoever deployed this version. They replace nothing, as they differ from one
    /// shell to the next.
    #[serde(skip_serializing_if = "is_default")]
    pub environment: Map<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Vec<Kept>,
    /// Those of `inputs` that only its command names.
    #[serde(skip_serializing_if = "is_default")]
    pub scripts: BTreeSet<PathBuf>,
    /// The scripts that its command makes before it runs them. They are no inputs.
    #[serde(skip_serializing_if = "is_default")]
    pub outputs: BTreeSet<PathBuf>,
    /// The bound files and folders that the service only reads.
    #[serde(skip_serializing_if = "is_default")]
    pub bound: Vec<Kept>,
    /// The bound files that may be its data, as they were when this version was deployed. They have no copy.
    #[serde(skip_serializing_if = "is_default")]
    pub writable: Vec<Kept>,
    /// A hash of the jobs that run before it, if anything does.
    #[serde(skip_serializing_if = "is_default")]
    pub makers: Option<String>,
    /// The program and inputs that a job or step makes. In place of a hash of their content they have one of `makers`.
    #[serde(skip_serializing_if = "is_default")]
    pub made: BTreeSet<PathBuf>,
    /// The [version](Self::version) that a unit of a release which pinned no code was found to run.
    #[serde(skip_serializing_if = "is_default")]
    pub adopted: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PinnedProgram {
    /// With all links followed.
    pub file: PathBuf,
    /// The link that led to it. Two virtual environments differ in nothing else.
    #[serde(skip_serializing_if = "is_default")]
    pub link: Option<PathBuf>,
    /// Its SHA-256, unless it is [made](PinnedCode::made).
    pub version: String,
}

/// Whether the system's packages own `file`. An old copy of such a program may not fit the libraries that came with
/// the new one, so none is kept.
pub(crate) fn is_systems(file: &Path) -> bool {
    let is_in = |folders: &[&str]| folders.iter().any(|folder| file.starts_with(folder));
    is_in(&["/usr", "/bin", "/sbin", "/lib", "/nix/store", "/snap"]) && !is_in(&["/usr/local", "/usr/src"])
}

impl PinnedProgram {
    pub fn is_systems(&self) -> bool {
        is_systems(&self.file)
    }

    pub fn as_kept(&self) -> Kept {
        Kept { path: self.file.clone(), id: self.version.clone(), ..Kept::default() }
    }
}

impl PinnedCode {
    /// Changes exactly when this part asks for a new unit. The `inputs` that the files name have hashes of their own.
    pub fn version(&self) -> String {
        let folder = self.folder.as_ref().map(|folder| (&folder.path, &folder.id));
        let program = self.program.as_ref().map(|program| (&program.file, &program.link, &program.version));
        let version = digest(&(folder, &self.working_dir, program, &self.lookups, &self.bound));
        let scripts = Vec::from_iter(self.kept_scripts().map(|script| &script.id));
        if scripts.is_empty() { version } else { digest(&(version, scripts)) }
    }

    pub fn kept_scripts(&self) -> impl Iterator<Item = &Kept> {
        self.inputs.iter().filter(|input| self.scripts.contains(&input.path))
    }

    /// What it adds to the unit's hash.
    pub fn hashed(&self) -> Option<String> {
        let is_hashed =
            |version: &String| *version != Self::default().version() && self.adopted.as_ref() != Some(version);
        Some(self.version()).filter(is_hashed)
    }

    /// Its program, unless that is the system's or can't be read.
    pub fn own_program(&self) -> Option<&PinnedProgram> {
        self.program.as_ref().filter(|program| !program.is_systems() && !program.version.is_empty())
    }

    /// All that has a copy.
    pub fn kept(&self) -> impl Iterator<Item = Kept> {
        let program = self.own_program().map(PinnedProgram::as_kept);
        program.into_iter().chain(self.inputs.iter().chain(&self.bound).cloned())
    }

    /// Has its path stand for the content of `kept`.
    pub fn replace(&mut self, kept: &Kept) {
        for own in self.inputs.iter_mut().chain(&mut self.bound).filter(|own| own.path == kept.path) {
            own.id.clone_from(&kept.id);
        }
        if let Some(program) = self.program.as_mut().filter(|program| program.file == kept.path) {
            program.version.clone_from(&kept.id);
        }
    }

    /// `path` of the stack's files, as it is kept.
    pub fn in_folder(&self, path: &Path) -> PathBuf {
        let inside = self.folder.as_ref().and_then(|folder| Some((folder, path.strip_prefix(&folder.named).ok()?)));
        inside.map_or_else(|| path.to_owned(), |(folder, inside)| crate::files::join(&folder.path, inside))
    }
}
