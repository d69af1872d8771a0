//! What a deployment's objects are called, and how they are marked as its own.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use octo_core::Result;
use octo_core::model::Map;
use octo_core::operator::Identity;
use octo_core::text::{dns_label, sha256};

use crate::manifest::Quota;
use crate::settings::Settings;

/// Label: the project and instance that an object belongs to.
pub(crate) const STACK: &str = "octocompose.dev/stack";
/// Label: the unit that an object belongs to.
pub(crate) const UNIT: &str = "octocompose.dev/unit";
/// Label of a pod: its unit's role.
pub(crate) const ROLE: &str = "octocompose.dev/role";
/// Label of the store's objects, which no listing of units includes.
pub(crate) const STORE: &str = "octocompose.dev/store";
/// Annotation of a workload and its pods: the identities of the unit and its sidecars.
pub(crate) const UNITS: &str = "octocompose.dev/units";
/// Annotation of a workload: the `Kind/name` of each object that it needs.
pub(crate) const PARTS: &str = "octocompose.dev/parts";
/// Annotation of a workload that was stopped.
pub(crate) const STOPPED: &str = "octocompose.dev/stopped";
/// Annotation of a StatefulSet whose controller has been told to replace no pod.
pub(crate) const ROLLED_BY_HAND: &str = "octocompose.dev/rolled-by-hand";
/// Annotation of a workload or its pods: when it was last told to try again.
pub(crate) const RETRIED: &str = "octocompose.dev/retried";
/// Annotation of a pod: how many seconds each container with a check has to pass it first.
pub(crate) const PATIENCE: &str = "octocompose.dev/patience";
/// Annotation of a claim: its key in `volumes`.
pub(crate) const VOLUME: &str = "octocompose.dev/volume";
/// Annotation of a replica's own claim: the replica's number.
pub(crate) const REPLICA: &str = "octocompose.dev/replica";
/// Annotation of a claim: the folder in it that holds its data, if that isn't the top one.
pub(crate) const FOLDER: &str = "octocompose.dev/folder";
/// Annotation of a claim: the parcel whose files the last unit to start was to lay over it.
pub(crate) const LAID: &str = "octocompose.dev/laid";
/// Annotation of an anonymous volume's claim: its service.
pub(crate) const ANONYMOUS: &str = "octocompose.dev/anonymous";
/// Annotation of a workload: for each of its services, the path of each anonymous volume, by its key.
pub(crate) const ANONYMOUS_PATHS: &str = "octocompose.dev/anonymous-paths";
/// Annotation of a pod: the parcels that it lays over its volumes.
pub(crate) const LAYS: &str = "octocompose.dev/lays";
/// Annotation of a Service that pods can't find by all its host names: those names, its own first.
pub(crate) const HOSTS: &str = "octocompose.dev/hosts";
/// Annotation of the store's objects: the project's name, which a label may not hold as it is.
pub(crate) const PROJECT: &str = "octocompose.dev/project";
pub(crate) const PART_OF: &str = "app.kubernetes.io/part-of";
/// Ends the name of [`Scope::subdomain`].
pub(crate) const SUBDOMAIN: &str = "--hosts";

const KUBECTL: &str = "registry.k8s.io/kubectl:v1.34.0";

/// The longest name of a StatefulSet or CronJob, whose controllers add to it.
pub(crate) const SHORT_NAME: usize = 52;

/// One deployment's place in a cluster.
pub(crate) struct Scope {
    pub project: String,
    pub instance: Option<String>,
    /// The project that it is a copy of.
    pub original: Option<String>,
    /// The services that the files declare, which that project may start at any time.
    pub declared: Vec<String>,
    pub namespace: String,
    pub storage_class: Option<String>,
    pub quota: Quota,
    /// The image that runs a scheduled command in another pod.
    pub kubectl_image: String,
    /// The owner reference of a controller's stack. Such a stack may not read this host's files.
    pub owner: Option<OwnerReference>,
    /// What the workloads of a controller's stack are held to.
    pub policy: Option<std::sync::Arc<crate::controller::Policy>>,
    /// The value of the [`STACK`] label.
    pub id: String,
}

impl Scope {
    pub fn new(project: &str, settings: &Settings, usual_namespace: Option<&str>) -> Result<Self> {
        let namespace = settings.namespace.as_deref().or(usual_namespace);
        let id = match &settings.name {
            Some(instance) => format!("{}.{instance}", fit(&tag(project), 22)),
            None => tag(project),
        };
        Ok(Self {
            project: project.to_owned(),
            instance: settings.name.clone(),
            original: None,
            declared: vec![],
            namespace: namespace.map_or_else(|| dns_label(project), str::to_owned),
            storage_class: settings.storage_class.clone(),
            quota: Quota::parse(&settings.quota)?,
            kubectl_image: settings.kubectl_image.as_deref().unwrap_or(KUBECTL).to_owned(),
            owner: None,
            policy: None,
            id,
        })
    }

    /// What stands before every name of a named instance.
    pub fn prefix(&self) -> String {
        self.instance.as_ref().map(|instance| format!("{instance}-")).unwrap_or_default()
    }

