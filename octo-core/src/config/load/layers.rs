//! Opens each file of a stack once, in order, and merges them into one tree.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::discover::{Discovery, is_plain, project_name};
use super::extensions;
use super::lock::Lock;
use crate::config::files::{self, Base, File, Files, Location};
use crate::config::keys::{Kind, ROOT};
use crate::config::limits::{Budget, INCLUDED_FILES, NESTING, Reports};
use crate::config::merge::merge;
use crate::config::normalize::Normalizer;
use crate::config::selection::CHOOSING_KEYS;
use crate::config::tree::{At, Node, Style};
use crate::config::variables::{Interpolation, Variables, refuse_reserved, unescape};
use crate::config::variables::{Variable, note_variables};
use crate::config::{Inputs, Source, StackFile, brief, confine, read};
use crate::model::Chart;
use crate::model::Map;
use crate::text::boolean;
use crate::{Error, Result};

/// A file to open.
#[derive(Clone)]
pub(super) struct Request {
    pub location: Location,
    /// The content, where it is not to be read from `location`.
    pub text: Option<String>,
    /// Unset means the file's own folder.
    pub base: Option<PathBuf>,
    pub plain: bool,
    /// Its strings hold no variables and no templates.
    pub literal: bool,
    /// The file's top level is that of `repos`.
    pub repo: bool,
    pub variables: Arc<Variables>,
    /// The entry of `include` that names it.
    pub include: Option<Node>,
    /// A chart above it is being moved to another version, so the lock says nothing about it.
    pub unlocked: bool,
    /// Only `--insecure` let it, or a chart above it, through.
    pub unverified: bool,
}

enum Task {
    Open(Box<Request>),
    Lay(Node),
    /// The innermost open file and its includes are done.
    Close,
}

pub(super) struct Loader<'a> {
    pub source: &'a Source,
    pub found: &'a Discovery,
    pub files: Files,
    pub tree: Node,
    /// The user's `x-` keys, which `tree` lacks.
    pub extensions: Node,
    /// With [`Source::keeps_variables`]: those that the files mention.
    pub mentions: Map<Variable>,
    pub reports: Reports,
    pub budget: Budget,
    pub watched: Vec<PathBuf>,
    pub keys: Vec<String>,
    pub charts: Vec<Chart>,
    pub lock: Option<Lock>,
    /// The services that the user's own files mention.
    pub mentioned: HashSet<String>,
    /// The entries of `configs` that included files have.
    pub chart_values: HashSet<String>,
    /// The values into which a variable was substituted.
    pub substituted: HashSet<At>,
    /// The variables that have a say in the project's name, or in where it runs.
    pub choosing: BTreeSet<String>,
    /// The files that `extends` has opened.
    pub extended: HashMap<PathBuf, Node>,
    /// Go on past a remote file that can't be trusted, to find more keys.
    pub keys_only: bool,
    variables: Arc<Variables>,
    parsed: HashMap<Location, Vec<Node>>,
    warned: HashSet<String>,
}

impl<'a> Loader<'a> {
    pub fn new(source: &'a Source, found: &'a Discovery, prompted: BTreeSet<String>) -> Self {
        Self {
            source,
            found,
            files: Files::default(),
            tree: Node::default(),
            extensions: Node::default(),
            mentions: Map::new(),
            reports: found.reports.clone(),
            budget: Budget::for_files(),
            watched: found.watched.clone(),
            keys: vec![],
            charts: vec![],
            lock: None,
            mentioned: HashSet::new(),
            chart_values: HashSet::new(),
            substituted: HashSet::new(),
            choosing: BTreeSet::new(),
            extended: HashMap::new(),
            keys_only: false,
            variables: Arc::new(Variables { environment: found.environment.clone(), prompted }),
            parsed: HashMap::new(),
            warned: HashSet::new(),
        }
    }

    pub fn variables(&self) -> Arc<Variables> {
        self.variables.clone()
    }

