//! What a program sees of the engine: data, progress, and the `Debug` of what holds secrets.

use futures::StreamExt;
use proptest::prelude::*;
use serde_json::json;

use super::Rig;
use crate::Source;
use crate::engine::{ApplyOptions, ExecOptions, ImageOptions};
use crate::event::{Progress, Reporter};
use crate::operator::Granularity;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_string_of_data_arrives_as_it_is(text in r#"([$\{\}\\"' \n\r\t#:]|[\x01-\xFF\u{2028}\u{FEFF}\u{FFFF}]|\PC){0,20}"#) {
        let rig = Rig::new(Granularity::Replica);
        let service = json!({"image": "app", "command": [text], "environment": {"TEXT": text}});
        let source = Source::in_dir(rig.dir()).with_data(json!({"octoctl": {"operator": "memory"}, "services": {"app": service}}));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let project = runtime.block_on(async { rig.engine().load(&source).await }).unwrap();
        let service = &project.stack().services["app"];
        prop_assert_eq!(service.argv(), [text.as_str()]);
        prop_assert_eq!(Vec::from_iter(service.variables()), [("TEXT", text.as_str())]);
    }
}

#[tokio::test]
async fn progress_survives_serialising() {
    let rig = Rig::new(Granularity::Replica);
    rig.write("services: {db: {<<: *quick, environment: {A: $UNSET}}, web: {<<: *quick, depends_on: [db]}}");
    let (reporter, progress) = Reporter::stream();
    let project = rig.engine().with_reporter(reporter).load(&Source::in_dir(rig.dir())).await.unwrap();
    project.apply(&ApplyOptions::default()).await.unwrap();
    drop(project);
    let progress: Vec<Progress> = progress.collect().await;
    let json = serde_json::to_value(&progress).unwrap();
    for kind in ["warning", "heading", "service", "event"] {
        assert!(json.as_array().unwrap().iter().any(|it| it["type"] == kind), "no {kind} in {json}");
    }
    assert_eq!(serde_json::from_value::<Vec<Progress>>(json).unwrap(), progress);
}

#[tokio::test]
async fn nothing_that_holds_a_secret_prints_it() {
    const SECRET: &str = "hunter2hunter2";
    let rig = Rig::new(Granularity::Replica);
    let stack = json!({
        "octoctl": {"operator": "memory"},
        "volumes": {"data": {"labels": {"a": SECRET}}},
        "configs": {"settings": {"content": SECRET}},
        "services": {"app": {
            "image": "app", "command": ["sleep", "1000", SECRET], "environment": {"A": SECRET}, "labels": {"a": SECRET},
            "hostname": SECRET, "configs": ["settings"], "volumes": ["data:/data"],
            "healthcheck": {"test": ["CMD", "true", SECRET], "interval": "10ms"},
            "post_start": [{"command": ["true", SECRET]}], "logging": {"options": {"token": SECRET}},
            "deploy": {"labels": {"a": SECRET}},
            "octocompose": {"actions": {"dump": {"command": [SECRET], "params": {"key": {"default": SECRET}}}}},
        }},
    });
    let mut source = Source::in_dir(rig.dir()).with_text(format!("x-key: {SECRET}")).with_data(stack);
    source.set.push("services.app.environment.DATA={{.service.volumes.data}}".into());
    source.set.push(format!("services.app.environment.B={SECRET}"));
    let project = rig.engine().load(&source).await.unwrap();
    project.apply(&ApplyOptions::default()).await.unwrap();
    let unit = &rig.backend.running("app")[0];
    assert!(serde_json::to_string(unit).unwrap().contains(SECRET));

    let mut exec = ExecOptions::default();
    exec.command.argv.push(SECRET.into());
    exec.one_off.entrypoint = Some(vec![SECRET.into()]);
    let images = ImageOptions { build_args: [("A".into(), SECRET.into())].into(), ..ImageOptions::default() };
    let service = &unit.service;
    let parts = (&service.healthcheck, &service.post_start, &service.logging, &service.deploy, &service.octocompose);
    let printed = format!("{:?}", (&source, &project, project.stack(), unit, &unit.volumes, parts, exec, images));
    let as_bytes = format!("{:?}", SECRET.as_bytes());
    assert!(!printed.contains(SECRET) && !printed.contains(as_bytes.trim_matches(['[', ']'])), "{printed}");
    assert!(printed.contains("app"));
}
