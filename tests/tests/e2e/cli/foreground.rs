use nix::sys::signal::Signal;
use octo_tests::eventually;

use super::sandbox;

#[test]
fn it_prints_logs_forwards_signals_outlasts_changes_and_stops_in_order() {
    let sandbox = sandbox(
        r#"
        services:
          db: {command: [./serve, db]}
          web: {command: [./serve, web, "0.3"], depends_on: [db]}
        "#,
    );
    let mut foreground = sandbox.spawn("start --foreground");
    for text in ["db  | up db", "web | up web", "revision 1"] {
        foreground.await_output(text);
    }
    foreground.signal(Signal::SIGUSR1);
    foreground.await_output("USR1 in db");
    foreground.await_output("USR1 in web");

    sandbox.run("restart").ok();
    sandbox.run("stop").ok();
    sandbox.run("--set services.web.environment.GREETING=again start").ok();
    foreground.await_output("up web again");
    sandbox.write("bad.yaml", "services: {web: {command: [sh, -c, 'exit 9'], healthcheck: {test: [CMD, 'false']}}}");
    sandbox.run("-c octo.yaml -c bad.yaml start").exits(1);
    eventually("both are up again", || {
        foreground.stdout().matches("up web again").count() == 2 && foreground.stdout().matches("up db").count() == 3
    });

    sandbox.write("stopped", "");
    foreground.signal(Signal::SIGTERM);
    let ended = foreground.wait().ok();
    assert_eq!(sandbox.read("stopped"), "web\ndb\n");
    assert_eq!(ended.stdout.matches("bye from db").count(), 3, "{}", ended.stdout);
}

#[test]
fn its_status_is_that_of_the_service_that_failed_for_good() {
    let sandbox = sandbox(
        r#"
        services:
          db: {command: [./serve, db]}
          web: {command: [sh, -c, "until [ -e end ]; do sleep 0.05; done; echo last words; exit 7"], depends_on: [db]}
        "#,
    );
    let foreground = sandbox.spawn("start --foreground");
    foreground.await_output("revision 1");
    foreground.await_output("up db");
    sandbox.write("end", "");
    foreground.wait().exits(7).stdout_has("last words").stderr_has("web ended with status 7");
    assert_eq!(sandbox.read("stopped"), "db\n");

    // Now it fails while it starts.
    sandbox.run("start --foreground").exits(7).stdout_has("last words").lacks("keeps running");
    assert_eq!(sandbox.status().service("db").state, "stopped");
}

#[test]
fn it_ends_well_when_all_have_completed_or_the_stack_is_taken_down() {
    let sandbox = sandbox("services: {a: {command: [echo, first]}, b: {command: [echo, second]}}");
    let ended = sandbox.run("start --foreground").ok().stdout_has("b | second");
    assert_eq!(ended.stdout.matches("a | first").count(), 1);

    sandbox.stack("services: {a: {command: [./serve, a]}}");
    let foreground = sandbox.spawn("start --foreground");
    foreground.await_output("revision 2");
    sandbox.run("down").ok();
    foreground.wait().ok().stderr_has("taken down");
}

#[test]
fn a_second_signal_ends_the_grace_period() {
    let sandbox = sandbox(r#"services: {app: {command: [./serve, app, "1000"], stop_grace_period: 1000s}}"#);
    let mut foreground = sandbox.spawn("start --foreground");
    foreground.await_output("up app");
    foreground.await_output("revision 1");
    foreground.signal(Signal::SIGINT);
    foreground.await_output("app: stopping");
    // One that comes right after the first is taken for its echo.
    eventually("it hurries", || {
        foreground.signal(Signal::SIGINT);
        foreground.stderr().contains("Killing") || foreground.has_ended()
    });
    foreground.wait().ok();
    assert_eq!(sandbox.status().service("app").state, "stopped");
}
