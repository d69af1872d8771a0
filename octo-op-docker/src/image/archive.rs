//! A context as a tar archive, for the old builder and Podman.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bytes::Bytes;
use futures::Stream;
use octo_core::{Error, Result};

use super::context::{Context, Entry};
use crate::tarball::{header, streamed};

/// The archive's name for a Dockerfile that is inline, ignored, or outside the context.
const ADDED_DOCKERFILE: &str = ".octocompose.Dockerfile";

impl Context {
    /// The Dockerfile's name in the archive.
    pub fn archived_dockerfile(&self) -> &str {
        let inside = self.dockerfile.as_ref().and_then(|path| path.strip_prefix(&self.root).ok());
        let entry = self.entries.iter().find(|entry| entry.found.is_file() && Some(entry.path.as_path()) == inside);
        entry.and_then(|entry| entry.path.to_str()).unwrap_or(ADDED_DOCKERFILE)
    }

    /// The archive, written while it is read, and the work that writes it.
    pub fn archive(self: Arc<Self>) -> (impl Stream<Item = Bytes>, tokio::task::JoinHandle<Result<()>>) {
        streamed(move |sink| self.write(sink))
    }

    fn write(&self, sink: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(sink);
        for Entry { path, found, .. } in &self.entries {
            let full = self.root.join(path);
            let mut header = header(found.mode(), if found.is_file() { found.len() } else { 0 });
            header.set_mtime(found.mtime().max(0).unsigned_abs());
            let added = if found.is_symlink() {
                header.set_entry_type(tar::EntryType::Symlink);
                fs::read_link(&full).and_then(|target| archive.append_link(&mut header, path, target))
            } else if found.is_dir() {
                header.set_entry_type(tar::EntryType::Directory);
                archive.append_data(&mut header, path, io::empty())
            } else {
                // Exactly as long as its header says, even if it is being written to.
                let content = File::open(&full).map(|file| file.chain(io::repeat(0)).take(found.len()));
                content.and_then(|content| archive.append_data(&mut header, path, content))
            };
            added.map_err(|cause| {
                Error::failed(format!("can't read {}: {cause}", full.display())).with_hint("list it in .dockerignore")
            })?;
        }
        if self.archived_dockerfile() == ADDED_DOCKERFILE {
            let mut header = header(0o644, self.instructions.len() as u64);
            archive.append_data(&mut header, ADDED_DOCKERFILE, self.instructions.as_slice()).map_err(Error::failed)?;
        }
        archive.into_inner().and_then(|mut sink| sink.flush()).map_err(Error::failed)
    }
}