    /// The name of the object for a service, unit or volume.
    pub fn name(&self, key: &str) -> String {
        fit(&format!("{}{}", self.prefix(), dns_label(key)), 63)
    }

    /// The name of the Service of `service`, which must begin with a letter.
    pub fn service_name(&self, service: &str) -> String {
        let name = self.name(service);
        if is_service_name(&name) { name } else { fit(&format!("s-{name}"), 63) }
    }

    /// The name of one of a kind in the deployment, such as its lock.
    pub fn own_name(&self, what: &str) -> String {
        format!("octocompose.{}.{what}", self.id)
    }

    /// The headless Service under which a named instance's pods have their services' names.
    pub fn subdomain(&self) -> Option<String> {
        self.instance.as_ref().map(|instance| format!("{instance}{SUBDOMAIN}"))
    }

    /// The label selector of the deployment's objects, without the store's.
    pub fn selector(&self) -> String {
        format!("{STACK}={},!{STORE}", self.id)
    }

    /// The labels that select a unit's pods. A workload's selector can't change, so neither may these.
    pub fn pod_selector(&self, unit: &Identity) -> Map<String> {
        [(STACK.to_owned(), self.id.clone()), (UNIT.to_owned(), tag(&unit.name))].into()
    }

    pub fn labels(&self, unit: Option<&Identity>) -> Map<String> {
        let mut labels = vec![
            ("app.kubernetes.io/instance", self.instance.clone().unwrap_or_else(|| tag(&self.project))),
            ("app.kubernetes.io/managed-by", "octocompose".to_owned()),
            (PART_OF, tag(&self.project)),
            (STACK, self.id.clone()),
        ];
        if let Some(unit) = unit {
            labels.extend([("app.kubernetes.io/name", dns_label(&unit.service)), (UNIT, tag(&unit.name))]);
        }
        labels.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }

    /// The metadata of an object of the deployment, with our marks.
    pub fn meta(&self, name: &str, unit: Option<&Identity>) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.to_owned()),
            namespace: Some(self.namespace.clone()),
            labels: Some(self.labels(unit)),
            owner_references: self.owner.clone().map(|owner| vec![owner]),
            ..ObjectMeta::default()
        }
    }
}

pub(crate) fn annotate(meta: &mut ObjectMeta, key: &str, value: impl Into<String>) {
    meta.annotations.get_or_insert_default().insert(key.to_owned(), value.into());
}

/// Adds a user's labels and annotations, none of which takes the place of one of ours.
pub(crate) fn add_users_marks(meta: &mut ObjectMeta, labels: &Map<String>, annotations: &Map<String>) {
    let usable = |marks: &Map<String>| marks.clone().into_iter().filter(|(key, _)| is_label_key(key));
    // A value that Kubernetes wouldn't take as a label's is kept as an annotation.
    let (labels, mut notes): (Map<String>, Map<String>) = usable(labels).partition(|(_, value)| is_label_value(value));
    notes.extend(usable(annotations));
    for (ours, users) in [(&mut meta.labels, labels), (&mut meta.annotations, notes)] {
        users.into_iter().for_each(|(key, value)| _ = ours.get_or_insert_default().entry(key).or_insert(value));
    }
}

/// `name` as a DNS label that no other name gives.
pub(crate) fn tag(name: &str) -> String {
    let label = dns_label(name);
    if label == name { label } else { with_hash(&label, name, 63) }
}

/// `name`, or its beginning and a hash if it is longer than `limit`.
pub(crate) fn fit(name: &str, limit: usize) -> String {
    if name.len() <= limit { name.to_owned() } else { with_hash(name, name, limit) }
}

fn with_hash(label: &str, of: &str, limit: usize) -> String {
    let start: String = label.chars().take(limit - 7).collect();
    format!("{}-{}", start.trim_end_matches('-'), &sha256(of)[..6])
}

/// The name of an object that the user made. Only a name that Kubernetes wouldn't take is changed.
pub(crate) fn existing(name: &str) -> String {
    name.split('.').map(dns_label).collect::<Vec<_>>().join(".")
}

/// Whether a Service may be called `name`.
pub(crate) fn is_service_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_lowercase()) && dns_label(name) == name
}

/// Whether a pod's `hostAliases` may hold `name`.
pub(crate) fn is_host_name(name: &str) -> bool {
    name.len() <= 253 && existing(name) == name
}

fn is_label_value(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    let inside = text.len() <= 63 && text.chars().all(|c| edge(c) || "-_.".contains(c));
    text.is_empty() || (inside && text.starts_with(edge) && text.ends_with(edge))
}

/// Whether a user's label or annotation may have this key.
pub(crate) fn is_label_key(key: &str) -> bool {
    let (domain, name) = key.split_once('/').unwrap_or(("a", key));
    let is_domain = domain.len() <= 253 && existing(domain) == domain && !domain.ends_with("octocompose.dev");
    is_domain && !name.is_empty() && is_label_value(name)
}
