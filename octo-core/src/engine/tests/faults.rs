//! Crashes, failing calls, lost backends and damaged state.

use super::*;
use crate::ErrorKind;

/// An update from one version to another replaces, adds and removes services, runs a job and migrates.
fn stack(version: &str, web_keys: &str) -> String {
    let step = "{tool: run, args: [sh, -c, 'echo $$V >> /data/steps'], stops: [worker]}";
    format!(
        "
        volumes: {{data: }}
        secrets: {{key: {{generate: {{length: 16}}}}}}
        services:
          db: {{<<: *quick, environment: {{V: '{{{{.secrets.key}}}}'}}}}
          worker: {{<<: *quick, environment: {{V: same}}}}
          seed: {{image: app, command: [echo, {version}], depends_on: [db]}}
          api:
            <<: *quick
            environment: {{V: {version}, DATA: '{{{{.service.volumes.data}}}}'}}
            volumes: ['data:/data']
            depends_on: {{seed: {{condition: service_completed_successfully}}}}
            octocompose: {{init: [{step}]}}
          web:
            {{<<: *quick, environment: {{V: {version}}}, depends_on: [api], {web_keys}
              deploy: {{replicas: 2, update_config: {{order: start-first}}}}}}
          only-{version}: {{<<: *quick}}"
    )
}

/// Starts `text` until the writing call after the first `calls` meets `fault`. Says whether there was such a call.
async fn interrupt(rig: &Rig, text: &str, calls: usize, fault: Fault) -> bool {
    rig.write(text);
    rig.backend.fault_after(calls, fault);
    let options = ApplyOptions::default();
    tokio::select! {
        _ = rig.try_start(&options) => {}
        () = rig.backend.fault_reached(), if matches!(fault, Fault::Hang | Fault::HangAfter) => {}
    }
    let reached = futures::poll!(Box::pin(rig.backend.fault_reached())).is_ready();
    rig.backend.mend();
    reached
}

async fn assert_runs(rig: &Rig, version: &str, key: &[String], case: &str) {
    assert_eq!(rig.versions("web"), [version, version], "{case}");
    assert_eq!([rig.versions("api"), rig.versions("worker")], [[version], ["same"]], "{case}");
    assert_eq!(rig.versions("db"), key, "{case}");
    // After a way back the job's unit may be gone, and its receipt stands for it.
    let status = rig.deployment().await.status(&names(&["seed"])).await.unwrap();
    assert_eq!(status.services[0].state, crate::operator::State::Completed, "{case}");
    let (jobs, units): (Vec<_>, Vec<_>) =
        rig.backend.units().into_iter().partition(|unit| unit.identity.service == "seed");
    assert!(jobs.len() <= 1, "{case}: {jobs:#?}");
    let mut services: Vec<&str> = units.iter().map(|unit| unit.identity.service.as_str()).collect();
    services.sort_unstable();
    assert_eq!(units.iter().map(|unit| unit.instances.len()).sum::<usize>(), 6, "{case}: {units:#?}");
    services.dedup();
    assert_eq!(services, ["api", "db", &format!("only-{version}"), "web", "worker"], "{case}");
}

/// Interrupts the update to `attempt` at each of its calls in each way, and then starts the version `next`.
async fn after_every_step(attempt: &str, next: &str) {
    let faults = [Fault::Hang, Fault::HangAfter, Fault::Fail, Fault::FailAfter];
    let cases = BOTH.into_iter().flat_map(|granularity| faults.map(|fault| (granularity, fault)));
    let campaign = async |(granularity, fault)| {
        for calls in 0.. {
            let (rig, case) = (Rig::new(granularity), format!("{granularity:?}, {fault:?} after {calls} calls"));
            rig.start(&stack("one", "")).await;
            let key = rig.versions("db");
            if !interrupt(&rig, attempt, calls, fault).await {
                return assert!(calls > 10, "{case}");
            }
            rig.write(&stack(next, ""));
            rig.try_start(&ApplyOptions::default()).await.unwrap_or_else(|error| panic!("{case}: {error:?}"));
            assert_eq!(rig.changes().await, [], "{case}");
            assert_runs(&rig, next, &key, &case).await;
        }
    };
    futures::future::join_all(cases.map(campaign)).await;
}

