//! Runs `cases.toml`.

use std::collections::BTreeMap;

use octo_tests::run;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    files: BTreeMap<String, String>,
    env: BTreeMap<String, String>,
    args: Vec<String>,
    expect: BTreeMap<String, Value>,
    absent: Vec<String>,
    error: Vec<String>,
    never: Vec<String>,
    round_trip: bool,
    compose: bool,
}

fn cases() -> BTreeMap<String, Case> {
    toml::from_str(include_str!("cases.toml")).unwrap()
}

/// Runs `program ARGS... command... --format json` on the case's files.
fn check(name: &str, case: &Case, program: impl AsRef<std::ffi::OsStr>, command: &[&str]) {
    println!("case {name}");
    let sandbox = super::sandbox();
    for (file, text) in &case.files {
        sandbox.write_bytes(file, text.as_bytes());
    }
    let show = |args: &[String]| {
        run(sandbox.program(&program).envs(&case.env).args(args).args(command).args(["--format", "json"]))
    };
    let shown = case.never.iter().fold(show(&case.args), |shown, text| shown.lacks(text));
    if !case.error.is_empty() {
        case.error.iter().fold(shown.exits(2), |shown, text| shown.stderr_has(text));
        return;
    }
    let text = shown.ok().stdout;
    let config: Value = serde_json::from_str(&text.replace(sandbox.dir().to_str().unwrap(), "ROOT")).unwrap();
    for (pointer, expected) in &case.expect {
        assert_eq!(config.pointer(pointer), Some(expected), "{pointer}");
    }
    for pointer in &case.absent {
        let found = config.pointer(pointer).unwrap_or(&Value::Null);
        assert!([Value::Null, json!([]), json!({})].contains(found), "{pointer} is {found}");
    }
    if case.round_trip {
        sandbox.write_bytes("shown.json", text.as_bytes());
        assert_eq!(show(&["-f".into(), "shown.json".into()]).ok().stdout, text);
    }
}

#[test]
fn every_case_gives_its_result() {
    for (name, case) in cases() {
        check(&name, &case, octo_tests::octoctl(), &["config", "show"]);
    }
}

#[test]
fn docker_compose_agrees_where_a_case_says_so() {
    for (name, case) in cases().into_iter().filter(|(_, case)| case.compose) {
        check(&name, &case, "docker-compose", &["config"]);
    }
}
