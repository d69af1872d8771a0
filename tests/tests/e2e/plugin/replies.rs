//! An operator's answers, well formed as JSON and wrong in every other way.

use octo_tests::{Backend, Sandbox};
use proptest::prelude::Rng;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use super::put_on_path;

/// Answers each method with the file of its name, and makes up the first answer to `observe` from what it applied.
const OPERATOR: &str = r#"
    while IFS= read -r line; do
      id=${line#*:} method=${line#*\"method\":\"} result=null
      id=${id%%,*} method=${method%%\"*}
      case $line in *'"event"'*) continue ;; esac
      [ "$method" != apply ] || printf %s "$line" |
        jq -c '[{identity: .params.unit.identity, instances: [{id: "one", state: "running"}]}]' >observe
      [ ! -f "$method" ] || read -r result <"$method"
      printf '{"id": %s, "result": %s}\n' "$id" "$result"
    done
"#;

/// The JSON pointer of everything in `value`.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), field)).collect(),
        _ => vec![],
    };
    inner.iter().flat_map(|(key, value)| pointers(value, &format!("{at}/{key}"))).chain([at.to_owned()]).collect()
}

#[test]
fn no_answer_of_an_operator_makes_octoctl_panic_or_drive_the_terminal() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    put_on_path(&mut sandbox, "octo-operator-mine", OPERATOR);
    sandbox.stack("{octoctl: {operator: mine}, services: {app: {command: [sleep, '300']}}}");
    sandbox.write("open", r#"{"protocol": 1}"#);
    sandbox.write("observe", "[]");
    sandbox.run_bare("start").ok();

    let mut identity = serde_json::from_str::<Value>(&sandbox.read("observe")).unwrap()[0]["identity"].take();
    (identity["replica"], identity["listen"]) = (0.into(), json!({"80": 80}));
    let instance = json!({
        "id": "one", "pid": 1, "state": "running", "health": "healthy", "restarts": 0, "exit_code": 0, "reason": "why",
        "started": "2020-01-01T00:00:00Z", "ports": [{"target": 80, "host": "127.0.0.1", "port": 80}],
    });
    let sound = json!({
        "observe": [{"identity": identity, "desired": 1, "problem": null, "drift": null, "instances": [instance, instance]}],
        "logs": {"lines": [{"time": "2020-01-01T00:00:00Z", "bytes": "aGk="}]},
    });
    let answer_with = |answers: &Value| {
        for method in ["observe", "logs"] {
            sandbox.write_bytes(method, answers[method].to_string().as_bytes());
        }
    };
    answer_with(&sound);
    sandbox.run_bare("logs").ok().stdout_has("hi");

    let numbers = [json!(u32::MAX), json!(i32::MIN), json!(0), json!(65535), json!(null)];
    let texts = ["", "\x1b[2J../é\n", "9999-12-30T00:00:00Z", "-009999-01-03T00:00:00Z", "backoff", "\u{FDD1}\u{FDD0}"];
    let (texts, shapes) = (texts.map(Value::from), [json!([]), json!({}), json!(null), json!("\x1b[2J")]);
    let (places, mut random) = (pointers(&sound, ""), TestRunner::deterministic().new_rng());
    for round in 0..3 * places.len() {
        let mut answers = sound.clone();
        let spot = answers.pointer_mut(&places[round / 3]).unwrap();
        let choices: &[Value] = if spot.is_number() {
            &numbers
        } else if spot.is_string() {
            &texts
        } else {
            &shapes
        };
        *spot = choices
            [if round % 3 == 0 && spot.is_number() { 0 } else { random.next_u32() as usize % choices.len() }]
        .clone();
        let changed = format!("{} = {spot}", places[round / 3]);
        answer_with(&answers);
        for line in ["status", "plan", "logs --timestamps"] {
            let outcome = sandbox.run_bare(line);
            assert!(
                outcome.code <= 1 && !(outcome.stdout.clone() + &outcome.stderr).contains('\x1b'),
                "{changed}\n{outcome}"
            );
        }
    }
}