    fn given(&self, file: &StackFile) -> Request {
        let literal = matches!(file, StackFile::Data(..));
        let plain = !literal && is_plain(&file.path().to_string_lossy(), matches!(file, StackFile::Compose(_)));
        Request {
            location: Location::Local(file.path().to_owned()),
            text: file.content(),
            // Compose reads the paths in all of its files from the first one's folder.
            base: (plain || file.path().parent() == Some(Path::new("/dev"))).then(|| self.found.dir.clone()),
            plain,
            literal,
            repo: false,
            variables: self.variables(),
            include: None,
            unlocked: false,
            unverified: false,
        }
    }

    /// Parses the files that the user gave, and tells the project's name as far as they do.
    pub fn open_given(&mut self) -> Result<String> {
        let mut written = [None, None];
        for file in &self.found.files {
            let request = self.given(file);
            let (_, documents) = self.parse(&request, &self.read_local(&request)?)?;
            for (name, key) in written.iter_mut().zip(["name", "projectID"]) {
                let text = documents.iter().rev().find_map(|document| document.get(key)?.text());
                let escaped = |text: &str| if request.literal { text.replace('$', "$$") } else { text.to_owned() };
                *name = text.map(escaped).or(name.take());
            }
            self.parsed.insert(request.location, documents);
        }
        let lookup = |name: &str| self.variables.get(name);
        let mut interpolation =
            Interpolation { lookup: &lookup, budget: &self.budget, templates: false, unset: vec![] };
        let written = written.into_iter().flatten().next().and_then(|text| interpolation.run(&text).ok());
        let name = project_name(self.source, self.found, written.as_deref()).unwrap_or_default();
        Arc::make_mut(&mut self.variables).environment.set("COMPOSE_PROJECT_NAME", &name);
        self.files.set_variables(&self.variables);
        Ok(if written.is_some_and(|text| text.contains("{{")) && self.source.project.is_none() {
            String::new()
        } else {
            name
        })
    }

    /// Whether an include or `--set` could give the project another name than [`Loader::open_given`] told.
    pub fn may_be_named_elsewhere(&self) -> bool {
        let documents = || self.parsed.values().flatten();
        let layered = documents().flat_map(|document| document.get("include")).flat_map(Node::items);
        let assigned = self.source.set.iter().any(|text| text.starts_with("name=") || text.starts_with("projectID="));
        assigned
            || (layered.into_iter().any(|entry| entry.get("url").is_some())
                && documents().all(|document| document.get("name").is_none()))
    }

    /// Merges every file into `tree`.
    pub async fn run(&mut self, inputs: &Inputs<'_>) -> Result<()> {
        self.open_given()?;
        let mut tasks = vec![];
        for (index, assignment) in self.source.set.iter().enumerate().rev() {
            let (request, document) = self.assignment(index, assignment)?;
            self.schedule(document, &request, &mut tasks)?;
        }
        tasks.extend(self.found.files.iter().rev().map(|file| Task::Open(Box::new(self.given(file)))));
        let (mut chain, mut seen) = (Vec::<Location>::new(), HashSet::new());
        while let Some(task) = tasks.pop() {
            let mut request = match task {
                Task::Open(request) => request,
                Task::Close => {
                    chain.pop();
                    continue;
                }
                Task::Lay(layer) => {
                    self.lay(layer);
                    continue;
                }
            };
            let identity = match &request.location {
                Location::Local(path) if request.text.is_none() => {
                    Location::Local(path.canonicalize().unwrap_or_else(|_| path.clone()))
                }
                other => other.clone(),
            };
            if let Some(start) = chain.iter().position(|open| *open == identity) {
                let names: Vec<_> =
                    chain[start..].iter().chain([&identity]).map(|file| file.shown(&self.found.dir)).collect();
                let error = Error::config(format!("these files include each other: {}", crate::config::chain(&names)));
                return Err(self.at_include(&request, error.with_hint("remove one of the includes")));
            }
            if !seen.insert(identity.clone()) {
                continue;
            }
            if seen.len() > INCLUDED_FILES + self.found.files.len() {
                return Err(self.at_include(&request, Error::config("more than 1,000 files are included")));
            }
            let documents = match self.open(&mut request, inputs).await {
                Ok(documents) => documents,
                Err(_) if self.keys_only && matches!(request.location, Location::Remote(_)) => continue,
                Err(error) => return Err(self.at_include(&request, error)),
            };
            chain.push(identity);
            tasks.push(Task::Close);
            for document in documents.into_iter().rev() {
                self.schedule(document, &request, &mut tasks)?;
            }
        }
        Ok(())
    }

