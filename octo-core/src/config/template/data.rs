//! The names that templates see, and their values.

use std::path::PathBuf;
use std::rc::Rc;

use super::value::{Object, Value};
use super::{Context, Fault, Outcome, Scope};
use crate::config::tree::{Data, Node, Style, Tag};
use crate::config::{brief, files};
use crate::deferred::{self, Value as Late};
use crate::text::suggest;
use crate::{Error, Result, model};

#[rustfmt::skip]
const ROOT_KEYS: [&str; 14] = [
    "ARCH", "OS", "configs", "consumers", "endpoints", "env", "globals", "octoctl", "projectID", "relations", "repos",
    "secrets", "service", "services",
];

impl Context<'_> {
    /// What `node` is to a template.
    fn value_of(&self, node: &Node, scope: Scope) -> Outcome<Value> {
        self.read.borrow_mut().insert(node.at);
        if self.merged.substituted.contains(&node.at) {
            self.note_variable_read();
        }
        Ok(match &node.data {
            Data::Null => Value::Nil,
            Data::Scalar(text, Style::Plain) => Value::Plain(text.clone()),
            Data::Scalar(text, Style::Text) => Value::Text(text.clone()),
            Data::Scalar(text, Style::Template) => {
                self.nested(|| self.render(text, scope, &|_| self.merged.files.place(node.at)))?
            }
            Data::List(_) => {
                let items = node.items().map(|item| self.nested(|| self.value_of(item, scope)));
                Value::List(Rc::new(items.collect::<Outcome<_>>()?))
            }
            Data::Map(_) => Value::Tree(node.clone(), scope),
        })
    }

    fn child(&self, parent: Option<&Node>, key: &str, scope: Scope) -> Outcome<Option<Value>> {
        parent.and_then(|parent| parent.entry(key)).map(|node| self.value_of(node, scope)).transpose()
    }

    /// The value under `key`, or [`Value::Missing`].
    pub(super) fn field(&self, value: &Value, key: &str, scope: Scope) -> Outcome<Value> {
        self.budget.spend(1 + key.len() / 64, 0)?;
        let found = match value {
            Value::Missing(_) => return Ok(value.clone()),
            Value::Tree(node, own) => self.child(Some(node), key, *own)?,
            Value::List(items) => key.parse().ok().and_then(|index: usize| items.get(index).cloned()),
            Value::Object(object) => self.member(object, key, scope)?,
            Value::Nil | Value::Text(_) | Value::Plain(_) => None,
        };
        Ok(found.unwrap_or_else(|| Value::Missing(Rc::new((value.clone(), key.to_owned())))))
    }

    fn member(&self, object: &Object, key: &str, scope: Scope) -> Outcome<Option<Value>> {
        let tree = &self.merged.tree;
        let own = || scope.service.ok_or(Fault::PerService);
        let late = |value: Late| Value::string(value.placeholder());
        // What is kept under a service's name is rendered for that service.
        let owned = |name: &str| match self.index_of(name) {
            Some(owner) if !scope.only_shown => Scope { service: Some(owner), ..scope },
            _ => scope,
        };
        Ok(match (object, key) {
            (Object::Root, _) => return self.root(key, scope),
            (Object::Env, _) => {
                self.merged.variables.get(key)?.inspect(|_| self.note_variable_read()).map(Value::string)
            }
            (Object::Configs, _) => self.child(Some(&self.configs), key, owned(key))?,
            (Object::Services, _) => {
                self.index_of(key).map(|index| Value::Tree(self.services[index].node.clone(), owned(key)))
            }
            (Object::Secrets, _) => {
                let declared = tree.get("secrets").and_then(|all| all.entry(key)).is_some();
                let stored = tree.find(&["octoctl", "secrets"]).is_some() && crate::text::is_name(key);
                (declared || stored).then(|| {
                    self.secrets.borrow_mut().insert(key.to_owned());
                    late(Late::Secret(key.to_owned()))
                })
            }
            (Object::Repos, "files") => Some(Object::RepoFiles.into()),
            (Object::Repos, _) => self.child(tree.get("repos"), key, scope)?,
            (Object::RepoFiles, _) => tree.find(&["repos", "files", key]).map(|_| Object::RepoFile(key.into()).into()),
            (Object::RepoFile(name), "path") => Some(Value::string(self.repo_file(name)?.to_string_lossy())),
            (Object::RepoFile(name), _) => self.child(tree.find(&["repos", "files", name]), key, scope)?,
            (Object::Service, _) => return self.own(own()?, key, scope),
            (Object::Ports, _) => self.own_port(own()?, Some(key), scope)?,
            (Object::Mounted(section), _) => self.mounted(own()?, section, scope)?.remove(key).map(Value::string),
            (Object::Endpoints, _) => {
                let present = |index: &usize| self.wiring.get().is_none_or(|wiring| !wiring.absent.contains(index));
                self.index_of(key).filter(present).map(|index| Object::Endpoint(index, None).into())
            }
            (Object::Endpoint(service, replica), _) => self.endpoint(*service, *replica, key, scope)?,
            (Object::EndpointPorts(service, replica), _) => {
                self.reach(*service, *replica, Some(key), scope)?.map(|(_, port)| Value::plain(port))
            }
            (Object::Relations, _) => {
                let consumer = own()?;
                self.bindings(consumer)?.and_then(|bound| bound.get(key)).map(|binding| {
                    let data = binding.provision.get("data").cloned().unwrap_or_default();
                    Value::Tree(data, Scope { service: Some(binding.provider), consumer: Some(consumer), ..scope })
                })
            }
            (Object::Consumers, _) => self.consumers(own()?, key)?,
            (Object::Bound(bound), _) => self.of_bound(bound, key)?,
            (Object::Consumer, "name") => scope.consumer.map(|index| Value::string(self.services[index].name)),
            (Object::Params, _) => {
                let declared = scope.params.is_some_and(|index| self.params.borrow()[index].entry(key).is_some());
                declared.then(|| late(Late::Param(key.to_owned())))
            }
            (Object::Consumer, _) => None,
        })
    }

    fn root(&self, key: &str, scope: Scope) -> Outcome<Option<Value>> {
        let section = |key| Value::Tree(self.merged.tree.get(key).cloned().unwrap_or_default(), scope);
        Ok(Some(match key {
            "projectID" if !self.project.is_empty() => Value::string(self.project),
            "OS" => Value::string(model::platform().0),
            "ARCH" => Value::string(model::platform().1),
            "globals" => section(key),
            "octoctl" => {
                let mut settings = self.merged.tree.get(key).cloned().unwrap_or_default();
                if let Some(operator) = self.operator.or(self.merged.source.operator.as_deref()) {
                    settings.insert("operator", Node::scalar(operator, Style::Text, settings.at));
                }
                Value::Tree(settings, scope)
            }
            "env" => Object::Env.into(),
            "configs" => Object::Configs.into(),
            "services" => Object::Services.into(),
            "secrets" => Object::Secrets.into(),
            "repos" => Object::Repos.into(),
            "service" => Object::Service.into(),
            "endpoints" => Object::Endpoints.into(),
            "relations" => Object::Relations.into(),
            "consumers" => Object::Consumers.into(),
            "consumer" if scope.consumer.is_some() => Object::Consumer.into(),
            "params" if scope.params.is_some() => Object::Params.into(),
            "consumer" | "params" if scope.only_shown => return Err(Fault::PerService),
            _ => return Ok(None),
        }))
    }

    fn bindings(&self, consumer: usize) -> Result<Option<&model::Map<super::Binding>>> {
        let early = || Error::config("`.relations` can't be used here: this key decides how services are related");
        Ok(self.wiring.get().ok_or_else(early)?.bindings.get(&consumer))
    }

    /// The keys of a mapping, sorted. Other values have none.
    pub(super) fn keys(&self, value: &Value, scope: Scope) -> Outcome<Vec<String>> {
        let tree = &self.merged.tree;
        let of = |node: Option<&Node>| -> Vec<String> {
            let entries = node.into_iter().flat_map(Node::entries).filter(|(_, node)| node.tag != Tag::Unsplit);
            entries.map(|(key, _)| key.to_owned()).collect()
        };
        let fixed = |keys: &[&str]| keys.iter().map(|key| (*key).to_owned()).collect();
        let own = || scope.service.ok_or(Fault::PerService);
        let mut keys = match value {
            Value::Tree(node, _) => of(Some(node)),
            Value::Object(object) => match object {
                Object::Root => fixed(&ROOT_KEYS),
                Object::Env => self.merged.variables.environment.iter().map(|(name, _)| name.to_owned()).collect(),
                Object::Configs => of(Some(&self.configs)),
                Object::Services => of(tree.get("services")),
                Object::Endpoints => {
                    let present = |index: &usize| self.wiring.get().is_none_or(|wiring| !wiring.absent.contains(index));
                    (0..self.services.len()).filter(present).map(|index| self.services[index].name.to_owned()).collect()
                }
                Object::Secrets => of(tree.get("secrets")),
                Object::Repos => of(tree.get("repos")),
                Object::RepoFiles => of(tree.find(&["repos", "files"])),
                Object::RepoFile(_) => fixed(&["path", "url"]),
                Object::Service => {
                    fixed(&["address", "configs", "host", "name", "port", "ports", "replica", "secrets", "volumes"])
                }
                Object::Ports => self.port_names(own()?)?,
                Object::EndpointPorts(service, _) => self.port_names(*service)?,
                Object::Mounted(section) => self.mounted(own()?, section, scope)?.into_keys().collect(),
                Object::Endpoint(_, None) => fixed(&["address", "host", "instances", "port", "ports"]),
                Object::Endpoint(..) => fixed(&["address", "host", "port", "ports"]),
                Object::Relations => {
                    self.bindings(own()?)?.into_iter().flat_map(|bound| bound.keys().cloned()).collect()
                }
                Object::Consumer => fixed(&["name"]),
                Object::Consumers => of(self.provisions(own()?)),
                Object::Bound(bound) if self.has_address(bound)? => fixed(&["address", "data", "name"]),
                Object::Bound(_) => fixed(&["data", "name"]),
                Object::Params => of(scope.params.map(|index| self.params.borrow()[index].clone()).as_ref()),
            },
            _ => vec![],
        };
        self.budget.spend(keys.len() * 2, keys.iter().map(String::len).sum())?;
        keys.sort_unstable();
        Ok(keys)
    }

    /// The error for using a [`Value::Missing`].
    pub(super) fn absent(&self, value: &Value, scope: Scope) -> Error {
        let Value::Missing(missing) = value else { return Error::config("the value is missing") };
        let (parent, key) = &**missing;
        if let Some(error) = self.lacking_data(parent, key) {
            return error;
        }
        let keys = self.keys(parent, scope).unwrap_or_default();
        let names = || keys.iter().map(String::as_str);
        let (what, hint) = match (parent, key.as_str()) {
            (Value::Object(object @ (Object::Service | Object::Endpoint(..))), "port" | "address") => {
                let meant = if let Object::Endpoint(index, _) = object { Some(*index) } else { scope.service };
                let name = meant.map_or("the service", |index| self.services[index].name);
                return Error::config(format!("{name} has no port")).with_hint("give it `ports` or `expose`");
            }
            (Value::Object(Object::Bound(bound)), "address") => return self.no_address(bound),
            (Value::Object(Object::Consumers), _) => (
                "provision",
                format!("`.consumers` has the keys of the service's `provides`; {}", suggest(key, names())),
            ),
            (Value::Object(Object::Root), "consumer") => ("name", "it works under `provides`".to_owned()),
            (Value::Object(Object::Root), "params") => ("name", "it works in an action".to_owned()),
            (Value::Object(Object::Root), _)
                if key.starts_with(char::is_uppercase) && !["OS", "ARCH"].contains(&&*key.to_uppercase()) =>
            {
                ("name", "if this is meant for another program, write {{\"{{\"}} for a literal `{{`".to_owned())
            }
            (Value::Object(Object::Env), _) => ("variable", "set it, or add `| default \"…\"`".to_owned()),
            (Value::Object(Object::Secrets), _) => {
                ("secret", format!("declare it under `secrets`; {}", suggest(key, names())))
            }
            (Value::Object(Object::Services | Object::Endpoints), _) => ("service", suggest(key, names())),
            (Value::Object(Object::Relations), _) => ("bound relation", suggest(key, names())),
            (Value::Object(Object::Ports | Object::EndpointPorts(..)), _) => ("port", suggest(key, names())),
            (Value::Object(Object::Mounted(section)), _) => {
                ("mount", format!("list it under the service's `{section}`; {}", suggest(key, names())))
            }
            (Value::List(items), _) => ("item", format!("the list has {}", items.len())),
            _ => ("key", suggest(key, names())),
        };
        Error::config(format!("the template uses the {what} `{}`, which doesn't exist", brief(key))).with_hint(hint)
    }

    /// Renders the entry of `repos.files`, and tells the path that it will have.
    pub(in crate::config) fn repo_file(&self, name: &str) -> Result<PathBuf> {
        if let Some((path, _)) = self.repo_files.borrow().get(name) {
            return Ok(path.clone());
        }
        let early = || Error::config("`.repos.files` can't be used here: this key is read before they are fetched");
        let mut content = self.merged.repo_files.get(name).ok_or_else(early)?.clone();
        let template = self.merged.tree.find(&["repos", "files", name, "template"]);
        let template = template.map(|flag| self.text(flag, Scope::default())).transpose()?;
        if template.as_deref().and_then(crate::text::boolean) == Some(true) {
            let shown = format!("repos.files.{name}");
            let text = self.file_text(&shown, &files::decode(&shown, &content)?, Scope::default())?;
            if deferred::is_deferred(&text) {
                let error = self.merged.error(&["repos", "files", name], "a file of `repos` can't hold a secret");
                return Err(error.with_hint("it lies in the shared cache; mount an entry of `configs` instead"));
            }
            content = text.into_bytes();
        }
        let path = self.merged.cache_dir.join("files").join(crate::text::sha256(&content)).join(name);
        self.repo_files.borrow_mut().insert(name.to_owned(), (path.clone(), content));
        Ok(path)
    }
}
