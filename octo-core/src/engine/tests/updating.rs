//! Updates, migrations, rollback and history.

use super::*;
use crate::engine::FieldChange;

/// `web` depends on `api`. Both have the variable `V`, and `api` has these further keys.
fn pair(api: &str, web: &str, keys: &str) -> String {
    format!(
        "
        services:
          api: {{<<: *quick, environment: {{V: {api}}}, {keys}}}
          web: {{<<: *quick, environment: {{V: {web}}}, depends_on: [api]}}"
    )
}

/// Has `web` end at once.
fn crashing(stack: &str) -> String {
    stack.replace("depends_on: [api]", "depends_on: [api], command: [sh, -c, 'exit 9']")
}

fn init(keys: &str) -> String {
    format!("octocompose: {{init: [{{tool: run, args: [sh, -c, 'echo $$V >> /steps'], {keys}}}]}}")
}

#[tokio::test]
async fn the_plan_names_the_field_and_writes_nothing() {
    for rig in BOTH.map(Rig::new) {
        rig.start(&pair("one", "one", "")).await;
        rig.write(&pair("one", "two", ""));
        let plan = rig.project().await.plan(&ApplyOptions::default()).await.unwrap();
        assert_eq!(rig.backend.take_calls(), []);
        let [change] = plan.changes().collect::<Vec<_>>()[..] else { panic!("{plan:?}") };
        assert_eq!((change.name.as_str(), change.action), ("web", Action::Replace));
        let (path, old, new) = ("environment.V".into(), Some("one".into()), Some("two".into()));
        assert_eq!(change.diff, [FieldChange { path, old, new }]);
    }
}

#[tokio::test]
async fn replicas_are_replaced_in_the_order_and_batches_asked_for() {
    for (config, calls) in [
        ("{}", "stop apply stop apply"),
        ("{order: start-first}", "apply stop apply stop"),
        ("{parallelism: 2}", "stop stop apply apply"),
    ] {
        let rig = Rig::new(Granularity::Replica);
        let keys = format!("deploy: {{replicas: 2, update_config: {config}}}");
        rig.start(&pair("one", "one", &keys)).await;
        let made = rig.start(&pair("two", "one", &keys)).await.join(" ").replace(" api", "");
        assert_eq!(made, format!("{calls} remove remove"), "{config}");
        assert_eq!(rig.versions("api"), ["two", "two"]);
    }
}

#[tokio::test]
async fn a_failed_update_returns_every_service_it_changed() {
    for rig in BOTH.map(Rig::new) {
        rig.start(&pair("one", "one", "")).await;
        let bad = crashing(&pair("two", "two", "")) + "\n          extra: {<<: *quick}";
        let error = rig.fail_to_start(&bad).await;
        assert_eq!(error.message(), "web exited with status 9");
        assert!(error.hint().unwrap().contains("rolled back to revision 1"), "{error:?}");
        assert_eq!([rig.versions("api"), rig.versions("web")], [["one"], ["one"]]);
        assert_eq!(rig.backend.units().len(), 2);
        assert_eq!(rig.outcomes().await, [Outcome::Good, Outcome::RolledBack]);

        rig.backend.take_calls();
        assert_eq!(rig.project().await.converge(&ApplyOptions::default()).await.unwrap(), None);
        assert_eq!(rig.backend.take_changes(), NOTHING, "a control loop doesn't try the same again");
        assert_eq!(rig.start(&pair("one", "one", "")).await, NOTHING);
    }
}

#[tokio::test]
async fn an_update_stops_at_a_dependency_that_is_unhealthy() {
    let rig = Rig::new(Granularity::Replica);
    rig.start(&pair("one", "one", "")).await;
    rig.backend.fail_exec("api", "two");
    assert!(rig.fail_to_start(&pair("two", "two", "")).await.message().starts_with("api is unhealthy"));
    assert!(rig.backend.take_changes().iter().all(|call| call.ends_with("api")));
    assert_eq!(rig.versions("api"), ["one"]);
}

#[tokio::test]
async fn a_paused_update_stays_until_it_is_rolled_back() {
    for rig in BOTH.map(Rig::new) {
        rig.start(&pair("one", "one", "")).await;
        rig.write(&crashing(&pair("two", "two", "")));
        rig.try_start(&ApplyOptions { no_rollback: true, ..ApplyOptions::default() }).await.unwrap_err();
        assert_eq!(rig.versions("api"), ["two"]);
        rig.deployment().await.rollback(None, &ApplyOptions::default()).await.unwrap();
        assert_eq!([rig.versions("api"), rig.versions("web")], [["one"], ["one"]]);
        assert_eq!(rig.outcomes().await, [Outcome::Good, Outcome::Failed, Outcome::Good]);
    }
}

#[tokio::test]
async fn a_missing_image_or_a_failed_validation_touches_nothing() {
    let rig = Rig::new(Granularity::Workload);
    rig.start(&pair("one", "one", "")).await;
    for keys in ["image: missing", "octocompose: {validate: [{tool: run, args: ['false']}]}"] {
        rig.fail_to_start(&pair("two", "two", keys)).await;
        assert_eq!([rig.versions("api"), rig.versions("web")], [["one"], ["one"]]);
        assert_eq!(rig.outcomes().await, [Outcome::Good]);
    }
}

