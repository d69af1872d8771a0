//! The one error type of every OctoCompose library.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde::{Deserialize, Serialize};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for callers that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The stack's files are wrong. Nothing was changed.
    Config,
    /// The request is wrong, such as an unknown service. Nothing was changed.
    Usage,
    /// A remote file's signature or checksum is missing or does not hold.
    Untrusted,
    /// A backend or server could not be reached. Trying again may work.
    Unavailable,
    /// The operator can't do this.
    Unsupported,
    /// What was asked for does not exist.
    NotFound,
    /// Another command is changing the deployment.
    Locked,
    /// The deployment or the files have changed since the plan was made. Nothing was changed.
    Outdated,
    /// Stored state can't be read or written.
    State,
    /// The caller cancelled the work.
    Cancelled,
    /// The work was tried and failed.
    #[serde(other)]
    Failed,
}

/// What a change that ended in an error has left behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Aftermath {
    /// No service was touched.
    Untouched,
    /// Every service that was changed runs its earlier version again.
    RolledBack,
    /// Some of the change was made and not undone.
    Unfinished,
}

/// A position in one of the user's files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Place {
    /// The file's path or URL, as it is shown to the user.
    pub file: String,
    /// Counted from 1; 0 when only the file is known.
    pub line: usize,
    /// Counted from 1, in characters.
    pub column: usize,
    /// The line's text. Absent where it may hold a secret.
    pub text: Option<String>,
}

impl Place {
    /// A position without the line's text.
    pub fn new(file: impl Into<String>, line: usize, column: usize) -> Self {
        Self { file: file.into(), line, column, text: None }
    }

    /// Adds the line's text, to be shown as a snippet.
    #[must_use]
    pub fn with_text(mut self, text: impl Into<String>) -> Self {
        self.text = Some(text.into());
        self
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}", self.file),
            line => write!(f, "{}:{line}:{}", self.file, self.column.max(1)),
        }
    }
}

/// An error, or a warning: its kind, what happened, where, and what to do about it.
///
/// `Display` gives one line. [`Error::report`] gives everything, and so does `Debug`, for `unwrap` and `main`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Arc<Parts>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Parts {
    kind: ErrorKind,
    message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    place: Option<Place>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hint: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    details: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    others: Vec<Error>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    aftermath: Option<Aftermath>,
    /// The key of `octoctl` that an operator finds fault with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    /// Who has the lock, as given to [`Store::lock`](crate::store::Store::lock).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    holder: Option<String>,
    /// The address of an [`Error::elsewhere`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    server: Option<String>,
    /// It is about a one-off that never had a process.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    never_ran: bool,
    /// The service whose build or start has failed.
    #[serde(skip)]
    service: Option<String>,
    /// A budget is spent, so all that follows gives this error again.
    #[serde(skip)]
    is_overdraft: bool,
}

macro_rules! constructors {
    ($($name:ident => $kind:ident),*) => {$(
        #[doc = concat!("An error of kind [`ErrorKind::", stringify!($kind), "`].")]
        pub fn $name(message: impl fmt::Display) -> Self {
            Self::new(ErrorKind::$kind, message)
        }
    )*};
}

