//! The operator on its own, for what the command line can't bring about on purpose.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use octo_core::event::Reporter;
use octo_core::model::{Network, Span};
use octo_core::operator::{Command, Io, Operator, OperatorFactory, Prepare, PrepareMode, State, UnitFile, UnitSpec};
use octo_core::testing::conformance::Suite;
use octo_op_docker::Docker;
use octo_tests::{Backend, Sandbox, eventually, lab};
use serde_json::json;

use super::remote::over_tcp;
use super::{Tag, containers, inspect, shell};

async fn open(sandbox: &Sandbox) -> Arc<dyn Operator> {
    Docker::new().open(&sandbox.context()).await.unwrap()
}

fn sleeper(sandbox: &Sandbox, service: &str, version: char) -> UnitSpec {
    let mut unit = UnitSpec::default();
    unit.identity.name = format!("{service}-{version}");
    unit.identity.service = service.into();
    unit.identity.hash = version.to_string().repeat(32);
    unit.service.image = Some(lab::busybox());
    unit.service.command = Some(vec!["sleep".into(), "600".into()]);
    unit.service.stop_grace_period = Some(Span::default());
    unit.service.networks.insert("default".into(), None);
    let mut network = Network::default();
    network.name = format!("{}_default", sandbox.project());
    unit.networks.insert("default".into(), network);
    unit
}

#[tokio::test]
async fn conforms() {
    let sandbox = Sandbox::new(Backend::Docker);
    Suite::new(Arc::new(Docker::new()), sandbox.context()).with_image(lab::busybox()).run().await.unwrap();
}

#[tokio::test]
async fn the_name_passes_between_a_replica_and_its_replacement() {
    let sandbox = Sandbox::new(Backend::Docker);
    let operator = open(&sandbox).await;
    let [old, new, peer] =
        [("web", 'a'), ("web", 'b'), ("peer", 'c')].map(|(name, hash)| sleeper(&sandbox, name, hash));
    try_join_all([&old, &old, &peer].map(|unit| operator.apply(unit))).await.unwrap();
    let networks = lab::docker(&["network", "ls", "-q", "-f", &format!("name={}", sandbox.project())]);
    assert_eq!(networks.ok().lines().len(), 1);

    let holder = || inspect(&sandbox, "web-1")["Config"]["Labels"]["com.docker.compose.config-hash"].clone();
    let resolves = || shell(&sandbox, "peer-1", &format!("ping -c1 {}-web-1 && ping -c1 web", sandbox.project())).ok();
    operator.apply(&new).await.unwrap();
    assert_eq!(holder(), new.identity.hash);
    operator.stop(&new.identity).await.unwrap();
    resolves();
    operator.remove(&new.identity).await.unwrap();
    assert_eq!(holder(), old.identity.hash);
    resolves();
    assert_eq!(containers(&sandbox), ["peer-1", "web-1"]);
}

#[tokio::test]
async fn an_apply_that_is_cut_short_anywhere_is_finished_by_the_next() {
    let sandbox = Sandbox::new(Backend::Docker);
    let mut previous: Option<UnitSpec> = None;
    for (version, milliseconds) in ('0'..='9').zip([5, 15, 30, 60, 100, 160, 250, 400]) {
        let mut unit = sleeper(&sandbox, "web", version);
        unit.service.tmpfs.push("/staged".into());
        for path in ["/copied", "/staged/file"] {
            let mut file = UnitFile::default();
            (file.path, file.content, file.mode) = (path.into(), version.to_string().into(), 0o444);
            unit.files.push(file);
        }
        let first = open(&sandbox).await;
        let _ = tokio::time::timeout(Duration::from_millis(milliseconds), first.apply(&unit)).await;
        let second = open(&sandbox).await;
        second.apply(&unit).await.unwrap();
        if let Some(previous) = previous.replace(unit) {
            second.remove(&previous.identity).await.unwrap();
        }
        assert_eq!(containers(&sandbox), ["web-1"]);
        assert_eq!(shell(&sandbox, "web-1", "cat /copied /staged/file").ok().stdout, format!("{version}{version}"));
        assert_eq!(second.observe().await.unwrap()[0].instances[0].state, State::Running);
    }
}

#[tokio::test]
async fn a_command_that_times_out_is_killed_with_its_children_on_a_local_and_a_remote_engine() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let local = open(&sandbox).await;
    let _relay = over_tcp(&mut sandbox);
    let mut unit = sleeper(&sandbox, "web", 'a');
    unit.service.user = Some("nobody".into());
    local.apply(&unit).await.unwrap();
    let found = &local.observe().await.unwrap()[0];
    for operator in [local, open(&sandbox).await] {
        let mut command = Command::new(["sh", "-c", "trap '' TERM; env -i sleep 777 & sleep 778"]);
        command.timeout = Some(Span(Duration::from_secs(1)));
        let error = operator.exec(&found.refer_to(&found.instances[0]), &command, Io::captured().0).await.unwrap_err();
        assert!(error.message().contains("timed out"), "{error}");
        let processes = || lab::docker(&["top", &found.instances[0].id]).ok().stdout;
        eventually("the command has ended", || !processes().contains("sleep 77"));
        assert!(processes().contains("sleep 600"));
    }
}

#[tokio::test]
async fn a_build_reads_its_secrets_and_keeps_none() {
    let sandbox = Sandbox::new(Backend::Docker);
    let image = Tag(format!("{}-app", sandbox.project()));
    let mut request = Prepare::default();
    (request.name, request.mode) = ("app".into(), PrepareMode::Ensure);
    let steps = "FROM @BUSYBOX@\nRUN --mount=type=secret,id=token wc -c </run/secrets/token >/@PROJECT@";
    let build = json!({"context": sandbox.dir(), "dockerfile_inline": sandbox.expand(steps), "network": "none",
        "secrets": [{"source": "key", "target": "token"}]});
    request.service.build = serde_json::from_value(build).unwrap();
    request.secrets.insert("key".into(), sandbox.write("key", "hunter2"));
    open(&sandbox).await.prepare(&request, &Reporter::default()).await.unwrap();
    let script = sandbox.expand("cat /@PROJECT@ /run/secrets/token 2>/dev/null");
    assert_eq!(lab::docker(&["run", "--rm", "--network=none", &image.0, "sh", "-c", &script]).lines(), ["7"]);
}
