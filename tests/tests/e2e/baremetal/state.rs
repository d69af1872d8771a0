//! A full disk, and many commands at once.

use octo_tests::{Backend, Sandbox, octoctl, run};

use super::processes;

#[test]
fn an_update_on_a_disk_that_fills_at_any_point_is_finished_once_there_is_room() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(
        r#"
        secrets: {key: {generate: {}}}
        x-app: &app
          command: [sleep, "30${V}"]
          environment: {KEY: "{{.secrets.key}}"}
          secrets: [key]
          deploy: {update_config: {monitor: 0s}}
        services: {one: *app, two: {<<: *app, depends_on: [one]}}
        "#,
    );
    // Each round leaves a page more, until the update fits.
    let script = r#"
        set -e
        mount -t tmpfs -o size=4m,X-mount.mkdir tmpfs "$OCTO_STATE_DIR"
        export V=0
        "$1" --quiet start
        key=$("$1" secrets get key)
        for V in $(seq 60); do
          cat /dev/zero >"$OCTO_STATE_DIR/filler" 2>/dev/null || true
          truncate -s "-$(((V - 1) * 4096))" "$OCTO_STATE_DIR/filler"
          "$1" --quiet start 2>said && status=0 || status=$?
          rm "$OCTO_STATE_DIR/filler"
          [ $status = 0 ] || { [ $status = 1 ] && grep -qi "no space" said; } || { cat said; exit 1; }
          for service in one two; do "$1" exec $service true; done
          "$1" --quiet start
          "$1" --quiet plan --exit-code >/dev/null
          [ "$("$1" exec two printenv KEY)" = "$key" ]
          [ $status != 0 ] || break
        done
        echo "$V $status"
    "#;
    let mut isolated = sandbox.program("unshare");
    isolated.args(["--map-root-user", "--mount"]).arg(sandbox.script("scene", script)).arg(octoctl());
    let said = run(&mut isolated).ok().stdout;
    let (rounds, status) = said.trim().split_once(' ').unwrap();
    assert!(rounds.parse::<u32>().unwrap() > 2 && status == "0", "{said}");
    let sleepers: Vec<_> = sandbox.processes().into_iter().filter(|(_, line)| line.starts_with("sleep ")).collect();
    assert_eq!((sleepers.len(), processes(&sandbox, &format!("sleep 30{rounds}")).len()), (2, 2), "{sleepers:?}");
}

#[test]
fn stop_and_down_work_on_a_full_disk() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let web = r#"command: ["@FIXTURE@", "{{.service.address}}", v1], scale: 2"#;
    sandbox.stack(&format!("services: {{web: {{{web}, ports: ['127.0.0.1:{}:80']}}}}", octo_tests::free_port()));
    let script = r#"
        set -e
        mount -t tmpfs -o size=4m,X-mount.mkdir tmpfs "$OCTO_STATE_DIR"
        for command in stop down; do
          "$1" --quiet start
          cat /dev/zero >"$OCTO_STATE_DIR/filler" 2>/dev/null || true
          "$1" --quiet $command
          rm "$OCTO_STATE_DIR/filler"
          [ $command = down ] || "$1" status --json >stopped.json
        done
    "#;
    let mut isolated = sandbox.program("unshare");
    isolated.args(["--map-root-user", "--mount"]).arg(sandbox.script("scene", script)).arg(octoctl());
    run(&mut isolated).ok();
    let stopped = octo_tests::Status::new(serde_json::from_str(&sandbox.read("stopped.json")).unwrap());
    assert_eq!(stopped.service("web").state, "stopped");
    assert!(!sandbox.processes().iter().any(|(_, line)| line.ends_with(" v1")), "{:?}", sandbox.processes());
}

#[test]
fn commands_at_once_take_turns_or_say_that_they_cannot() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(
        "
        x-app: &app {command: [sleep, '300'], deploy: {update_config: {monitor: 0s}}}
        services: {one: *app, two: {<<: *app, depends_on: [one]}}
        ",
    );
    sandbox.run("start").ok();
    let lines =
        ["start --force", "stop two", "restart", "scale one=3", "status", "plan", "logs", "history", "scale one=1"];
    let running: Vec<_> = lines.iter().chain(&lines).map(|line| sandbox.spawn(line)).collect();
    for outcome in running.into_iter().map(octo_tests::Running::wait).filter(|outcome| outcome.code != 0) {
        outcome.exits(1).stderr_has("another command is changing this stack");
    }
    sandbox.run("scale one=1").ok();
    sandbox.run("start").ok();
    assert_eq!(processes(&sandbox, "sleep 300").len(), 2);
    let history = sandbox.run("history --json").ok().json();
    assert!(history["revisions"].as_array().unwrap().iter().all(|one| one["outcome"] == "good"), "{history}");
}
