//! The engine on the in-memory operator, with replicas and with workloads.

mod embedding;
mod faults;
mod receipts;
mod sequences;
mod simulation;
mod starting;
mod stored;
mod updating;

use std::path::PathBuf;

use tempfile::TempDir;

use super::{Action, Applied, ApplyOptions, Deployment, Engine, Outcome, Project, StopOptions};
use crate::operator::Granularity;
use crate::testing::{Fault, Memory};
use crate::{Environment, Error, Result, Source};

const BOTH: [Granularity; 2] = [Granularity::Replica, Granularity::Workload];
const NOTHING: [&str; 0] = [];

/// A stack folder, a state folder and a backend.
struct Rig {
    root: TempDir,
    backend: Memory,
}

impl Rig {
    fn new(granularity: Granularity) -> Self {
        let rig = Self { root: tempfile::tempdir().unwrap(), backend: Memory::new(granularity) };
        std::fs::create_dir(rig.dir()).unwrap();
        rig
    }

    fn dir(&self) -> PathBuf {
        self.root.path().join("shop")
    }

    /// Writes the stack. A service that merges `*quick` is an image whose check passes at once.
    fn write(&self, text: &str) {
        let head = "octoctl: {operator: memory, engine: {timeout: 1m}}\nx-quick: &quick {image: app, command: [sleep, '1000'], \
                    healthcheck: {test: [CMD, 'true'], interval: 10ms, timeout: 10ms, retries: 2}}\n";
        let body = text.replace("\n        ", "\n");
        std::fs::write(self.dir().join("octo.yaml"), format!("{head}{body}")).unwrap();
    }

    /// A new engine each time, as each command is a new process.
    fn engine(&self) -> Engine {
        let state = self.root.path().join("state").display().to_string();
        let environment: Environment = [("OCTO_STATE_DIR", state.as_str())].into_iter().collect();
        Engine::new(environment)
            .unwrap()
            .with_runtime(tokio::runtime::Handle::current())
            .with_operator(self.backend.clone())
    }

    async fn project(&self) -> Project {
        self.engine().load(&Source::in_dir(self.dir())).await.unwrap()
    }

    async fn deployment(&self) -> Deployment {
        self.engine().attach(&Source::in_dir(self.dir())).await.unwrap()
    }

    async fn try_start(&self, options: &ApplyOptions) -> Result<Applied> {
        self.project().await.apply(options).await
    }

    /// Writes the stack, starts it, and gives the calls on units that this took.
    async fn start(&self, text: &str) -> Vec<String> {
        self.write(text);
        self.backend.take_calls();
        self.try_start(&ApplyOptions::default()).await.unwrap();
        self.assert_settled().await;
        self.backend.take_changes()
    }

    async fn fail_to_start(&self, text: &str) -> Error {
        self.write(text);
        self.try_start(&ApplyOptions::default()).await.unwrap_err()
    }

    /// Drops `work` at the first call on a unit after `calls` others, as a kill would.
    async fn kill_after<T>(&self, calls: usize, work: impl Future<Output = T>) {
        self.backend.fault_after(calls, Fault::Hang);
        tokio::select! {
            _ = work => panic!("it ended first"),
            () = self.backend.fault_reached() => self.backend.mend(),
        }
    }

    async fn restart(&self, service: &str) -> Result<Applied> {
        self.deployment().await.restart(&StopOptions { services: names(&[service]), ..StopOptions::default() }).await
    }

    async fn rollback(&self, force: bool) -> Result<Applied> {
        self.deployment().await.rollback(None, &ApplyOptions { force, ..ApplyOptions::default() }).await
    }

    async fn stop(&self, services: &[&str]) {
        let options = StopOptions { services: names(services), ..StopOptions::default() };
        self.deployment().await.stop(&options).await.unwrap();
    }

    async fn changes(&self) -> Vec<(String, Action)> {
        let plan = self.project().await.plan(&ApplyOptions::default()).await.unwrap();
        plan.changes().map(|planned| (planned.name.clone(), planned.action)).collect()
    }

    async fn assert_settled(&self) {
        assert_eq!(self.changes().await, [], "planning again must change nothing");
    }

    async fn outcomes(&self) -> Vec<Outcome> {
        self.deployment().await.history().await.unwrap().revisions.iter().map(|summary| summary.outcome).collect()
    }

    /// The variable `V` of each running instance.
    fn versions(&self, service: &str) -> Vec<String> {
        self.backend.running(service).iter().filter_map(|spec| spec.service.environment.get("V")?.clone()).collect()
    }
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| (*name).to_owned()).collect()
}

fn only(service: &str) -> ApplyOptions {
    ApplyOptions { services: names(&[service]), ..ApplyOptions::default() }
}