#[tokio::test]
async fn an_interrupted_update_is_finished_by_the_next_start() {
    after_every_step(&stack("two", ""), "two").await;
}

#[tokio::test]
async fn an_interrupted_update_can_be_taken_back() {
    after_every_step(&stack("two", ""), "one").await;
}

#[tokio::test]
async fn an_interrupted_rollback_is_finished_by_the_next_start() {
    after_every_step(&stack("two", "command: ['false'],"), "one").await;
}

#[tokio::test]
async fn an_unreachable_backend_is_an_error_and_never_an_empty_stack() {
    let rig = Rig::new(Granularity::Replica);
    rig.start(&stack("one", "")).await;
    rig.backend.set_unavailable(true);
    assert_eq!(rig.deployment().await.status(&[]).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(rig.project().await.plan(&ApplyOptions::default()).await.unwrap_err().kind(), ErrorKind::Unavailable);
    rig.backend.mend();
    assert_eq!(rig.start(&stack("one", "")).await, NOTHING);
}

#[tokio::test]
async fn a_cancelled_change_frees_the_lock() {
    let rig = Rig::new(Granularity::Replica);
    rig.write(&stack("one", ""));
    rig.backend.fault_after(8, Fault::Hang);
    let options = ApplyOptions::default();
    let second = async {
        rig.backend.fault_reached().await;
        let locked = rig.deployment().await.repair(&Default::default()).await.unwrap_err();
        options.cancel.cancel();
        locked
    };
    let (first, second) = tokio::join!(rig.try_start(&options), second);
    assert_eq!([first.unwrap_err().kind(), second.kind()], [ErrorKind::Cancelled, ErrorKind::Locked]);
    rig.backend.mend();
    rig.start(&stack("one", "")).await;
}

#[tokio::test]
async fn each_damaged_file_is_named_and_costs_no_service() {
    for (file, damage) in ["state", "revision-1", "secrets", "deployment"].into_iter().flat_map(|file| {
        ["", "{\"format\":1,\"data\":{\"a", "\0\0\0\0", "{\"format\":1,\"data\":7}"].map(|it| (file, it))
    }) {
        let (rig, text) = (
            Rig::new(Granularity::Replica),
            "services: {a: {<<: *quick, environment: {V: '{{.secrets.k}}'}}}\nsecrets: {k: {generate: {}}}",
        );
        rig.start(text).await;
        let (deployment, running) = (rig.deployment().await, rig.backend.units());
        let path = deployment.dir().join(file);
        assert!(path.exists(), "{file}");
        std::fs::write(&path, damage).unwrap();

        assert_eq!(deployment.status(&[]).await.unwrap().services[0].ready, 1, "{file}");
        match rig.try_start(&ApplyOptions::default()).await {
            Ok(applied) => assert_eq!((file, applied.changed), ("deployment", vec![])),
            Err(error) => {
                assert!(error.message().contains(path.to_str().unwrap()) && error.hint().is_some(), "{error:?}");
            }
        }
        assert_eq!(rig.backend.units(), running, "{file}");
        deployment.down(false).await.unwrap();
        assert_eq!(rig.backend.units(), [], "{file}");
    }
}

#[tokio::test]
async fn removing_a_damaged_history_lets_start_adopt_what_runs() {
    for file in ["state", "revision-1"] {
        let rig = Rig::new(Granularity::Replica);
        rig.start(&stack("one", "")).await;
        std::fs::remove_file(rig.deployment().await.dir().join(file)).unwrap();
        assert_eq!(rig.start(&stack("one", "")).await, NOTHING, "{file}");
        rig.start(&stack("two", "")).await;
        rig.deployment().await.rollback(None, &ApplyOptions::default()).await.unwrap();
        assert_eq!(rig.versions("api"), ["one"], "{file}");
    }
}

#[tokio::test]
async fn state_of_a_later_format_is_refused_untouched() {
    let rig = Rig::new(Granularity::Replica);
    rig.start("services: {a: {<<: *quick}}").await;
    let (path, later) = (rig.deployment().await.dir().join("state"), r#"{"format":3,"data":{}}"#);
    std::fs::write(&path, later).unwrap();
    assert!(rig.fail_to_start("services: {b: {<<: *quick}}").await.message().contains("format 3"));
    rig.deployment().await.down(false).await.unwrap();
    assert_eq!(std::fs::read_to_string(path).unwrap(), later);
}
