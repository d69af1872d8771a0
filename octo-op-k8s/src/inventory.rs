//! The objects of `octoctl.manifests`. The store lists those that were applied, so that any caller can remove them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, TypeMeta};
use kube::discovery::{self, ApiResource, Scope as Reach};
use octo_core::event::Reporter;
use octo_core::operator::{ObjectAction, ObjectChange, Objects};
use octo_core::store::Store;
use octo_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::{FOREIGN, Kind, Marks, Reply, applying, as_yaml_too, unless, until};
use crate::json::{items, text};
use crate::manifest::External;
use crate::settings::Settings;
use crate::store::NamespaceStore;

const KEY: &str = "objects";
/// Annotation of such an object: the namespace and id of its deployment.
const KEEPER: &str = "octocompose.dev/applied-by";
/// Deleting one of these deletes data.
const LASTING: [&str; 4] = ["PersistentVolumeClaim", "PersistentVolume", "Namespace", "CustomResourceDefinition"];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Name {
    api_version: String,
    kind: String,
    namespace: Option<String>,
    name: String,
}

impl Name {
    fn of(object: &Value) -> Self {
        Self {
            api_version: text(&object["apiVersion"]).to_owned(),
            kind: text(&object["kind"]).to_owned(),
            namespace: object["metadata"]["namespace"].as_str().map(str::to_owned),
            name: text(&object["metadata"]["name"]).to_owned(),
        }
    }

    fn change(&self, action: ObjectAction) -> ObjectChange {
        ObjectChange::new(self.to_string(), action)
    }

    /// Whether data may go with it, as with a database's custom resource, or be locked without it.
    fn may_hold_data(&self) -> bool {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group);
        (group.contains('.') && !group.ends_with(".k8s.io")) || ["Secret", "StatefulSet"].contains(&self.kind.as_str())
    }

    fn is_among(&self, secrets: &BTreeSet<String>) -> bool {
        self.kind == "Secret" && secrets.iter().any(|written| External::named(Kind::Secret, written).name == self.name)
    }

    /// What is the same for one object, whichever version of its kind is written and whether its namespace is.
    fn identity<'a>(&'a self, home: &'a str) -> [&'a str; 4] {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group);
        [group, &self.kind, self.namespace.as_deref().unwrap_or(home), &self.name]
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// Where the objects of one kind are.
struct Collection {
    resource: ApiResource,
    namespace: Option<String>,
}

impl Collection {
    fn api(&self, client: kube::Client) -> kube::Api<DynamicObject> {
        match &self.namespace {
            Some(namespace) => kube::Api::namespaced_with(client, namespace, &self.resource),
            None => kube::Api::all_with(client, &self.resource),
        }
    }
}

pub(crate) struct Inventory {
    store: NamespaceStore,
    paths: Vec<PathBuf>,
    stack_file: Option<PathBuf>,
}

impl Inventory {
    pub fn new(store: NamespaceStore, settings: &Settings, dir: &Path) -> Self {
        let paths = settings.manifests.iter().map(|path| dir.join(path)).collect();
        Self { store, paths, stack_file: settings.stack_file.as_ref().map(|path| dir.join(path)) }
    }

    /// The Secrets among the objects that are for the stack's namespace.
    pub fn secrets(&self) -> Result<Vec<Secret>> {
        let home = &self.store.scope.namespace;
        let is_own = |name: Name| name.kind == "Secret" && name.namespace.is_none_or(|own| own == *home);
        let parse = |object: Value| {
            // The parser's words would quote a value.
            let wrong = Error::config(format!("{} is not as the cluster takes it", Name::of(&object)));
            serde_json::from_value(object).map_err(|_| wrong.with_hint("write `data` in base64, or use `stringData`"))
        };
        self.read()?.into_iter().filter(|object| is_own(Name::of(object))).map(parse).collect()
    }

    fn keeper(&self) -> String {
        format!("{}/{}", self.store.scope.namespace, self.store.scope.id)
    }

