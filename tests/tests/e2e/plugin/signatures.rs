//! Fetching, and which signatures count.

use std::sync::atomic::{AtomicU32, Ordering};

use octo_core::event::Reporter;
use octo_core::plugin::Plugins;
use octo_core::text::sha256;
use octo_core::{ErrorKind, Result};
use octo_tests::http::{Response, Server};
use octo_tests::{Backend, Relay, Sandbox, eventually_ok, free_port};
use serde_json::{Value, json};

use super::publisher::{LONG_AGO, Publisher, certificates, trust};
use super::{from_json, plugins, refused, wait};

const CHART: &[u8] = b"services: {}\n";

fn fetch(sandbox: &Sandbox, request: Value) -> Result<Vec<u8>> {
    wait(plugins(sandbox).fetch(&from_json(request), &Reporter::default()))
}

fn with_signature(sandbox: &Sandbox, signature: String) -> Result<Vec<u8>> {
    let server = Server::empty();
    server.serve("/chart.yaml.asc", signature);
    fetch(sandbox, json!({"url": server.serve("/chart.yaml", CHART)}))
}

#[test]
fn only_a_sound_signature_by_a_trusted_key_counts() {
    let (user, acme, stranger) =
        (Sandbox::new(Backend::BareMetal), Publisher::with_key("rsa2048", "sign", "never"), Publisher::new());
    let signed = |options: &[&str]| with_signature(&user, acme.sign(CHART, options));
    assert_eq!(
        refused(signed(&[]), &format!("{}, which is not trusted", acme.fingerprint)).kind(),
        ErrorKind::Untrusted
    );
    acme.be_trusted(&user);
    assert_eq!(signed(&[]).unwrap(), CHART);
    assert_eq!(with_signature(&user, stranger.sign(CHART, &[]) + &acme.sign(CHART, &["--textmode"])).unwrap(), CHART);

    refused(with_signature(&user, acme.sign(b"other", &[])), "altered");
    refused(with_signature(&user, "<html>".into()), "not a detached OpenPGP signature");
    refused(with_signature(&user, String::new()), "not a detached OpenPGP signature");
    refused(signed(&["--digest-algo", "SHA1"]), "too weak");
    refused(signed(&["--faked-system-time", "20200102T000000", "--default-sig-expire", "1d"]), "has expired");
    refused(signed(&["--faked-system-time", "20990101T000000"]), "in the future");

    let (before, signature) = (acme.key(), acme.sign(CHART, &[]));
    acme.revoke("");
    acme.be_trusted(&user);
    trust(&user, &before);
    refused(with_signature(&user, signature), "which is revoked");

    let keys = plugins(&user).trust();
    refused(keys.remove(&acme.fingerprint[38..]), "too short");
    assert_eq!(keys.remove(&acme.fingerprint[24..].to_lowercase()).unwrap().user_ids, ["Acme <a@acme.test>"]);
    assert!(keys.list().unwrap().is_empty());

    let small = Publisher::with_key("rsa1024", "sign", "never");
    small.be_trusted(&user);
    refused(with_signature(&user, small.sign(CHART, &[])), "under 2048 bits");
}

#[test]
fn a_key_that_was_added_from_a_url_is_the_only_one_for_what_names_that() {
    let (user, server) = (Sandbox::new(Backend::BareMetal), Server::empty());
    let (acme, other) = (Publisher::new(), Publisher::new());
    other.be_trusted(&user);
    let key = server.serve("/key.asc", acme.key());
    let url = acme.publish(&server, "/chart.yaml", "services: {app: {command: [date]}}");
    user.stack(&format!("include: [{{url: '{url}', key: '{key}'}}]"));
    user.run("trust all --yes").ok();
    let request = json!({"url": url, "key": key});
    fetch(&user, request.clone()).unwrap();

    other.publish(&server, "/chart.yaml", CHART);
    server.serve("/key.asc", other.key());
    user.run("trust all").exits(1).says("were not trusted");
    refused(fetch(&user, request.clone()), "not by the one that was added from its `key`");
    let index = json!({"versions": [{"version": "1.0.0", "url": url, "sha256": sha256(CHART)}]});
    let list = json!({"format": "index", "url": other.publish(&server, "/index.json", index.to_string()), "key": key});
    let vouched = || wait(plugins(&user).releases(&from_json(list.clone()))).unwrap()[0].sha256.is_some();
    assert!(!vouched());
    user.run(&format!("trust add {key}")).ok();
    assert!(vouched());
    assert_eq!(fetch(&user, request).unwrap(), CHART);
}

#[test]
fn a_lock_does_not_outlast_the_revocation_of_its_signature() {
    let (user, server, acme) = (Sandbox::new(Backend::BareMetal), Server::empty(), Publisher::new());
    acme.be_trusted(&user);
    let url = acme.publish(&server, "/chart.yaml", "services: {app: {command: [sleep, '300']}}");
    user.stack(&format!("include: [{{url: '{url}'}}]"));
    user.run("start").ok();
    assert!(user.read("octo.lock").contains("sha256"));
    acme.revoke("");
    acme.be_trusted(&user);
    user.run("start").exits(1).stderr_has("which is revoked");
}

