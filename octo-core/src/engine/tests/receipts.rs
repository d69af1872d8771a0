//! A migration or a job runs exactly when its data needs it.

use super::*;
use crate::Aftermath;
use crate::engine::{Cancel, DownOptions};

fn variable(version: &str) -> String {
    format!("environment: {{V: {version}}}")
}

/// A command that signs the log with its version, and then does `rest`.
fn signs(rest: &str) -> String {
    format!("[sh, -c, 'echo $$V >> /log; {rest}']")
}

fn stack(services: &str) -> String {
    format!("services: {{other: *quick, {services}}}")
}

fn migrating(version: &str, rest: &str, step_keys: &str) -> String {
    format!(
        "<<: *quick, {}, octocompose: {{init: [{{tool: run, args: {}, {step_keys}}}]}}",
        variable(version),
        signs(rest)
    )
}

fn log(rig: &Rig) -> Vec<String> {
    rig.backend.file("/log").unwrap_or_default().lines().map(str::to_owned).collect()
}

async fn reboot(rig: &Rig) {
    let deployment = rig.deployment().await;
    deployment.stop(&StopOptions { transient: true, ..StopOptions::default() }).await.unwrap();
    deployment.restore(&Cancel::default()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn no_later_command_rolls_any_service_back_past_an_irreversible_step() {
    let rig = Rig::new(Granularity::Replica);
    rig.start(&stack("worker: {<<: *quick, environment: {V: old}}")).await;
    let worker = "worker: {<<: *quick, command: [sh, -c, 'exit 1'], depends_on: [mig]}";
    let update = stack(&format!("{worker}, mig: {{{}}}", migrating("new", "true", "irreversible: true")));
    rig.fail_to_start(&update).await;
    rig.restart("other").await.unwrap();
    for options in [ApplyOptions { no_deps: true, ..only("worker") }, ApplyOptions::default()] {
        let error = rig.try_start(&options).await.unwrap_err();
        assert!(error.hint().unwrap().contains("irreversible"), "{error:?}");
        assert_eq!(rig.versions("worker"), NOTHING);
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_ended_before_a_forced_rollback_runs_again() {
    for granularity in BOTH {
        let rig = Rig::new(granularity);
        let text = |version| {
            let job = format!("{{image: app, {}, command: {}}}", variable(version), signs("true"));
            stack(&format!(
                "job: {job}, web: {{<<: *quick, depends_on: {{job: {{condition: service_completed_successfully}}}}}}"
            ))
        };
        rig.start(&text("one")).await;
        rig.start(&text("two")).await;
        rig.stop(&[]).await;
        rig.rollback(true).await.unwrap();
        assert!(rig.start(&text("two")).await.contains(&"apply job".to_owned()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollback_vouches_for_no_step_that_never_ran() {
    let rig = Rig::new(Granularity::Replica);
    let text = |edit, count| {
        stack(&format!(
            "side: {{<<: *quick, environment: {{V: {edit}}}}}, web: {{{}, scale: {count}}}",
            migrating("one", "true", "")
        ))
    };
    rig.start(&text("a", 0)).await;
    rig.start(&text("b", 0)).await;
    rig.rollback(false).await.unwrap();
    rig.start(&text("a", 1)).await;
    assert_eq!(log(&rig), ["one"]);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_starts_no_optional_service_whose_step_has_failed() {
    let rig = Rig::new(Granularity::Replica);
    for edit in ["a", "b"] {
        let needs = "depends_on: {web: {condition: service_started, required: false}}";
        let side = format!("side: {{<<: *quick, environment: {{V: {edit}}}, {needs}}}");
        rig.write(&stack(&format!("{side}, web: {{{}}}", migrating("one", "exit 1", ""))));
        rig.try_start(&ApplyOptions::default()).await.unwrap();
    }
    rig.rollback(false).await.unwrap();
    assert_eq!([rig.versions("side"), rig.versions("web")], [vec!["a"], vec![]]);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_that_fails_repeats_no_migration() {
    let rig = Rig::new(Granularity::Replica);
    for version in ["one", "two"] {
        rig.start(&stack(&format!("web: {{{}}}", migrating(version, "true", "")))).await;
    }
    rig.backend.fault_after(1, Fault::Fail);
    assert_eq!(rig.rollback(false).await.unwrap_err().aftermath(), Some(Aftermath::RolledBack));
    assert_eq!([log(&rig), rig.versions("web")], [vec!["one", "two"], vec!["two"]]);
}

#[tokio::test(start_paused = true)]
async fn after_a_failed_migration_neither_a_boot_nor_a_restart_starts_what_needs_it() {
    let paused = ApplyOptions { no_rollback: true, ..ApplyOptions::default() };
    let step = format!("{{{}}}", migrating("new", "exit 1", "stops: [side]"));
    let job =
        format!("{{image: app, {}, command: {}, octocompose: {{job: changed}}}}", variable("new"), signs("exit 1"));
    for (mig, condition) in [(&step, "service_started"), (&job, "service_completed_successfully")] {
        let rig = Rig::new(Granularity::Replica);
        rig.start(&stack("side: *quick, worker: *quick")).await;
        let new = "<<: *quick, environment: {V: new}";
        let worker = format!("worker: {{{new}, depends_on: {{mig: {{condition: {condition}}}}}}}");
        rig.write(&stack(&format!("mig: {mig}, side: {{{new}}}, {worker}")));
        rig.try_start(&paused).await.unwrap_err();
        reboot(&rig).await;
        assert_eq!([log(&rig), rig.versions("worker")], [vec!["new"], vec![]]);
        assert_eq!(rig.backend.running("other").len(), 1);
        if *mig == step {
            assert!(rig.restart("side").await.unwrap_err().message().contains("init steps of mig"));
            assert_eq!(rig.versions("side"), NOTHING);
            rig.stop(&[]).await;
            assert!(rig.restart("worker").await.unwrap_err().message().contains("init steps of mig"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_the_backup_from_before_the_migration() {
    let rig = Rig::new(Granularity::Replica);
    let backup = format!("actions: {{backup: {{command: {}, on: [before-upgrade]}}}}", signs("true"));
    rig.start(&stack(&format!("web: {{<<: *quick, {}, octocompose: {{{backup}}}}}", variable("backup")))).await;
    for _ in 0..2 {
        rig.fail_to_start(&stack(&format!("web: {{{}}}", migrating("step", "exit 1", "irreversible: true")))).await;
    }
    assert_eq!(log(&rig), ["backup", "step", "step"]);
}

#[tokio::test(start_paused = true)]
async fn a_version_that_was_left_paused_is_backed_up_before_an_irreversible_step() {
    let rig = Rig::new(Granularity::Replica);
    let backup = format!("octocompose: {{actions: {{backup: {{command: {}, on: [before-upgrade]}}}}}}", signs("true"));
    let web = |version| format!("web: {{<<: *quick, {}, {backup}}}", variable(version));
    rig.start(&stack(&web("one"))).await;
    let broken = "side: {<<: *quick, command: [sh, -c, 'exit 1'], depends_on: {web: {condition: service_healthy}}}";
    rig.write(&stack(&format!("{}, {broken}", web("two"))));
    rig.try_start(&ApplyOptions { no_rollback: true, ..ApplyOptions::default() }).await.unwrap_err();
    rig.start(&stack(&format!("web: {{{}}}", migrating("step", "true", "irreversible: true")))).await;
    assert_eq!(log(&rig), ["one", "two", "step"]);
}

#[tokio::test(start_paused = true)]
async fn a_stopped_service_is_backed_up_or_its_irreversible_update_is_refused() {
    let update = stack(&format!("web: {{{}}}", migrating("step", "true", "irreversible: true")));
    for (place, wanted) in [("in: unit", &["backup", "step"][..]), ("", &["step"])] {
        let rig = Rig::new(Granularity::Replica);
        let backup = format!("actions: {{backup: {{command: {}, on: [before-upgrade], {place}}}}}", signs("true"));
        rig.start(&stack(&format!("web: {{<<: *quick, {}, octocompose: {{{backup}}}}}", variable("backup")))).await;
        rig.stop(&[]).await;
        if place.is_empty() {
            assert_eq!(rig.fail_to_start(&update).await.aftermath(), Some(Aftermath::Untouched));
        }
        rig.write(&update);
        rig.try_start(&ApplyOptions { force: place.is_empty(), ..ApplyOptions::default() }).await.unwrap();
        assert_eq!(log(&rig), wanted);
    }
}

async fn down(rig: &Rig, services: &[&str]) {
    let options = DownOptions { services: names(services), ..DownOptions::default() };
    rig.deployment().await.take_down(&options).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn down_forgets_neither_a_backup_that_is_due_nor_a_migration_that_is_done() {
    let backup = "actions: {backup: {command: [sh, -c, 'echo backup >> /log'], on: [before-upgrade], in: unit}}, init:";
    let text = |version| stack(&format!("web: {{{}}}", migrating(version, "true", "").replace("init:", backup)));
    for services in [&[][..], &["web"]] {
        let rig = Rig::new(Granularity::Replica);
        rig.start(&text("one")).await;
        down(&rig, services).await;
        rig.try_start(&only("other")).await.unwrap();
        rig.start(&text("two")).await;
        rig.deployment().await.rollback(Some(1), &ApplyOptions::default()).await.unwrap();
        assert_eq!(log(&rig), ["one", "backup", "two"]);
    }
}

#[tokio::test(start_paused = true)]
async fn services_that_were_down_in_whole_or_in_part_are_all_told_of_a_new_secret() {
    let rig = Rig::new(Granularity::Replica);
    let tell = "actions: {tell: {command: [sh, -c, 'echo told >> /log'], on: [rotate]}}";
    let keeper = format!("<<: *quick, environment: {{V: '{{{{.secrets.key}}}}'}}, octocompose: {{{tell}}}");
    let services = stack(&format!("a: {{{keeper}, scale: 2}}, b: {{{keeper}}}"));
    rig.start(&format!("secrets: {{key: {{generate: {{}}}}}}\n{services}")).await;
    let rotate = ApplyOptions { rotate: names(&["key"]), ..ApplyOptions::default() };
    rig.stop(&[]).await;
    rig.try_start(&rotate).await.unwrap();
    assert_eq!(log(&rig).len(), 3);
    rig.backend.remove(&rig.backend.running("a")[1].identity.name);
    rig.try_start(&rotate).await.unwrap();
    assert_eq!(log(&rig).len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_rotation_is_refused_while_a_replica_with_its_own_data_is_scaled_away() {
    let rig = Rig::new(Granularity::Replica);
    let tell = "actions: {tell: {command: [sh, -c, 'echo told >> /log'], on: [rotate]}}";
    let variables = "V: '{{.secrets.key}}', DATA: '{{.service.volumes.data}}'";
    let db = format!("<<: *quick, environment: {{{variables}}}, volumes: ['data:/data'], octocompose: {{{tell}}}");
    let head = "secrets: {key: {generate: {}}}\nvolumes: {data: {octocompose: {per_replica: true}}}";
    let text = |count| format!("{head}\n{}", stack(&format!("db: {{{db}, scale: {count}}}")));
    let rotate = ApplyOptions { rotate: names(&["key"]), ..ApplyOptions::default() };
    rig.start(&text(3)).await;
    rig.start(&text(1)).await;
    assert!(rig.try_start(&rotate).await.unwrap_err().hint().unwrap().contains("`scale` (for `db=3`)"));
    rig.start(&text(3)).await;
    rig.try_start(&rotate).await.unwrap();
    assert_eq!(log(&rig).len(), 3);
    rig.start(&text(1)).await;
    let refusal = rig.deployment().await.rollback(Some(1), &ApplyOptions::default()).await.unwrap_err();
    assert!(refusal.hint().unwrap().contains("`scale` (for `db=3`)"), "{refusal:?}");
}

#[tokio::test(start_paused = true)]
async fn an_irreversible_update_that_was_killed_after_its_backup_is_finished_by_a_boot_or_a_start() {
    for is_boot in [true, false] {
        let rig = Rig::new(Granularity::Replica);
        let backup = format!("actions: {{backup: {{command: {}, on: [before-upgrade]}}}}", signs("true"));
        rig.start(&stack(&format!("web: {{<<: *quick, {}, octocompose: {{{backup}}}}}", variable("backup")))).await;
        let update = stack(&format!("web: {{{}}}", migrating("step", "true", "irreversible: true, stops: [web]")));
        rig.write(&update);
        rig.kill_after(2, rig.try_start(&ApplyOptions::default())).await;
        if is_boot {
            reboot(&rig).await;
        } else {
            rig.stop(&["web"]).await;
            rig.start(&update).await;
        }
        assert_eq!([log(&rig), rig.versions("web")], [vec!["backup", "step"], vec!["step"]]);
        assert_eq!(rig.backend.running("other").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn what_filled_a_deleted_volume_from_another_service_runs_again() {
    let rig = Rig::new(Granularity::Replica);
    let db = "db: {<<: *quick, environment: {DATA: '{{.service.volumes.data}}'}, volumes: ['data:/data']}";
    let seed =
        format!("seed: {{image: app, {}, command: {}, depends_on: [db, cache]}}", variable("job"), signs("true"));
    let needs = "depends_on: {seed: {condition: service_completed_successfully}}";
    let services = stack(&format!("{db}, cache: *quick, {seed}, web: {{{}, {needs}}}", migrating("step", "true", "")));
    let text = format!("volumes: {{data: }}\n{services}");
    rig.start(&text).await;
    for (service, runs) in [("cache", 1), ("db", 2)] {
        let options = DownOptions { services: names(&[service]), volumes: true, ..DownOptions::default() };
        rig.deployment().await.take_down(&options).await.unwrap();
        rig.start(&text).await;
        assert_eq!(log(&rig), ["job", "step"].repeat(runs));
    }
}

#[tokio::test(start_paused = true)]
async fn an_irreversible_step_of_a_proven_version_that_fails_is_not_repeated_by_the_way_back() {
    let rig = Rig::new(Granularity::Replica);
    let update =
        stack(&format!("web: {{{}}}", migrating("step", "test ! -e /ran && touch /ran", "irreversible: true")));
    rig.start(&stack("web: *quick")).await;
    rig.start(&update).await;
    rig.kill_after(1, rig.rollback(true)).await;
    assert!(rig.fail_to_start(&update).await.hint().unwrap().contains("irreversible"));
    assert_eq!(log(&rig), ["step", "step"]);
}

#[tokio::test(start_paused = true)]
async fn a_forced_rollback_to_no_replicas_makes_the_step_of_that_very_version_due_again() {
    let rig = Rig::new(Granularity::Replica);
    let text = |count| stack(&format!("web: {{{}, scale: {count}}}", migrating("step", "true", "irreversible: true")));
    rig.start(&text(0)).await;
    rig.start(&text(1)).await;
    rig.rollback(true).await.unwrap();
    rig.start(&text(1)).await;
    assert_eq!(log(&rig), ["step", "step"]);
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_beginning_could_not_be_stored_bars_no_way_back() {
    let rig = Rig::new(Granularity::Replica);
    rig.start(&stack("web: {<<: *quick, environment: {V: old}}")).await;
    let state = rig.deployment().await.dir().join("state");
    let web = migrating("new", "true", "irreversible: true, stops: [web]");
    let needs = "depends_on: {slow: {condition: service_completed_successfully}}";
    let update = stack(&format!("slow: {{image: app, command: [sleep, '2']}}, web: {{{web}, {needs}}}"));
    let break_store = async {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        std::fs::remove_file(&state).unwrap();
        std::fs::create_dir_all(state.join("in the way")).unwrap();
    };
    let (error, ()) = tokio::join!(rig.fail_to_start(&update), break_store);
    assert!(!format!("{error:?}").contains("irreversible"), "{error:?}");
    assert_eq!([log(&rig), rig.versions("web")], [vec![], vec!["old"]]);
}

#[tokio::test(start_paused = true)]
async fn an_edit_to_a_service_with_no_replicas_costs_it_no_backup() {
    let rig = Rig::new(Granularity::Replica);
    let backup = format!("actions: {{backup: {{command: {}, on: [before-upgrade], in: unit}}}}", signs("true"));
    rig.start(&stack(&format!("web: {{<<: *quick, {}, octocompose: {{{backup}}}}}", variable("backup")))).await;
    for count in [0, 1] {
        rig.start(&stack(&format!("web: {{{}, scale: {count}}}", migrating("step", "true", "irreversible: true"))))
            .await;
    }
    assert_eq!(log(&rig), ["backup", "step"]);
}

#[tokio::test(start_paused = true)]
async fn no_backup_is_taken_in_the_middle_of_an_earlier_commands_migration() {
    let rig = Rig::new(Granularity::Workload);
    let backup = "octocompose: {actions: {backup: {command: ['true'], on: [before-upgrade]}}}";
    rig.start(&stack(&format!("web: {{<<: *quick, {backup}}}"))).await;
    let update = stack(&format!("web: {{{}}}", migrating("step", "sleep 30", "")));
    rig.write(&update);
    let options = ApplyOptions::default();
    tokio::time::timeout(std::time::Duration::from_secs(5), rig.try_start(&options)).await.unwrap_err();
    rig.rollback(false).await.unwrap();
    assert!(rig.fail_to_start(&update).await.message().contains("can't be backed up while a step of web"));
    tokio::time::sleep(std::time::Duration::from_secs(30)).await;
    rig.start(&update).await;
}

#[tokio::test(start_paused = true)]
async fn an_irreversible_update_that_brings_its_own_backup_is_refused() {
    let rig = Rig::new(Granularity::Replica);
    let backup = "actions: {backup: {command: [sh, -c, 'echo backup >> /log'], on: [before-upgrade]}}";
    let web = migrating("step", "true", "irreversible: true").replace("init:", &format!("{backup}, init:"));
    let update = stack(&format!("web: {{{web}}}"));
    rig.start(&stack("web: *quick")).await;
    assert!(rig.fail_to_start(&update).await.message().contains("only with this update"));
    rig.start(&stack(&format!("web: {{<<: *quick, octocompose: {{{backup}}}}}"))).await;
    rig.start(&update).await;
    assert_eq!(log(&rig), ["backup", "step"]);
}

#[tokio::test(start_paused = true)]
async fn a_paused_version_that_has_migrated_and_serves_is_backed_up_before_the_next_irreversible_step() {
    let rig = Rig::new(Granularity::Replica);
    let backup = "actions: {backup: {command: [sh, -c, 'echo backup >> /log'], on: [before-upgrade]}}, init:";
    let web =
        |version| format!("web: {{{}}}", migrating(version, "true", "irreversible: true").replace("init:", backup));
    let broken = "side: {<<: *quick, command: [sh, -c, 'exit 1'], depends_on: {web: {condition: service_healthy}}}";
    rig.start(&stack(&web("one"))).await;
    rig.fail_to_start(&stack(&format!("{}, {broken}", web("two")))).await;
    rig.start(&stack(&web("three"))).await;
    assert_eq!(log(&rig), ["one", "backup", "two", "backup", "three"]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_someone_else_has_deleted_is_migrated_again() {
    let rig = Rig::new(Granularity::Workload);
    let step = "octocompose: {init: [{tool: run, args: [sh, -c, 'echo migrated >> /data/log']}]}";
    let text =
        format!("volumes: {{data: }}\n{}", stack(&format!("db: {{<<: *quick, volumes: ['data:/data'], {step}}}")));
    rig.start(&text).await;
    rig.backend.remove("db");
    rig.start(&text).await;
    assert_eq!(rig.backend.file("log").unwrap(), "migrated\n");
    rig.backend.remove("db");
    let operator = rig.deployment().await.site().target("").unwrap().operator.clone();
    operator.remove_volume("data", &Default::default()).await.unwrap();
    assert_eq!(rig.backend.file("log"), None);
    rig.start(&text).await;
    assert_eq!(rig.backend.file("log").unwrap(), "migrated\n");
}

#[tokio::test(start_paused = true)]
async fn going_back_past_the_first_rotation_tells_the_service_of_its_old_value() {
    for fails in [false, true] {
        let rig = Rig::new(Granularity::Replica);
        let text = |db: &str, app: &str| {
            let user = "<<: *quick, environment: {V: '{{.secrets.key}}'}";
            let services = stack(&format!("db: {{{user}, {db}}}, app: {{{user}, {app}}}"));
            format!("secrets: {{key: {{generate: {{}}}}}}\n{services}")
        };
        let tell =
            "octocompose: {actions: {tell: {command: [sh, -c, 'echo $$OCTO_SECRET_NEW >> /log'], on: [rotate]}}}";
        rig.start(&text("", "")).await;
        let first = rig.versions("db");
        rig.write(&text(tell, if fails { "command: ['false']" } else { "" }));
        let rotated = rig.try_start(&ApplyOptions { rotate: names(&["key"]), ..ApplyOptions::default() }).await;
        assert_eq!(rotated.is_err(), fails);
        if !fails {
            rig.rollback(false).await.unwrap();
        }
        assert_eq!([rig.versions("db"), rig.versions("app"), log(&rig)[1..].to_vec()], [(); 3].map(|()| first.clone()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_plan_replaces_the_users_of_a_secret_that_is_yet_to_be_generated() {
    let rig = Rig::new(Granularity::Replica);
    let services = stack("db: {<<: *quick, environment: {V: '{{.secrets.key}}'}}");
    std::fs::write(rig.dir().join("key"), "from a file").unwrap();
    rig.start(&format!("secrets: {{key: {{file: key}}}}\n{services}")).await;
    rig.write(&format!("secrets: {{key: {{generate: {{}}}}}}\n{services}"));
    assert_eq!(rig.changes().await, [("db".to_owned(), Action::Replace)]);
}

#[tokio::test(start_paused = true)]
async fn earlier_files_take_no_service_back_past_its_irreversible_step() {
    let rig = Rig::new(Granularity::Replica);
    let text =
        |image, level| stack(&format!("web: {{{}, image: {image}}}", migrating(level, "true", "irreversible: true")));
    rig.start(&text("old", "info")).await;
    let broken = text("old", "info").replace("other: *quick", "other: {<<: *quick, command: ['false']}");
    rig.fail_to_start(&broken).await;
    for level in ["info", "debug", "info"] {
        rig.start(&text("new", level)).await;
    }
    assert!(
        rig.fail_to_start(&text("old", "debug")).await.hint().unwrap().contains("rollback` with `force` (for `1`)")
    );
    let force = ApplyOptions { force: true, ..ApplyOptions::default() };
    rig.deployment().await.rollback(Some(1), &force).await.unwrap();
    assert_eq!(rig.start(&text("old", "info")).await, NOTHING);
}
