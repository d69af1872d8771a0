//! Go templates inside scalars. They are evaluated lazily, so one value may be made from another.

mod consumers;
mod data;
mod endpoints;
mod eval;
mod functions;
mod value;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use eval::Template;
use value::Value;

use super::keys::Kind;
use super::limits::Budget;
use super::load::Merged;
use super::merge::merge;
use super::tree::{At, Data, Node, Style};
use super::variables::unescape;
use crate::model::{Map, Service};
use crate::operator::Placement;
use crate::{Error, Place, Result, deferred};

/// Shown for a value that differs between the services that read it.
const PER_SERVICE: &str = "<per service>";

/// For whom a template is rendered. Services are named by their index in [`Context::services`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    /// `.service`.
    pub service: Option<usize>,
    /// The service that gets the text, and from whose side `.endpoints` are seen.
    pub viewer: Option<usize>,
    /// `.consumer`.
    pub consumer: Option<usize>,
    /// `.params`: an index into [`Context::params`].
    pub params: Option<usize>,
    /// The viewer's replica, once a template has turned out to depend on it.
    replica: Option<u32>,
    /// The text is only shown, so what needs a service is not an error.
    only_shown: bool,
}

impl Scope {
    pub fn of(service: usize) -> Self {
        Self { service: Some(service), viewer: Some(service), ..Self::default() }
    }

    pub fn only_shown() -> Self {
        Self { only_shown: true, ..Self::default() }
    }
}

/// Why a template gave no text.
enum Fault {
    Error(Error),
    /// It computes with the replica's number, so it must be rendered for each.
    PerReplica,
    /// It needs a service, and there is none.
    PerService,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// A template, and for whom it is rendered.
type Rendering = (Arc<str>, Scope);

type Outcome<T> = std::result::Result<T, Fault>;

/// A service before its templates are rendered.
pub(super) struct Slot<'a> {
    pub name: &'a str,
    pub node: Node,
    /// Its key of `octoctl.targets`, or `""`.
    pub target: String,
    /// Unset while the operators are not open yet.
    pub placement: Option<&'a Placement>,
    /// Its ports, replicas and update order.
    shape: OnceCell<Rc<Service>>,
}

impl<'a> Slot<'a> {
    pub fn new(name: &'a str, node: Node, target: String, placement: Option<&'a Placement>) -> Self {
        Self { name, node, target, placement, shape: OnceCell::new() }
    }
}

/// The provision that a requirement is bound to.
#[derive(Clone)]
pub(super) struct Binding {
    pub provider: usize,
    /// The provision's key.
    pub key: String,
    pub provision: Node,
    /// What the consumer tells the provider: a mapping, which may be empty.
    pub data: Node,
}

/// What is known once services are selected and related.
#[derive(Default)]
pub(super) struct Wiring {
    pub jobs: HashSet<usize>,
    /// The services that are switched off or left out.
    pub absent: HashSet<usize>,
    /// Each consumer's bound requirements.
    pub bindings: HashMap<usize, Map<Binding>>,
}

/// Everything that templates can see, and what has been worked out so far.
pub(super) struct Context<'a> {
    pub merged: &'a Merged,
    pub project: &'a str,
    pub services: Vec<Slot<'a>>,
    /// The top-level operator.
    pub home: Option<&'a Placement>,
    /// The top-level operator's name, once it is chosen.
    pub operator: Option<&'a str>,
    /// `configs`, with globals laid under each service's values.
    pub configs: Node,
    pub wiring: OnceCell<Wiring>,
    pub budget: Budget,
    /// The `params` of the actions that have been read.
    pub params: RefCell<Vec<Node>>,
    /// The values that templates have read.
    pub read: RefCell<HashSet<At>>,
    /// The secrets that templates have named.
    pub secrets: RefCell<BTreeSet<String>>,
    /// The path and content of each of `repos.files` that has been rendered.
    pub repo_files: RefCell<BTreeMap<String, (PathBuf, Vec<u8>)>>,
    /// The paths that the files give as relative ones, and those of `repos.files`. They are the project's.
    pub relative: RefCell<BTreeSet<PathBuf>>,
    /// The paths that begin with `~` in the files.
    pub in_home: RefCell<BTreeSet<PathBuf>>,
    /// The final texts that were made from a variable or an env file.
    pub from_variables: RefCell<BTreeSet<String>>,
    /// Rises whenever a template reads a variable, or a value that was made from one.
    variable_reads: Cell<usize>,
    /// The renderings during which it rose.
    read_variables: RefCell<HashSet<Rendering>>,
    index: HashMap<&'a str, usize>,
    parsed: RefCell<HashMap<Arc<str>, Rc<Template>>>,
    /// `None` while a template is being rendered, which is how a circle shows.
    rendered: RefCell<HashMap<Rendering, Option<Value>>>,
    depth: Cell<usize>,
}

