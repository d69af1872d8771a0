//! Which files a [`Source`] means, the variables beside them, and the project's name.

use std::path::{Path, PathBuf};

use crate::config::files::{self, Location, clean};
use crate::config::limits::{Budget, Reports};
use crate::config::read::dotenv::EnvFile;
use crate::config::read::procfile;
use crate::config::variables::Variables;
use crate::config::{Source, StackFile, copies};
use crate::model::Map;
use crate::operator::Origin;
use crate::text::is_name;
use crate::{Environment, Error, Result};

const EXTENSIONS: [&str; 4] = ["yaml", "yml", "json", "toml"];
const COMPOSE_NAMES: [&str; 4] = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];

/// What is known before any stack file is opened.
#[derive(Clone)]
pub(super) struct Discovery {
    pub dir: PathBuf,
    /// With absolute paths.
    pub files: Vec<StackFile>,
    /// Those of `files` that no `--env` has added.
    pub first_files: Vec<StackFile>,
    /// `.env`, or those that stand for it.
    pub variable_files: Vec<PathBuf>,
    /// `.env.NAME`, if that is all that `--env` adds.
    lone_env_file: Option<PathBuf>,
    pub environment: Environment,
    pub copy: Option<String>,
    /// Every path that was read or looked for.
    pub watched: Vec<PathBuf>,
    pub reports: Reports,
}

impl StackFile {
    pub(super) fn path(&self) -> &Path {
        match self {
            Self::Config(path) | Self::Compose(path) | Self::Text(path, _) | Self::Data(path, _) => path,
        }
    }

    pub(crate) fn path_mut(&mut self) -> &mut PathBuf {
        let (Self::Config(path) | Self::Compose(path) | Self::Text(path, _) | Self::Data(path, _)) = self;
        path
    }

    /// Its content, unless that is on disk.
    pub(crate) fn content(&self) -> Option<String> {
        match self {
            Self::Config(_) | Self::Compose(_) => None,
            Self::Text(_, text) => Some(text.clone()),
            // As text, so that its errors have lines too.
            Self::Data(_, data) => Some(crate::text::json_as_yaml(format!("{data:#}"))),
        }
    }

    fn under(mut self, dir: &Path) -> Self {
        *self.path_mut() = clean(&dir.join(self.path()));
        self
    }
}

/// Whether the file of this name is a plain Compose file. `as_compose` says that it was reached the way Compose does.
pub(super) fn is_plain(name: &str, as_compose: bool) -> bool {
    let name = name.rsplit('/').next().unwrap_or(name);
    !name.starts_with("octo.")
        && !procfile::is_named(name)
        && (as_compose || name.starts_with("compose") || name.starts_with("docker-compose"))
}

impl Discovery {
    pub fn new(source: &Source, environment: &Environment) -> Result<Self> {
        let files = source.files.iter().map(|file| file.clone().under(&source.dir)).collect();
        let project_dir = source.project_dir.as_ref().map(|dir| clean(&source.dir.join(dir)));
        let mut found = Self {
            dir: project_dir.clone().unwrap_or_else(|| clean(&source.dir)),
            files,
            first_files: vec![],
            variable_files: vec![],
            lone_env_file: None,
            environment: Environment::default(),
            copy: None,
            watched: vec![],
            reports: Reports::default(),
        };
        if source.confined {
            let only_text = !found.files.is_empty()
                && found.files.iter().all(|file| matches!(file, StackFile::Text(..) | StackFile::Data(..)));
            if source.copy.is_some() {
                return Err(Error::usage("a confined stack can't be a copy, as a scoped one is"));
            }
            return match only_text && source.env.is_none() && source.env_files.is_empty() {
                true => Ok(found),
                false => Err(Error::usage("a confined stack must be given as text, and can't have other files")),
            };
        }
        let named = source.env_name(environment);
        if named.is_some_and(|name| !is_name(name)) {
            return Err(Error::usage("the name of the environment is not valid").with_hint("use one such as `prod`"));
        }
        let mut outer = None;
        if found.files.is_empty() {
            found.read_variables(source, environment, named, None)?;
            found.files = found.default_files()?;
            // As in Compose, a `.env` that says where the files are still counts there, and wins.
            outer = found.environment.non_empty("COMPOSE_FILE").map(|_| found.dir.clone());
        }
        found.first_files.clone_from(&found.files);
        let first_dir =
            found.files[0].path().parent().filter(|dir| !dir.starts_with("/dev") || dir.starts_with("/dev/shm"));
        found.dir = project_dir.or(first_dir.map(Path::to_owned)).unwrap_or(found.dir);
        let outer = outer.filter(|outer| *outer != found.dir);
        let has_variables = found.read_variables(source, environment, named, outer.as_deref())?;
        found.copy = copies::chosen(source, &found.environment, &found.dir)?;
        found.copy.iter().for_each(|name| found.environment.set(copies::VARIABLE, name));
        if let Some(name) = named {
            found.add_environment(name);
            if found.lone_env_file.is_some() && !has_variables {
                let message = format!("there is no octo.{name}.yaml or .env.{name} in {}", found.dir.display());
                return Err(Error::config(message).with_hint("check the value of --env or OCTO_ENV"));
            }
        }
        Ok(found)
    }

