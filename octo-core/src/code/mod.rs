//! The programs and files of this host that a revision runs, and the copies that going back needs.
//!
//! A service runs from the user's own files for as long as they are the revision's, so that one which reloads itself
//! sees edits. Only a start that finds them changed takes the [`CodeStore`]'s copies.

mod data;
mod folder;
mod inputs;
mod parcel;
mod scripts;
mod standing;
mod store;
mod tree;

use std::path::PathBuf;

#[doc(hidden)]
pub use data::is_cache;
#[doc(hidden)]
pub use data::{DATABASES_AND_LOGS, is_data, seed_warning};
pub(crate) use data::{is_editors, is_program_file};
pub use folder::Folder;
pub use inputs::{Exclusion, Selection};
pub(crate) use inputs::{Input, Selector, check_input, inputs};
pub(crate) use parcel::looks_secret;
pub use parcel::{Access, Item, ItemKind, Parcel, displaced_warning};
pub(crate) use scripts::{Script, scripts_in, words_in};
pub use standing::Standing;
pub use store::CodeStore;
pub(crate) use tree::{Bounds, Scan, hash_file};

use crate::model::record;

record! {
    /// A file or folder, and the content that it has in a revision.
    pub struct Kept {
        /// Absolute.
        path: PathBuf,
        /// The SHA-256 of a file, or a hash over all that is in a folder.
        id: String,
        /// It is a folder that the service works in, so its data may lie among its code.
        is_workplace: bool,
        /// The volumes and writable binds that lie in it, by their paths in there. They are no part of it.
        except: Vec<PathBuf>,
        /// Which of a folder's files are part of it.
        selection: Selection,
    }

    /// What a process must find, whatever its folder holds when it starts.
    pub struct Code {
        /// The folder of the [`CodeStore`].
        store: PathBuf,
        /// The stack's folder, unless the process works elsewhere.
        folder: Option<Folder>,
        /// The first word of its command.
        word: String,
        /// The file that this word led to, with all links followed.
        program: Option<PathBuf>,
        /// Its program, its `inputs` and its bound files.
        kept: Vec<Kept>,
    }
}
