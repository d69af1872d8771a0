//! A build's files: which they are, whether they have changed, and their archive.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::Stream;
use octo_core::model::Build;
use octo_core::{Error, Result};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::ignore::Ignore;

/// The archive's name for a Dockerfile that is inline, or lies outside the context.
const ADDED_DOCKERFILE: &str = ".octocompose.Dockerfile";

pub(super) struct Context {
    root: PathBuf,
    /// Relative to the root, with each folder before its content.
    entries: Vec<(PathBuf, Metadata)>,
    /// Its name in the archive.
    pub dockerfile: String,
    pub instructions: Vec<u8>,
    /// Folders that can't be listed, such as a database's data that a container owns.
    pub unreadable: Vec<PathBuf>,
}

impl Context {
    pub async fn read(build: &Build) -> Result<Self> {
        let build = build.clone();
        tokio::task::spawn_blocking(move || Self::scan(&build)).await.map_err(Error::failed)?
    }

    fn scan(build: &Build) -> Result<Self> {
        let root = PathBuf::from(&build.context);
        let unreadable = |path: &Path, cause| {
            Error::config(format!("can't read {}: {cause}", path.display()))
                .with_hint("check `build.context` and `build.dockerfile`")
        };
        fs::read_dir(&root).map_err(|cause| unreadable(&root, cause))?;
        let path = root.join(build.dockerfile.as_deref().unwrap_or("Dockerfile"));
        let instructions = match &build.dockerfile_inline {
            Some(text) => text.clone().into_bytes(),
            None => fs::read(&path).map_err(|cause| unreadable(&path, cause))?,
        };
        let files = [path.with_added_extension("dockerignore"), root.join(".dockerignore")];
        let (file, rules) = files.iter().find_map(|file| Some((file, fs::read(file).ok()?))).unwrap_or((&root, vec![]));
        let ignore = Ignore::parse(&String::from_utf8_lossy(&rules)).map_err(|error| error.context(file.display()))?;

        let dockerfile = ADDED_DOCKERFILE.to_owned();
        let mut context = Self { root, entries: vec![], dockerfile, instructions, unreadable: vec![] };
        context.walk(Path::new(""), &ignore);
        let inside = context.entries.iter().find(|(entry, found)| found.is_file() && context.root.join(entry) == path);
        if let Some((entry, _)) = inside.filter(|_| build.dockerfile_inline.is_none()) {
            context.dockerfile = entry.display().to_string();
        }
        Ok(context)
    }

    fn walk(&mut self, folder: &Path, ignore: &Ignore) {
        let Ok(entries) = fs::read_dir(self.root.join(folder)) else { return self.unreadable.push(folder.to_owned()) };
        let mut entries: Vec<_> = entries.flatten().collect();
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = folder.join(entry.file_name());
            let Ok(found) = entry.metadata() else { continue };
            let kept = !ignore.excludes(&path);
            if kept && (found.is_dir() || found.is_file() || found.is_symlink()) {
                self.entries.push((path.clone(), found.clone()));
            }
            if found.is_dir() && (kept || ignore.may_keep_under(&path)) {
                self.walk(&path, ignore);
            }
        }
    }

    /// Changes whenever a file does. It reads no content: a needless build only costs a look into the engine's cache.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new_with_prefix(&self.instructions);
        for (path, found) in &self.entries {
            let stamp = (!found.is_dir()).then(|| (found.len(), found.ctime(), found.ctime_nsec()));
            hash.update(format!("\0{path:?} {} {stamp:?}", found.mode()));
        }
        hex::encode(hash.finalize())
    }

    /// The archive, written while it is read, and the work that writes it.
    pub fn archive(self) -> (impl Stream<Item = Bytes>, tokio::task::JoinHandle<Result<()>>) {
        let (sender, mut receiver) = mpsc::channel(4);
        let writer = tokio::task::spawn_blocking(move || {
            let written = self.write(io::BufWriter::with_capacity(256 << 10, Chunks(sender.clone())));
            // If the engine has stopped reading, it has its own reason to give.
            written.or_else(|error| if sender.is_closed() { Ok(()) } else { Err(error) })
        });
        (futures::stream::poll_fn(move |context| receiver.poll_recv(context)), writer)
    }

    fn write(&self, sink: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(sink);
        for (path, found) in &self.entries {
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
        if self.dockerfile == ADDED_DOCKERFILE {
            let mut header = header(0o644, self.instructions.len() as u64);
            archive.append_data(&mut header, ADDED_DOCKERFILE, self.instructions.as_slice()).map_err(Error::failed)?;
        }
        archive.into_inner().and_then(|mut sink| sink.flush()).map_err(Error::failed)
    }
}

fn header(mode: u32, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(mode & 0o7777);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header
}

struct Chunks(mpsc::Sender<Bytes>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Bytes::copy_from_slice(bytes)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
