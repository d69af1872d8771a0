//! Consumers that the chart refuses, before anything runs.

use octo_tests::{Backend, Outcome, Sandbox};

/// Validates a stack whose `web`, on its fifth line, has this `data` and these further keys.
fn validate(data: &str, keys: &str) -> Outcome {
    let sandbox = super::with_charts(Sandbox::new(Backend::BareMetal));
    let service = |data: &str, keys: &str| {
        format!("{{command: [sleep, '1'], {keys} octocompose: {{requires: {{site: {{interface: ingress, {data}}}}}}}}}")
    };
    let (blog, web) = (service("data: {host: blog.example.test}", "expose: [8001],"), service(data, keys));
    sandbox.stack(&format!("include: [{{url: charts/caddy/octo.yaml}}]\n\nservices:\n  blog: {blog}\n  web: {web}\n"));
    sandbox.run("config validate")
}

#[test]
fn a_host_must_be_one_plain_name() {
    validate("data: {host: Shop-1.example.test}", "expose: [8000],").ok();
    let too_long = format!("{}test", "a.".repeat(125));
    for host in [
        "''",
        "null",
        "80",
        "[a.test, b.test]",
        "shop",
        "'*.example.test'",
        "'{env.HOME}.test'",
        "'https://shop.test'",
        "'shop.test:443'",
        "'a.test\", \"b.test'",
        "\"a.test\\n\"",
        "-a.test",
        "192.0.2.1",
        &too_long,
    ] {
        let refused = validate(&format!("data: {{host: {host}}}"), "expose: [8000],").exits(2);
        refused.stderr_has("the `host` of `web` is not a host name").stderr_has("octo.yaml:5:");
    }
}

#[test]
fn a_missing_host_a_shared_one_and_a_missing_port_are_told_at_the_consumer() {
    for (data, keys, complaint) in [
        ("", "expose: [8000],", "needs `host` in the data of `web`"),
        ("data: {hots: a.test}", "expose: [8000],", "add it under `requires.site.data`"),
        ("data: {host: BLOG.example.test}", "expose: [8000],", "`blog` and `web` both ask for the host"),
        ("data: {host: a.test}", "", "needs the address of `web`, which has no port"),
    ] {
        validate(data, keys).exits(2).stderr_has(complaint).stderr_has("octo.yaml:5:");
    }
}
