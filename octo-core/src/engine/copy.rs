//! Copies files between this host and an instance, by the rules of `docker cp`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use tokio_util::io::SyncIoBridge;

use super::{CopyOptions, Deployment};
use crate::files::{Scratch, within_root};
use crate::operator::{Container, PathKind, Reader, Writer};
use crate::{Error, Result, text};

const BUFFER: usize = 256 << 10;

impl Deployment {
    /// Copies `from` of this host to `to` of an instance: into it if that is a folder, and otherwise as it.
    ///
    /// Of a folder whose path ends in `/.` only the content is copied.
    pub async fn copy_in(&self, container: &Container, from: &Path, to: &Path, options: &CopyOptions) -> Result<()> {
        self.hosted(async {
            let source = match options.follow_link || names_folder(from) {
                true => from.canonicalize().map_err(|cause| Error::io("read", from, &cause))?,
                false => from.to_owned(),
            };
            let is_folder = source.symlink_metadata().map_err(|cause| Error::io("read", from, &cause))?.is_dir();
            let (resolved, kind) = self.stat(container, to, true).await?;
            let (dir, name) = place(from, is_folder, to, &resolved, kind.map(|kind| kind == PathKind::Folder))?;
            if is_folder {
                let mut folders = BTreeSet::new();
                add_folders(&source, dir.join(&name), &mut folders).map_err(|cause| Error::io("read", from, &cause))?;
                self.refuse_files_in_the_way(container, &folders).await?;
            }
            if self.site().surroundings.is_dry_run {
                return Ok(());
            }
            let operator = self.operator_of(container).await?;
            let (writer, reader) = tokio::io::duplex(BUFFER);
            let packing = tokio::task::spawn_blocking(move || pack(&source, &name, SyncIoBridge::new(writer)));
            let sent = operator.upload(&container.instance, &dir, Box::pin(reader), options.archive).await;
            match packing.await.map_err(Error::failed)? {
                // A refusal at the other end is the cause of that.
                Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("read", from, &cause)),
                _ => sent,
            }
        })
        .await
    }

    /// Copies `from` of an instance to `to` of this host, by the same rules. Nothing is replaced until all has arrived.
    pub async fn copy_out(&self, container: &Container, from: &Path, to: &Path, options: &CopyOptions) -> Result<()> {
        self.hosted(async {
            let (source, kind) = self.stat(container, from, options.follow_link || names_folder(from)).await?;
            let kind = kind.ok_or_else(|| missing(container, from))?;
            // A link that leads nowhere yet says where the copy goes.
            let end_of_link = || Ok::<_, io::Error>(to.with_file_name("").join(to.read_link()?));
            let resolved = to.canonicalize().or_else(|_| end_of_link()).unwrap_or_else(|_| to.to_owned());
            let found = resolved.metadata().ok();
            if found.as_ref().is_some_and(|found| !found.is_dir() && !found.is_file()) {
                return Err(Error::usage(format!("{} is neither a file nor a folder", to.display()))
                    .with_hint("`-` stands for the output"));
            }
            let (dir, name) = place(from, kind == PathKind::Folder, to, &resolved, found.map(|found| found.is_dir()))?;
            if self.site().surroundings.is_dry_run {
                return Ok(());
            }
            // The archive is the instance's word. Unpacked apart, its links can't lead what follows elsewhere.
            let apart = Scratch(dir.join(format!(".octoctl-cp-{}", text::random_id())));
            fs::create_dir(&apart.0).map_err(|cause| Error::io("write to", &dir, &cause))?;
            let (writer, reader) = tokio::io::duplex(BUFFER);
            let (folder, keeps_owners) = (apart.0.clone(), options.archive);
            let unpacking =
                tokio::task::spawn_blocking(move || unpack(SyncIoBridge::new(reader), &folder, keeps_owners));
            let received =
                self.operator_of(container).await?.download(&container.instance, &source, Box::pin(writer)).await;
            let unpacked = unpacking.await.map_err(Error::failed)?;
            match (received, unpacked) {
                (Err(error), Ok(())) => return Err(error),
                (Err(error), Err(cause)) if cause.kind() == io::ErrorKind::UnexpectedEof => return Err(error),
                (_, unpacked) => unpacked.map_err(|cause| Error::io("write to", &dir, &cause))?,
            }
            let copy = source.file_name().map_or(apart.0.clone(), |name| apart.0.join(name));
            let target: PathBuf = dir.join(name).components().collect();
            refuse_clashes(&copy, &target)?;
            move_over(&copy, &target).map_err(|cause| Error::io("write to", &target, &cause))
        })
        .await
    }

    /// Unpacks a tar archive in a folder of an instance.
    pub async fn unpack_in(
        &self,
        container: &Container,
        dir: &Path,
        mut archive: Reader,
        options: &CopyOptions,
    ) -> Result<()> {
        self.hosted(async {
            if self.site().surroundings.is_dry_run {
                return Ok(());
            }
            let operator = self.operator_of(container).await?;
            // A container engine refuses that by itself.
            if operator.containers().is_none() {
                let spooled = tokio::task::spawn_blocking(move || spool(SyncIoBridge::new(archive))).await;
                let unreadable = |cause| {
                    Error::failed(format!("can't read the archive: {cause}"))
                        .with_hint("on this operator it must be a tar archive that isn't compressed")
                };
                let (file, folders) = spooled.map_err(Error::failed)?.map_err(unreadable)?;
                self.refuse_files_in_the_way(container, &folders.iter().map(|folder| dir.join(folder)).collect())
                    .await?;
                archive = Box::pin(tokio::fs::File::from_std(file));
            }
            operator.upload(&container.instance, dir, archive, options.archive).await
        })
        .await
    }

    /// Writes a tar archive of a path of an instance.
    pub async fn pack_from(&self, container: &Container, from: &Path, to: Writer, options: &CopyOptions) -> Result<()> {
        self.hosted(async {
            let (source, kind) = self.stat(container, from, options.follow_link || names_folder(from)).await?;
            kind.ok_or_else(|| missing(container, from))?;
            let operator = self.operator_of(container).await?;
            let io = crate::operator::Io::new(to, tokio::io::sink());
            crate::drive::streams::guarded(io, |io| operator.download(&container.instance, &source, io.stdout)).await
        })
        .await
    }

    /// GNU tar would delete a file or a link of the instance to put a folder in its place.
    async fn refuse_files_in_the_way(&self, container: &Container, folders: &BTreeSet<PathBuf>) -> Result<()> {
        // What is in a folder comes right after it.
        let mut absent: Option<&Path> = None;
        for folder in folders {
            if absent.is_some_and(|absent| folder.starts_with(absent)) {
                continue;
            }
            match self.stat(container, folder, false).await?.1 {
                Some(PathKind::Folder) => {}
                Some(_) => return Err(in_the_way(folder)),
                None => absent = Some(folder),
            }
        }
        Ok(())
    }

    /// What is at `path`, and where that is: with `follow`, at the end of its link.
    async fn stat(&self, container: &Container, path: &Path, follow: bool) -> Result<(PathBuf, Option<PathKind>)> {
        let operator = self.operator_of(container).await?;
        let path: PathBuf = path.components().collect();
        match operator.stat(&container.instance, &path).await? {
            Some(PathKind::Link(end)) if follow => Ok((end.clone(), operator.stat(&container.instance, &end).await?)),
            kind => Ok((path, kind)),
        }
    }
}

