//! What a file takes from other files: `include` in both forms, repo files, and `extends`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::discover::{is_plain, with_env_files};
use super::layers::{Loader, Request};
use crate::config::files::Location;
use crate::config::keys::Kind;
use crate::config::limits::{INCLUDED_FILES, NESTING};
use crate::config::merge::merge;
use crate::config::tree::Node;
use crate::config::variables::Variables;
use crate::config::{brief, chain, confine};
use crate::text::suggest;
use crate::{Error, Result, deferred};

impl Loader<'_> {
    /// Takes the includes out of `document`, in the order in which they are laid.
    pub fn includes(&mut self, document: &mut Node, parent: &Request) -> Result<Vec<Request>> {
        let named = document.get_mut("octoctl").and_then(|own| own.remove("repos")).unwrap_or_default();
        let listed = document.get_mut("repos").and_then(|repos| repos.remove("include")).unwrap_or_default();
        let own = document.remove("include").unwrap_or_default();
        let repos = named.entries().map(|(_, entry)| entry).chain(listed.items()).map(|entry| (entry, true));
        let mut requests = vec![];
        for (entry, repo) in repos.chain(own.items().map(|entry| (entry, false))) {
            if self.source.confined {
                return Err(self.files.locate(entry.at, confine::refused("include a file")));
            }
            let paths: Vec<&Node> = entry.get("path").into_iter().flat_map(Node::items).collect();
            let request = Request {
                text: None,
                base: None,
                literal: false,
                repo,
                include: Some(entry.clone()),
                ..parent.clone()
            };
            match (entry.get("url"), paths.as_slice()) {
                (Some(url), []) => requests.push(self.layer(entry, url, request)?),
                (None, [_, ..]) if repo => {
                    for path in paths {
                        requests.push(self.layer(entry, path, request.clone())?);
                    }
                }
                (None, [_, ..]) => requests.extend(self.project(entry, &paths, request)?),
                _ => {
                    let error = self.files.error(entry.at, "an include needs either `url` or `path`");
                    return Err(error.with_hint("write `- url: ./other.yaml`"));
                }
            }
        }
        Ok(requests)
    }

    /// The text of a key that is needed before there are templates.
    pub fn literal<'n>(&self, node: &'n Node) -> Result<&'n str> {
        let text = node.text().filter(|text| !text.contains("{{") && !deferred::is_deferred(text));
        text.ok_or_else(|| {
            let error = self.files.error(node.at, "this is read before files are merged, so it can't be a template");
            error.with_hint("use a variable, such as ${VERSION}")
        })
    }

    pub fn location(&self, node: &Node) -> Result<Location> {
        self.files.location(node.at, self.literal(node)?)
    }

    fn layer(&mut self, entry: &Node, url: &Node, request: Request) -> Result<Request> {
        let location = self.location(url)?;
        if let Some(key) = entry.get("key").map(|key| self.location(key)).transpose()?.map(|key| key.as_text()) {
            self.keys.extend((!self.keys.contains(&key)).then_some(key));
        }
        if let (Location::Local(_), Some(ignored)) = (&location, entry.get("gpg").or(entry.get("versions"))) {
            let warning = self.files.error(ignored.at, "this key is ignored for a local file");
            self.reports.warn(warning.with_hint("only a file with an http or https URL has a signature and versions"));
        }
        Ok(Request { plain: is_plain(&location.shown(Path::new("")), false), location, ..request })
    }

    /// Compose's form: the files are a project of their own, with their own folder and variables.
    fn project(&mut self, entry: &Node, paths: &[&Node], mut request: Request) -> Result<Vec<Request>> {
        let locations = paths.iter().map(|path| self.location(path)).collect::<Result<Vec<_>>>()?;
        let path = |node: &Node| self.files.path(node.at, self.literal(node)?);
        let env_files = entry.get("env_file").into_iter().flat_map(Node::items).map(|file| Ok((path(file)?, true)));
        let mut env_files = env_files.collect::<Result<Vec<_>>>()?;
        request.base = match (entry.get("project_directory"), locations.first()) {
            (Some(dir), _) => Some(path(dir)?),
            (None, Some(Location::Local(first))) => first.parent().map(Path::to_owned),
            _ => None,
        };
        if env_files.is_empty() {
            env_files.extend(request.base.iter().map(|dir| (dir.join(".env"), false)));
        }
        self.watched.extend(env_files.iter().map(|(path, _)| path.clone()));
        if env_files.iter().any(|(path, required)| *required || path.exists()) {
            let Variables { environment, prompted } = &*request.variables;
            let environment = with_env_files(environment, &env_files, &self.found.dir, &self.budget, &mut self.reports)
                .map_err(|error| self.files.locate(entry.at, error))?;
            request.variables = Arc::new(Variables { environment, prompted: prompted.clone() });
        }
        let each =
            |location: Location| Request { plain: is_plain(&location.as_text(), true), location, ..request.clone() };
        Ok(locations.into_iter().map(each).collect())
    }

    /// Lays each service of `document` over the one that it extends.
    pub fn extend_services(&mut self, document: &mut Node) -> Result<()> {
        let mut done = HashMap::new();
        let services = document.entries_at(&["services"]).filter(|(_, service)| service.get("extends").is_some());
        let extended = services.map(|(name, _)| Ok((name.into(), self.extended(document, name, &mut done)?)));
        let extended = extended.collect::<Result<Vec<(Arc<str>, Node)>>>()?;
        if let Some(services) = document.get_mut("services").filter(|_| !extended.is_empty()) {
            services.entries_mut().extend(extended);
        }
        Ok(())
    }

    fn extended(&mut self, document: &Node, name: &str, done: &mut HashMap<(u32, String), Node>) -> Result<Node> {
        let (mut document, mut name) = (document.clone(), name.to_owned());
        let mut layers: Vec<((u32, String), Node)> = vec![];
        let mut result = loop {
            let key = (document.at.file, name.clone());
            if let Some(known) = done.get(&key) {
                break known.clone();
            }
            let mut service = document.get("services").and_then(|all| all.entry(&name)).cloned().unwrap_or_default();
            let Some(extends) = service.remove("extends") else { break service };
            if layers.len() > NESTING || layers.iter().any(|(seen, _)| *seen == key) {
                let names: Vec<_> = layers.into_iter().map(|((_, name), _)| name).chain([name]).collect();
                let message = format!("`extends` goes in a circle, or more than {NESTING} deep: {}", chain(&names));
                return Err(self.files.error(extends.at, message));
            }
            layers.push((key, service));
            let base =
                extends.get("service").ok_or_else(|| self.files.error(extends.at, "`extends` needs `service`"))?;
            name = self.literal(base)?.to_owned();
            if let Some(file) = extends.get("file") {
                document = self.base_file(file).map_err(|error| self.files.locate(file.at, error))?;
            }
            if document.get("services").and_then(|all| all.entry(&name)).is_none() {
                let hint = suggest(&name, document.entries_at(&["services"]).map(|(name, _)| name));
                let message = format!("there is no service `{}` to extend", brief(&name));
                return Err(self.files.error(base.at, message).with_hint(hint));
            }
        };
        for (key, service) in layers.into_iter().rev() {
            let ((values, bytes), at) = (result.size(), service.at);
            self.budget.spend(values * 2, bytes).map_err(|error| self.files.locate(at, error))?;
            merge(&mut result, service, &Kind::Service);
            result.at = at;
            done.insert(key, result.clone());
        }
        Ok(result)
    }

    fn base_file(&mut self, file: &Node) -> Result<Node> {
        let path: PathBuf = self.files.path(file.at, self.literal(file)?)?;
        if let Some(known) = self.extended.get(&path) {
            return Ok(known.clone());
        }
        if self.extended.len() >= INCLUDED_FILES {
            return Err(Error::config("more than 1,000 files are included"));
        }
        let request = Request {
            location: Location::Local(path.clone()),
            text: None,
            base: None,
            plain: is_plain(&path.to_string_lossy(), true),
            literal: false,
            repo: false,
            variables: self.files.of(file.at).variables.clone(),
            include: Some(file.clone()),
            unlocked: false,
            unverified: false,
        };
        self.watched.push(path.clone());
        let (at, documents) = self.parse(&request, &self.read_local(&request)?)?;
        let mut document = documents.into_iter().next().unwrap_or_else(|| Node::map([], at));
        self.prepare(&mut document)?;
        self.extended.insert(path, document.clone());
        Ok(document)
    }
}
