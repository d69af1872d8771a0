//! Programs and files from `repos` in services that run as another user.

use std::os::unix::process::CommandExt;

use nix::unistd::geteuid;
use octo_tests::{Backend, Sandbox, beside_systemd, octoctl, run};

use super::install::shell;
use super::platform;
use crate::baremetal::users::service_user;

const STACK: &str = r#"
    octoctl: {supervisor: SUPERVISOR}
    repos:
      files: {motto: {url: motto}, notice: {url: notice}, sign: {url: sign}}
      services:
        packed: {baremetal: {binary: {PLATFORM: {path: packed.tgz}}}}
        plain: {baremetal: {binary: {PLATFORM: {path: plain}}}}
    configs:
      pointer: {content: "{{.repos.files.notice.path}}"}
    services:
      packed:
        user: USER
        command: ["{{.repos.files.motto.path}}", "{{.service.configs.pointer}}"]
        configs: [pointer]
        healthcheck: {test: [CMD, cat, "{{.repos.files.sign.path}}"], interval: 1s}
      plain:
        user: USER
        environment: {MOTTO: "{{.repos.files.motto.path}}"}
"#;

fn another_user_gets_its_programs_and_files(sandbox: &Sandbox, supervisor: &str) {
    let user = service_user().name;
    for (name, content) in [("motto", "moin"), ("notice", "wet paint"), ("sign", "open"), ("pkg/share/a", "beside")] {
        sandbox.write(name, content);
    }
    let packed = r#"echo "$(id -un): $(cat "${0%/*}/link"), $(cat "$1"), $(cat "$(cat "$2")")"; exec sleep 300"#;
    sandbox.script("pkg/bin/packed", packed);
    sandbox.script("plain", r#"echo "first $(cat "$MOTTO")"; exec sleep 300"#);
    shell(sandbox, "ln -s ../share/a pkg/bin/link; tar czf packed.tgz pkg; rm -r pkg");
    sandbox.stack(&STACK.replace("SUPERVISOR", supervisor).replace("PLATFORM", &platform()).replace("USER", &user));

    run(sandbox.program("sh").args(["-c", r#"umask 077; exec "$0" start"#]).arg(octoctl())).ok();
    sandbox.await_log("packed", &format!("{user}: beside, moin, wet paint"));
    sandbox.await_log("plain", "first moin");
    sandbox.script("plain", "echo second; exec sleep 300");
    sandbox.run("start").ok();
    sandbox.await_log("plain", "second");
    sandbox.run("rollback").ok();
    sandbox.await_log("plain", "first moin");

    let mottos = || run(sandbox.program("find").arg(sandbox.state_dir()).args(["-name", "motto"])).ok().lines();
    if geteuid().is_root() {
        let may = |id: u32, right: &str| {
            let allows = |path: &&String| run(sandbox.program("test").uid(id).gid(id).args([right, path])).code == 0;
            mottos().iter().filter(allows).count()
        };
        assert_eq!((may(0, "-r"), may(65534, "-r"), may(65534, "-w"), may(54321, "-r")), (2, 1, 0, 0));
    }
    sandbox.run("down").ok();
    assert_eq!(mottos().len(), 1, "only the cache keeps it");
}

#[test]
fn a_process_of_another_user_gets_its_programs_and_files() {
    another_user_gets_its_programs_and_files(&Sandbox::new(Backend::BareMetal), "builtin");
}

#[test]
fn a_systemd_unit_of_another_user_gets_its_programs_and_files() {
    let Some(sandbox) = beside_systemd() else { return };
    another_user_gets_its_programs_and_files(&sandbox, "systemd");
}

fn any_user_reads_a_mounted_file(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.write("motto", "moin\n");
    sandbox.stack(
        r#"
        repos: {files: {motto: {url: motto}}}
        services:
          app:
            image: "@BUSYBOX@"
            user: "65534"
            command: [sh, -c, "trap exit TERM; cat /motto || exit; sleep 300 & wait"]
            volumes: ["{{.repos.files.motto.path}}:/motto:ro"]
        "#,
    );
    sandbox.run("plan").ok();
    sandbox.run("start").ok();
    sandbox.await_log("app", "moin");
    sandbox.write("motto", "servus\n");
    sandbox.run("start").ok();
    sandbox.await_log("app", "servus");
}

#[test]
fn any_user_reads_a_mounted_file_on_docker() {
    any_user_reads_a_mounted_file(Backend::Docker);
}

#[test]
fn any_user_reads_a_mounted_file_on_kubernetes() {
    any_user_reads_a_mounted_file(Backend::Kubernetes);
}