fn in_the_way(path: &Path) -> Error {
    Error::failed(format!("{} is in the way: a folder and a file can't replace each other", path.display()))
}

fn missing(container: &Container, path: &Path) -> Error {
    Error::not_found(format!("{} has no {}", container.name, path.display()))
}

/// A link is followed if its path says that it is a folder.
fn names_folder(path: &Path) -> bool {
    names_content(path) || path.as_os_str().as_encoded_bytes().ends_with(b"/")
}

fn names_content(path: &Path) -> bool {
    path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/.")
}

/// The folder that the copy goes to, and its name there. `resolved` is where `to` leads, and `to_is_folder` is unset
/// if nothing is there.
fn place(
    from: &Path,
    is_folder: bool,
    to: &Path,
    resolved: &Path,
    to_is_folder: Option<bool>,
) -> Result<(PathBuf, PathBuf)> {
    match to_is_folder {
        Some(true) => {
            let name = from.file_name().filter(|_| !names_content(from)).unwrap_or(OsStr::new("."));
            return Ok((resolved.to_owned(), name.into()));
        }
        Some(false) if is_folder => {
            return Err(Error::usage(format!("the folder {} can't replace the file {}", from.display(), to.display())));
        }
        _ if !is_folder && names_folder(to) => {
            return Err(Error::not_found(format!("there is no folder {}", to.display())));
        }
        _ => {}
    }
    let name = resolved.file_name().ok_or_else(|| Error::not_found(format!("there is no folder {}", to.display())))?;
    let dir = resolved.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Ok((dir.to_owned(), name.into()))
}

