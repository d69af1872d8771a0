//! Providers and their consumers.

use octo_tests::{Backend, Sandbox, eventually_eq, free_port};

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

const BOTH_WAYS: &str = r#"
    secrets:
      token: {environment: HOME}
    configs:
      routes:
        content: "{{range .consumers.sites}}{{.name}} {{.address}} {{.data.path}};{{end}} {{len .consumers.idle}} idle\n"
    services:
      proxy:
        command: [sh, -c, 'cat "$$0" >routes && exec sleep 300', "{{.service.configs.routes}}"]
        configs: [routes]
        octocompose: {provides: {sites: {interface: http}, idle: {interface: smtp}}}
      web:
        command: [sleep, "300"]
        expose: [8002]
        octocompose: {requires: {site: {interface: http, data: {path: "/{{.service.name}}/{{.secrets.token}}"}}}}
      api:
        command: [sleep, "300"]
        expose: [8001]
        octocompose:
          requires: {old: {interface: http, data: {path: /v1}}, new: {interface: http, data: {path: /v2}}}
      unused:
        command: [sleep, "300"]
        profiles: [other]
        octocompose: {requires: {site: http}}
"#;

#[test]
fn a_provider_reads_its_consumers_and_is_the_only_one_replaced_for_their_data() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let (token, api, web) = (sandbox.home().display().to_string(), free_port(), free_port());
    let listening = r#"["@FIXTURE@", "{{.service.address}}", v1]"#;
    let stack = BOTH_WAYS.replace(r#"[sleep, "300"]"#, listening);
    sandbox.stack(&stack.replace("8001", &api.to_string()).replace("8002", &web.to_string()));
    sandbox.run("plan").ok().lacks(&token);
    sandbox.run("start").ok().lacks(&token);
    let routes = format!("api 127.0.0.1:{api} /v2;api 127.0.0.1:{api} /v1;web 127.0.0.1:{web} /web/{token}; 0 idle\n");
    eventually_eq("the provider has its file", routes, || sandbox.read("routes"));
    sandbox.run("config show").ok().stdout_has(r#"path: "/web/<secret>""#).stdout_has("/web/<secret>;").lacks(&token);

    let before = sandbox.status();
    sandbox.edit("octo.yaml", "/v1", "/v0");
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().replaced_since(&before), ["proxy"]);
}

#[test]
fn wrong_uses_of_consumers_are_refused() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    for (old, new, complaint) in [
        (".consumers.sites", ".consumers.site", "did you mean `sites`?"),
        ("data: {path: /v1}", "data: /v1", "`data`"),
        ("{path: /v1}", "{}", "add it under `requires.old.data`"),
        ("{{.data.path}}", "{{regexMatch `v` .data.path}}", "can't test or take apart a secret"),
        ("{{.data.path}}", "{{regexMatch `(` .name}}", "can't use the pattern `(`"),
        ("{{.data.path}}", "{{if eq .name `web`}}{{fail .data.path}}{{end}}", "/web/<secret>"),
        ("{interface: smtp}", "{interface: '{{len .consumers.sites}}'}", "decides how services are related"),
        ("configs: [routes]", "labels: {all: '{{toJson .consumers}}'}", "made from a secret"),
    ] {
        sandbox.stack(&BOTH_WAYS.replace(old, new));
        sandbox.run("config validate").exits(2).stderr_has(complaint).stderr_has("octo.yaml:");
    }
}