    fn at_include(&self, request: &Request, error: Error) -> Error {
        match &request.include {
            Some(include) => self.files.locate(include.at, error),
            None => error,
        }
    }

    async fn open(&mut self, request: &mut Request, inputs: &Inputs<'_>) -> Result<Vec<Node>> {
        if let Location::Local(path) = &request.location {
            self.watched.extend(request.text.is_none().then(|| path.clone()));
        }
        if let Some(documents) = self.parsed.remove(&request.location) {
            return Ok(documents);
        }
        let bytes = match request.location {
            Location::Local(_) => self.read_local(request)?,
            Location::Remote(_) => self.fetch_chart(request, inputs).await?,
        };
        Ok(self.parse(request, &bytes)?.1)
    }

    pub fn read_local(&self, request: &Request) -> Result<Vec<u8>> {
        let path = PathBuf::from(request.location.as_text());
        let bytes = match &request.text {
            Some(text) => text.clone().into_bytes(),
            None if self.source.confined => return Err(confine::refused("read a file")),
            None => files::read(&path)?.ok_or_else(|| files::missing(&path))?,
        };
        super::charts::check_sum(&bytes, request.include.as_ref().and_then(|include| include.get("sha256")?.text()))?;
        Ok(bytes)
    }

    pub fn parse(&mut self, request: &Request, bytes: &[u8]) -> Result<(At, Vec<Node>)> {
        let name = request.location.shown(&self.found.dir);
        let text = files::decode(&name, bytes)?;
        let base = match &request.location {
            Location::Remote(url) => Base::Remote(url.clone()),
            Location::Local(path) => Base::Dir(request.base.as_deref().or(path.parent()).unwrap_or(path).to_owned()),
        };
        let mut file = File::new(name, base, request.variables.clone(), Some(text));
        (file.plain, file.included) = (request.plain, request.include.is_some());
        file.literal = request.literal;
        let at = At { file: self.files.add(file), ..At::default() };
        self.budget.spend(1, bytes.len() / 2).map_err(|error| self.files.locate(at, error))?;
        let path = match &request.location {
            Location::Local(path) if request.text.is_none() => Some(path.as_path()),
            _ => None,
        };
        Ok((at, super::stack_resource::unwrapped(read::documents(&self.files, at.file, &self.budget)?, path)))
    }

    /// `--set a.b=c` as a file of its own.
    fn assignment(&mut self, index: usize, text: &str) -> Result<(Request, Node)> {
        let bad = |why: &str| Error::usage(format!("--set {why}")).with_hint("write it as in services.web.scale=3");
        refuse_reserved(text)?;
        let (path, value) = text.split_once('=').ok_or_else(|| bad("needs KEY=VALUE"))?;
        let keys: Vec<String> = path.replace("\\.", "\0").split('.').map(|key| key.replace('\0', ".")).collect();
        if keys.len() > NESTING / 2 || keys.iter().any(String::is_empty) {
            return Err(bad("needs a key such as a.b.c"));
        }
        let base = Base::Dir(self.source.dir.clone());
        let file = self.files.add(File::new(format!("--set {}", brief(path)), base, self.variables(), None));
        let at = At { file, line: 0, column: index as u32 };
        let structured = (value.starts_with(['[', '{']) && !value.starts_with("{{") && value.ends_with([']', '}']))
            || ["!reset", "!override "].iter().any(|tag| value.starts_with(tag));
        let value = match structured {
            true => Node { at, ..read::inline(value, file, &self.files, &self.budget)? },
            false => Node::scalar(value, Style::Plain, at),
        };
        let request = self.given(&StackFile::Config(self.source.dir.join("octo.yaml")));
        Ok((request, keys.iter().rev().fold(value, |value, key| Node::map([(key.as_str(), value)], at))))
    }

