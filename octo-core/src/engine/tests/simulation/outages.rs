//! A store at the backend may fail to answer any one read. That must never pass for "there is no such document".

use std::time::Duration;

use tempfile::TempDir;

use super::referee::{Referee, version_of};
use crate::engine::{ApplyOptions, DownOptions};
use crate::operator::Granularity;
use crate::{Engine, Environment, Result, Source};

struct Rig {
    root: TempDir,
    referee: Referee,
}

impl Rig {
    fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), referee: Referee::new(Granularity::Replica) }
    }

    fn engine(&self) -> Engine {
        let state = self.root.path().join("state");
        let environment = Environment::from_iter([("OCTO_STATE_DIR", state.to_str().unwrap())]);
        Engine::new(environment)
            .unwrap()
            .with_runtime(tokio::runtime::Handle::current())
            .with_operator(self.referee.factory(&self.referee.near))
    }

    async fn start(&self, text: &str) -> Result<()> {
        let text = format!("name: shop\noctoctl: {{operator: near}}\n{text}");
        std::fs::write(self.root.path().join("octo.yaml"), text).unwrap();
        self.engine().load(&Source::in_dir(self.root.path())).await?.apply(&ApplyOptions::default()).await.map(drop)
    }

    /// Runs `command`, whose read after so many `reads` is lost. `None` if it has made no such read.
    async fn with_outage<T>(&self, reads: usize, command: impl Future<Output = T>) -> Option<T> {
        self.referee.books().reads_before_outage = Some(reads);
        let result = command.await;
        self.referee.books().reads_before_outage.take().is_none().then_some(result)
    }
}

#[tokio::test(start_paused = true)]
async fn deleting_volumes_never_takes_the_password_of_data_that_stays() {
    let stack = "
secrets: {a: {generate: {}}, b: {generate: {}}}
services:
  cache: {image: app, environment: {V: '{{.secrets.a}}'}}
  db: {image: app, environment: {V: '{{.secrets.b}}'}, volumes: ['/srv/db:/data']}";
    for reads in 0.. {
        let rig = Rig::new();
        rig.start(stack).await.unwrap();
        let password = || Vec::from_iter(rig.referee.running("db").iter().map(version_of));
        let before = password();
        let options = DownOptions { volumes: true, ..DownOptions::default() };
        let down = async { rig.engine().attach(&Source::in_dir(rig.root.path())).await?.take_down(&options).await };
        let has_struck = rig.with_outage(reads, down).await.is_some();
        rig.start(stack).await.unwrap();
        assert_eq!(password(), before, "after {reads} reads");
        if !has_struck {
            return assert!(reads > 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn old_code_never_gets_past_an_irreversible_step() {
    let old = "services: {web: {image: 'app:1', environment: {V: old}}}";
    let step = "init: [{tool: run, args: ['true'], irreversible: true}]";
    let new =
        format!("services: {{web: {{image: 'app:2', environment: {{V: new, STOPS: ''}}, octocompose: {{{step}}}}}}}");
    for reads in 0.. {
        let rig = Rig::new();
        rig.start(old).await.unwrap();
        rig.start(&new).await.unwrap();
        let result = rig.with_outage(reads, rig.start(old)).await;
        assert_eq!(Vec::from_iter(rig.referee.running("web").iter().map(version_of)), ["new"], "after {reads} reads");
        let Some(result) = result else { return assert!(reads > 2) };
        assert!(result.is_err(), "after {reads} reads");
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_takes_over_a_bad_update_rolls_it_back() {
    let good = "services: {web: {image: app, environment: {V: good}}}";
    let bad = "services: {web: {image: app, environment: {V: bad}, command: [sh, -c, 'sleep 0.5; false']}}";
    for reads in 0.. {
        let rig = Rig::new();
        rig.start(good).await.unwrap();
        let has_begun = async {
            while rig.referee.running("web").iter().all(|unit| version_of(unit) == "good") {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! {
            result = rig.start(bad) => panic!("it ended first: {result:?}"),
            () = has_begun => {}
        }
        let mut repairer = rig.engine().attach(&Source::in_dir(rig.root.path())).await.unwrap().repairer();
        let has_struck = rig.with_outage(reads, repairer.pass()).await.is_some();
        for _ in 0..30 {
            tokio::time::sleep(Duration::from_millis(500)).await;
            let _ = repairer.pass().await;
        }
        assert_eq!(Vec::from_iter(rig.referee.running("web").iter().map(version_of)), ["good"], "after {reads} reads");
        if !has_struck {
            return assert!(reads > 2);
        }
    }
}
