//! Faults that users of other tools met on Kubernetes.

use octo_tests::{eventually_eq, eventually_ok};

use super::{await_answer, create_namespace, inside, object, ours, sandbox};

#[test]
fn names_are_made_valid_and_resolve() {
    let sandbox = sandbox(
        r#"
        services:
          order_db: {<<: *web, environment: {WORD: orders}, volumes: ["order_data:/data"]}
          redis: {<<: *web, environment: {WORD: cache}, networks: {default: {aliases: [cache]}}}
          quiet: {<<: *web, expose: [], environment: {WORD: portless}}
          app: {<<: *idle, depends_on: [redis], environment: {DB: "tcp://order_db:80", HOST: "{{.endpoints.order_db.host}}"}}
        volumes: {order_data: }
        "#,
    );
    sandbox.run("start").ok().lacks("warning");
    assert_eq!(ours(&sandbox, "pvc"), ["persistentvolumeclaim/order-data"]);
    assert_eq!(inside(&sandbox, "app", "echo $HOST; env | grep ^REDIS_ || echo none"), ["order-db", "none"]);
    for (host, word) in
        [("order-db", "orders"), ("order_db", "orders"), ("redis", "cache"), ("cache", "cache"), ("quiet", "portless")]
    {
        await_answer(&sandbox, &[], "app", host, word);
    }

    sandbox.run("down order_db").ok();
    sandbox.run("start order_db").ok();
    await_answer(&sandbox, &[], "app", "order_db", "orders");
    sandbox.run("plan --exit-code").ok();

    sandbox.edit("octo.yaml", "  quiet:", "  order-db:");
    sandbox.run("start").exits(2).stderr_has("would both be called `order-db`");
}

#[test]
fn files_variables_and_commands_arrive_as_written() {
    let sandbox = sandbox(
        r#"
        secrets:
          first: {file: first.txt}
          second: {file: second.txt}
          theirs: {external: true}
        services:
          app:
            image: "@BUSYBOX@"
            user: "1000"
            entrypoint: [sh, -c, 'trap exit TERM; printf "%s\n" "$$@"; sleep 3000 & wait', sh]
            command: ["--key={{.secrets.first}}", "$$(PLAIN)"]
            environment: {PLAIN: "a$$$$b", URL: "db://{{.secrets.second}}:{{.secrets.theirs}}@$$(PLAIN)"}
            secrets: [first, {source: second, mode: 0400}, theirs]
            volumes: ["./app.conf:/etc/app.conf:ro", "./site:/srv/site:ro"]
            healthcheck: {test: [CMD, test, "{{.secrets.first}}", "!=", ""]}
        "#,
    );
    sandbox.write_bytes("first.txt", b"canary-$(PLAIN)");
    sandbox.write_bytes("second.txt", b"canary-two");
    sandbox.write_bytes("app.conf", "good \u{85}\n".as_bytes());
    sandbox.write_bytes("site/deep/page", b"page\n");
    create_namespace(&sandbox);
    sandbox.run("start").exits(1).stderr_has("the external Secret theirs is not in the namespace");
    sandbox.kubectl(&["create", "secret", "generic", "theirs", "--from-literal=password=outside"]).ok();

    sandbox.run("start").ok();
    let script = "for f in /run/secrets/* /etc/app.conf; do [ -f $f -a ! -L $f ] && echo \"$(cat $f)\"; done
                  cat /srv/site/deep/page; echo $URL $PLAIN";
    let expected =
        ["canary-$(PLAIN)", "canary-two", "outside", "good \u{85}", "page", "db://canary-two:outside@$(PLAIN) a$$b"];
    assert_eq!(inside(&sandbox, "app", script), expected);
    let printed = || sandbox.kubectl(&["logs", "deployment/app"]).ok().lines();
    eventually_eq("the arguments are printed", ["--key=canary-$(PLAIN)", "$(PLAIN)"], printed);
    let container = &object(&sandbox, "deployment/app")["spec"]["template"]["spec"]["containers"][0];
    assert_eq!((container["command"][0].as_str(), container["args"].as_array().map(Vec::len)), (Some("sh"), Some(2)));
    sandbox.kubectl(&["get", "all,configmaps,events,leases", "-o", "yaml"]).ok().lacks("canary");

    // A rollback brings back the bound file of its time, which this host no longer has.
    sandbox.write_bytes("app.conf", b"newer\n");
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "app", "cat /etc/app.conf"), ["newer"]);
    sandbox.run("rollback").ok();
    assert_eq!(inside(&sandbox, "app", "cat /etc/app.conf"), ["good \u{85}"]);
}

