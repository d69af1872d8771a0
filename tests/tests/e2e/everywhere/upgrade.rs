//! A published chart is upgraded across major versions, with a real PostgreSQL behind it.

use octo_core::text::sha256;
use octo_tests::http::Server;
use octo_tests::{Backend, dedent, on_every_backend};

use super::examples::Debian;
use super::{IDLE, sh};
use crate::plugin::publisher::Publisher;

on_every_backend!(a_chart_on_the_debian_stack_steps_through_major_versions);

/// The migration of each major version needs that of the one before it.
const RELEASES: [(&str, &str); 7] = [
    ("1.0.0", "CREATE TABLE steps (id serial, version text); CREATE TABLE orders (item text)"),
    ("1.1.0", "SELECT item FROM orders"),
    ("1.2.0", "ALTER TABLE orders ADD amount int DEFAULT 1"),
    ("2.0.0", "ALTER TABLE orders RENAME amount TO count"),
    ("2.1.0", "ALTER TABLE orders RENAME amount TO count"),
    ("3.0.0", "ALTER TABLE orders RENAME count TO quantity"),
    ("3.1.0", "ALTER TABLE orders RENAME count TO quantity"),
];

fn chart(version: &str, migration: &str) -> String {
    let sql = format!("{migration}; INSERT INTO steps (version) VALUES ('{version}')");
    dedent(&format!(
        r#"
        services:
          shop:
            command: {serve}
            environment:
              PGHOST: "{{{{.endpoints.db.host}}}}"
              PGPORT: "{{{{.endpoints.db.port}}}}"
              PGUSER: postgres
              PGPASSWORD: "{{{{.secrets.db_password}}}}"
            depends_on: {{schema: {{condition: service_completed_successfully}}}}
            octocompose:
              init: [{{tool: run, args: [psql, --command, "{sql}"]}}]
        "#,
        serve = sh(&format!("echo shop {version}; {IDLE}")),
    ))
}

fn a_chart_on_the_debian_stack_steps_through_major_versions(backend: Backend) {
    let (stack, publisher, server) = (Debian::new(backend), Publisher::new(), Server::empty());
    let sandbox = &stack.sandbox;
    publisher.be_trusted(sandbox);
    let releases = RELEASES.map(|(version, migration)| {
        let chart = chart(version, migration);
        let url = publisher.publish(&server, &format!("/shop/{version}/chart.yaml"), &chart);
        serde_json::json!({"version": version, "url": url, "sha256": sha256(&chart)})
    });
    let index = publisher.publish(&server, "/shop/index.json", serde_json::json!({"versions": releases}).to_string());
    let include = format!("include: [{{url: {}, versions: {{format: index, url: '{index}'}}}}]", releases[0]["url"]);
    let image = r#"shop: {image: "${REGISTRY:-localhost:5000}/debian-postgres:local"}"#;
    sandbox.edit("octo.yaml", "\nservices:\n", &format!("\n{include}\nservices:\n  {image}\n"));
    let written = sandbox.read("octo.yaml");
    let steps = || stack.sql("SELECT version FROM steps ORDER BY id");

    sandbox.run("start").ok();
    stack.sql("INSERT INTO orders VALUES ('tea')");
    sandbox.run("version --check").says("3.1.0");
    sandbox.run("upgrade --dry-run").ok().says("1.2.0").says("2.1.0").says("3.1.0").lacks("2.0.0");
    assert_eq!(steps(), ["1.0.0"]);

    let before = sandbox.status();
    sandbox.run("upgrade").ok();
    assert_eq!(steps(), ["1.0.0", "1.2.0", "2.1.0", "3.1.0"]);
    assert_eq!(stack.sql("SELECT item, quantity FROM orders"), ["tea|1"]);
    sandbox.await_log("shop", "shop 3.1.0");
    assert_eq!(sandbox.status().replaced_since(&before), ["shop"]);
    assert_eq!(sandbox.read("octo.yaml"), written);
    assert!(sandbox.read("octo.lock").contains("3.1.0"));
    sandbox.run("plan --exit-code").ok();
}