    /// Queues one document, and before it what it includes.
    fn schedule(&mut self, mut document: Node, request: &Request, tasks: &mut Vec<Task>) -> Result<()> {
        if request.repo && document.is_map() {
            let (at, inner) = (document.at, document.remove("repos").unwrap_or_default());
            merge(&mut document, inner, &Kind::Any);
            document = Node::map([("repos", document)], at);
        }
        self.prepare(&mut document)?;
        self.extend_services(&mut document)?;
        if request.include.as_ref().is_some_and(|include| include.get("path").is_some()) {
            document.remove("name");
        }
        let includes = self.includes(&mut document, request)?;
        tasks.push(Task::Lay(document));
        tasks.extend(includes.into_iter().rev().map(|request| Task::Open(Box::new(request))));
        Ok(())
    }

    /// Substitutes variables, marks templates and checks the keys.
    pub fn prepare(&mut self, document: &mut Node) -> Result<()> {
        if !document.is_map() {
            let error =
                self.files.error(document.at, format!("a stack file is a mapping, not {}", document.describe()));
            return Err(error.with_hint("begin it with `services:`"));
        }
        extensions::rename_ours(document);
        if !self.files.of(document.at).literal {
            self.substitute(document);
        }
        if self.source.confined {
            confine::check_file(document, &self.files)?;
        }
        if !self.files.of(document.at).included {
            merge(&mut self.extensions, extensions::of_user(document), &Kind::Any);
        }
        Normalizer { files: &self.files, reports: &mut self.reports }.run(document, &ROOT, "the file");
        Ok(())
    }

    /// Substitutes variables, and marks templates.
    fn substitute(&mut self, document: &mut Node) {
        let verbatim = self.take_verbatim(document);
        let file = self.files.of(document.at);
        self.choosing.extend(choosing_variables(document, &file.variables, &self.budget));
        let has_substituted = Cell::new(false);
        let lookup =
            |name: &str| file.variables.get(name).inspect(|value| has_substituted.update(|had| had || value.is_some()));
        let literal = if file.plain { untemplated_values(document) } else { HashSet::new() };
        document.each_scalar(&mut |text, style, at| {
            let braces = text.contains("{{");
            if file.plain
                && ["<replica>", "<files>", "<computed>", "<port ", "<param "].iter().any(|mark| text.contains(mark))
            {
                let warning =
                    self.files.error(at, "this looks like what `config show` prints for a value that is known late");
                self.reports.warn(warning.with_hint("here it is plain text; start the stack from its original files"));
            }
            let is_template = || ["secrets.", "service.", "endpoints."].iter().any(|name| uses(text, name));
            if braces && file.plain && is_template() && !literal.contains(&at) {
                let hint =
                    "name the file octo.yaml, or give it with `-c` under a name that doesn't begin with `compose`";
                self.reports.error(self.files.error(at, "a plain Compose file can't hold templates").with_hint(hint));
            }
            let mut templates = braces && !file.plain;
            if text.contains('$') && !self.reports.is_full() {
                let mut interpolation =
                    Interpolation { lookup: &lookup, budget: &self.budget, templates, unset: vec![] };
                match interpolation.run(text) {
                    Ok(done) if templates && done.contains("{{") => *text = done.into(),
                    Ok(done) => (*text, templates) = (unescape(&done).into(), false),
                    Err(error) => self.reports.error(self.files.locate(at, error)),
                }
                self.substituted.extend(has_substituted.take().then_some(at));
                for name in interpolation.unset.into_iter().filter(|name| self.warned.insert(name.clone())) {
                    // The rest of a password after a `$` looks like a name, so it is hidden where the line is.
                    let place = self.files.place(at);
                    let name = if place.text.is_none() && !is_upper_case(&name) { "here" } else { &name };
                    let unset = Error::config(format!("the variable {} is not set", brief(name))).at(place);
                    match self.source.confined {
                        true => {
                            self.reports.error(unset.with_hint("a confined stack has no variables; write `$$` for `$`"))
                        }
                        false => {
                            self.reports.warn(unset.with_hint("it is read as empty; write `$$` for a literal `$`"))
                        }
                    }
                }
            }
            if templates {
                *style = Style::Template;
            }
        });
        verbatim.into_iter().for_each(|(key, section)| document.insert(&key, section));
    }

