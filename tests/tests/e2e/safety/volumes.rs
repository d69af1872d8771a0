//! Which volumes `down --volumes` deletes, and who can read the others.

use std::os::unix::process::CommandExt;

use nix::unistd::geteuid;
use octo_tests::{Backend, Sandbox, lab, on_every_backend, run};

use super::{assert_running, run_in, volumes, write};
use crate::baremetal::users::service_user;
use crate::everywhere::inside;

on_every_backend!(only_the_volumes_of_what_is_taken_down_are_deleted, a_volume_that_became_external_is_kept);

fn only_the_volumes_of_what_is_taken_down_are_deleted(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let stack = r#"
        secrets: {password: {generate: {}}}
        volumes: {cache: , db: , debug: , queue: }
        services:
          cache: {<<: *stores, volumes: ["cache:/data"]}
          db: {<<: *stores, volumes: ["db:/data"], secrets: [password]}
          debug: {<<: *stores, volumes: ["debug:/data"], profiles: [debug]}
          queue: {<<: *stores, volumes: ["queue:/data"]}
          reader: {<<: *idle, volumes: ["queue:/data:ro"], environment: {DATA: "{{.service.volumes.queue}}"}}
    "#;
    // Only that keeps a process from writing there.
    let user = if backend == Backend::BareMetal { "user: nobody, " } else { "" };
    let stack = &stack.replace("reader: {", &format!("reader: {{{user}"));
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("--profile debug start").ok();
    for service in ["cache", "db", "debug", "queue"] {
        inside(&sandbox, service, "echo row >$DATA/table");
    }
    let password = sandbox.run("secrets get password").ok().stdout;

    sandbox.write("octo.yaml", "services: [");
    sandbox.run("down --volumes").exits(2).stderr_has("no volume is deleted");
    write(&sandbox, "octo.yaml", stack);
    assert_running(&sandbox, &["cache", "db", "debug", "queue", "reader"]);

    let said = sandbox.run("down cache queue --volumes").ok();
    said.says("Deleted the volume cache").says("Kept the volume queue").says("reader");
    assert_running(&sandbox, &["db", "debug", "reader"]);
    assert_eq!(volumes(&sandbox), ["db", "debug", "queue"]);

    sandbox.run("down --volumes").ok().says("Deleted the volume db").says("Kept the volume debug");
    assert_eq!(volumes(&sandbox), ["debug"]);
    sandbox.run("start db debug").ok();
    assert_eq!(inside(&sandbox, "debug", "cat $DATA/table"), ["row"]);
    assert_eq!(sandbox.run("secrets get password").ok().stdout, password);

    let without_files = || run_in(&sandbox, &sandbox.home(), &format!("-p {} down --volumes", sandbox.project())).ok();
    sandbox.run("start db").ok();
    without_files();
    assert_eq!(volumes(&sandbox), ["debug"]);
    sandbox.run("start debug").ok();
    without_files();
    assert_eq!(volumes(&sandbox), [""; 0]);
    sandbox.run("secrets get password").exits(1);
}