#[test]
fn immutable_fields_change_and_data_is_never_given_up() {
    let sandbox = sandbox(
        r#"
        services:
          migrate: {image: "@BUSYBOX@", command: [echo, migrated], octocompose: {job: changed}}
          db:
            image: "@BUSYBOX@"
            command: [sh, -c, "trap 'sleep 1; rm /data/lock; exit' TERM; mkdir -p /data/x; set -C; echo >/data/lock || exit 9; echo up >>/data/runs; sleep 3000 & wait"]
            healthcheck: {test: [CMD, test, -e, /data/lock]}
            labels: {tier: one}
            volumes: ["data:/data"]
        volumes:
          data: {octocompose: {size: 2g}}
        "#,
    );
    sandbox.run("start").ok();
    sandbox.edit("octo.yaml", "tier: one}", "tier: two}\n    expose: [5432]");
    sandbox.edit(
        "octo.yaml",
        &sandbox.expand(r#"migrate: {image: "@BUSYBOX@""#),
        &sandbox.expand(r#"migrate: {image: "@IMAGE@""#),
    );
    sandbox.run("start").ok();
    let status = sandbox.status();
    assert_eq!(
        (status.service("migrate").state.as_str(), status.service("db").instances[0].restarts),
        ("completed", 0)
    );
    assert_eq!(inside(&sandbox, "db", "cat /data/runs"), ["up", "up"]);
    let image = object(&sandbox, "job/migrate")["spec"]["template"]["spec"]["containers"][0]["image"].to_string();
    assert!(image.contains(&sandbox.expand("@IMAGE@@sha256:")), "{image}");

    sandbox.edit("octo.yaml", "tier: two", "tier: three");
    let wanted = sandbox.read("octo.yaml");
    for change in
        ["size: 1g", "size: 2g, access_mode: ReadWriteMany", "size: 2g, storage_class: other", "per_replica: true"]
    {
        sandbox.write_bytes("octo.yaml", wanted.replace("size: 2g", change).as_bytes());
        sandbox.run("start").exits(2).stderr_has("the volume `data` can't change").stderr_has("down --volumes");
    }
    assert_eq!(sandbox.status().ids("db"), status.ids("db"));

    sandbox.run("down").ok();
    assert_eq!(ours(&sandbox, "deployments,jobs,services,pvc"), ["persistentvolumeclaim/data"]);
    sandbox.run("down --volumes").ok();
    assert_eq!(ours(&sandbox, "pvc"), [""; 0]);
}

#[test]
fn failures_give_the_clusters_reason() {
    let sandbox = sandbox(
        r#"
        octoctl: {engine: {timeout: 10m}}
        services:
          app:
            <<: *idle
            image: "${IMAGE:-@BUSYBOX@}"
            deploy: {resources: {reservations: {cpus: "${CPUS:-0.01}"}}}
            octocompose: {kubernetes: {image_config: {shell: true}}}
        "#,
    );
    sandbox.run("start").ok();
    let before = sandbox.status().ids("app");
    let missing = format!("{}/missing:none", octo_tests::lab::registry());
    for (variable, value, reason) in [("IMAGE", missing.as_str(), "missing:none"), ("CPUS", "900", "Insufficient cpu")]
    {
        let outcome = octo_tests::run(sandbox.command().env(variable, value).arg("start")).exits(1).stderr_has(reason);
        if variable == "IMAGE" {
            outcome.stderr_has("pull");
        }
        eventually_ok("the old pod alone runs", || {
            let now = sandbox.status().ids("app");
            if now == before { Ok(()) } else { Err(format!("{now:?}")) }
        });
    }
    sandbox.run("plan --exit-code").ok();
}

#[test]
fn what_a_service_wrote_over_tracked_files_comes_back_with_their_version() {
    let sandbox = sandbox("services: {app: {<<: *idle, volumes: ['./site:/site']}}");
    let git = |line: &str| octo_tests::run(sandbox.program("git").args(line.split(' '))).ok();
    for file in ["shop.db", "gone", "page", "folder/file"] {
        sandbox.write(&format!("site/{file}"), "first\n");
    }
    git("init -q");
    git("add site");
    sandbox.run("start").ok();
    inside(&sandbox, "app", "cd /site; for file in shop.db gone folder/upload; do echo live >$file; done");

    git("rm -qrf site/gone site/folder");
    for file in ["shop.db", "page", "folder"] {
        sandbox.write(&format!("site/{file}"), "second\n");
    }
    git("add site");
    sandbox.run("start").ok().says("gone had been changed");
    assert_eq!(
        inside(&sandbox, "app", "cd /site; cat shop.db page folder; ls gone 2>/dev/null; true"),
        ["live", "second", "second"]
    );

    sandbox.run("rollback").ok();
    let all = inside(&sandbox, "app", "cd /site; cat shop.db gone folder/upload page folder/file");
    assert_eq!(all, ["live", "live", "live", "first", "first"]);
}
