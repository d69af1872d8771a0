//! A change that is cut short, and a command for only some of its services.

use std::time::Duration;

use super::*;

#[tokio::test(start_paused = true)]
async fn an_interrupted_way_back_outlasts_commands_for_other_services() {
    let text = |version: &str, keys: &str| {
        format!("services: {{other: *quick, web: {{<<: *quick, environment: {{V: {version}}}, {keys}}}}}")
    };
    for (is_automatic, wanted) in [(false, "one"), (true, "two")] {
        let rig = Rig::new(Granularity::Replica);
        rig.start(&text("one", "")).await;
        rig.start(&text("two", "")).await;
        if is_automatic {
            // The operator's set-up, the stop and the start come before the way back.
            rig.kill_after(3, rig.fail_to_start(&text("bad", "command: [sh, -c, 'exit 1']"))).await;
        } else {
            rig.kill_after(2, rig.rollback(false)).await;
        }
        assert_eq!(rig.versions("web"), NOTHING);
        rig.restart("other").await.unwrap();
        rig.try_start(&only("other")).await.unwrap();
        rig.rollback(false).await.unwrap();
        assert_eq!(rig.versions("web"), [wanted]);
    }
}

#[tokio::test(start_paused = true)]
async fn half_of_an_interrupted_hand_over_is_refused() {
    let rig = Rig::new(Granularity::Replica);
    let writer = "{<<: *quick, environment: {V: writes, DATA: '{{.service.volumes.data}}'}, volumes: ['data:/data']}";
    rig.start(&format!("volumes: {{data: }}\nservices: {{a: {writer}, b: *quick}}")).await;
    rig.write(&format!("volumes: {{data: }}\nservices: {{a: *quick, b: {writer}}}"));
    rig.kill_after(1, rig.try_start(&ApplyOptions::default())).await;
    assert_eq!(rig.versions("a"), ["writes"]);
    for refused in [rig.restart("b").await, rig.try_start(&only("b")).await] {
        assert!(refused.unwrap_err().message().contains("while a still does"));
    }
    rig.try_start(&ApplyOptions::default()).await.unwrap();
    assert_eq!([rig.versions("a"), rig.versions("b")], [vec![], vec!["writes"]]);
}

#[tokio::test(start_paused = true)]
async fn a_change_is_made_only_while_its_plans_base_holds() {
    let rig = Rig::new(Granularity::Replica);
    let text = |version| format!("services: {{web: {{<<: *quick, environment: {{V: {version}}}}}}}");
    let approved = async || {
        let plan = rig.project().await.plan(&ApplyOptions::default()).await.unwrap();
        ApplyOptions { base: Some(plan.base), ..ApplyOptions::default() }
    };
    rig.write(&text("one"));
    rig.try_start(&approved().await).await.unwrap();

    rig.write(&text("two"));
    let before_edit = approved().await;
    rig.write(&text("three"));
    let before_stop = approved().await;
    rig.stop(&[]).await;
    for options in [before_edit, before_stop] {
        let error = rig.try_start(&options).await.unwrap_err();
        assert_eq!((error.kind(), error.aftermath()), (crate::ErrorKind::Outdated, Some(crate::Aftermath::Untouched)));
    }
    rig.try_start(&approved().await).await.unwrap();
    assert_eq!(rig.versions("web"), ["three"]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_passes_on_from_a_service_whose_update_was_paused() {
    let rig = Rig::new(Granularity::Replica);
    let text = |name: &str, check: &str| {
        let volume = "environment: {V: one, DATA: '{{.service.volumes.data}}'}, volumes: ['data:/data']";
        let check = format!("healthcheck: {{test: [CMD, '{check}'], interval: 10ms, retries: 1}}");
        format!("volumes: {{data: }}\nservices: {{{name}: {{<<: *quick, {volume}, {check}}}}}")
    };
    rig.fail_to_start(&text("old", "false")).await;
    rig.start(&text("new", "true")).await;
    assert_eq!([rig.versions("old"), rig.versions("new")], [vec![], vec!["one"]]);
}

#[tokio::test(start_paused = true)]
async fn scale_starts_no_new_version_without_its_job() {
    let rig = Rig::new(Granularity::Replica);
    let text = |version: &str, job: &str| {
        let needs = "depends_on: {job: {condition: service_completed_successfully}}";
        format!(
            "services: {{job: {{image: app, command: ['{job}']}}, web: {{<<: *quick, environment: {{V: {version}}}, {needs}}}}}"
        )
    };
    rig.start(&text("one", "true")).await;
    let scale = ApplyOptions { no_deps: true, scale: [("web".to_owned(), 2)].into(), ..only("web") };
    rig.write(&text("two", "false"));
    rig.try_start(&scale).await.unwrap_err();
    assert_eq!(rig.versions("web"), ["one"]);
    rig.write(&text("one", "false"));
    rig.try_start(&scale).await.unwrap();
    assert_eq!(rig.versions("web"), ["one", "one"]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_whose_leaving_was_cut_short_joins_again_in_a_rollback() {
    let rig = Rig::new(Granularity::Replica);
    let text = |count: u32| {
        let action =
            |moment| format!("{moment}: {{command: [sh, -c, 'echo {moment} >> /log; sleep 5'], on: [{moment}]}}");
        let actions = ["after-join", "before-leave"].map(action).join(", ");
        format!("services: {{db: {{<<: *quick, scale: {count}, octocompose: {{actions: {{{actions}}}}}}}}}")
    };
    rig.start(&text(3)).await;
    rig.write(&text(2));
    tokio::time::timeout(Duration::from_secs(2), rig.try_start(&ApplyOptions::default())).await.unwrap_err();
    tokio::task::yield_now().await;
    rig.rollback(false).await.unwrap();
    assert_eq!(rig.backend.file("/log").unwrap(), "before-leave\nafter-join\n");
}

#[tokio::test(start_paused = true)]
async fn a_service_whose_removal_was_not_tidied_is_no_part_of_a_later_way_back() {
    let rig = Rig::new(Granularity::Replica);
    rig.start("services: {web: *quick, side: *quick}").await;
    rig.write("services: {web: *quick}");
    // The change has committed by the time that it removes the unit.
    rig.kill_after(2, rig.try_start(&ApplyOptions::default())).await;
    assert_eq!(rig.outcomes().await, [Outcome::Good; 2]);
    rig.fail_to_start("services: {web: {<<: *quick, command: ['false']}, side: *quick}").await;
    assert_eq!(rig.deployment().await.history().await.unwrap().current, Some(2));
    assert_eq!(rig.backend.running("side").len(), 0);
}
