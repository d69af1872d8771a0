//! The agent, the control loop and the logs, on the operator in memory.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tempfile::TempDir;

use crate::engine::{ApplyOptions, EventOptions, ReconcileOptions, ServiceLine};
use crate::event::EventKind;
use crate::operator::{Granularity, LogOptions, OperatorFactory, State};
use crate::plugin::{Plugins, ToolCall, ToolOutput};
use crate::testing::Memory;
use crate::{Engine, Environment, ErrorKind, Project, Result, Source};

struct Bench {
    root: TempDir,
    engine: Engine,
}

impl Bench {
    fn new(memory: &Memory) -> Self {
        let root = tempfile::tempdir().unwrap();
        let environment = Environment::from_iter([
            ("OCTO_STATE_DIR", root.path().join("state").to_str().unwrap()),
            ("PATH", "/usr/bin:/bin"),
        ]);
        Self {
            root,
            engine: Engine::new(environment)
                .unwrap()
                .with_runtime(tokio::runtime::Handle::current())
                .with_operator(memory.clone()),
        }
    }

    async fn load(&self, services: &str) -> Project {
        let text = format!("name: shop\noctoctl: {{operator: memory}}\nservices: {{{services}}}\n");
        std::fs::write(self.root.path().join("octo.yaml"), text).unwrap();
        self.engine.load(&Source::in_dir(self.root.path())).await.unwrap()
    }

    async fn start(&self, services: &str) -> Project {
        let project = self.load(services).await;
        project.apply(&ApplyOptions::default()).await.unwrap();
        project
    }
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(90), poll).await.expect("the condition comes true");
}

async fn count(project: &Project, kind: EventKind) -> usize {
    let events: Vec<_> = project.deployment().events(&EventOptions::default()).try_collect().await.unwrap();
    events.iter().filter(|event| event.kind == kind).count()
}

async fn take(lines: &mut BoxStream<'static, Result<ServiceLine>>, count: usize) -> Vec<String> {
    let text = |line: ServiceLine| format!("{} {}", line.label, String::from_utf8_lossy(&line.line.bytes));
    let taken = lines.take(count).map_ok(text).try_collect();
    tokio::time::timeout(Duration::from_secs(90), taken).await.expect("the lines come").unwrap()
}

#[tokio::test]
async fn logs_are_merged_and_followed_through_a_restart_and_a_replacement() {
    let memory = Memory::new(Granularity::Replica);
    let bench = Bench::new(&memory);
    let stack = |word: &str| {
        let first = "z: {command: [sh, -c, 'echo first; echo second']}";
        let after = "depends_on: {z: {condition: service_completed_successfully}}";
        format!("{first}, a: {{command: [sh, -c, 'echo hello; echo {word}; sleep 900'], restart: always, {after}}}")
    };
    let project = bench.start(&stack("old")).await;
    let logs = async |services: &[String], follow, tail| {
        project.deployment().logs(services, &LogOptions { follow, tail, since: None }).await
    };
    assert_eq!(take(&mut logs(&[], false, None).await.unwrap(), 9).await, ["z first", "z second", "a hello", "a old"]);
    assert_eq!(logs(&["b".into()], false, None).await.err().unwrap().kind(), ErrorKind::Usage);

    let (mut last, mut new) = (logs(&[], true, Some(1)).await.unwrap(), logs(&[], true, Some(0)).await.unwrap());
    assert_eq!(take(&mut last, 2).await, ["z second", "a old"]);
    memory.crash("a", 1);
    for lines in [&mut last, &mut new] {
        assert_eq!(take(lines, 2).await, ["a hello", "a old"]);
    }
    bench.start(&stack("new")).await;
    for lines in [&mut last, &mut new] {
        assert_eq!(take(lines, 2).await, ["a hello", "a new"]);
    }
}

#[tokio::test]
async fn the_agent_applies_a_restart_policy_that_the_backend_lacks_and_ends_with_the_stack() {
    let memory = Memory::new(Granularity::Replica).with_capabilities(|can| can.restarts = false);
    let bench = Bench::new(&memory);
    let project = bench.start("web: {command: [sleep, '900'], restart: 'on-failure:2'}").await;
    let deployment = project.deployment();
    let user = async {
        for restarts in 1..=2 {
            memory.crash("web", 1);
            until(async || count(&project, EventKind::Restarted).await == restarts).await;
            assert_eq!(memory.running("web").len(), 1);
        }
        memory.crash("web", 9);
        let told = async || {
            deployment.events(&EventOptions::default()).any(async |it| it.unwrap().message.contains("status 9")).await
        };
        until(told).await;
        assert_eq!(memory.units()[0].instances[0].state, State::Failed);
        deployment.down(false).await.unwrap();
    };
    tokio::join!(deployment.run_agent(), user).0.unwrap();
    assert_eq!(count(&project, EventKind::Restarted).await, 2);
}

#[tokio::test]
async fn the_front_needs_an_agent() {
    struct Unused;

    #[crate::async_trait]
    impl Plugins for Unused {
        async fn run_tool(&self, _: &ToolCall) -> Result<ToolOutput> {
            unreachable!()
        }

        fn executable_operator(&self, _: &str, _: std::path::PathBuf) -> std::sync::Arc<dyn OperatorFactory> {
            unreachable!()
        }
    }

    let mut bench = Bench::new(&Memory::new(Granularity::Replica).with_capabilities(|can| can.front = true));
    bench.engine = bench.engine.with_plugins(Unused);
    let project = bench.load("web: {command: [sleep, '900', '{{.service.port}}'], expose: [8080], replicas: 2}").await;
    let error = project.apply(&ApplyOptions::default()).await.unwrap_err();
    assert!(error.report(false).contains("AgentHost"), "{error:?}");
}

#[tokio::test]
async fn the_loop_repairs_drift_after_an_outage_and_touches_nothing_else() {
    for granularity in [Granularity::Replica, Granularity::Workload] {
        let memory = Memory::new(granularity);
        let bench = Bench::new(&memory);
        let project =
            bench.load("a: {image: a, command: [sleep, '900']}, b: {image: b, command: [sleep, '900']}").await;
        let options = ReconcileOptions::default();
        let user = async {
            until(async || {
                project
                    .deployment()
                    .history()
                    .await
                    .unwrap()
                    .revisions
                    .iter()
                    .any(|it| it.outcome == crate::engine::Outcome::Good)
            })
            .await;
            memory.take_calls();
            memory.set_unavailable(true);
            memory.remove("a");
            tokio::task::yield_now().await;
            memory.set_unavailable(false);
            until(async || count(&project, EventKind::Repaired).await == 1).await;
            assert_eq!(memory.take_changes(), ["apply a"]);
            memory.drift("b", "its image was changed");
            until(async || count(&project, EventKind::Repaired).await == 2).await;
            assert!(memory.take_changes().iter().all(|change| change.ends_with(" b")));
            options.cancel.cancel();
        };
        tokio::join!(project.reconcile(&options), user).0.unwrap();
        assert_eq!(count(&project, EventKind::Drifted).await, 2);
    }
}