impl<'a> Context<'a> {
    pub fn new(merged: &'a Merged, project: &'a str, services: Vec<Slot<'a>>, home: Option<&'a Placement>) -> Self {
        Self {
            merged,
            project,
            configs: compile_values(&merged.tree, &services),
            index: services.iter().enumerate().map(|(index, slot)| (slot.name, index)).collect(),
            services,
            home,
            operator: None,
            wiring: OnceCell::new(),
            budget: Budget::for_rendering(),
            params: RefCell::default(),
            read: RefCell::default(),
            secrets: RefCell::default(),
            repo_files: RefCell::default(),
            relative: RefCell::default(),
            in_home: RefCell::default(),
            from_variables: RefCell::default(),
            variable_reads: Cell::new(0),
            read_variables: RefCell::default(),
            parsed: RefCell::default(),
            rendered: RefCell::default(),
            depth: Cell::new(0),
        }
    }

    /// For the keys that are needed before the operators are known.
    pub fn early(merged: &'a Merged, project: &'a str) -> Self {
        let services = merged.tree.entries_at(&["services"]);
        let slots = services.map(|(name, node)| Slot::new(name, node.clone(), String::new(), None));
        Self::new(merged, project, slots.collect(), None)
    }

    pub fn index_of(&self, service: &str) -> Option<usize> {
        self.index.get(service).copied()
    }

    /// A scalar's final text.
    pub fn text(&self, node: &Node, scope: Scope) -> Result<String> {
        let reads = self.variable_reads.get();
        let text = match &node.data {
            Data::Scalar(source, Style::Template) => {
                self.finish(source, scope, &|_| self.merged.files.place(node.at))?
            }
            _ => node.text().unwrap_or_default().to_owned(),
        };
        if self.variable_reads.get() > reads || self.merged.substituted.contains(&node.at) {
            self.from_variables.borrow_mut().insert(text.clone());
        }
        Ok(text)
    }