fn a_volume_that_became_external_is_kept(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    write(&sandbox, "octo.yaml", "volumes: {db: {}}\nservices: {db: {<<: *stores, volumes: ['db:/data']}}");
    sandbox.run("start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    let name = if backend == Backend::Docker { format!("{}_db", sandbox.project()) } else { "db".to_owned() };
    sandbox.edit("octo.yaml", "{db: {}}", &format!("{{db: {{external: '${{SHARED:-false}}', name: {name}}}}}"));
    sandbox.write(".env.prod", "SHARED=true");
    sandbox.run("--env prod down --volumes").ok().says("Kept the volume db").says("external").lacks("Deleted");
    sandbox.run("--env prod start").ok();
    sandbox.run("down --volumes").ok().says("Kept the volume db").says("external").lacks("Deleted");
    assert_eq!(volumes(&sandbox), ["db"]);
}

#[test]
fn a_docker_service_that_comes_back_gets_its_anonymous_volume() {
    let sandbox = Sandbox::new(Backend::Docker);
    write(&sandbox, "octo.yaml", "services: {web: *idle}");
    write(&sandbox, "db.yaml", "services: {db: {<<: *idle, volumes: [/data]}}");
    let both = "-c octo.yaml -c db.yaml";
    sandbox.run(&format!("{both} start")).ok();
    inside(&sandbox, "db", "echo row >/data/table");
    let container = format!("{}-db-1", sandbox.project());
    let name =
        lab::docker(&["inspect", "--format", "{{range .Mounts}}{{.Name}}{{end}}", &container]).ok().lines().concat();

    sandbox.run("start --remove-orphans").ok();
    assert_running(&sandbox, &["web"]);
    sandbox.run("down --volumes").ok().says(&format!("Kept the volume {name}"));
    sandbox.run(&format!("{both} start")).ok();
    assert_eq!(inside(&sandbox, "db", "cat /data/table"), ["row"]);
    sandbox.run(&format!("{both} down --volumes")).ok().says(&format!("Deleted the volume {name}"));
    lab::docker(&["volume", "inspect", &name]).exits(1);
}

#[test]
fn a_process_must_be_told_where_its_data_is() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let validate = |keys: &str| {
        let sections = "volumes: {db: }\nsecrets: {key: {generate: {}}}";
        write(&sandbox, "octo.yaml", &format!("{sections}\nservices: {{db: {{{keys}}}}}"));
        sandbox.run("config validate")
    };
    validate("<<: *idle, volumes: ['db:/data']").exits(2).stderr_has("{{.service.volumes.db}}");
    validate("<<: *idle, volumes: [/data]").exits(2).stderr_has("anonymous");
    validate("<<: *idle, secrets: [key]").ok().stderr_has("{{.service.secrets.key}}");
    validate("<<: *stores, volumes: ['db:/data']").ok().lacks("warning");
}

/// As an ordinary user there is nobody else to be, and this shows only that the volumes work.
#[test]
fn a_volume_is_open_only_to_the_users_of_its_services() {
    for volume_path in ["", "octoctl: {volume_path: data}"] {
        let (sandbox, user) = (Sandbox::new(Backend::BareMetal), service_user());
        let stack = r#"
            volumes: {db: , web: }
            services:
              db: {<<: *stores, volumes: ["db:/data"]}
              web: {<<: *stores, volumes: ["web:/data"], user: USER}
        "#;
        write(&sandbox, "octo.yaml", &(octo_tests::dedent(stack).replace("USER", &user.name) + volume_path));
        sandbox.run("start").ok();
        let fill = |service| inside(&sandbox, service, "echo row >$DATA/table; echo $DATA/table").concat();
        let (of_db, of_web) = (fill("db"), fill("web"));
        let reads = |uid: u32, file: &str| run(sandbox.program("cat").uid(uid).arg(file)).stdout == "row\n";
        assert!(reads(user.uid.as_raw(), &of_web));
        if geteuid().is_root() {
            assert!(!reads(user.uid.as_raw(), &of_db) && !reads(4242, &of_db) && !reads(4242, &of_web));
            sandbox.edit("octo.yaml", &format!("user: {}", user.name), "user: '4242'");
            sandbox.run("start").ok();
            assert!(reads(4242, &of_web));
            sandbox.edit("octo.yaml", "4242", "4243");
            sandbox.run("start").ok();
            assert!(reads(4243, &of_web) && !reads(4242, &of_web));
        }
    }
}

#[test]
fn other_files_do_not_delete_a_folder_that_only_shares_their_volumes_key() {
    for declared in ["{external: true, name: precious}", "{name: precious}"] {
        let sandbox = Sandbox::new(Backend::BareMetal);
        let stack = |volume: &str, service: &str| {
            let keys = "volumes: ['db:/data'], environment: {DATA: '{{.service.volumes.db}}'}";
            format!("volumes: {{db: {volume}}}\nservices: {{{service}: {{<<: *idle, {keys}}}}}")
        };
        write(&sandbox, "octo.yaml", &stack(declared, "db"));
        write(&sandbox, "test.yaml", &stack("{name: scratch}", "test"));
        sandbox.run("start").ok();
        inside(&sandbox, "db", "echo row >$DATA/table");
        sandbox.run("down").ok();
        sandbox.run("-c test.yaml down --volumes").ok().says("Kept the volume db").lacks("Deleted");
        assert_eq!(volumes(&sandbox), ["db"]);
    }
}