    /// Adds the file that stands for the environment `name`, without reading it.
    pub fn add_environment(&mut self, name: &str) {
        match self.first(&self.dir.clone(), EXTENSIONS.map(|end| format!("octo.{name}.{end}"))) {
            Some(path) => self.files.push(StackFile::Config(path)),
            None => self.lone_env_file = Some(self.dir.join(format!(".env.{name}"))),
        }
    }

    /// Each environment makes a set of files of its own.
    pub fn origin(&self, source: &Source, caller: &Environment) -> Origin {
        let files: Vec<&Path> = self.files.iter().map(StackFile::path).chain(self.lone_env_file.as_deref()).collect();
        origin(source, &self.dir, &files, caller)
    }

    fn first(&mut self, dir: &Path, names: impl IntoIterator<Item = impl AsRef<Path>>) -> Option<PathBuf> {
        let paths = names.into_iter().map(|name| dir.join(name));
        paths.inspect(|path| self.watched.push(path.clone())).find(|path| path.exists())
    }

    fn default_files(&mut self) -> Result<Vec<StackFile>> {
        let start = self.dir.clone();
        let own_names = || EXTENSIONS.map(|end| format!("octo.{end}"));
        if let Some(listed) = self.environment.non_empty("COMPOSE_FILE").map(str::to_owned)
            && self.first(&start, own_names()).is_none()
        {
            let separator = self.environment.non_empty("COMPOSE_PATH_SEPARATOR").unwrap_or(":");
            return Ok(listed.split(separator).map(|path| StackFile::Compose(path.into()).under(&start)).collect());
        }
        for dir in start.ancestors() {
            if let Some(path) = self.first(dir, own_names()) {
                return Ok(vec![StackFile::Config(path)]);
            }
            if let Some(path) = self.first(dir, COMPOSE_NAMES) {
                let stems = ["compose", "docker-compose"].into_iter();
                let overrides = stems.flat_map(|stem| ["yml", "yaml"].map(|end| format!("{stem}.override.{end}")));
                return Ok([Some(path), self.first(dir, overrides)]
                    .into_iter()
                    .flatten()
                    .map(StackFile::Compose)
                    .collect());
            }
        }
        let procfile = start.ancestors().map(|dir| dir.join("Procfile")).find(|path| path.is_file());
        procfile.map(|path| vec![StackFile::Config(path)]).ok_or_else(|| {
            Error::config(format!("there is no octo.yaml or compose.yaml in {} or above it", start.display()))
                .with_hint("name a file with -c FILE, or a Compose file with -f FILE; a Procfile will do too")
        })
    }

    /// Reads the `.env` files, and says whether there was one for the `named` environment. That of the `outer` folder
    /// wins over the stack's own.
    fn read_variables(
        &mut self,
        source: &Source,
        caller: &Environment,
        named: Option<&str>,
        outer: Option<&Path>,
    ) -> Result<bool> {
        let listed = caller.non_empty("COMPOSE_ENV_FILES").into_iter().flat_map(|paths| paths.split(','));
        let given: Vec<PathBuf> =
            if source.env_files.is_empty() { listed.map(PathBuf::from).collect() } else { source.env_files.clone() };
        let mut paths: Vec<_> = given.iter().map(|path| (clean(&source.dir.join(path)), true)).collect();
        if paths.is_empty() && !matches!(caller.get("COMPOSE_DISABLE_ENV_FILE"), Some("1" | "true")) {
            paths.push((self.dir.join(".env"), false));
            paths.extend(outer.map(|dir| (dir.join(".env"), false)));
        }
        self.variable_files.extend(paths.iter().map(|(path, _)| path.clone()));
        let own = named.map(|name| self.dir.join(format!(".env.{name}")));
        paths.extend(own.clone().map(|path| (path, false)));
        self.watched.extend(paths.iter().map(|(path, _)| path.clone()));
        self.reports = Reports::default();
        self.environment = with_env_files(caller, &paths, &self.dir, &Budget::for_files(), &mut self.reports)?;
        if self.environment.get("PWD").is_none() {
            self.environment.set("PWD", source.dir.to_string_lossy());
        }
        Ok(own.is_some_and(|path| path.is_file()))
    }
}