    /// Notes that `parts` were made from a variable, if the `whole` that they were cut from was.
    pub fn note_parts<'p>(&self, whole: &str, parts: impl IntoIterator<Item = &'p String>) {
        let mut from_variables = self.from_variables.borrow_mut();
        if from_variables.contains(whole) {
            from_variables.extend(parts.into_iter().cloned());
        }
    }

    fn note_variable_read(&self) {
        self.variable_reads.update(|reads| reads + 1);
    }

    /// What the whole file `name` renders to.
    pub fn file_text(&self, name: &str, source: &Arc<str>, scope: Scope) -> Result<String> {
        self.finish(source, scope, &|line| Place::new(name, line, 1))
    }

    fn finish(&self, source: &Arc<str>, scope: Scope, place: &dyn Fn(usize) -> Place) -> Result<String> {
        let text = |scope| Ok::<_, Fault>(self.render(source, scope, place)?.text().unwrap_or_default().to_owned());
        let outcome = text(scope).or_else(|fault| match (fault, scope.viewer) {
            (Fault::PerReplica, Some(viewer)) => {
                let replicas = 0..self.shape(viewer)?.replicas().max(1);
                let variants = replicas.map(|replica| text(Scope { replica: Some(replica), ..scope }));
                Ok(deferred::per_replica(&variants.collect::<Outcome<Vec<_>>>()?))
            }
            (fault, _) => Err(fault),
        });
        match outcome {
            Ok(text) => Ok(text),
            Err(Fault::Error(error)) => Err(error),
            Err(_) if scope.only_shown => Ok(PER_SERVICE.to_owned()),
            Err(_) => {
                Err(Error::config("this template needs a service, and here there is none").at(place(1)).with_hint(
                    "`.service`, `.relations` and `.consumers` work in a service's own keys and in what it reads",
                ))
            }
        }
    }

    /// `place` gives the place of a line of the template.
    fn render(&self, source: &Arc<str>, scope: Scope, place: &dyn Fn(usize) -> Place) -> Outcome<Value> {
        let key = (source.clone(), scope);
        let known = self.rendered.borrow().get(&key).cloned();
        let line = Cell::new(1);
        let outcome = match known {
            Some(Some(value)) => {
                if self.read_variables.borrow().contains(&key) {
                    self.note_variable_read();
                }
                self.budget.spend(1, 0).map(|()| value).map_err(Fault::from)
            }
            Some(None) => Err(Error::config("this value is made from itself, through templates")
                .with_hint("write one of the values in the circle without a template")
                .into()),
            None => {
                self.rendered.borrow_mut().insert(key.clone(), None);
                let reads = self.variable_reads.get();
                let outcome = self.parse(source, &line).and_then(|template| template.run(self, scope, &line));
                if self.variable_reads.get() > reads {
                    self.read_variables.borrow_mut().insert(key.clone());
                }
                match &outcome {
                    Ok(value) => self.rendered.borrow_mut().insert(key, Some(value.clone())),
                    Err(_) => self.rendered.borrow_mut().remove(&key),
                };
                outcome
            }
        };
        outcome.map_err(|fault| match fault {
            Fault::Error(error) if error.place().is_none() => error.at(place(line.get())).into(),
            other => other,
        })
    }

    fn parse(&self, source: &Arc<str>, line: &Cell<usize>) -> Outcome<Rc<Template>> {
        self.budget.spend(8 + source.len() / 64, 0)?;
        if let Some(known) = self.parsed.borrow().get(source) {
            return Ok(known.clone());
        }
        self.budget.spend(source.matches("{{").count() * 8, 0)?;
        let template = Rc::new(Template::parse(source, line)?);
        self.parsed.borrow_mut().insert(source.clone(), template.clone());
        Ok(template)
    }

    /// Does `work` one level deeper, within the limits on depth and steps.
    fn nested<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        self.budget.spend(1, 0)?;
        if self.depth.get() >= 128 {
            return Err(Error::config("templates, and the values that they read, are nested too deep").into());
        }
        self.depth.set(self.depth.get() + 1);
        let outcome = work();
        self.depth.set(self.depth.get() - 1);
        outcome
    }
}

fn compile_values(tree: &Node, services: &[Slot<'_>]) -> Node {
    let mut configs = tree.get("configs").cloned().unwrap_or_default();
    configs.entries_mut();
    for slot in services {
        let Some(options) = slot.node.find(&["octocompose", "config"]) else { continue };
        let globals = options.get("globals").and_then(|name| tree.find(&["globals", name.text()?]));
        let mut values = globals.cloned().unwrap_or_else(|| Node::map([], options.at));
        merge(&mut values, configs.get(slot.name).cloned().unwrap_or_default(), &Kind::Any);
        if options.get("noTemplate").and_then(Node::text).and_then(crate::text::boolean) == Some(true) {
            values.each_scalar(&mut |text, style, _| {
                if *style == Style::Template {
                    (*text, *style) = (unescape(text).into(), Style::Text);
                }
            });
        }
        configs.insert(slot.name, values);
    }
    configs
}
