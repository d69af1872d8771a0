//! First starts, jobs, scaling, stopping and repairs.

use super::*;
use crate::ErrorKind;
use crate::engine::Cancel;

const CHAIN: &str = "
        services:
          web: {<<: *quick, depends_on: {api: {condition: service_healthy}}}
          api: {<<: *quick, depends_on: {schema: {condition: service_completed_successfully}}}
          schema: {image: app, command: ['true'], depends_on: [db]}
          db: {<<: *quick}";

#[tokio::test]
async fn services_start_in_order_once_and_stop_in_reverse() {
    for rig in BOTH.map(Rig::new) {
        assert_eq!(rig.start(CHAIN).await, ["apply db", "apply schema", "apply api", "apply web"]);
        assert_eq!(rig.start(CHAIN).await, NOTHING);
        assert_eq!(rig.outcomes().await, [Outcome::Good]);
        rig.stop(&[]).await;
        assert_eq!(rig.backend.take_changes(), ["stop web", "stop api", "stop db"]);
        assert_eq!(rig.start(CHAIN).await.len(), 3, "the job has completed, and stays so");
        rig.deployment().await.down(false).await.unwrap();
        assert_eq!(rig.backend.units(), []);
    }
}

#[tokio::test]
async fn naming_a_service_starts_what_it_needs_and_no_more() {
    for rig in BOTH.map(Rig::new) {
        rig.write(CHAIN);
        rig.try_start(&ApplyOptions { services: names(&["api"]), ..ApplyOptions::default() }).await.unwrap();
        assert_eq!(rig.backend.take_changes(), ["apply db", "apply schema", "apply api"]);
        assert_eq!(rig.changes().await, [("web".to_owned(), Action::Create)]);

        let unknown = rig.try_start(&ApplyOptions { services: names(&["wep"]), ..ApplyOptions::default() }).await;
        assert!(unknown.unwrap_err().hint().unwrap().contains("web"));
    }
}

#[tokio::test]
async fn a_failed_job_holds_back_what_waits_for_it_and_runs_again() {
    for rig in BOTH.map(Rig::new) {
        let failing = CHAIN.replace("['true']", "[sh, -c, 'echo no such table; exit 3']");
        for _ in 0..2 {
            let error = rig.fail_to_start(&failing).await;
            assert_eq!(error.message(), "schema exited with status 3");
            assert_eq!(error.details().last().unwrap(), "schema | no such table");
            let calls = rig.backend.take_changes();
            assert!(calls.contains(&"apply schema".to_owned()) && !calls.contains(&"apply api".to_owned()));
        }
        rig.start(CHAIN).await;
        assert_eq!(rig.backend.running("web").len(), 1);
    }
}

#[tokio::test]
async fn a_service_that_left_the_file_is_removed() {
    for rig in BOTH.map(Rig::new) {
        rig.start("services: {a: {<<: *quick}, b: {<<: *quick}}").await;
        assert_eq!(rig.start("services: {a: {<<: *quick}}").await, ["stop b", "remove b"]);
    }
}

#[tokio::test]
async fn a_scale_holds_until_the_files_count_changes() {
    for rig in BOTH.map(Rig::new) {
        let stack = |count: u32| format!("services: {{a: {{<<: *quick, deploy: {{replicas: {count}}}}}}}");
        rig.start(&stack(1)).await;
        let scale = [("a".to_owned(), 3)].into();
        rig.try_start(&ApplyOptions { scale, ..ApplyOptions::default() }).await.unwrap();
        assert_eq!(rig.start(&stack(1)).await, NOTHING);
        assert_eq!(rig.backend.running("a").len(), 3);
        for count in [2, 1, 0, 1] {
            rig.start(&stack(count)).await;
            assert_eq!(rig.backend.running("a").len(), count as usize);
        }
    }
}

#[tokio::test]
async fn a_repair_undoes_drift_and_respects_a_manual_stop() {
    for rig in BOTH.map(Rig::new) {
        rig.start("services: {a: {<<: *quick}, b: {<<: *quick}, c: {<<: *quick}}").await;
        rig.stop(&["a"]).await;
        rig.backend.remove("b");
        rig.backend.drift("c", "it was edited");
        let deployment = rig.deployment().await;
        assert_eq!(deployment.repair(&Cancel::default()).await.unwrap().changed, ["b", "c"]);
        assert_eq!(deployment.drift().await.unwrap().services, []);
        assert_eq!(rig.backend.running("a").len(), 0);
        assert_eq!(rig.changes().await, [("a".to_owned(), Action::Start)]);
    }
}

#[tokio::test]
async fn a_generated_secret_lasts_as_long_as_the_volumes() {
    for rig in BOTH.map(Rig::new) {
        let stack = "
        secrets: {key: {generate: {length: 24}}}
        services: {a: {<<: *quick, environment: {V: '{{.secrets.key}}'}}}";
        rig.start(stack).await;
        let first = rig.versions("a");
        assert_eq!(first[0].len(), 24);
        for volumes in [false, true] {
            rig.deployment().await.down(volumes).await.unwrap();
            rig.start(stack).await;
            assert_eq!(rig.versions("a") == first, !volumes);
        }
    }
}

#[tokio::test]
async fn a_namesake_from_another_folder_is_refused() {
    let rig = Rig::new(Granularity::Replica);
    rig.start("name: shop\nservices: {a: {<<: *quick}}").await;
    let other = rig.root.path().join("other");
    std::fs::create_dir(&other).unwrap();
    std::fs::copy(rig.dir().join("octo.yaml"), other.join("octo.yaml")).unwrap();
    let project = rig.engine().load(&Source::in_dir(other)).await.unwrap();
    assert_eq!(project.apply(&ApplyOptions::default()).await.unwrap_err().kind(), ErrorKind::Usage);
}

#[tokio::test]
async fn a_stack_is_stopped_although_its_files_no_longer_load() {
    for rig in BOTH.map(Rig::new) {
        rig.start(CHAIN).await;
        rig.write("services: [");
        assert_eq!(rig.deployment().await.status(&[]).await.unwrap().services.len(), 4);
        rig.stop(&[]).await;
        assert_eq!(rig.backend.take_changes(), ["stop web", "stop api", "stop db"]);
    }
}
