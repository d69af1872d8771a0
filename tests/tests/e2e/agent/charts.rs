//! The charts under `examples/charts`: relations, actions and targets with real servers.

use octo_tests::{Backend, Sandbox, eventually_ok, free_port, http, lab, on_every_backend};

on_every_backend!(the_debian_charts_back_up_restore_and_give_way_to_an_external_database);

/// Copies the example with ports of its own, and with the lab's images if `images`. Gives the ports of `db`,
/// `cache` and `app`.
fn copy_charts(sandbox: &Sandbox, images: bool) -> [u16; 3] {
    sandbox.copy_from("examples/charts");
    let ports = [(); 3].map(|()| free_port());
    let redis = || lab::image("chart-redis", &["/usr/bin/redis-server", "/usr/bin/redis-cli"]);
    let charts: [(&str, &dyn Fn() -> String); 3] =
        [("postgres", &lab::postgres_image), ("redis", &redis), ("visits", &lab::postgres_image)];
    for ((chart, image), port) in charts.into_iter().zip(ports) {
        let file = format!("{chart}/octo.yaml");
        let text = sandbox.read(&file);
        let line = |key: &str| text.lines().find(|line| line.trim_start().starts_with(key)).unwrap();
        sandbox.edit(&file, line("port:"), &format!("    port: {port}"));
        if images {
            sandbox.edit(&file, line("image:"), &format!("    image: {}", image()));
        }
    }
    ports
}

fn the_debian_charts_back_up_restore_and_give_way_to_an_external_database(backend: Backend) {
    let mut sandbox = Sandbox::new(backend);
    let [.., port] = copy_charts(&sandbox, backend != Backend::BareMetal);
    let sql = |sandbox: &Sandbox, statement: &str| {
        sandbox.run_args(&["action", "app", "sql", "--param", &format!("statement={statement}")])
    };
    sandbox.run("start").ok().lacks("warning");
    sandbox.run("graph").ok().stdout_has("relation sql: postgres").stdout_has("relation cache: redis");
    http::await_body(&sandbox.address("app", port, 8080), "/", "stored 1, counted ");
    assert_eq!(sql(&sandbox, "SELECT current_database(), current_user").ok().lines(), ["app|app"]);

    sandbox.run("action db").ok().stdout_has("backup").stdout_has("restore");
    sandbox.run("action db backup").ok().stdout_has("saved app");
    sql(&sandbox, "DROP TABLE visits").ok();
    sql(&sandbox, "SELECT count(*) FROM visits").exits(1);
    sandbox.run("action db restore --param name=other").exits(1).says("there is no backup other");
    sandbox.run("action db restore").ok();
    assert_eq!(sql(&sandbox, "SELECT count(*) FROM visits").ok().lines(), ["1"]);

    let (elsewhere, external) = (Sandbox::new(Backend::BareMetal), free_port());
    let host = if backend == Backend::BareMetal { "127.0.0.1".to_owned() } else { lab::this_host() };
    elsewhere.copy_from("examples/charts");
    let values = format!("configs: {{postgres: {{port: {external}}}}}");
    let published = format!("services: {{db: {{ports: ['{host}:{external}:{external}']}}}}");
    elsewhere.stack(&format!("include: [{{url: postgres/octo.yaml}}]\n{values}\n{published}\n"));
    elsewhere.run("start").ok();
    sandbox.set_env("POSTGRES_PASSWORD", elsewhere.run("secrets get postgres_password").ok().stdout.trim());
    sandbox.set_env("POSTGRES_HOST", host);
    sandbox.set_env("POSTGRES_PORT", external.to_string());

    let before = sandbox.status();
    sandbox.edit("octo.yaml", "url: postgres/", "url: postgres-external/");
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().ids("cache"), before.ids("cache"));
    assert_eq!(sandbox.status().ids("db"), [""; 0]);
    http::await_body(&sandbox.address("app", port, 8080), "/", "stored 1, counted ");
    assert_eq!(sql(&sandbox, "SELECT current_user, inet_server_port()").ok().lines(), [format!("postgres|{external}")]);
}

#[test]
fn the_debian_postgres_chart_keeps_consumers_apart_and_survives_a_rotation() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let [.., port] = copy_charts(&sandbox, false);
    let layer = r#"
        services:
          reports:
            command: [sleep, "300"]
            environment:
              PGHOST: "{{.relations.sql.host}}"
              PGPORT: "{{.relations.sql.port}}"
              PGUSER: "{{.relations.sql.user}}"
              PGPASSWORD: "{{.relations.sql.password}}"
            octocompose: {requires: {sql: {interface: postgres}}}
    "#;
    sandbox.write("octo.yaml", &(sandbox.read("octo.yaml") + &octo_tests::dedent(layer)));
    let connect = |database: &str| sandbox.run(&format!("exec -T reports psql -c SELECT {database}"));
    let visit = |count: u32| http::await_body(&format!("127.0.0.1:{port}"), "/", &format!("stored {count}, "));
    sandbox.run("start").ok();
    visit(1);
    connect("reports").ok();
    connect("app").exits(2).says("permission denied");

    let before = sandbox.status();
    sandbox.run("secrets rotate --force postgres_password").ok();
    assert_eq!(sandbox.status().replaced_since(&before), ["app", "db", "reports"]);
    visit(2);
    sandbox.run("action db backup").ok().stdout_has("saved reports");
}

