//! Who gets a certificate, how long it stays, and what clients see of its renewal.

use std::time::Duration;

use octo_tests::acme::{self, Pebble};
use octo_tests::{Backend, OUTER_ADDRESS, Traffic, eventually, http, in_own_network, on_every_backend, webserver};
use serde_json::json;

use super::Stack;

on_every_backend!(only_a_consumer_gets_a_certificate_and_it_lasts_across_updates, a_renewal_loses_no_request);

fn only_a_consumer_gets_a_certificate_and_it_lasts_across_updates(backend: Backend) {
    let mut stack = Stack::new(backend);
    stack.add("shop");
    stack.start();
    let shop = stack.site("shop");
    let first = shop.await_body("shop-1").certificate;

    let moved = http::get(&stack.http_address(), "/cart?item=1").unwrap();
    assert_eq!(moved.status, 308);
    assert!(moved.headers["location"].starts_with("https://"), "{moved:?}");
    assert!(moved.headers["location"].ends_with(&format!(":{}/cart?item=1", stack.ports[1])), "{moved:?}");
    stack.site("stranger").get("/").unwrap_err();
    assert!(stack.pebble.log().contains("shop.example.test"));
    assert!(!stack.pebble.log().contains("stranger"));

    let before = stack.sandbox.status();
    stack.file["configs"]["caddy"]["email"] = "other@example.test".into();
    stack.start();
    assert_eq!(stack.sandbox.status().replaced_since(&before), ["caddy"]);
    assert_eq!(shop.await_body("shop-1").certificate, first);
}

fn a_renewal_loses_no_request(backend: Backend) {
    // Caddy renews in the last third.
    let mut stack = Stack::with_lifetime(backend, Duration::from_secs(9));
    stack.add("shop");
    stack.start();
    let shop = stack.site("shop");
    let first = shop.await_body("shop-1").certificate;

    let traffic = Traffic::over_tls(&shop);
    eventually("it has been renewed", || shop.get("/").unwrap().certificate != first);
    traffic.finish().assert_none_lost();
}

#[test]
fn by_default_it_has_ports_80_and_443_of_every_address_and_the_http_challenge_is_enough() {
    let Some(sandbox) = in_own_network().map(super::with_charts) else { return };
    let closed_port = 444;
    let pebble = Pebble::start("127.0.0.1", [80, closed_port], acme::LONG);
    pebble.resolve_to(OUTER_ADDRESS);
    let (values, program) = (json!({"directory": pebble.directory(), "ca": pebble.ca()}), json!(webserver()));
    let stack = r#"
        include: [{url: charts/caddy/octo.yaml}]
        configs: {caddy: VALUES}
        services:
          web:
            command: [PROGRAM, "{{.service.address}}", v1]
            expose: [8000]
            octocompose: {requires: {site: {interface: ingress, data: {host: shop.example.com}}}}
    "#;
    sandbox.stack(&stack.replace("PROGRAM", &program.to_string()).replace("VALUES", &values.to_string()));
    sandbox.run("start web").ok().lacks("warning");

    pebble.site(&format!("{OUTER_ADDRESS}:443"), "shop.example.com").await_body("v1");
    let moved = http::get(&format!("{OUTER_ADDRESS}:80"), "/cart").unwrap();
    assert_eq!(moved.headers["location"], format!("https://{OUTER_ADDRESS}/cart"));
    http::get("127.0.0.1:2019", "/config/").expect_err("there is no admin API");
    http::get(&format!("{OUTER_ADDRESS}:2020"), "/").expect_err("the list of sites isn't published");
}
