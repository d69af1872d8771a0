//! Unpacks tar.gz and zip files, inside their folder and within limits.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use octo_core::{Error, Result};

const MAX_ENTRIES: usize = 100_000;
/// An archive may grow to this many times its size, between these bounds.
const MAX_GROWTH: u64 = 100;
const SIZE_BOUNDS: (u64, u64) = (64 << 20, 8 << 30);

#[derive(Clone, Copy)]
pub(super) enum Format {
    TarGz,
    Zip,
}

impl Format {
    /// By its first bytes. `None` is a plain executable.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        let mut start = vec![];
        let read = File::open(path).and_then(|file| file.take(6).read_to_end(&mut start));
        read.map_err(|cause| Error::io("read", path, &cause))?;
        match start.as_slice() {
            [0x1f, 0x8b, ..] => Ok(Some(Self::TarGz)),
            [b'P', b'K', 3, 4, ..] => Ok(Some(Self::Zip)),
            [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                Err(Error::unsupported("it is packed with xz, bzip2 or zstd").with_hint("use tar.gz or zip"))
            }
            _ => Ok(None),
        }
    }
}

pub(super) fn unpack(archive: &Path, format: Format, into: &Path) -> Result<()> {
    let run = || {
        let file = File::open(archive)?;
        let room = file.metadata()?.len().saturating_mul(MAX_GROWTH).clamp(SIZE_BOUNDS.0, SIZE_BOUNDS.1);
        let mut tree = Tree { root: into, room, entries: 0, links: vec![] };
        match format {
            Format::TarGz => tree.read_tar(file)?,
            Format::Zip => tree.read_zip(file)?,
        }
        tree.make_links()
    };
    run().map_err(|cause: io::Error| Error::failed(format!("can't unpack the archive: {cause}")))
}

struct Tree<'a> {
    root: &'a Path,
    /// Bytes that may still be written.
    room: u64,
    entries: usize,
    /// Symbolic links are made last, so that nothing is written through one.
    links: Vec<(PathBuf, PathBuf)>,
}

fn refuse<T>(reason: String) -> io::Result<T> {
    Err(io::Error::other(reason))
}

fn is_inside(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

impl Tree<'_> {
    fn read_tar(&mut self, file: File) -> io::Result<()> {
        // The limit also covers headers, and entries that are skipped.
        let mut archive = tar::Archive::new(flate2::read::MultiGzDecoder::new(file).take(self.room * 2));
        for entry in archive.entries()? {
            let mut entry = entry?;
            let (name, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            if kind.is_pax_global_extensions() {
                continue;
            }
            let path = self.place(&name)?;
            match kind {
                tar::EntryType::Directory => fs::create_dir_all(path)?,
                tar::EntryType::Symlink => self.links.push((name, target)),
                tar::EntryType::Link => fs::hard_link(self.place(&target)?, path)?,
                tar::EntryType::Regular | tar::EntryType::Continuous | tar::EntryType::GNUSparse => {
                    self.write(&path, entry.header().mode()?, &mut entry)?;
                }
                _ => return refuse(format!("{} is a device or a pipe", name.display())),
            }
        }
        // Reading to the end verifies gzip's own checksum.
        let mut rest = archive.into_inner();
        io::copy(&mut rest, &mut io::sink())?;
        if rest.limit() == 0 { refuse("it grows beyond the size limit".into()) } else { Ok(()) }
    }

    fn read_zip(&mut self, file: File) -> io::Result<()> {
        let mut archive = zip::ZipArchive::new(BufReader::new(file))?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            let name = PathBuf::from(entry.name());
            let path = self.place(&name)?;
            if entry.is_dir() {
                fs::create_dir_all(path)?;
            } else if entry.is_symlink() {
                self.links.push((name, io::read_to_string(entry.take(4096))?.into()));
            } else {
                self.write(&path, entry.unix_mode().unwrap_or(0o644), &mut entry)?;
            }
        }
        Ok(())
    }

    /// Where an entry goes, with its folder made.
    fn place(&mut self, name: &Path) -> io::Result<PathBuf> {
        self.entries += 1;
        if self.entries > MAX_ENTRIES {
            return refuse(format!("it has more than {MAX_ENTRIES} entries"));
        }
        if !is_inside(name) || name.components().count() > 64 {
            return refuse(format!("{} lies outside its folder, or too deep in it", name.display()));
        }
        fs::create_dir_all(self.root.join(name.parent().unwrap_or(Path::new(""))))?;
        Ok(self.root.join(name))
    }

    fn write(&mut self, path: &Path, mode: u32, content: &mut impl Read) -> io::Result<()> {
        let mode = if mode & 0o111 == 0 { 0o644 } else { 0o755 };
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(path)?;
        let written = io::copy(&mut content.take(self.room + 1), &mut file)?;
        self.room =
            self.room.checked_sub(written).map_or_else(|| refuse("it grows beyond the size limit".into()), Ok)?;
        file.sync_data()
    }

    fn make_links(&self) -> io::Result<()> {
        for (name, target) in &self.links {
            // Every link stands in a real folder, as those were all made before. So a target that first climbs
            // within the tree and then only descends stays inside, whichever other links it passes.
            let climbs = target.components().take_while(|part| *part == Component::ParentDir).count();
            let depth = name.components().filter(|part| matches!(part, Component::Normal(_))).count();
            if climbs >= depth || !is_inside(&target.components().skip(climbs).collect::<PathBuf>()) {
                return refuse(format!("the link {} leads outside its folder", name.display()));
            }
            std::os::unix::fs::symlink(target, self.root.join(name))?;
        }
        Ok(())
    }
}

/// The program in an unpacked archive: `inner`, else the one file called `name`, else the only executable or file.
pub(super) fn executable(root: &Path, inner: Option<&str>, name: &str) -> Result<PathBuf> {
    if let Some(path) = inner.filter(|inner| is_inside(inner.as_ref())).map(|inner| root.join(inner))
        && path.is_file()
    {
        return Ok(path);
    }
    let mut files = vec![];
    super::source::walk(root, &|_| true, &mut |path, _| files.extend(path.is_file().then(|| path.to_owned())));
    let runs = |path: &Path| path.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0);
    let only = |wanted: &dyn Fn(&Path) -> bool| {
        let mut found = files.iter().filter(|path| wanted(path));
        found.next().filter(|_| found.next().is_none()).cloned()
    };
    let found = match inner {
        Some(inner) => only(&|path| is_inside(inner.as_ref()) && path.ends_with(inner)),
        None => only(&|path| path.ends_with(name)).or_else(|| only(&runs)).or_else(|| only(&|_| true)),
    };
    found.ok_or_else(|| {
        let names = files.iter().filter_map(|path| path.strip_prefix(root).ok()?.to_str());
        let wanted = inner.unwrap_or(name);
        Error::config(format!("its archive has no single file `{wanted}`"))
            .with_hint(format!("set `binary` to its path in the archive; {}", octo_core::text::suggest(wanted, names)))
    })
}