#[tokio::test]
async fn a_migration_runs_once_for_each_change_and_never_in_a_rollback() {
    let rig = Rig::new(Granularity::Replica);
    for version in ["one", "one", "two", "two"] {
        rig.start(&pair(version, "one", &init(""))).await;
    }
    let notes = rig.deployment().await.rollback(None, &ApplyOptions::default()).await.unwrap().notes;
    assert!(notes[0].contains("is not undone"), "{notes:?}");
    assert_eq!(rig.versions("api"), ["one"]);
    assert_eq!(rig.backend.file("/steps").unwrap(), "one\ntwo\n");
}

#[tokio::test]
async fn an_irreversible_migration_bars_the_way_back() {
    for rig in BOTH.map(Rig::new) {
        rig.start(&pair("one", "one", "")).await;
        let error = rig.fail_to_start(&crashing(&pair("two", "two", &init("irreversible: true")))).await;
        assert!(error.hint().unwrap().contains("irreversible"), "{error:?}");
        assert_eq!(rig.versions("api"), ["two"]);
        let deployment = rig.deployment().await;
        deployment.rollback(None, &ApplyOptions::default()).await.unwrap_err();
        deployment.rollback(None, &ApplyOptions { force: true, ..ApplyOptions::default() }).await.unwrap();
        assert_eq!(rig.versions("api"), ["one"]);
    }
}

#[tokio::test]
async fn a_rollback_runs_no_job_and_the_next_start_does_not_either() {
    for rig in BOTH.map(Rig::new) {
        let stack = |version| {
            let job = format!("{{image: app, command: [echo, {version}], octocompose: {{job: changed}}}}");
            format!(
                "{}\n          seed: {job}",
                pair("one", version, "depends_on: {seed: {condition: service_completed_successfully}}")
            )
        };
        rig.start(&stack("one")).await;
        rig.fail_to_start(&crashing(&stack("two"))).await;
        assert_eq!(rig.backend.take_changes().iter().filter(|call| *call == "apply seed").count(), 1);
        assert_eq!(rig.versions("web"), ["one"]);
        assert_eq!(rig.deployment().await.drift().await.unwrap().services, []);
    }
}

#[tokio::test]
async fn history_is_bounded() {
    let rig = Rig::new(Granularity::Replica);
    for version in 1..=25 {
        rig.start(&pair(&format!("v{version}"), "one", "")).await;
    }
    let deployment = rig.deployment().await;
    let kept: Vec<u32> = deployment.history().await.unwrap().revisions.iter().map(|summary| summary.revision).collect();
    assert_eq!(kept, Vec::from_iter(6..=25));
    let files = std::fs::read_dir(deployment.dir()).unwrap().flatten();
    assert_eq!(files.filter(|file| file.file_name().to_string_lossy().starts_with("revision-")).count(), 20);
}

#[tokio::test]
async fn a_timeout_tells_why_the_check_last_failed() {
    let rig = Rig::new(Granularity::Replica);
    rig.write("services: {api: {<<: *quick, healthcheck: {test: [CMD, 'false'], start_period: 1h}}}");
    let options = ApplyOptions { timeout: Some(std::time::Duration::from_secs(2)), ..ApplyOptions::default() };
    let error = rig.try_start(&options).await.unwrap_err();
    assert!(error.message().starts_with("api was not ready within 2s: "), "{error:?}");
    assert!(error.message().contains("status 1"), "{error:?}");
}

#[tokio::test]
async fn a_rollback_joins_the_provider_as_the_earlier_revision_did() {
    let stack = |password: &str| {
        let joined = format!("[{{tool: run, args: [sh, -c, 'echo {password} >> /granted']}}]");
        let provides = format!("octocompose: {{provides: {{sql: {{interface: sql, joined: {joined}}}}}}}");
        pair("one", password, &provides).replace("depends_on", "octocompose: {requires: {sql: sql}}, depends_on")
    };
    let rig = Rig::new(Granularity::Replica);
    rig.start(&stack("old")).await;
    rig.fail_to_start(&crashing(&stack("new"))).await;
    assert_eq!(rig.versions("web"), ["old"]);
    assert_eq!(rig.backend.file("/granted").unwrap(), "old\nnew\nold\n");
}

#[tokio::test]
async fn a_file_that_has_lost_all_its_services_removes_none() {
    let rig = Rig::new(Granularity::Replica);
    rig.start(&pair("one", "one", "")).await;
    for (text, hint) in
        [("", "Deployment::take_down"), ("services: {a: {<<: *quick, profiles: [debug]}}", "Source::profiles")]
    {
        assert!(rig.fail_to_start(text).await.hint().unwrap().contains(hint));
        assert_eq!(
            rig.project().await.converge(&ApplyOptions::default()).await.unwrap_err().kind(),
            crate::ErrorKind::Config
        );
    }
    assert_eq!(rig.backend.take_changes(), NOTHING);
}