/// `environment` over the variables of the files at `paths`, each of which is required or not.
pub(super) fn with_env_files(
    environment: &Environment,
    paths: &[(PathBuf, bool)],
    dir: &Path,
    budget: &Budget,
    reports: &mut Reports,
) -> Result<Environment> {
    let values = read_env_files(environment, paths, dir, budget, reports)?;
    Ok(values.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(environment.iter()).collect())
}

/// The variables of those files alone.
pub(in crate::config) fn read_env_files(
    environment: &Environment,
    paths: &[(PathBuf, bool)],
    dir: &Path,
    budget: &Budget,
    reports: &mut Reports,
) -> Result<Map<String>> {
    let known = Variables { environment: environment.clone(), ..Variables::default() };
    let mut values = Map::new();
    // A Python environment is often a folder named `.env`.
    for (path, required) in paths.iter().filter(|(path, required)| *required || !path.is_dir()) {
        let name = Location::Local(path.clone()).shown(dir);
        match files::read(path)? {
            Some(bytes) => {
                let text = files::decode(&name, &bytes)?;
                let file = EnvFile { name: &name, text: &text, raw: false, lookup: &|name| known.get(name), budget };
                file.read_into(&mut values, reports)?;
            }
            None if *required => return Err(files::missing(path)),
            None => {}
        }
    }
    Ok(values)
}

/// The project's name from what the caller gave, else from what the files say, else from the folder.
pub(super) fn project_name(source: &Source, found: &Discovery, written: Option<&str>) -> Result<String> {
    let given = source.project.as_deref().or(found.environment.non_empty("COMPOSE_PROJECT_NAME"));
    let dir = if found.copy.is_some() { copies::named_after(&found.dir) } else { found.dir.clone() };
    let folder = dir.file_name().unwrap_or_default().to_string_lossy();
    let text = given.or(written.filter(|name| !name.is_empty())).unwrap_or(&folder);
    let name = normal_name(text);
    if !is_project_name(&name) || given.is_some_and(|given| given != name) {
        return Err(Error::config(format!("`{}` can't be a project's name", crate::config::brief(text))).with_hint(
            "set `name` or -p to lower-case letters, digits, `_` and `-`, beginning with a letter or digit",
        ));
    }
    Ok(copies::project_name(name, found.copy.as_deref()))
}

pub(crate) fn is_project_name(text: &str) -> bool {
    !text.is_empty() && text.len() <= 128 && normal_name(text) == text
}

/// `text` with only what a project's name may hold.
pub(super) fn normal_name(text: &str) -> String {
    let name: String = text.to_lowercase().matches(|c| matches!(c, 'a'..='z' | '0'..='9' | '_' | '-')).collect();
    name.trim_start_matches(['_', '-']).to_owned()
}

/// The origin of `files`, whose folder is `dir`.
///
/// The system gives the current folder with its links followed. PWD has it as the user named it.
pub(super) fn origin(source: &Source, dir: &Path, files: &[&Path], caller: &Environment) -> Origin {
    let through_pwd = || {
        let (steps_up, below) =
            source.dir.ancestors().enumerate().find_map(|(up, above)| Some((up, dir.strip_prefix(above).ok()?)))?;
        let named = clean(&Path::new(caller.non_empty("PWD")?).ancestors().nth(steps_up)?.join(below));
        (named.is_absolute() && named.canonicalize().ok()? == dir.canonicalize().ok()?).then_some(named)
    };
    let files = files.iter().filter(|_| !source.has_stdin).map(|file| file.strip_prefix(dir).unwrap_or(file));
    Origin::new(through_pwd().unwrap_or_else(|| dir.to_owned()), files)
}
