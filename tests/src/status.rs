use serde_json::Value;

/// The output of `status --json`. Making one asserts the keys that users may rely on.
#[derive(Clone, Debug)]
pub struct Status {
    /// The current revision, if there is one.
    pub revision: Option<u64>,
    /// Sorted by name.
    pub services: Vec<ServiceStatus>,
    /// All of it.
    pub json: Value,
}

/// A service in a [`Status`]. The fields are the JSON keys.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct ServiceStatus {
    pub name: String,
    pub operator: String,
    pub state: String,
    pub health: String,
    pub desired: u64,
    pub ready: u64,
    pub instances: Vec<InstanceStatus>,
}

/// An instance in a [`Status`]. The fields are the JSON keys.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct InstanceStatus {
    pub id: String,
    pub pid: Option<u32>,
    pub state: String,
    pub restarts: u64,
    pub exit_code: Option<i64>,
}

impl Status {
    /// Reads the parsed output.
    pub fn new(json: Value) -> Self {
        let instance = |of: &Value| InstanceStatus {
            id: text(of, "id"),
            pid: of["pid"].as_u64().map(|pid| pid as u32),
            state: text(of, "state"),
            restarts: key(of, "restarts", Value::as_u64),
            exit_code: of["exit_code"].as_i64(),
        };
        let service = |of: &Value| ServiceStatus {
            name: text(of, "name"),
            operator: text(of, "operator"),
            state: text(of, "state"),
            health: text(of, "health"),
            desired: key(of, "desired", Value::as_u64),
            ready: key(of, "ready", Value::as_u64),
            instances: key(of, "instances", Value::as_array).iter().map(instance).collect(),
        };
        let services = key(&json, "services", Value::as_array).iter().map(service).collect();
        Self { revision: json["revision"].as_u64(), services, json }
    }

    /// The service of this name, which must be listed.
    #[track_caller]
    pub fn service(&self, name: &str) -> &ServiceStatus {
        let found = self.services.iter().find(|service| service.name == name);
        found.unwrap_or_else(|| panic!("no service {name} in {}", self.json))
    }

    /// The sorted ids of a service's instances; none if it isn't listed.
    pub fn ids(&self, name: &str) -> Vec<String> {
        let instances = self.services.iter().filter(|service| service.name == name).flat_map(|found| &found.instances);
        let mut ids: Vec<_> = instances.map(|instance| instance.id.clone()).collect();
        ids.sort();
        ids
    }

    /// The services whose instances are not those of `before`.
    pub fn replaced_since(&self, before: &Status) -> Vec<&str> {
        let names = self.services.iter().map(|service| service.name.as_str());
        names.filter(|name| self.ids(name) != before.ids(name)).collect()
    }
}

fn key<'a, T>(of: &'a Value, name: &str, read: impl Fn(&'a Value) -> Option<T>) -> T {
    read(&of[name]).unwrap_or_else(|| panic!("the status lacks a proper `{name}` in {of}"))
}

fn text(of: &Value, name: &str) -> String {
    key(of, name, Value::as_str).to_owned()
}