#[test]
fn a_generated_secret_stays_for_the_data_that_stays() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let stack = r#"
        secrets: {bound: {generate: {}}, other: {generate: {}}, profiled: {generate: {}}}
        volumes: {db: }
        services:
          web: *idle
          files: {<<: *idle, volumes: ["@DIR@:@DIR@"], environment: {KEY: "{{.secrets.bound}}"}}
          mail: {<<: *idle, environment: {KEY: "{{.secrets.other}}", DB: "{{.secrets.profiled}}"}}
          db: {<<: *stores, volumes: ["db:/data"], secrets: [profiled], profiles: [db]}
    "#;
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("--profile db start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    sandbox.run("secrets rotate profiled").exits(2).stderr_has("db gets the secret");

    sandbox.run("down").ok();
    sandbox.run("down db --volumes").ok().says("Deleted the volume db").lacks("Deleted the secret");
    sandbox.run("down --volumes").ok().says("Deleted the secret other").lacks("bound");
    sandbox.run("secrets get bound").ok();
}

#[test]
fn a_volume_path_that_leads_elsewhere_starts_nothing_on_an_empty_volume() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let stack = r#"
        octoctl: {volume_path: old}
        secrets: {password: {generate: {}}}
        volumes: {db: }
        services: {db: {<<: *stores, volumes: ["db:/data"], secrets: [password]}}
    "#;
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    sandbox.edit("octo.yaml", "volume_path: old", "volume_path: new");
    let placeholder = sandbox.write(&format!("new/{}/db/.gitkeep", sandbox.project()), "");
    sandbox.run("start").exits(1).stderr_has("move the data");
    sandbox.run("restart").ok();
    sandbox.run("down --volumes").ok().says("Kept the volume db").lacks("Deleted");
    assert!(placeholder.exists());
    run(sandbox.program("sh").args(["-c", "rm -rf new; mv old new"])).ok();
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "db", "cat $DATA/table"), ["row"]);
}

#[test]
fn a_docker_volume_that_is_not_the_projects_alone_stays_with_its_secret() {
    let sandbox = Sandbox::new(Backend::Docker);
    let stack = r#"
        octoctl: {volume_path: data}
        secrets: {password: {generate: {}}}
        volumes: {db: {}}
        services: {db: {<<: *stores, volumes: ["db:/data"], secrets: [password]}}
    "#;
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("start").ok();
    let neighbour = |line: &str| run_in(&sandbox, &sandbox.dir(), &format!("-p {}-b {line}", sandbox.project()));
    neighbour("start").exits(1).stderr_has("another project's volume");
    sandbox.run("down --volumes").ok().says("Deleted the volume db");

    let found = sandbox.write("data/db/table", "row");
    sandbox.run("start").ok();
    sandbox.run("down --volumes").ok().says("Kept the volume db").lacks("Deleted");
    assert!(found.exists());
    lab::docker(&["volume", "rm", &format!("{}_db", sandbox.project())]).ok();

    lab::docker(&["volume", "create", &format!("{}_db", sandbox.project())]).ok();
    sandbox.edit("octo.yaml", "octoctl: {volume_path: data}", "");
    sandbox.run("start").ok();
    sandbox.run("down --volumes").ok().says("Kept the volume db").lacks("Deleted");
    sandbox.run("secrets get password").ok();
}