    /// Takes out the sections whose variables stay as they are written. Loading itself needs the others.
    fn take_verbatim(&mut self, document: &mut Node) -> Vec<(String, Node)> {
        if !self.source.keeps_variables {
            return vec![];
        }
        document.each_scalar(&mut |text, _, _| note_variables(text, &mut self.mentions));
        let is_verbatim = |key: &&str| !CHOOSING_KEYS.contains(key) && !["include", "repos"].contains(key);
        let keys = Vec::from_iter(document.entries().map(|(key, _)| key).filter(is_verbatim).map(str::to_owned));
        keys.into_iter().filter_map(|key| Some((key.clone(), document.remove(&key)?))).collect()
    }

    fn lay(&mut self, layer: Node) {
        let (names, section) = match self.files.of(layer.at).included {
            true => (&mut self.chart_values, "configs"),
            false => (&mut self.mentioned, "services"),
        };
        names.extend(layer.entries_at(&[section]).map(|(name, _)| name.to_owned()));
        merge(&mut self.tree, layer, &ROOT);
    }
}

/// Where the values of services with `noTemplate` stand.
fn untemplated_values(document: &Node) -> HashSet<At> {
    let mut places = HashSet::new();
    for (name, service) in document.entries_at(&["services"]) {
        if service.find(&["octocompose", "config", "noTemplate"]).and_then(Node::text).and_then(boolean) == Some(true) {
            let mut values = document.find(&["configs", name]).cloned().unwrap_or_default();
            values.each_scalar(&mut |_, _, at| places.extend([at]));
        }
    }
    places
}

/// Whether `text` has an action that begins with the field `name`.
fn uses(text: &str, name: &str) -> bool {
    let fields = text.split("{{").skip(1).filter_map(|action| action.trim_start_matches(['-', ' ']).strip_prefix('.'));
    fields.into_iter().any(|field| field.starts_with(name))
}

fn is_upper_case(name: &str) -> bool {
    !name.bytes().any(|byte| byte.is_ascii_lowercase())
}

/// The variables that the [`CHOOSING_KEYS`] of `document` read.
fn choosing_variables(document: &Node, variables: &Variables, budget: &Budget) -> BTreeSet<String> {
    let names = RefCell::new(BTreeSet::new());
    let lookup = |name: &str| {
        names.borrow_mut().insert(name.to_owned());
        variables.get(name)
    };
    for mut section in CHOOSING_KEYS.iter().filter_map(|key| document.get(key).cloned()) {
        // These are the engine's own, and say nothing of where it runs.
        ["secrets", "prompts", "notify", "engine"].iter().for_each(|key| drop(section.remove(key)));
        // Its faults are reported when it is substituted for good.
        let mut interpolation = Interpolation { lookup: &lookup, budget, templates: false, unset: vec![] };
        section.each_scalar(&mut |text, _, _| drop(interpolation.run(text)));
    }
    // Every shell sets it, so it shows no choice.
    names.borrow_mut().remove("PWD");
    names.into_inner()
}
