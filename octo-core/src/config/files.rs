//! The files that were read: their text for snippets, and what their relative paths are relative to.

use std::fmt::Display;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use url::Url;

use super::limits::FILE_BYTES;
use super::tree::At;
use super::variables::{Variables, is_reserved};
use crate::{Error, Place, Result};

/// What a file's relative paths and URLs begin at.
#[derive(Clone, Debug)]
pub(super) enum Base {
    Dir(PathBuf),
    Remote(Url),
}

#[derive(Debug)]
pub(super) struct File {
    /// As it is shown to the user.
    pub name: String,
    pub base: Base,
    /// A plain Compose file, which has no templates.
    pub plain: bool,
    /// Given as data, which has neither variables nor templates.
    pub literal: bool,
    /// Reached through an include, rather than given by the user.
    pub included: bool,
    pub variables: Arc<Variables>,
    /// `None` where no line may be shown.
    pub text: Option<Arc<str>>,
    line_starts: OnceLock<Vec<usize>>,
}

impl File {
    pub fn new(name: String, base: Base, variables: Arc<Variables>, text: Option<Arc<str>>) -> Self {
        Self {
            name,
            base,
            plain: false,
            literal: false,
            included: false,
            variables,
            text,
            line_starts: OnceLock::new(),
        }
    }

    fn line(&self, number: usize) -> Option<&str> {
        let text = self.text.as_deref()?;
        let after_breaks = || text.match_indices('\n').map(|(at, _)| at + 1);
        let starts = self.line_starts.get_or_init(|| std::iter::once(0).chain(after_breaks()).collect());
        let end = starts.get(number).copied().unwrap_or(text.len());
        Some(text[*starts.get(number.checked_sub(1)?)?..end].trim_end())
    }

    pub fn place(&self, line: usize, column: usize) -> Place {
        let place = Place::new(&self.name, line, column);
        let before = self.line(line.saturating_sub(1)).filter(|text| text.ends_with([':', '|', '>', '-', '[']));
        match self.line(line) {
            Some(text) if text.len() <= 400 && !may_be_secret(text) && !before.is_some_and(may_be_secret) => {
                place.with_text(text)
            }
            _ => place,
        }
    }
}

fn may_be_secret(line: &str) -> bool {
    const SIGNS: [&str; 10] =
        ["token", "hook", "pass", "secret:", "secret=", "secret\"", "secret =", "_key", "apikey", "credential"];
    let line = line.to_ascii_lowercase();
    SIGNS.iter().any(|sign| line.contains(sign)) || (line.contains("://") && line.contains('@'))
}

#[derive(Debug, Default)]
pub(super) struct Files(Vec<File>);

impl Files {
    pub fn add(&mut self, file: File) -> u32 {
        self.0.push(file);
        self.0.len() as u32 - 1
    }

    /// Replaces the variables of every file so far.
    pub fn set_variables(&mut self, variables: &Arc<Variables>) {
        self.0.iter_mut().for_each(|file| file.variables = variables.clone());
    }

    pub fn of(&self, at: At) -> &File {
        &self.0[at.file as usize]
    }

    pub fn place(&self, at: At) -> Place {
        self.of(at).place(at.line as usize, at.column as usize)
    }

    pub fn error(&self, at: At, message: impl Display) -> Error {
        Error::config(message).at(self.place(at))
    }

    /// `error`, placed at `at` unless it has a place.
    pub fn locate(&self, at: At, error: Error) -> Error {
        if error.place().is_some() { error } else { error.at(self.place(at)) }
    }

    /// The path of this host that `text` means where it is written.
    pub fn path(&self, at: At, text: &str) -> Result<PathBuf> {
        let file = self.of(at);
        let Base::Dir(dir) = &file.base else {
            let hint = "use `content` or `repos.files` in the chart, or name the path in your own file";
            return Err(self.error(at, "a remote file can't name a file or folder of this host").with_hint(hint));
        };
        Ok(clean(&match (text.strip_prefix('~'), file.variables.environment.non_empty("HOME")) {
            (Some(rest), Some(home)) if rest.is_empty() || rest.starts_with('/') => format!("{home}{rest}").into(),
            _ => dir.join(text),
        }))
    }

    /// As [`Files::location`], for a git repository, which may also be reached over SSH.
    pub fn repository(&self, at: At, text: &str) -> Result<String> {
        let host = text.split_once(':').map(|(before, _)| before).filter(|before| !before.starts_with('-'));
        match host.is_some_and(|host| ["ssh", "git"].contains(&host) || (host.contains('@') && !host.contains('/'))) {
            true => Ok(text.to_owned()),
            false => Ok(self.location(at, text)?.as_text()),
        }
    }

    /// What the path or URL `text` means where it is written.
    pub fn location(&self, at: At, text: &str) -> Result<Location> {
        let url = match &self.of(at).base {
            Base::Remote(base) => base.join(text),
            Base::Dir(_) if text.contains("://") => Url::parse(text),
            Base::Dir(_) => return self.path(at, text).map(Location::Local),
        };
        let url = url.map_err(|cause| self.error(at, format!("this is not a URL: {cause}")))?;
        match (url.scheme(), url.to_file_path()) {
            ("http" | "https", _) => Ok(Location::Remote(url)),
            ("file", Ok(path)) => self.path(at, &path.to_string_lossy()).map(Location::Local),
            (other, _) => Err(self.error(at, format!("can't fetch `{other}` URLs")).with_hint("use https or a path")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Location {
    Local(PathBuf),
    Remote(Url),
}

impl Location {
    pub fn as_text(&self) -> String {
        match self {
            Self::Local(path) => path.to_string_lossy().into_owned(),
            Self::Remote(url) => url.to_string(),
        }
    }

    /// For messages: relative to `dir` where it can be, and without credentials.
    pub fn shown(&self, dir: &Path) -> String {
        match self {
            Self::Local(path) => path.strip_prefix(dir).unwrap_or(path).display().to_string(),
            Self::Remote(url) => format!("{}{}", url.origin().ascii_serialization(), url.path()),
        }
    }
}

/// `path` without `.` and `..`. Links are not followed.
pub(crate) fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => drop(cleaned.pop()),
            other => cleaned.push(other),
        }
    }
    cleaned
}

/// A file's content, or `None` if there is no such file.
pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    let mut bytes = vec![];
    match std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes)) {
        Ok(_) => check_size(&path.display().to_string(), bytes.len()).map(|()| Some(bytes)),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::config(format!("can't read {}: {cause}", path.display()))),
    }
}

pub(super) fn missing(path: &Path) -> Error {
    Error::config(format!("there is no file {}", path.display()))
}

fn check_size(name: &str, size: usize) -> Result<()> {
    match size {
        ..=FILE_BYTES => Ok(()),
        _ => Err(Error::config(format!("{name} is larger than 16 MiB")).with_hint("split it into several files")),
    }
}

/// The text of a file in UTF-8, or in UTF-16 with a byte order mark.
pub(super) fn decode(name: &str, bytes: &[u8]) -> Result<Arc<str>> {
    check_size(name, bytes.len())?;
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    let fault = |at: usize, message: String| {
        let place = Place::new(name, text[..at].matches('\n').count() + 1, 1);
        Err(Error::config(message).at(place).with_hint("save the file as UTF-8"))
    };
    if is_damaged && let Some(at) = text.find(char::REPLACEMENT_CHARACTER) {
        return fault(at, format!("this line is not valid {}", encoding.name()));
    }
    match text.find(is_reserved) {
        Some(at) => fault(at, "this line holds a NUL or a Unicode noncharacter".to_owned()),
        None => Ok(text.into()),
    }
}
