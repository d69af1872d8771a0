//! Programs from downloads and from source.

use octo_core::Result;
use octo_core::event::Reporter;
use octo_core::plugin::{Installed, Plugins};
use octo_core::text::sha256;
use octo_tests::http::{Response, Server};
use octo_tests::{Backend, Sandbox, run};
use serde_json::{Value, json};

use super::publisher::Publisher;
use super::{from_json, platform, plugins, refused, wait};

fn attempt(sandbox: &Sandbox, program: &Value, cached_only: bool) -> Result<Option<Installed>> {
    let request = from_json(json!({"name": "hello", "program": program, "cached_only": cached_only}));
    wait(plugins(sandbox).install(&request, &Reporter::default()))
}

/// What the installed program prints.
fn installed(sandbox: &Sandbox, program: &Value) -> Result<String> {
    let installed = attempt(sandbox, program, false)?.unwrap();
    assert_eq!(installed.sha256, sha256(std::fs::read(&installed.path).unwrap()));
    assert_eq!(attempt(sandbox, program, true)?.as_ref(), Some(&installed));
    Ok(run(sandbox.program("sh").args(["-c", r#"test -x "$0" && sh "$0""#]).arg(installed.path))
        .ok()
        .stdout
        .trim()
        .into())
}

fn binary(keys: Value) -> Value {
    json!({"binary": {platform(): keys}})
}

pub fn shell(sandbox: &Sandbox, script: &str) -> String {
    let mut shell = sandbox.program("sh");
    for role in ["AUTHOR", "COMMITTER"] {
        shell.env(format!("GIT_{role}_NAME"), "A").env(format!("GIT_{role}_EMAIL"), "a@acme.test");
    }
    run(shell.args(["-ec", script])).ok().stdout.trim().to_owned()
}

/// Serves the file `out` that `script` makes, and gives the keys that name it.
fn packed(sandbox: &Sandbox, server: &Server, script: &str) -> Value {
    shell(sandbox, &format!("rm -f out; {script}"));
    let bytes = std::fs::read(sandbox.path("out")).unwrap();
    json!({"sha256": sha256(&bytes), "url": server.serve("/out", bytes)})
}

#[test]
fn plain_files_and_archives_are_installed_once() {
    let (user, server) = (Sandbox::new(Backend::BareMetal), Server::empty());
    user.script("pkg/bin/hello", "echo hello");
    user.script("pkg/bin/other", "echo other");
    shell(&user, "ln -s bin/other pkg/link");
    assert_eq!(attempt(&user, &binary(packed(&user, &server, "cp pkg/bin/hello out")), true).unwrap(), None);
    assert!(!user.state_dir().exists() && server.requests().is_empty());

    for (count, script) in
        ["cp pkg/bin/hello out", "tar czf out ./pkg", "zip -qry out.zip pkg; mv out.zip out"].iter().enumerate()
    {
        let mut keys = packed(&user, &server, script);
        assert_eq!(installed(&user, &binary(keys.clone())).unwrap(), "hello");
        if count > 0 {
            keys["binary"] = "pkg/link".into();
            assert_eq!(installed(&user, &binary(keys.clone())).unwrap(), "other");
            keys["binary"] = "../../../../bin/sh".into();
            refused(installed(&user, &binary(keys)), "pkg/bin/hello");
        }
        assert_eq!(server.requests().len(), count + 1);
    }
    refused(installed(&user, &json!({"binary": {"plan9_mips": {}}})), "plan9_mips");

    let local = binary(json!({"path": user.path("pkg/bin/other")}));
    let old = attempt(&user, &local, false).unwrap().unwrap();
    user.script("pkg/bin/other", "echo newer");
    assert_eq!(installed(&user, &local).unwrap(), "newer");
    assert!(std::fs::read_to_string(old.path).unwrap().contains("other"));
}

#[test]
fn a_signature_or_a_signed_checksum_list_vouches_for_a_binary() {
    let (user, acme, server) = (Sandbox::new(Backend::BareMetal), Publisher::new(), Server::empty());
    acme.be_trusted(&user);
    let list = format!("{}  hello-mac\n{} *dist/hello\n", sha256("mac"), sha256("echo listed"));
    let listed =
        binary(json!({"url": server.serve("/hello", "echo altered"), "sha256Url": server.serve("/SUMS", &*list)}));
    refused(installed(&user, &listed), "SUMS has no signature");
    acme.publish(&server, "/SUMS", list);
    refused(installed(&user, &listed), "doesn't match its sha256");
    server.serve("/hello", "echo listed");
    assert_eq!(installed(&user, &listed).unwrap(), "listed");

    for word in ["one", "two"] {
        let signed = binary(json!({"url": acme.publish(&server, "/signed", format!("echo {word}"))}));
        assert_eq!([installed(&user, &signed).unwrap(), installed(&user, &signed).unwrap()], [word, word]);
    }
    assert_eq!(server.requests().iter().filter(|request| request.path == "/signed").count(), 2);
}

#[test]
fn a_bad_download_or_archive_installs_nothing() {
    let user = Sandbox::new(Backend::BareMetal);
    let server = Server::new(|_| Response::new(200, "echo cut").with_header("content-length", "100"));
    refused(installed(&user, &binary(json!({"url": server.url("/cut"), "sha256": sha256("echo cut")}))), "can't fetch");
    user.script("hello", "echo hello");
    for (script, complaint) in [
        ("tar czPf out --transform s,^,../, hello", "outside its folder"),
        ("tar czPf out --transform s,^,@DIR@/escaped/, hello", "outside its folder"),
        ("mkdir z; cd z; zip -q ../out.zip ../hello; mv ../out.zip ../out", "outside its folder"),
        ("ln -s @DIR@ up; tar czf out up --transform s,^hello,up/escaped, hello", "the link up leads outside"),
        ("ln -s . here; ln -s here/.. above; tar czf out here above hello", "the link above leads outside"),
        ("mkfifo pipe; tar czf out pipe", "a device or a pipe"),
        ("truncate -s 65M big; tar czSf out big", "size limit"),
        ("tar czf - hello | head -c 60 >out", "can't unpack"),
    ] {
        refused(installed(&user, &binary(packed(&user, &server, &user.expand(script)))), complaint);
    }
    assert!(!user.path("escaped").exists());
    for folder in ["programs", "drafts"] {
        assert_eq!(user.state_dir().join("cache").join(folder).read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_source_is_built_once_for_each_commit_or_edit() {
    let user = Sandbox::new(Backend::BareMetal);
    let commit = |word: &str| {
        shell(&user, &format!("cd repo; echo echo {word} >main; git add main; git commit -qm x; git rev-parse HEAD"))
    };
    shell(&user, "git init -q -b main repo");
    let first = commit("one");
    shell(&user, "git -C repo tag -a -m x v1");
    commit("two");
    let build = ["cp main hello".to_owned(), user.expand("echo built >>@DIR@/builds")];
    let at = |reference: &str| json!({"source": {"repo": user.path("repo"), "ref": reference, "buildCmds": build}});
    let builds = || user.read("builds").lines().count();

    for (reference, word) in [("v1", "one"), (&first, "one"), ("main", "two"), ("main", "two")] {
        assert_eq!(installed(&user, &at(reference)).unwrap(), word);
    }
    assert_eq!(builds(), 2);
    commit("three");
    assert_eq!(attempt(&user, &at("main"), true).unwrap(), None);
    assert_eq!(installed(&user, &at("main")).unwrap(), "three");
    refused(installed(&user, &at("v9")), "no branch or tag `v9`");
    shell(&user, "mv repo gone");
    assert_eq!(installed(&user, &at("main")).unwrap(), "three");

    let folder = json!({"source": {"path": user.path("gone"), "buildCmds": build}});
    assert_eq!([installed(&user, &folder).unwrap(), installed(&user, &folder).unwrap()], ["three", "three"]);
    user.write("gone/main", "echo edited");
    assert_eq!((installed(&user, &folder).unwrap().as_str(), builds()), ("edited", 5));
    let broken = json!({"source": {"path": user.path("gone"), "buildCmds": ["printf 'no %s' compiler; exit 3"]}});
    refused(installed(&user, &broken), "no compiler");
}

#[test]
fn a_repository_with_sha256_ids_is_checked_out() {
    let user = Sandbox::new(Backend::BareMetal);
    let script = "git init -q --object-format=sha256 -b main repo; cd repo; echo echo one >main; git add main";
    let commit = shell(&user, &format!("{script}; git commit -qm x; git rev-parse HEAD"));
    assert_eq!(commit.len(), 64);
    let program = json!({"source": {"repo": user.path("repo"), "ref": commit, "buildCmds": ["cp main hello"]}});
    assert_eq!(installed(&user, &program).unwrap(), "one");
}

#[test]
fn a_private_releases_asset_is_fetched_through_the_api_and_only_github_sees_the_token() {
    let mut user = Sandbox::new(Backend::BareMetal);
    let storage = Server::empty();
    let stored = storage.serve("/blob", "echo private");
    let github = Server::new(move |request| {
        let header = |name: &str| request.headers.get(name).map_or("", String::as_str);
        match (request.path.as_str(), header("authorization"), header("accept")) {
            ("/api/v3/repos/acme/shop/releases/tags/v1", "Bearer token", _) => {
                let url = format!("http://{}/api/v3/repos/acme/shop/releases/assets/7", header("host"));
                Response::new(200, json!({"assets": [{"name": "hello", "url": url}]}).to_string())
            }
            ("/api/v3/repos/acme/shop/releases/assets/7", "Bearer token", "application/octet-stream") => {
                Response::new(302, "").with_header("location", &stored)
            }
            _ => Response::new(404, ""),
        }
    });
    let link = github.url("/acme/shop/releases/download/v1/hello");
    let program = binary(json!({"url": link, "sha256": sha256("echo private")}));
    user.set_env("GITHUB_TOKEN", "token");
    refused(installed(&user, &program), "404");
    assert!(github.requests().iter().all(|request| !request.headers.contains_key("authorization")));

    user.set_env("GITHUB_API_URL", github.url("/api/v3"));
    assert_eq!(installed(&user, &program).unwrap(), "private");
    assert!(!storage.requests()[0].headers.contains_key("authorization"));
}
