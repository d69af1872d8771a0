//! Providers and their consumers.

use octo_tests::{Backend, Sandbox};

const STACK: &str = r#"
    secrets:
      password: {environment: HOME}
    services:
      db:
        command: [sleep, "300"]
        octocompose:
          provides:
            sql:
              interface: postgres
              data: {url: "db://{{.consumer.name}}:{{.secrets.password}}@db", pool: small}
              joined: [{tool: run, args: [sh, -c, 'echo "$$OCTO_CONSUMER" >>joined']}]
      web:
        command: [sh, -c, 'grep -x web joined && echo "$$URL" && exec sleep 300']
        environment: {URL: "{{.relations.sql.url}}"}
        octocompose: {requires: {sql: {interface: postgres}}}
      worker:
        command: [sleep, "300"]
        environment: {POOL: "{{.relations.sql.pool}}"}
        octocompose: {requires: {sql: {interface: postgres}, mail: {interface: smtp, optional: true}}}
"#;

#[test]
fn each_consumer_joins_once_and_is_replaced_only_for_data_that_it_reads() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let (password, joined) = (sandbox.home().display().to_string(), || {
        let mut names: Vec<String> = sandbox.read("joined").lines().map(String::from).collect();
        names.sort();
        names
    });
    sandbox.stack(STACK);
    sandbox.run("start").ok();
    sandbox.await_log("web", &format!("db://web:{password}@db"));
    sandbox.run("config show").ok().stdout_has("db://web:<secret>@db").lacks(&password);
    let before = sandbox.status();
    assert_eq!(before.json["services"][1]["relations"]["sql"], "db");

    sandbox.edit("octo.yaml", "small", "large");
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().replaced_since(&before), ["worker"]);
    sandbox.run("restart").ok();
    assert_eq!(joined(), ["web", "worker"]);

    // The provider has lost what joining made.
    sandbox.run("down --volumes").ok();
    sandbox.run("start").ok();
    assert_eq!(joined(), ["web", "web", "worker", "worker"]);
}

#[test]
fn no_provider_several_or_a_missing_key_is_refused_with_the_candidates() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let other = "      managed: {octocompose: {external: true, provides: {sql: {interface: postgres, data: {url: u, pool: p}}}}}\n";
    for (stack, complaint) in [
        (STACK.replacen("interface: postgres", "interface: postgresql", 1), "did you mean `postgresql`?"),
        (format!("{STACK}{other}"), "db (sql), managed (sql)"),
        (STACK.replace("sql.pool", "sql.size"), "pool, url"),
    ] {
        sandbox.stack(&stack);
        sandbox.run("config validate").exits(2).stderr_has(complaint);
    }
    sandbox.stack(
        &format!("{STACK}{other}").replace("{sql: {interface: postgres}", "{sql: {interface: postgres, from: managed}"),
    );
    sandbox.run("config show web").ok().stdout_has("URL: u");
}
