//! What clients see while consumers come, change and go.

use http_body_util::Empty;
use hyper::Request;
use octo_tests::{Backend, Traffic, eventually_eq, on_every_backend, on_this_host};
use serde_json::json;

use super::Stack;

on_every_backend!(a_new_an_updated_and_a_removed_consumer_lose_no_request);
on_this_host!(requests_wait_for_a_consumer_that_is_down);

fn a_new_an_updated_and_a_removed_consumer_lose_no_request(backend: Backend) {
    let mut stack = Stack::new(backend);
    stack.add("shop");
    // The server drops its requests at SIGTERM, so the front has to let it finish them first.
    stack.file["services"]["shop"]["deploy"] = json!({"update_config": {"order": "start-first"}});
    stack.start();
    let (shop, blog) = (stack.site("shop"), stack.site("blog"));
    shop.await_body("shop-1");
    let (before, traffic) = (stack.sandbox.status(), Traffic::over_tls(&shop));

    stack.add("blog");
    stack.start();
    // A cluster's nodes learn of a new pod a moment after it is ready.
    let answer = if backend == Backend::Kubernetes { blog.await_body("blog-1") } else { blog.get("/").unwrap() };
    assert!(answer.text.starts_with("blog-1"), "{answer:?}");

    stack.file["services"]["shop"]["command"][2] = "shop-2".into();
    stack.file["services"].as_object_mut().unwrap().remove("blog");
    stack.start();
    shop.await_body("shop-2");
    eventually_eq("the host is gone", 404, || blog.get("/").unwrap().status);
    if backend == Backend::Kubernetes {
        eventually_eq("the old pods have ended", 3, || {
            stack.sandbox.kubectl(&["get", "pods", "-o", "name"]).ok().lines().len()
        });
    }

    let tally = traffic.finish();
    tally.assert_none_lost();
    assert_eq!(Vec::from_iter(tally.versions), ["shop-1", "shop-2"]);
    assert_eq!(stack.sandbox.status().ids("caddy"), before.ids("caddy"));
}

fn requests_wait_for_a_consumer_that_is_down(backend: Backend) {
    let mut stack = Stack::new(backend);
    stack.add("shop");
    let ledger = if backend == Backend::BareMetal { "ledger" } else { "/tmp/ledger" };
    stack.file["services"]["shop"]["environment"] = json!({"DELAY": 500, "LEDGER": ledger});
    stack.start();
    let shop = stack.site("shop");
    shop.await_body("shop-1");

    stack.sandbox.run("stop shop").ok();
    let traffic = Traffic::over_tls(&shop);
    stack.start();
    let tally = traffic.finish();
    tally.assert_none_lost();
    let mut received = stack.sandbox.run(&format!("exec -T shop cat {ledger}")).ok().lines();
    received.sort_unstable();
    assert_eq!(received, Vec::from_iter(tally.posted));
}

#[test]
fn only_the_host_decides_where_a_request_goes_and_no_admin_port_is_open() {
    let mut stack = Stack::new(Backend::BareMetal);
    stack.add("shop");
    stack.add("blog");
    stack.start();
    let shop = stack.site("shop");
    shop.await_body("shop-1");

    let blog_address = format!("127.0.0.1:{}", stack.file["services"]["blog"]["expose"][0]);
    let ask = |host: &str, path: &str| {
        let request = Request::get(path).header("host", host).header("upstream", &blog_address);
        shop.send(request.header("x-forwarded-for", "203.0.113.9").body(Empty::new()).unwrap()).unwrap()
    };
    assert!(ask("SHOP.example.test:443", "/upstream").text.starts_with("shop-1"));
    assert_eq!(ask("shop.example.test", "/client").text, "127.0.0.1");
    assert_eq!(ask("stranger.example.test", "/certificate?domain=shop.example.test").status, 404);
    for service in ["caddy", "caddy-sites"] {
        stack.sandbox.await_log(service, "admin endpoint disabled");
    }
}