    /// `None` if the cluster doesn't have that kind.
    async fn collection(&self, name: &Name) -> Reply<Option<Collection>> {
        let types = TypeMeta { api_version: name.api_version.clone(), kind: name.kind.clone() };
        let Ok(kind) = &GroupVersionKind::try_from(types) else { return Ok(None) };
        let discover = |client| async move {
            match discovery::pinned_kind(&client, kind).await {
                Err(kube::Error::Discovery(_)) => Ok(None),
                found => found.map(Some),
            }
        };
        let found = unless(&[404, FOREIGN], self.store.api.call(discover).await)?.flatten();
        Ok(found.map(|(resource, abilities)| {
            let namespace = name.namespace.clone().unwrap_or_else(|| self.store.scope.namespace.clone());
            Collection { resource, namespace: (abilities.scope == Reach::Namespaced).then_some(namespace) }
        }))
    }

    async fn live(&self, collection: &Collection, name: &Name) -> Reply<Option<DynamicObject>> {
        unless(&[404], self.store.api.call(|client| async move { collection.api(client).get(&name.name).await }).await)
    }

    /// Applies `object`, or only asks what that would do.
    async fn put(&self, object: &Value, is_trial: bool) -> Result<Option<ObjectChange>> {
        let name = &Name::of(object);
        if !is_trial {
            // Its definition may have been applied a moment ago.
            let is_known = || async { Ok(self.collection(name).await?.is_some()) };
            until(Duration::from_secs(10), &format!("the cluster to know the kind of {name}"), is_known).await?;
        }
        let Some(collection) = &self.collection(name).await? else {
            return Ok(Some(name.change(ObjectAction::Create)));
        };
        let live = self.live(collection, name).await?;
        if live.as_ref().is_some_and(|live| live.metadata.annotation(KEEPER) != self.keeper()) {
            return Err(Error::failed(format!("{name} exists, and is not this stack's")).with_hint(format!(
                "rename or delete it; to hand it over, annotate it with {KEEPER}={}",
                self.keeper()
            )));
        }
        if is_trial && live.is_none() {
            return Ok(Some(name.change(ObjectAction::Create)));
        }
        let mut marked = object.clone();
        marked["metadata"]["annotations"][KEEPER] = self.keeper().into();
        let patch = &Patch::Apply(as_yaml_too(&marked));
        let options = &if is_trial { applying().dry_run() } else { applying() };
        let applied =
            self.store.api.call(|client| async move { collection.api(client).patch(&name.name, options, patch).await });
        let applied = applied.await.map_err(|refusal| refusal.error.context(name))?;
        Ok(match live {
            None => Some(name.change(ObjectAction::Create)),
            Some(live) => (content(live) != content(applied)).then(|| name.change(ObjectAction::Update)),
        })
    }

    async fn listed(&self) -> Result<BTreeSet<Name>> {
        Ok(self.store.read(KEY).await?.unwrap_or_default())
    }

    /// Where the object is, if it exists and is this stack's.
    async fn still_ours(&self, name: &Name) -> Result<Option<Collection>> {
        let Some(collection) = self.collection(name).await? else { return Ok(None) };
        let live = self.live(&collection, name).await?;
        Ok(live.filter(|live| live.metadata.annotation(KEEPER) == self.keeper()).map(|_| collection))
    }

    /// Removes what is surplus. What it `spares` stays, and stays listed.
    async fn remove(&self, wanted: &[Value], spares: impl Fn(&Name) -> bool) -> Result<Vec<ObjectChange>> {
        let listed = self.listed().await?;
        let mut left = BTreeSet::from_iter(wanted.iter().map(Name::of));
        let mut changes = vec![];
        for name in &self.surplus(&listed, wanted) {
            if spares(name) {
                left.insert(name.clone());
                continue;
            }
            if let Some(collection) = &self.still_ours(name).await? {
                let delete = |client| async move {
                    collection.api(client).delete(&name.name, &DeleteParams::background()).await
                };
                unless(&[404], self.store.api.call(delete).await)?;
                changes.push(name.change(ObjectAction::Remove));
            }
        }
        match left {
            left if left == listed => {}
            left if left.is_empty() => self.store.delete(KEY).await?,
            left => self.store.write(KEY, &left).await?,
        }
        Ok(changes)
    }

    /// For a stack that has been taken down.
    pub async fn clear(&self, with_data: bool, reporter: &Reporter) -> Result<()> {
        self.remove(&[], |name| !with_data && name.may_hold_data()).await?;
        let left = Vec::from_iter(self.listed().await?.iter().map(Name::to_string));
        if !left.is_empty() {
            reporter.note(format!("kept like volumes, since data may depend on them: {}", left.join(", ")));
        }
        Ok(())
    }

