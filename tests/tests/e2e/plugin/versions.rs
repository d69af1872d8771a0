//! Lists of a chart's versions.

use std::sync::atomic::{AtomicBool, Ordering};

use octo_core::Result;
use octo_core::plugin::{Plugins, Release};
use octo_tests::http::{Response, Server};
use octo_tests::{Backend, Sandbox};
use serde_json::json;

use super::install::shell;
use super::publisher::Publisher;
use super::{from_json, plugins, refused, wait};

fn releases(sandbox: &Sandbox, format: &str, url: &str) -> Result<Vec<Release>> {
    wait(plugins(sandbox).releases(&from_json(json!({"format": format, "url": url}))))
}

fn names(releases: &[Release]) -> Vec<(&str, bool)> {
    releases.iter().map(|release| (release.version.as_str(), release.prerelease)).collect()
}

#[test]
fn github_is_paged_and_rate_limited() {
    let (mut user, limited) = (Sandbox::new(Backend::BareMetal), AtomicBool::new(true));
    let github = Server::new(move |request| match request.path.as_str() {
        "/repos/acme/shop/releases?per_page=100" => {
            let page = json!([{"tag_name": "v3.0.0", "draft": true}, {"tag_name": "v2.0.0", "name": "Two", "prerelease": true}]);
            let links = r#"</pages?page=9>; rel="last", </pages?page=2>; rel="next""#;
            Response::new(200, page.to_string()).with_header("link", links)
        }
        "/pages?page=2" if limited.swap(false, Ordering::SeqCst) => {
            Response::new(403, "").with_header("retry-after", "1")
        }
        "/pages?page=2" => Response::new(200, r#"[{"tag_name": "v1.0.0", "name": null}]"#)
            .with_header("link", r#"</pages?page=3>; rel="next""#),
        "/pages?page=3" => Response::new(422, r#"{"message": "Only the first 1000 results are available."}"#),
        "/repos/acme/burst/releases?per_page=100" => {
            Response::new(403, r#"{"message": "You have exceeded a secondary rate limit."}"#)
        }
        _ => Response::new(403, "")
            .with_header("x-ratelimit-remaining", "0")
            .with_header("x-ratelimit-reset", "2000000000"),
    });
    user.set_env("GITHUB_TOKEN", "token");
    refused(releases(&user, "github", &github.url("/repos/acme/busy")), "used up until 2033-05-18");
    assert_eq!(github.requests().len(), 1);
    assert!(!github.requests()[0].headers.contains_key("authorization"), "the token went to a stranger");
    refused(releases(&user, "github", &github.url("/repos/acme/burst")), "wait at least a minute");
    assert_eq!(github.requests().len(), 2);

    user.set_env("GITHUB_API_URL", github.url(""));
    let listed = releases(&user, "github", &github.url("/repos/acme/shop")).unwrap();
    assert_eq!(names(&listed), [("v2.0.0", true), ("v1.0.0", false)]);
    assert_eq!(github.requests().last().unwrap().headers["authorization"], "Bearer token");
}

#[test]
fn git_lists_its_tags() {
    let user = Sandbox::new(Backend::BareMetal);
    shell(&user, "git init -q; git commit -q --allow-empty -m x; git tag v1.0.0; git tag -a -m x v1.1.0");
    assert_eq!(
        names(&releases(&user, "git", &user.expand("file://@DIR@")).unwrap()),
        [("v1.0.0", false), ("v1.1.0", false)]
    );
    refused(releases(&user, "git", &user.expand("@DIR@/missing")), "git ls-remote failed");
}

#[test]
fn an_index_vouches_for_checksums_only_if_it_is_signed() {
    let (user, acme, server) = (Sandbox::new(Backend::BareMetal), Publisher::new(), Server::empty());
    let index = "versions:\n- {version: 1.10, url: 1.10/shop.yaml, sha256: abc}\n";
    let url = acme.publish(&server, "/shop/index.yaml", index);
    let listed = &releases(&user, "index", &url).unwrap()[0];
    assert_eq!(
        (listed.version.as_str(), &listed.url, &listed.sha256),
        ("1.10", &Some(server.url("/shop/1.10/shop.yaml")), &None)
    );
    acme.be_trusted(&user);
    assert_eq!(releases(&user, "index", &url).unwrap()[0].sha256.as_deref(), Some("abc"));
    server.serve("/shop/index.yaml", index.replace("abc", "def"));
    refused(releases(&user, "index", &url), "altered");
    refused(releases(&user, "index", &server.serve("/page", "<html>")), "not an index");
}
