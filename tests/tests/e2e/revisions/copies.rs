//! What a process sees and writes once its `inputs` have been brought back.

use std::process::Command;

use nix::unistd::geteuid;
use octo_tests::{eventually_eq, octoctl, run};

use super::Processes;
use crate::baremetal::users::{as_ordinary, service_user};

on_both_supervisors!(a_rollback_shows_the_old_inputs_and_loses_no_write, another_user_gets_the_old_program);

const STACK: &str = "services: {app: {command: [sh, src/main.sh], restart: always, octocompose: {inputs: [src]}}}";

/// It tells what it sees, and writes in each way that a service does.
const MAIN: &str = r#"
    echo VERSION >>log
    echo VERSION >draft && mv draft replaced
    echo VERSION >>new-$(cat round)
    mkdir -p src/cache && echo VERSION >>src/cache/runs
    echo $(cat src/parts/*) >"$HOME/ran"
    exec sleep 300
"#;

fn go_back_and_forth(stack: &Processes, octoctl: &dyn Fn(&str)) {
    stack.stack(STACK);
    let release = |version: &str, round: &str| {
        stack.write("src/main.sh", &MAIN.replace("VERSION", version));
        stack.write("src/parts/a", &format!("{version}\n"));
        stack.write("round", round);
        run(stack.program("chmod").args(["-R", "a+rwX", ".", "../home"])).ok();
    };
    stack.write("src/parts/dropped", "dropped\n");
    release("v1", "1");
    octoctl("start");
    assert_eq!(stack.ran(), "v1 dropped");
    std::fs::remove_file(stack.path("src/parts/dropped")).unwrap();
    std::fs::remove_dir_all(stack.path("src/cache")).unwrap();
    stack.write("src/parts/new", "new\n");
    release("v2", "2");
    octoctl("start");
    assert_eq!(stack.ran(), "v2 new");

    release("unreleased", "3");
    octoctl("rollback");
    assert_eq!(stack.ran(), "v1 dropped");
    octoctl("exec app grep -q v1 src/parts/a");
    octoctl("restart");
    assert_eq!(stack.ran(), "v1 dropped");
    octoctl("stop");
    assert_eq!(
        ["src/parts/a", "src/parts/new", "src/parts/dropped"].map(|it| stack.read(it)),
        ["unreleased\n", "new\n", ""]
    );
    assert_eq!(
        ["log", "replaced", "new-3", "src/cache/runs"].map(|it| stack.read(it)),
        ["v1\nv2\nv1\nv1\n", "v1\n", "v1\nv1\n", "v2\nv1\nv1\n"]
    );
    octoctl("start");
    assert_eq!(stack.ran(), "unreleased new");
}

fn a_rollback_shows_the_old_inputs_and_loses_no_write(stack: Processes) {
    go_back_and_forth(&stack, &|line| drop(stack.run(line).ok()));
}

#[test]
fn an_ordinary_user_goes_back_too() {
    let stack = Processes::builtin();
    // The build folder may be closed to that user.
    let program = stack.home().join("octoctl");
    run(stack.program("install").arg(octoctl()).arg(&program)).ok();
    run(stack.program("mkdir").args(["-m", "777"]).arg(stack.state_dir())).ok();
    go_back_and_forth(&stack, &|line| drop(run(as_ordinary(stack.program(&program)).args(line.split(' '))).ok()));
}

/// `octoctl` as in a container, where nothing can be mounted.
fn without_mounts(stack: &Processes) -> Command {
    let mut command = stack.program("unshare");
    command.args(if geteuid().is_root() { &["--"][..] } else { &["--map-root-user"] });
    command.args(["setpriv", "--bounding-set=-sys_admin"]).arg(octoctl());
    command
}

#[test]
fn where_nothing_can_be_mounted_links_do() {
    let stack = Processes::builtin();
    go_back_and_forth(&stack, &|line| drop(run(without_mounts(&stack).args(line.split(' '))).ok()));
}

#[test]
fn a_write_to_a_copy_is_kept_and_leaves_the_users_file() {
    let stack = Processes::builtin();
    stack.stack("services: {app: {command: [sh, -c, 'test -e go && echo precious >>notes; exec sleep 300'], octocompose: {inputs: [notes]}}}");
    for version in ["v1\n", "v2\n"] {
        stack.write("notes", version);
        stack.run("start").ok();
    }
    stack.write("go", "");
    stack.run("rollback").ok();
    eventually_eq("it has written", "v1\nprecious\n", || stack.run("exec app cat notes").stdout);
    stack.run("down").ok();
    assert_eq!(stack.read("notes"), "v2\n");
    let kept = run(stack.program("grep").args(["-rlx", "precious"]).arg(stack.state_dir())).ok().lines();
    assert!(matches!(&kept[..], [only] if only.contains("/written/") && only.ends_with("/notes")), "{kept:?}");
}

fn another_user_gets_the_old_program(stack: Processes) {
    // A user's manager runs only that user's units.
    let user = if stack.supervisor == "builtin" { service_user().uid } else { geteuid() };
    stack.stack(&format!("services: {{api: {{command: [./app], user: '{user}'}}}}"));
    run(stack.program("chmod").arg("777").arg(stack.home())).ok();
    for version in ["v1", "v2"] {
        stack.release("app", &format!("{version} $(id -u)"));
        stack.run("start").ok();
        stack.ran();
    }
    stack.run("rollback").ok();
    assert_eq!(stack.ran(), format!("v1 {user}"));
    std::fs::remove_file(stack.path("app")).unwrap();
    stack.run("restart").ok();
    assert_eq!(stack.ran(), format!("v1 {user}"));
}