on_every_backend!(a_volume_is_known_as_external_under_the_name_that_it_then_has);
fn a_volume_is_known_as_external_under_the_name_that_it_then_has(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    write(&sandbox, "octo.yaml", "volumes: {db: }\nservices: {db: {<<: *stores, volumes: ['db:/data']}}");
    let name = if backend == Backend::Docker { ", name: '@PROJECT@_db'" } else { "" };
    sandbox.write("octo.prod.yaml", &format!("volumes: {{db: {{external: true{name}}}}}"));
    sandbox.run("start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    sandbox.run("--env prod start").ok();
    sandbox.run("down --volumes").ok().says("Kept the volume db").lacks("Deleted");
    assert_eq!(volumes(&sandbox), ["db"]);
}

#[test]
fn a_process_gets_no_data_that_was_kept_under_another_name() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    write(&sandbox, "octo.yaml", "volumes: {db: }\nservices: {db: {<<: *stores, volumes: ['db:/data']}}");
    sandbox.write("octo.test.yaml", "volumes: {db: {name: scratch}}");
    sandbox.run("start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    for before in ["status", "down"] {
        sandbox.run(before).ok();
        sandbox.run("--env test start").exits(2).stderr_has("scratch would get the data of");
    }
    sandbox.run("--env test down --volumes").ok().lacks("Deleted");
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "db", "cat $DATA/table"), ["row"]);
    sandbox.run("down --volumes").ok();
    sandbox.run("--env test start").ok();
}

#[test]
fn two_names_never_get_one_kubernetes_claim() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let stack = |service: &str, key: &str| {
        format!("volumes: {{{key}: }}\nservices: {{{service}: {{<<: *idle, volumes: ['{key}:/data']}}}}")
    };
    write(&sandbox, "octo.yaml", &stack("db", "my_data"));
    write(&sandbox, "test.yaml", &stack("test", "my-data"));
    sandbox.run("-c octo.yaml -c test.yaml start").exits(2).stderr_has("my_data").stderr_has("my-data");
    sandbox.run("start").ok();
    for before in ["status", "down"] {
        sandbox.run(before).ok();
        sandbox.run("-c test.yaml start").exits(2);
        sandbox.run("-c test.yaml down --volumes").ok().lacks("Deleted");
        assert_eq!(volumes(&sandbox), ["my-data"]);
    }
}

#[test]
fn a_docker_volume_is_not_named_like_a_replicas() {
    let sandbox = Sandbox::new(Backend::Docker);
    let stack = r#"
        volumes: {data: {octocompose: {per_replica: true}}, data-1: }
        services: {one: {<<: *idle, volumes: ["data:/data"]}, other: {<<: *idle, volumes: ["data-1:/data"]}}
    "#;
    write(&sandbox, "octo.yaml", stack);
    sandbox.run("start").exits(2).stderr_has("`data-1` would be a replica's `data`");
}

#[test]
fn a_folder_that_another_service_binds_is_kept_on_a_host_and_on_docker() {
    for (backend, folder) in [(Backend::BareMetal, "data/@PROJECT@/db"), (Backend::Docker, "data/db")] {
        let sandbox = Sandbox::new(backend);
        let services = format!(
            "{{db: {{<<: *stores, volumes: ['db:/data']}}, backup: {{<<: *idle, depends_on: [db], volumes: ['./{folder}:@DIR@/{folder}']}}}}"
        );
        write(
            &sandbox,
            "octo.yaml",
            &format!("octoctl: {{volume_path: data}}\nvolumes: {{db: }}\nservices: {services}"),
        );
        sandbox.run("start").ok();
        inside(&sandbox, "db", "echo row >$DATA/table");
        sandbox.run("down --volumes db").ok().says("Kept the volume db").lacks("Deleted");
        assert_eq!(sandbox.read(&format!("{}/table", folder.replace("@PROJECT@", sandbox.project()))), "row\n");
        sandbox.run("down --volumes").ok().says("Deleted the volume db");
    }
}

#[test]
fn a_volume_stays_for_the_schedule_of_an_orphan_without_instances() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let keys = "<<: *idle, volumes: ['db:/data'], environment: {DATA: '{{.service.volumes.db}}'}";
    let nightly = "scale: 0, octocompose: {actions: {dump: {command: ['true'], in: unit, schedule: '0 0 29 2 *'}}}";
    write(&sandbox, "octo.yaml", &format!("volumes: {{db: }}\nservices: {{db: {{{keys}}}}}"));
    write(&sandbox, "backup.yaml", &format!("services: {{backup: {{{keys}, {nightly}}}}}"));
    sandbox.run("-c octo.yaml -c backup.yaml start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    sandbox.run("down --volumes").ok().says("Kept the volume db").lacks("Deleted");
    assert_eq!(volumes(&sandbox), ["db"]);
}
