//! Nothing that the user didn't name is destroyed or exposed. The backend says what runs, not octoctl.

mod library;
mod logs;
mod origin;
mod ports;
pub mod secrets;
mod volumes;
mod writers;

use std::collections::BTreeMap;
use std::path::Path;

use octo_tests::{Backend, Outcome, Sandbox, dedent, eventually_eq, lab, run};

/// Writes a stack in which `<<: *idle` makes a service that only runs, and `<<: *stores` one that finds the volume of
/// its own name at `$DATA`, once it mounts that.
fn write(sandbox: &Sandbox, file: &str, stack: &str) {
    let anchors = r#"
x-idle: &idle
  image: "@BUSYBOX@"
  command: [sh, -c, "trap exit TERM; echo up; sleep 3000 & wait", "idle-{{.service.name}}"]
x-stores: &stores
  <<: *idle
  environment: {DATA: "{{index .service.volumes .service.name}}"}
"#;
    sandbox.write(file, &format!("{anchors}{}", dedent(stack)));
}

/// Runs `line` in `dir` without `-p`.
#[track_caller]
fn run_in(sandbox: &Sandbox, dir: &Path, line: &str) -> Outcome {
    run(sandbox.unnamed_command().current_dir(dir).env("PWD", dir).args(line.split_whitespace()))
}

/// The process, container or pod of each service that runs.
fn running(sandbox: &Sandbox) -> BTreeMap<String, String> {
    let lines = match sandbox.backend() {
        Backend::BareMetal => {
            let describe = |(pid, line): (u32, String)| Some(format!("{} {pid}", line.rsplit_once(" idle-")?.1));
            sandbox.processes().into_iter().filter_map(describe).collect()
        }
        Backend::Docker => {
            let ours = format!("label=com.docker.compose.project={}", sandbox.project());
            let format = r#"{{.Label "com.docker.compose.service"}} {{.ID}}"#;
            lab::docker(&["ps", "--filter", &ours, "--format", format]).ok().lines()
        }
        Backend::Kubernetes => {
            let format = r#"go-template={{range .items}}{{if not .metadata.deletionTimestamp}}{{index .metadata.labels "app.kubernetes.io/name"}} {{.metadata.name}}{{"\n"}}{{end}}{{end}}"#;
            sandbox.kubectl(&["get", "pods", "--field-selector=status.phase=Running", "-o", format]).ok().lines()
        }
    };
    lines.iter().filter_map(|line| line.split_once(' ')).map(|(name, id)| (name.to_owned(), id.to_owned())).collect()
}

#[track_caller]
fn assert_running(sandbox: &Sandbox, services: &[&str]) {
    eventually_eq("just these services run", services, || Vec::from_iter(running(sandbox).into_keys()));
}

/// The keys of the project's named volumes that exist, in order.
fn volumes(sandbox: &Sandbox) -> Vec<String> {
    let prefix = format!("{}_", sandbox.project());
    let names = match sandbox.backend() {
        Backend::BareMetal => {
            let folder = sandbox.state_dir().join("projects").join(sandbox.project()).join("baremetal/volumes");
            run(sandbox.program("ls").arg(folder)).lines()
        }
        Backend::Docker => lab::docker(&["volume", "ls", "-q", "--filter", &format!("name={prefix}")]).ok().lines(),
        Backend::Kubernetes => sandbox.kubectl(&["get", "pvc", "-o", "name"]).ok().lines(),
    };
    let key = |name: &String| name.rsplit(['/', '_']).next().unwrap().to_owned();
    names.iter().map(key).collect()
}
