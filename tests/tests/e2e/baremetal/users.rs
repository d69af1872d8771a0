//! Ordinary users, and services that run as another user. As an ordinary user, these test that user.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::unistd::{User, geteuid};
use octo_tests::{Backend, Sandbox, eventually_eq, octoctl, run};

fn nobody() -> User {
    User::from_name("nobody").unwrap().unwrap()
}

/// Whom a service's `user` can name.
pub fn service_user() -> User {
    if geteuid().is_root() { nobody() } else { User::from_uid(geteuid()).unwrap().unwrap() }
}

pub fn as_ordinary(mut command: Command) -> Command {
    if geteuid().is_root() {
        command.uid(nobody().uid.as_raw()).gid(nobody().gid.as_raw());
    }
    command
}

#[test]
fn an_ordinary_user_runs_a_stack_but_not_as_someone_else() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    // The build folder may be closed to that user.
    run(sandbox.program("install").arg(octoctl()).arg("octoctl")).ok();
    run(sandbox.program("mkdir").args(["-m", "777"]).arg(sandbox.state_dir())).ok();
    let octoctl = |line: &str| run(as_ordinary(sandbox.program(sandbox.path("octoctl"))).args(line.split(' ')));
    sandbox.stack(
        r#"
        secrets: {key: {generate: {length: 5}}}
        services:
          app:
            command: [sh, -c, 'wc -c <"$$0" >"$$1/seen"; (setsid sleep 300 &); exec sleep 300', "{{.service.secrets.key}}", "{{.service.volumes.data}}"]
            environment: {DATA: "{{.service.volumes.data}}"}
            secrets: [key]
            volumes: [data:/data]
        volumes: {data: {}}
        "#,
    );
    octoctl("start").ok();
    eventually_eq("it has started its daemon", 2, || super::processes(&sandbox, "sleep 300").len());
    let data = octoctl("exec app printenv DATA").ok().stdout;
    assert_eq!(std::fs::read_to_string(format!("{}/seen", data.trim())).unwrap(), "5\n");
    sandbox.edit("octo.yaml", "secrets: [key]", "secrets: [key]\n    user: root");
    octoctl("start").exits(2).stderr_has("only root can run a process as `root`");
    assert_eq!(super::processes(&sandbox, "sleep 300").len(), 2);
    octoctl("down --volumes").ok();
    eventually_eq("nothing is left", vec![], || sandbox.processes());
}

#[test]
fn a_services_user_reaches_its_own_files_and_nothing_else_of_the_state() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let user = service_user();
    sandbox.script(
        "show",
        "set -e; touch \"$2/file\"; echo \"$(id -u) $(id -g) $(wc -c <\"$1\")\" >/dev/stdout; exec sleep 300",
    );
    let stack = r#"
        secrets: {key: {generate: {length: 5}}}
        services:
          app:
            command: [./show, "{{.service.secrets.key}}", "{{.service.volumes.data}}"]
            user: NAME
            secrets: [key]
            volumes: [data:/data]
          other: {command: [sleep, "300"], secrets: [key]}
        volumes: {data: {}}
    "#;
    sandbox.stack(&stack.replace("NAME", &user.name));
    // The modes must not depend on the caller's umask.
    run(sandbox.program("sh").args(["-c", r#"umask 077; exec "$0" start"#]).arg(octoctl())).ok();
    sandbox.await_log("app", &format!("{} {} 5", user.uid, user.gid));
    sandbox.run("exec app id -un").ok().stdout_has(&user.name);

    if geteuid().is_root() {
        sandbox.run("exec app printenv USER").ok().stdout_has("nobody");
        sandbox.run("exec -u root app id -u").ok().stdout_has("0");
        let all = run(sandbox.program("find").arg(sandbox.state_dir()).args(["!", "-type", "d"])).ok().lines();
        let mut reach = as_ordinary(sandbox.program("sh"));
        reach.args(["-c", r#"for f; do if [ -r "$f" ] || [ -w "$f" ]; then basename "$f"; fi; done | sort"#, "sh"]);
        assert_eq!(run(reach.args(&all)).ok().lines(), ["file", "key"]);
        assert!(all.iter().any(|path| path.ends_with("/keeper/socket")), "{all:?}");
    }
    sandbox.edit("octo.yaml", &format!("user: {}", user.name), "user: no-such-user");
    sandbox.run("start").exits(2).stderr_has("this host has no user `no-such-user`");
}

#[test]
fn a_closed_folder_of_path_is_not_mistaken_for_a_closed_program() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    run(sandbox.program("mkdir").args(["-m", "600", "closed"])).ok();
    sandbox.write("open/text", "");
    let app = "{command: [/bin/sleep, '300'], user: USER, environment: {PATH: '@DIR@/closed:@DIR@/open'}}";
    sandbox.stack(&format!("services: {{app: {}}}", app.replace("USER", &service_user().name)));
    sandbox.run("start").ok();
    for (name, cause) in [("misspelt", "it is in no folder of PATH"), ("text", "Permission denied")] {
        sandbox.run(&format!("exec app {name}")).exits(1).stderr_has(&format!("can't run {name}: {cause}"));
    }
}

#[test]
fn a_one_off_of_another_user_does_not_take_over_a_volume_with_data() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(
        r#"
        services:
          app:
            command: [sh, -c, 'echo kept >"$$DATA/file"; exec sleep 300']
            environment: {DATA: "{{.service.volumes.data}}"}
            volumes: [data:/data]
        volumes: {data: {}}
        "#,
    );
    sandbox.run("start").ok();
    let file = sandbox.run("exec -T app printenv DATA").ok().stdout.trim().to_owned() + "/file";
    let as_guest = |program: &str| sandbox.run(&format!("run -T --user {} app {program} {file}", service_user().name));
    as_guest("rm -f").exits(1).says("Permission denied");
    as_guest("cat").ok().stdout_has("kept");
}