/// Adds what `folder` and the folders in it will be, if it is copied as `target`.
fn add_folders(folder: &Path, target: PathBuf, folders: &mut BTreeSet<PathBuf>) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            add_folders(&entry.path(), target.join(entry.file_name()), folders)?;
        }
    }
    folders.insert(target);
    Ok(())
}

/// An archive as a file that has no name, and the folders in it.
fn spool(mut archive: impl Read) -> io::Result<(fs::File, Vec<PathBuf>)> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut archive, &mut file)?;
    file.rewind()?;
    let mut folders = vec![];
    for entry in tar::Archive::new(&file).entries_with_seek()? {
        let entry = entry?;
        let path = within_root(&entry.path()?);
        // The folder that receives the archive is entered, and never replaced.
        if entry.header().entry_type().is_dir() && path != Path::new("") {
            folders.push(path);
        }
    }
    file.rewind()?;
    Ok((file, folders))
}

fn pack(source: &Path, name: &Path, to: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(io::BufWriter::with_capacity(BUFFER, to));
    archive.follow_symlinks(false);
    archive.sparse(false);
    append(&mut archive, source, name)?;
    archive.into_inner()?.flush()
}

fn append(archive: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let kind = path.symlink_metadata()?.file_type();
    // An archive has no form for a socket, and the folder that receives `.` keeps its own owner and mode.
    if !kind.is_socket() && name != Path::new(".") {
        archive.append_path_with_name(path, name)?;
    }
    if kind.is_dir() {
        for entry in path.read_dir()? {
            let entry = entry?;
            append(archive, &entry.path(), &name.join(entry.file_name()))?;
        }
    }
    Ok(())
}

fn unpack(from: impl Read, dir: &Path, keeps_owners: bool) -> io::Result<()> {
    let mut archive = tar::Archive::new(from);
    archive.set_preserve_ownerships(keeps_owners);
    let unpacked = archive.unpack(dir);
    if !geteuid().is_root() {
        open_folders(dir)?;
    }
    unpacked?;
    // Its writer would take an end that is left unread for a failure.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

/// Only root can move or empty a folder that its owner can't write to.
fn open_folders(dir: &Path) -> io::Result<()> {
    fs::set_permissions(dir, fs::Permissions::from_mode(dir.metadata()?.mode() | 0o700))?;
    for entry in dir.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            open_folders(&entry.path())?;
        }
    }
    Ok(())
}

fn is_real_folder(path: &Path) -> Option<bool> {
    path.symlink_metadata().ok().map(|found| found.is_dir())
}

/// Refuses a folder in the place of a file, and the reverse.
fn refuse_clashes(copy: &Path, target: &Path) -> Result<()> {
    match (is_real_folder(copy), is_real_folder(target)) {
        (Some(true), Some(true)) => {
            let mut entries = copy.read_dir().map_err(|cause| Error::io("read", copy, &cause))?.flatten();
            entries.try_for_each(|entry| refuse_clashes(&entry.path(), &target.join(entry.file_name())))
        }
        (Some(one), Some(other)) if one != other => Err(in_the_way(target)),
        _ => Ok(()),
    }
}

fn move_over(copy: &Path, target: &Path) -> io::Result<()> {
    if is_real_folder(target) != Some(true) {
        return fs::rename(copy, target);
    }
    copy.read_dir()?.try_for_each(|entry| entry.and_then(|it| move_over(&it.path(), &target.join(it.file_name()))))
}