#[test]
fn one_debian_stack_spans_a_process_docker_and_kubernetes() {
    let sandbox = Sandbox::new(Backend::BareMetal).also(Backend::Docker).also(Backend::Kubernetes);
    let [db, cache, _] = copy_charts(&sandbox, true);
    let layer = r#"
        octoctl:
          engine: {address: HOST}
          targets:
            engine: {operator: docker, address: HOST}
            cluster: {operator: kubernetes, namespace: "@PROJECT@"}
        configs:
          postgres: {listen: "127.0.0.1,HOST"}
        services:
          db: {ports: ["DB:DB"]}
          cache: {ports: ["HOST:CACHE:CACHE"], octocompose: {target: engine}}
          app: {octocompose: {target: cluster}}
    "#;
    let layer = layer.replace("HOST", &lab::this_host()).replace("DB", &db.to_string());
    sandbox.write("octo.spread.yaml", &layer.replace(r#"ports: ["#, "x-ports: ["));
    sandbox.run("--env spread config validate").exits(2).says("publish");
    sandbox.write("octo.spread.yaml", &layer.replace("CACHE", &cache.to_string()));
    sandbox.run("--env spread start").ok();

    let operators: Vec<String> = sandbox.status().services.into_iter().map(|service| service.operator).collect();
    assert_eq!(operators, ["kubernetes", "docker-compose", "baremetal"]);
    let app = sandbox.kubectl(&["get", "service", "app", "-o", "jsonpath={.spec.clusterIP}"]).ok().stdout;
    http::await_body(&format!("{app}:8080"), "/", "stored 1, counted 1");
    sandbox.run("logs").ok().stdout_has("database system is ready").stdout_has("Ready to accept connections");
    sandbox.run("down --volumes").ok();
    assert_eq!(sandbox.containers(), [""; 0]);
    sandbox.kubectl(&["get", "deployments", "-o", "name"]).ok().lacks("app");
}

#[test]
fn etcd_grows_and_shrinks_with_its_keys_on_docker() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.copy_from("examples/charts");
    let etcd = octo_core::Environment::from_process().find_program("etcd", &sandbox.dir()).expect("etcd on PATH");
    let (image, folder) = (lab::image("chart-etcd", &[&etcd]), etcd.parent().unwrap().display());
    let service = format!("{{environment: {{PATH: '{folder}:/bin'}}}}");
    sandbox.stack(&format!(
        "include: [{{url: etcd/octo.yaml}}]\nconfigs: {{etcd: {{image: '{image}'}}}}\nservices: {{etcd: {service}}}"
    ));
    let members = || sandbox.run("action etcd members").ok().stdout.matches(" started").count();
    // A change of leader fails a request.
    let call = |replica: u32, method: &str, body: &str| {
        let line =
            format!("exec -T --index {replica} etcd wget -qO- --post-data {body} http://127.0.0.1:2379/v3/kv/{method}");
        eventually_ok("etcd answers", || Some(sandbox.run(&line)).filter(|it| it.code == 0).ok_or("no answer"))
    };

    sandbox.run("start").ok();
    call(1, "put", r#"{"key":"b25l","value":"Zmlyc3Q="}"#);
    let first = sandbox.status().ids("etcd");
    sandbox.run("scale etcd=3").ok();
    call(3, "range", r#"{"key":"b25l"}"#).stdout_has("Zmlyc3Q=");
    call(2, "put", r#"{"key":"dHdv","value":"c2Vjb25k"}"#);
    assert_eq!(members(), 3);

    sandbox.run("scale etcd=1").ok();
    assert_eq!((members(), sandbox.status().ids("etcd")), (1, first));
    call(1, "range", r#"{"key":"b25l"}"#).stdout_has("Zmlyc3Q=");
    call(1, "range", r#"{"key":"dHdv"}"#).stdout_has("c2Vjb25k");
    call(1, "put", r#"{"key":"b25l","value":"c2Vjb25k"}"#);
    let history = sandbox.run("history --json").ok().json();
    let triggers = history["actions"].as_array().unwrap().iter().map(|run| run["trigger"].as_str().unwrap());
    let moments: Vec<&str> = triggers.filter(|trigger| *trigger != "user").collect();
    assert_eq!(moments, ["after-join", "after-join", "before-leave", "before-leave"]);
}
