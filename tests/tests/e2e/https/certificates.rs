//! Who gets a certificate, how long it stays, and what clients see of its renewal.

use std::collections::BTreeSet;

use octo_tests::acme::{self, Pebble};
use octo_tests::{Backend, OUTER_ADDRESS, Traffic, eventually, http, in_own_network, on_every_backend, webserver};
use serde_json::json;

use super::Stack;

on_every_backend!(a_certificate_lasts_across_updates_and_its_renewal_loses_no_request);

fn a_certificate_lasts_across_updates_and_its_renewal_loses_no_request(backend: Backend) {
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

    // Due two seconds after it is issued, and yet valid for longer than any test runs.
    stack.file["configs"]["caddy"]["renewal_window"] = (1.0 - 2.0 / f64::from(acme::LIFETIME)).into();
    stack.start();
    let mut seen = BTreeSet::from([first, shop.await_body("shop-1").certificate]);
    let (traffic, wanted) = (Traffic::over_tls(&shop), seen.len() + 2);
    eventually("it has been renewed twice", || {
        seen.insert(shop.get("/").unwrap().certificate);
        seen.len() >= wanted
    });
    traffic.finish().assert_none_lost();
}

#[test]
fn by_default_it_has_ports_80_and_443_of_every_address_and_the_http_challenge_is_enough() {
    let Some(sandbox) = in_own_network().map(super::with_charts) else { return };
    let closed_port = 444;
    let pebble = Pebble::start("127.0.0.1", [80, closed_port]);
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
