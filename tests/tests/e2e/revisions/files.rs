//! Secret, config and bound files are part of a revision.

use octo_tests::{Backend, Sandbox, eventually_eq, lab, on_every_backend};

use crate::everywhere::{IDLE, inside, sh};

on_every_backend!(a_restart_gives_the_present_content_as_a_new_revision);

fn a_restart_gives_the_present_content_as_a_new_revision(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.stack(&format!(
        r#"
        x-user: &user
          image: "@BUSYBOX@"
          command: {}
          secrets: [cert]
          configs: [site]
          environment: {{CERT: "{{{{.service.secrets.cert}}}}", SITE: "{{{{.service.configs.site}}}}", V: one}}
        services: {{proxy: *user, other: *user}}
        secrets: {{cert: {{file: cert.pem}}}}
        configs: {{site: {{file: site.conf}}}}
        "#,
        sh(IDLE)
    ));
    let write =
        |version: &str| ["cert.pem", "site.conf"].map(|file| sandbox.write(file, &format!("{version}-{file}\n")));
    let seen = |service| inside(&sandbox, service, "cat $CERT $SITE; echo $V").join(" ");
    write("old");
    sandbox.run("start").ok();
    write("new");
    sandbox.edit("octo.yaml", "V: one", "V: two");
    sandbox.run("restart proxy").ok().says("revision 2 has them");
    assert_eq!([seen("proxy"), seen("other")], ["new-cert.pem new-site.conf one", "old-cert.pem old-site.conf one"]);
    assert_eq!(sandbox.status().revision, Some(2));
    sandbox.run("rollback").ok();
    assert_eq!(seen("proxy"), "old-cert.pem old-site.conf one");
}

fn bound_stack(mounts: &str, order: &str) -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(&format!(
        r#"services: {{web: {{image: "@BUSYBOX@", command: {}, volumes: [{mounts}], deploy: {{update_config: {{order: {order}}}}}}}}}"#,
        sh(&format!("! grep -q bad /app.conf || exit 1; {IDLE}"))
    ));
    sandbox
}

#[test]
fn docker_goes_back_to_the_bound_files_that_it_had() {
    for order in ["stop-first", "start-first"] {
        let sandbox = bound_stack("./app.conf:/app.conf, ./site:/site:ro, ./data:/data", order);
        let release = |version: &str| {
            // In place, so that a container which runs sees it.
            std::fs::write(sandbox.path("app.conf"), format!("{version}\n")).unwrap();
            sandbox.write(&format!("site/{version}"), "");
            sandbox.write("data/file", &format!("{version}\n"));
        };
        let seen = || inside(&sandbox, "web", "cat /app.conf /data/file; ls /site").join(" ");
        for version in ["v1", "v2"] {
            release(version);
            sandbox.run("start").ok().says("changed");
        }
        release("bad");
        sandbox.run("start").exits(1).says("rolled back to revision 2");
        assert_eq!(seen(), "v2 bad v1 v2");
        sandbox.run("rollback 1").ok();
        lab::docker(&["restart", "-t0", &format!("{}-web-1", sandbox.project())]).ok();
        eventually_eq("it is back", "v1 bad v1", seen);
        sandbox.run("restart").ok();
        assert_eq!(seen(), "v1 bad v1");
        assert_eq!(sandbox.read("app.conf"), "bad\n");

        release("v4");
        sandbox.run("restart").ok();
        assert_eq!(seen(), "v4 v4 bad v1 v2 v4");
    }
}

#[test]
fn docker_binds_a_folder_that_was_made_again_and_keeps_settings_that_a_service_saved() {
    let sandbox = bound_stack("./app.conf:/app.conf, ./site:/site:ro", "stop-first");
    sandbox.write("app.conf", "deployed\n");
    sandbox.write("site/page", "page\n");
    sandbox.run("start").ok();
    std::fs::remove_dir_all(sandbox.path("site")).unwrap();
    sandbox.write("site/page", "page\n");
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "web", "cat /site/page; echo saved >/app.conf"), ["page"]);
    sandbox.run("stop").ok();
    sandbox.run("rollback 1").ok();
    sandbox.run("restart").ok();
    assert_eq!(inside(&sandbox, "web", "cat /app.conf"), ["saved"]);

    sandbox.run("rollback 1").ok().says("a copy of the earlier");
    assert_eq!(inside(&sandbox, "web", "cat /app.conf; echo later >/app.conf"), ["deployed"]);
    sandbox.run("start").ok().says("what web wrote to its copy");
    sandbox.run("rollback 1").ok();
    assert_eq!(inside(&sandbox, "web", "cat /app.conf"), ["deployed"]);
}

#[test]
fn docker_leaves_a_writable_bound_file_alone_and_says_so() {
    let sandbox = bound_stack("./app.conf:/app.conf:ro, ./state.json:/state.json", "stop-first");
    for version in ["v1", "v2"] {
        sandbox.write("app.conf", version);
        sandbox.write("state.json", version);
        sandbox.run("start").ok();
    }
    let before = sandbox.status();
    sandbox.run("rollback").exits(1).says("state.json has changed");
    assert!(sandbox.status().replaced_since(&before).is_empty());

    inside(&sandbox, "web", "echo written >/state.json");
    sandbox.run("start").ok().says("up to date");
    sandbox.run("rollback").ok().says("state.json as it is now");
    assert_eq!(inside(&sandbox, "web", "cat /app.conf /state.json"), ["v1written"]);
}