#[test]
fn keys_and_subkeys_expire_are_extended_and_are_revoked() {
    let (user, acme) = (Sandbox::new(Backend::BareMetal), Publisher::with_key("ed25519", "cert", "1y"));
    acme.add_subkey("2y");
    let signature = acme.sign(CHART, &["--faked-system-time", &LONG_AGO.replace("01T", "02T")]);
    let verdict = || {
        acme.be_trusted(&user);
        with_signature(&user, signature.clone())
    };
    refused(verdict(), "expired on 2020-12-31");
    acme.gpg(&["--quick-set-expire", &acme.fingerprint, "never"], b"");
    refused(verdict(), "expired on 2021-12-31");
    acme.gpg(&["--faked-system-time", "20200103T000000", "--quick-set-expire", &acme.fingerprint, "never", "*"], b"");
    assert_eq!(verdict().unwrap(), CHART);
    acme.revoke("key 1");
    refused(verdict(), "which is revoked");
}

#[test]
fn the_cache_serves_offline_and_is_verified_again() {
    let (user, acme, server) = (Sandbox::new(Backend::BareMetal), Publisher::new(), Server::empty());
    acme.be_trusted(&user);
    acme.publish(&server, "/chart.yaml", CHART);
    let network = Relay::to(&format!("127.0.0.1:{}", server.port()));
    let request = json!({"url": format!("http://{}/chart.yaml", network.address())});
    fetch(&user, request.clone()).unwrap();
    network.cut();
    assert_eq!(fetch(&user, request.clone()).unwrap(), CHART);
    assert_eq!(fetch(&user, json!({"url": request["url"], "sha256": sha256(CHART)})).unwrap(), CHART);

    plugins(&user).trust().remove(&acme.fingerprint).unwrap();
    refused(fetch(&user, request.clone()), "not trusted");
    acme.be_trusted(&user);
    std::fs::write(user.state_dir().join("cache/blobs").join(sha256(CHART)), "altered").unwrap();
    assert_eq!(refused(fetch(&user, request.clone()), "can't fetch").kind(), ErrorKind::Unavailable);
    network.mend();
    assert_eq!(fetch(&user, request).unwrap(), CHART);
}

#[test]
fn fetching_follows_redirects_retries_and_has_limits() {
    let (mut user, failures) = (Sandbox::new(Backend::BareMetal), AtomicU32::new(0));
    let server = Server::new(move |request| match request.path.as_str() {
        "/moved" => Response::new(302, "").with_header("location", "/flaky"),
        "/flaky" if failures.fetch_add(1, Ordering::SeqCst) < 2 => Response::new(503, ""),
        "/flaky" | "http://charts.test/chart.yaml" => Response::new(200, "text"),
        "/loop" => Response::new(302, "").with_header("location", "/loop"),
        "/huge" => Response::new(200, "start").with_header("content-length", "20000000"),
        _ => Response::new(404, ""),
    });
    let pinned = |path| fetch(&user, json!({"url": server.url(path), "sha256": sha256("text")}));
    refused(pinned("/loop"), "too many redirects");
    refused(pinned("/huge"), "limit of 16 MiB");
    assert!(!refused(pinned("/missing?token=hidden"), "404").report(false).contains("hidden"));
    assert_eq!(pinned("/moved").unwrap(), b"text");

    let url = server.url("/flaky");
    refused(fetch(&user, json!({"url": url})), "has no signature");
    refused(fetch(&user, json!({"url": url, "sha256": "../x"})), "not a sha256");
    refused(fetch(&user, json!({"url": url, "sha256": sha256("else"), "insecure": true})), "doesn't match its sha256");
    assert_eq!(fetch(&user, json!({"url": url, "insecure": true})).unwrap(), b"text");

    user.set_env("http_proxy", server.url(""));
    assert_eq!(fetch(&user, json!({"url": "http://charts.test/chart.yaml", "insecure": true})).unwrap(), b"text");
    refused(wait(plugins(&user).trust().read("http://charts.test/key.asc")), "use HTTPS");
}

#[test]
fn https_needs_a_known_authority() {
    let (mut user, port) = (Sandbox::new(Backend::BareMetal), free_port());
    certificates(&user);
    user.write_bytes("chart.yaml", CHART);
    let listen = format!("s_server -WWW -cert cert.pem -key key.pem -accept 127.0.0.1:{port}");
    let _server = octo_tests::spawn(user.program("openssl").args(listen.split(' ')));
    eventually_ok("the server listens", || std::net::TcpStream::connect(("127.0.0.1", port)));
    let request = json!({"url": format!("https://localhost:{port}/chart.yaml"), "sha256": sha256(CHART)});
    refused(fetch(&user, request.clone()), "SSL_CERT_FILE");
    user.set_env("SSL_CERT_FILE", user.path("ca.pem"));
    assert_eq!(fetch(&user, request).unwrap(), CHART);
}
