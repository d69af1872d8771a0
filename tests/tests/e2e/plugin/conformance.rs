//! `operator check`, and the conformance suite on a real operator in which bugs are planted.

use std::process::Command;
use std::sync::Mutex;

use octo_core::testing::conformance::{Outcome, Report};
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, run, spawn};

use super::{example, from_json};

/// Each bug of `octo-examples/planted.rs`, the check that must catch it, and a part of what that must say.
const PLANTED: [(&str, &str, &str); 37] = [
    ("stop-never-kills", "stop-kills", "`stop` didn't return within 20s"),
    ("logs-hang", "log-text", "`logs` didn't return within 20s"),
    ("stop-leaves-children", "stop-children", "expected no process to be left, saw [\""),
    ("stop-returns-early", "stop-waits", "saw that it still ran"),
    ("stop-kills-at-once", "stop-waits", "expected `stop` to wait for it"),
    ("no-default-grace", "stop-waits", "expected `stop` to wait for it"),
    ("stop-ignores-signal", "stop-signal", r#"expected ["SIGUSR1"], saw ["SIGTERM"]"#),
    ("stopped-looks-completed", "stop", "expected it to be stopped, saw [(Completed"),
    ("apply-cannot-resume", "apply-resume", "an `apply` that was cut short after"),
    ("apply-restarts", "apply", "the processes of a running unit that was applied again"),
    ("identity-loses-hash", "apply", "the observed identity"),
    ("remove-leaves-processes", "remove", "expected no process to be left"),
    ("remove-refuses-missing", "remove", "there is no such unit"),
    ("outage-looks-empty", "outage", "expected an `unavailable` error, saw the list []"),
    ("outage-looks-failed", "outage", "saw an error of the kind Failed"),
    ("files-are-open-to-all", "file-modes", r#"the mode of a secret: expected "400", saw "666""#),
    ("files-are-kept", "secret-removal", "/secrets/KEY"),
    ("spec-is-kept", "secret-removal", "/last-files"),
    ("environment-leaks", "environment", "OCTO_CONFORMANCE_CALLER"),
    ("variables-lose-dollars", "inputs", r#"saw ["x$y "#),
    ("ignores-entrypoint", "entrypoint", r#"expected ["entrypoint, then echo"], saw"#),
    ("ignores-working-dir", "working-dir", "/working dir\"], saw"),
    ("identity-loses-listen", "ports", "`listen`: expected {8080: "),
    ("reach-ignores-listen", "ports", "saw 8080"),
    ("signal-is-the-status", "exit-signal", "expected [(Failed, Some(137))], saw [(Failed, Some(9))]"),
    ("every-failure-is-one", "exit-status", "saw [(Failed, Some(1))]"),
    ("stderr-is-lost", "exit-status", r#"expected ["err", "out"], saw ["out"]"#),
    ("logs-replace-bytes", "log-bytes", r"xef\\xbf\\xbd"),
    ("logs-are-trimmed", "log-text", r#"saw ["a\tb"#),
    ("logs-drop-empty-lines", "log-blanks", r#"saw ["first", "last  "]"#),
    ("logs-ignore-tail", "logs", "a tail of 2"),
    ("logs-ignore-since", "log-times", "the first lines since"),
    ("logs-ignore-follow", "log-follow", "the followed log"),
    ("logs-have-time-of-reading", "log-times", "lines that were read before"),
    ("logs-crash", "logs", "exited with status 3"),
    ("projects-share-units", "isolation", "the units of another project"),
    ("teardown-deletes-volumes", "volumes", r#"expected ["ran", "ran"], saw []"#),
];

/// A sandbox that also holds the command's scratch folder, and the operator as `./planted`.
fn sandbox() -> Sandbox {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    std::fs::create_dir(sandbox.path("tmp")).unwrap();
    sandbox.set_env("TMPDIR", sandbox.path("tmp"));
    sandbox.script("planted", &format!("exec '{}' --serve planted", env!("CARGO_BIN_EXE_octo-examples")));
    sandbox
}

fn check_planted(sandbox: &Sandbox, bugs: &str) -> Command {
    let mut command = sandbox.bare_command();
    command.args(["operator", "check", "planted", "--key", &format!("bugs={bugs}")]);
    command.args(["--begin-outage", r#"touch "$OCTO_CHECK_STATE_DIR/offline""#]);
    command.args(["--end-outage", r#"rm "$OCTO_CHECK_STATE_DIR/offline""#]);
    command
}

fn names(report: &Report, outcome: Outcome) -> String {
    Vec::from_iter(report.with_outcome(outcome).map(|verdict| verdict.check.as_str())).join(" ")
}

#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox) {
    eventually_eq("no process is left", vec![], || sandbox.processes());
    assert_eq!(sandbox.path("tmp").read_dir().unwrap().count(), 0);
}

/// What a process operator with only the required methods can't be checked for.
const ABILITIES: &str =
    "workloads images restarts health exec watch create signal pause usage front sidecars external-secrets schedules";

#[test]
fn the_operator_passes_when_no_bug_is_planted() {
    let sandbox = sandbox();
    let report: Report = from_json(run(check_planted(&sandbox, "").arg("--json")).ok().json());
    assert_eq!(names(&report, Outcome::Skipped), ABILITIES);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn each_planted_bug_is_caught_by_its_check_and_leaves_nothing() {
    let sandbox = sandbox();
    let catches = |(bug, check, complaint): (&str, &str, &str)| {
        let mut command = check_planted(&sandbox, bug);
        command.args(["--json", "--only", check]);
        if complaint.contains("within 20s") {
            command.args(["--timeout", "20s"]);
        }
        let report: Report = from_json(run(&mut command).exits(1).json());
        let verdict = report.with_outcome(Outcome::Failed).find(|verdict| verdict.check == check);
        let is_caught = verdict.is_some_and(|verdict| verdict.reasons.iter().any(|reason| reason.contains(complaint)));
        assert!(is_caught, "`{check}` should say {complaint:?} of {bug}: {:#?}", report.to_result());
    };
    let queue = Mutex::new(PLANTED.into_iter());
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| std::iter::from_fn(|| queue.lock().unwrap().next()).for_each(catches));
        }
    });
    assert_nothing_is_left(&sandbox);
}

#[test]
fn every_failure_is_reported_and_what_was_skipped_never_as_passed() {
    let sandbox = sandbox();
    let bugs = "bugs=files-are-open-to-all,stop-ignores-signal,logs-replace-bytes,outage-looks-empty";
    let checked = sandbox.run_bare(&format!("operator check ./planted --key {bugs} --skip apply-resume")).exits(1);
    let result = |check: &str| {
        let row = checked.lines().into_iter().find(|line| line.split(' ').next() == Some(check)).unwrap();
        Vec::from_iter(row.split_whitespace().skip(1)).join(" ")
    };
    assert_eq!(result("outage"), "skipped it needs --begin-outage and --end-outage");
    assert_eq!(result("apply-resume"), "skipped it was left out with --skip");
    assert!(result("stop-signal").starts_with("failed") && result("stop").starts_with("passed"));
    checked
        .stdout_has("file-modes failed:\n  the mode of a secret: expected \"400\", saw \"666\"\n  the mode of a config")
        .stdout_has("log-bytes failed:")
        .stdout_has("23 passed, 3 failed, 16 skipped.")
        .stderr_has("3 checks failed");
    assert_nothing_is_left(&sandbox);
}

#[test]
fn an_interrupted_check_removes_its_units() {
    let sandbox = sandbox();
    let check = spawn(check_planted(&sandbox, "stop-never-kills").args(["--only", "stop-kills"]));
    eventually("the unit runs", || sandbox.processes().iter().any(|(_, line)| line == "sleep 0.2"));
    check.interrupt().exits(130);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_wrong_request_or_an_operator_that_cannot_begin_is_told() {
    let sandbox = sandbox();
    sandbox.run_bare("operator check missing").exits(2).stderr_has("missing is not an executable file");
    sandbox.run_bare("operator check planted --only stop-kill").exits(2).stderr_has("did you mean `stop-kills`?");
    sandbox.run_bare("operator check planted --begin-outage true").exits(2).stderr_has("--end-outage");
    let opens_with = |answer: &str| {
        let script = format!(r#"read -r _; echo '{{"id": 1, "result": {{"protocol": 1, {answer}}}}}'; sleep 300"#);
        sandbox.script("mute", &script);
        sandbox.run_bare("operator check mute --only apply --timeout 90s")
    };
    opens_with(r#""capabilities": {"images": true}"#).exits(2).stderr_has("runs images");
    opens_with(r#""output": "/one/for/all""#).exits(1).stderr_has("with `{unit}` in it");
    sandbox.script("mute", "sleep 300");
    sandbox.run_bare("operator check mute --timeout 1s").exits(1).stderr_has("`open` didn't return within 1s");
    assert_nothing_is_left(&sandbox);
}

#[test]
fn the_manuals_shell_operator_passes() {
    let sandbox = sandbox();
    sandbox.script("shell", &example("operator-protocol.md", "while IFS= read"));
    let report: Report = from_json(sandbox.run_bare("operator check shell --json").ok().json());
    assert_eq!(names(&report, Outcome::Skipped), format!("outage {ABILITIES}"));
    assert_nothing_is_left(&sandbox);
}