impl Error {
    /// An error with only a message: lower case, no full stop.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(Parts {
            kind,
            message,
            place: None,
            hint: None,
            details: vec![],
            others: vec![],
            aftermath: None,
            key: None,
            holder: None,
            server: None,
            never_ran: false,
            service: None,
            is_overdraft: false,
        }))
    }

    constructors!(config => Config, usage => Usage, untrusted => Untrusted, unavailable => Unavailable,
        unsupported => Unsupported, not_found => NotFound, state => State, failed => Failed);

    /// A failure to `verb` (such as "write") a file or folder of the state.
    pub fn io(verb: &str, path: &Path, cause: &std::io::Error) -> Self {
        let error = Self::state(format!("can't {verb} {}: {cause}", path.display()));
        match cause.kind() {
            std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded => {
                error.with_hint("free some disk space, then run the command again")
            }
            std::io::ErrorKind::PermissionDenied => error.with_hint("run as the user who owns it"),
            _ => error,
        }
    }

    /// The first of `errors`, carrying the rest; `Ok` if there are none.
    pub fn all(errors: impl IntoIterator<Item = Error>) -> Result<()> {
        let mut errors = errors.into_iter();
        match errors.next() {
            Some(first) => Err(first.edit(|parts| parts.others.extend(errors))),
            None => Ok(()),
        }
    }

    fn edit(mut self, change: impl FnOnce(&mut Parts)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Says what the user can do.
    #[must_use]
    pub fn with_hint(self, hint: impl fmt::Display) -> Self {
        self.edit(|parts| parts.hint = Some(crate::wording::for_caller(&hint.to_string())))
    }

    /// Says where in the user's files the cause is.
    #[must_use]
    pub fn at(self, place: impl Into<Option<Place>>) -> Self {
        self.edit(|parts| parts.place = place.into().or(parts.place.take()))
    }

    /// Adds lines that are shown under the message, such as a service's last log lines.
    #[must_use]
    pub fn with_details(self, lines: impl IntoIterator<Item = String>) -> Self {
        self.edit(|parts| parts.details.extend(lines))
    }

    /// Changes the kind.
    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|parts| parts.kind = kind)
    }

    /// Puts `context: ` before the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|parts| parts.message = format!("{context}: {}", parts.message))
    }

    /// Passes all of the error's text through `change`, to mask secrets for example.
    #[must_use]
    pub fn map_text(self, change: &dyn Fn(&str) -> String) -> Self {
        self.edit(|parts| {
            let snippet = parts.place.iter_mut().filter_map(|place| place.text.as_mut());
            let texts = [&mut parts.message].into_iter().chain(&mut parts.hint).chain(&mut parts.details);
            texts.chain(snippet).for_each(|text| *text = change(text));
            parts.others = parts.others.drain(..).map(|other| other.map_text(change)).collect();
        })
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What happened, in one line.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Where in the user's files the cause is.
    pub fn place(&self) -> Option<&Place> {
        self.0.place.as_ref()
    }

    /// What the user can do.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// Further lines, such as a service's last output.
    pub fn details(&self) -> &[String] {
        &self.0.details
    }

    /// Further errors that were found together with this one.
    pub fn others(&self) -> &[Error] {
        &self.0.others
    }

    /// Everything, laid out for a person, headed `error:`. Control codes in it are made harmless.
    pub fn report(&self, colour: bool) -> String {
        self.render(&Level::ERROR, colour)
    }

    /// As [`Error::report`], headed `warning:`.
    pub fn report_as_warning(&self, colour: bool) -> String {
        self.render(&Level::WARNING, colour)
    }

    fn render(&self, level: &Level<'static>, colour: bool) -> String {
        let safe = self.clone().map_text(&crate::text::printable);
        let Parts { message, place, hint, details, others, .. } = &*safe.0;
        let title = level.clone().primary_title(message.as_str());
        let mut group = annotate_snippets::Group::with_title(title);
        if let Some(place) = place {
            let file = crate::text::printable(&place.file);
            group = match &place.text {
                Some(text) => {
                    let start = text.char_indices().nth(place.column.saturating_sub(1)).map_or(0, |(at, _)| at);
                    let marked = AnnotationKind::Primary.span(start..text.trim_end().len().max(start));
                    group.element(Snippet::source(text.as_str()).path(file).line_start(place.line).annotation(marked))
                }
                None => group.element(annotate_snippets::Origin::path(crate::text::printable(&place.to_string()))),
            };
        }
        let renderer = if colour { Renderer::styled() } else { Renderer::plain() };
        let mut lines = vec![renderer.render(&[group]).trim_end().to_owned()];
        lines.extend(details.iter().map(|line| format!("    {line}")));
        lines.extend(hint.iter().map(|hint| format!("  hint: {hint}")));
        lines.extend(others.iter().map(|other| format!("\n{}", other.render(level, colour))));
        lines.join("\n")
    }

    /// The error for a lock that `holder` has.
    pub fn locked(holder: &str) -> Self {
        Self::new(ErrorKind::Locked, format!("another command is changing this stack: {holder}"))
            .with_hint(
                "wait for it to end, as `octoctl start --wait-lock 10m` does; the lock goes with it, even if it is killed",
            )
            .edit(|parts| parts.holder = Some(holder.to_owned()))
    }

    /// The error of an operator that runs on the machine of its services, which is the server at `address`.
    #[doc(hidden)]
    pub fn elsewhere(address: &crate::ssh::Address) -> Self {
        Self::unsupported(format!("the processes of this stack run on {address}, and so must its engine"))
            .with_hint("run this program there; only the command line goes there by itself")
            .edit(|parts| parts.server = Some(address.to_string()))
    }

    /// The server of an [`Error::elsewhere`].
    #[doc(hidden)]
    pub fn server(&self) -> Option<crate::ssh::Address> {
        crate::ssh::Address::parse(self.0.server.as_ref()?)
    }

    /// The error for a command that needs a deployment which was never started, is down, or has lost its state.
    #[doc(hidden)]
    pub fn no_revision(project: &str, destination: &str) -> Self {
        Self::not_found(format!("{project} has no current revision on {destination}"))
            .with_hint("`octoctl start` deploys one")
    }

    pub(crate) fn overdraft(message: &str) -> Self {
        Self::config(message).edit(|parts| parts.is_overdraft = true)
    }

    pub(crate) fn is_overdraft(&self) -> bool {
        self.0.is_overdraft
    }

    pub(crate) fn about_service(self, service: &str) -> Self {
        self.edit(|parts| parts.service = Some(service.to_owned()))
    }

    pub(crate) fn service(&self) -> Option<&str> {
        self.0.service.as_deref()
    }

    pub(crate) fn holder(&self) -> Option<&str> {
        self.0.holder.as_deref()
    }

    /// Names the operator's key of `octoctl` that is at fault, so that the engine finds its file and line.
    #[must_use]
    pub fn about_key(self, key: &str) -> Self {
        self.edit(|parts| parts.key = Some(key.to_owned()))
    }

    /// See [`Error::about_key`].
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// What the change has left behind. Only the errors of methods that change a deployment have it.
    pub fn aftermath(&self) -> Option<Aftermath> {
        self.0.aftermath
    }

    #[must_use]
    pub(crate) fn leaving(self, aftermath: Aftermath) -> Self {
        self.edit(|parts| parts.aftermath = Some(aftermath))
    }

    /// For [`Operator::run`](crate::operator::Operator::run): says that the unit has certainly had no process.
    #[must_use]
    pub fn without_process(self) -> Self {
        self.edit(|parts| parts.never_ran = true)
    }

    pub(crate) fn never_ran(&self) -> bool {
        self.0.never_ran
    }

    /// Adds `hint` after the one that it has.
    #[must_use]
    pub(crate) fn and_hint(self, hint: impl fmt::Display) -> Self {
        let both = self.hint().map_or_else(|| hint.to_string(), |own| format!("{own}; {hint}"));
        self.with_hint(both)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = self.place() {
            write!(f, "{place}: ")?;
        }
        f.write_str(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Whoever prints it has already said that it is an error.
        f.write_str(self.report(false).trim_start_matches("error: "))
    }
}

impl std::error::Error for Error {}