    /// Those that were applied, aren't `wanted`, and hold no data.
    fn surplus(&self, listed: &BTreeSet<Name>, wanted: &[Value]) -> Vec<Name> {
        let home = &self.store.scope.namespace;
        let wanted = Vec::from_iter(wanted.iter().map(Name::of));
        let is_wanted = |name: &Name| wanted.iter().any(|other| other.identity(home) == name.identity(home));
        listed.iter().filter(|name| !is_wanted(name) && !LASTING.contains(&name.kind.as_str())).cloned().collect()
    }
}

/// An object without what the cluster writes.
fn content(mut object: DynamicObject) -> Value {
    let ObjectMeta { labels, annotations, .. } = object.metadata;
    object.data.as_object_mut().map(|fields| fields.remove("status"));
    serde_json::json!([labels, annotations, object.data])
}

/// The objects in a file, or in the YAML and JSON files of a folder.
fn read_path(path: &Path) -> Result<Vec<Value>> {
    if path.is_dir() {
        let entries =
            path.read_dir().map_err(|cause| Error::io("read", path, &cause))?.flatten().map(|entry| entry.path());
        let is_manifest =
            |path: &PathBuf| path.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json");
        let files = BTreeSet::from_iter(entries.filter(is_manifest));
        return Ok(files.iter().map(|file| read_path(file)).collect::<Result<Vec<_>>>()?.concat());
    }
    let written = std::fs::read_to_string(path).map_err(|cause| Error::io("read", path, &cause))?;
    let wrong = |what: String| {
        Error::config(format!("{}: {what}", path.display())).with_hint("write objects as for `kubectl apply`")
    };
    let mut objects = vec![];
    for document in serde_yaml::Deserializer::from_str(&written) {
        match Value::deserialize(document).map_err(|cause| wrong(cause.to_string()))? {
            Value::Null => {}
            list if list["kind"] == "List" => objects.extend(items(&list["items"]).iter().cloned()),
            object => objects.push(object),
        }
    }
    for object in &objects {
        let name = Name::of(object);
        let has_marks = serde_json::from_value::<ObjectMeta>(object["metadata"].clone()).is_ok();
        if !has_marks || [&name.api_version, &name.kind, &name.name].iter().any(|part| part.is_empty()) {
            return Err(wrong(
                "an object lacks its `apiVersion`, its `kind`, or a `metadata` of texts with a `name`".into(),
            ));
        }
    }
    Ok(objects)
}

#[async_trait]
impl Objects for Inventory {
    fn read(&self) -> Result<Vec<Value>> {
        let mut objects = self.paths.iter().map(|path| read_path(path)).collect::<Result<Vec<_>>>()?.concat();
        let beside = self.stack_file.as_deref().map(read_path).transpose()?.into_iter().flatten();
        objects.extend(beside.filter(|object| object["kind"] != "Stack"));
        objects.sort_by_key(|object| !["Namespace", "CustomResourceDefinition"].contains(&text(&object["kind"])));
        Ok(objects)
    }

    async fn plan(&self, wanted: &[Value], in_use: &BTreeSet<String>) -> Result<Vec<ObjectChange>> {
        let mut changes = vec![];
        for object in wanted {
            changes.extend(self.put(object, true).await?);
        }
        let mut surplus = self.surplus(&self.listed().await?, wanted);
        surplus.retain(|name| !name.is_among(in_use));
        for name in &surplus {
            changes.extend(self.still_ours(name).await?.map(|_| name.change(ObjectAction::Remove)));
        }
        Ok(changes)
    }

    async fn apply(&self, wanted: &[Value]) -> Result<Vec<ObjectChange>> {
        let listed = self.listed().await?;
        let all = BTreeSet::from_iter(listed.iter().cloned().chain(wanted.iter().map(Name::of)));
        if all != listed {
            // First, so that a command which is cut short leaves nothing that no other knows of.
            self.store.write(KEY, &all).await?;
        }
        let mut changes = vec![];
        for object in wanted {
            changes.extend(self.put(object, false).await?);
        }
        Ok(changes)
    }

    async fn prune(&self, wanted: &[Value], in_use: &BTreeSet<String>) -> Result<Vec<ObjectChange>> {
        self.remove(wanted, |name| name.is_among(in_use)).await
    }
}
