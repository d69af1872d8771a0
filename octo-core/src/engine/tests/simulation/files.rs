//! The stack that is simulated, and its random edits.

use std::collections::BTreeMap;

use super::random::Random;

/// Every service but the jobs.
pub const SERVICES: [&str; 6] = ["db", "api", "worker", "web", "mailer", "edge"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flaw {
    #[default]
    None,
    Crashes,
    /// It outlives the watch over one replica, and not that over three.
    DiesLate,
    Unhealthy,
    MigrationFails,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version {
    pub number: u32,
    pub flaw: Flaw,
    pub is_irreversible: bool,
}

impl Version {
    /// The value of its variable `V`.
    pub fn label(self) -> String {
        format!("{}-{:?}", self.number, self.flaw)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Files {
    versions: BTreeMap<&'static str, Version>,
    /// `db` and `worker` have exchanged their ports, and two volumes have passed to other services.
    is_swapped: bool,
    starts_first: bool,
    has_edge: bool,
}

impl Files {
    pub fn new(random: &mut Random) -> Self {
        Self { starts_first: random.chance(2), has_edge: random.chance(2), ..Self::default() }
    }

    pub fn version(&self, service: &str) -> Version {
        self.versions.get(service).copied().unwrap_or_default()
    }

    pub fn has(&self, service: &str) -> bool {
        service != "edge" || self.has_edge
    }

    /// Whether `start` must succeed. Nothing requires `warm`.
    pub fn are_sound(&self) -> bool {
        self.versions
            .iter()
            .all(|(service, version)| version.flaw == Flaw::None || *service == "warm" || !self.has(service))
    }

    /// `number` is one that no version has had.
    pub fn edit(&mut self, random: &mut Random, number: u32) {
        match random.below(10) {
            0 => self.is_swapped = !self.is_swapped,
            1 => self.has_edge = !self.has_edge,
            2 => self.mend(number),
            _ => {
                let service =
                    *random.pick(&["api", "api", "api", "web", "web", "db", "worker", "edge", "seed", "warm"]);
                let flaws: &[Flaw] = match service {
                    "api" => &[Flaw::Crashes, Flaw::Unhealthy, Flaw::MigrationFails],
                    "web" => &[Flaw::Crashes, Flaw::DiesLate],
                    "db" => &[Flaw::Crashes, Flaw::Unhealthy],
                    _ => &[Flaw::Crashes],
                };
                let flaw = if random.chance(3) { *random.pick(flaws) } else { Flaw::None };
                self.versions.insert(service, Version { number, flaw, is_irreversible: random.chance(5) });
            }
        }
    }

    pub fn mend(&mut self, number: u32) {
        for version in self.versions.values_mut().filter(|version| version.flaw != Flaw::None) {
            *version = Version { number, ..Version::default() };
        }
    }

    /// The keys that say which version a service is, and how it behaves.
    fn program(&self, service: &str, sound: &str) -> String {
        let version = self.version(service);
        let script = match version.flaw {
            Flaw::Crashes => "exit 1",
            Flaw::DiesLate => "sleep 1.6; exit 1",
            Flaw::None | Flaw::Unhealthy | Flaw::MigrationFails => sound,
        };
        let key = if matches!(service, "db" | "api") { ", KEY: '{{.secrets.key}}'" } else { "" };
        let stops = if service == "api" { format!(", STOPS: '{}'", self.stops()) } else { String::new() };
        format!("image: app, command: [sh, -c, '{script}'], environment: {{V: {}{key}{stops}}}", version.label())
    }

    /// The services that are down while `api` migrates.
    fn stops(&self) -> &str {
        if self.has_edge && self.starts_first { "worker, edge" } else { "worker" }
    }

    fn check(&self, service: &str) -> String {
        let passes = self.version(service).flaw != Flaw::Unhealthy;
        format!("healthcheck: {{test: [CMD, '{passes}'], interval: 20ms, retries: 1}}")
    }

    pub fn text(&self) -> String {
        let serve = |service| self.program(service, "serve");
        let (db_port, worker_port) = if self.is_swapped { (2, 1) } else { (1, 2) };
        let (db_spool, worker_spool) = if self.is_swapped { ("'spool:/spool'", "") } else { ("", "'spool:/spool'") };
        // These two don't wait for each other.
        let (db_cache, mailer_cache) = if self.is_swapped { ("", "'cache:/cache'") } else { ("'cache:/cache', ", "") };
        let api = self.version("api");
        let migration = if api.flaw == Flaw::MigrationFails { "exit 1" } else { "echo $$V >> /schema/migrated" };
        let order = if self.starts_first { "start-first" } else { "stop-first" };
        let edge = format!("edge: {{{}, octocompose: {{target: far}}}}", serve("edge"));
        format!(
            "
name: shop
octoctl: {{operator: near, targets: {{far: {{operator: far}}}}, engine: {{history: 4}}}}
secrets: {{key: {{generate: {{}}}}}}
volumes: {{data: , spool: , cache: , schema: {{octocompose: {{access_mode: ReadWriteMany}}}}}}
services:
  db: {{{db}, {db_check}, ports: ['{db_port}:80'], volumes: ['data:/data', {db_cache}{db_spool}],
    octocompose: {{actions: {{tell: {{command: [sh, -c, 'echo $$OCTO_SECRET_NEW > /data/password'], on: [rotate]}}}}}}}}
  seed: {{{seed}, depends_on: {{db: {{condition: service_healthy}}}}}}
  warm: {{{warm}}}
  mailer: {{{mailer}, volumes: [{mailer_cache}]}}
  api: {{{api_program}, {api_check}, volumes: ['schema:/schema'],
    depends_on: {{seed: {{condition: service_completed_successfully}}}},
    octocompose: {{init: [{{tool: run, args: [sh, -c, 'sleep 0.3; {migration}'], stops: [{stops}], irreversible: {is_irreversible}}}]}}}}
  worker: {{{worker}, ports: ['{worker_port}:80'], volumes: [{worker_spool}], depends_on: {{db: {{condition: service_started, restart: true}}}}}}
  web: {{{web}, post_start: [{{command: [hook]}}], deploy: {{replicas: 3, update_config: {{order: {order}}}}},
    depends_on: {{api: {{condition: service_started}}, warm: {{condition: service_completed_successfully, required: false}}}}}}
  {edge}
",
            db = serve("db"),
            db_check = self.check("db"),
            seed = self.program("seed", "sleep 0.1"),
            warm = self.program("warm", "true"),
            api_program = serve("api"),
            api_check = self.check("api"),
            stops = self.stops(),
            is_irreversible = api.is_irreversible,
            worker = serve("worker"),
            mailer = serve("mailer"),
            web = serve("web"),
            edge = if self.has_edge { edge.as_str() } else { "" },
        )
    }
}
