//! Follows docs/deploying.md, with the lab's names in place of the internet's.

use octo_tests::acme::{self, Pebble};
use octo_tests::{OwnServer, eventually_ok, repository, run};

use super::User;

/// The page's blocks in this language.
fn blocks(language: &str) -> Vec<String> {
    let page = std::fs::read_to_string(repository().join("docs/deploying.md")).unwrap();
    let fence = format!("```{language}\n");
    let after_fences = page.split(&fence).skip(1);
    after_fences.map(|rest| rest.split("```").next().unwrap().replace("@shop.example.com", "@server")).collect()
}

#[test]
fn the_manual_takes_a_compose_project_to_https_and_to_ci() {
    let [compose, production] = blocks("yaml").try_into().unwrap();
    let [encrypt, source, deploy, as_colleague, admit_ci, job] = blocks("sh").try_into().unwrap();
    let server = OwnServer::boot();
    let mut sandbox = server.sandbox().also(octo_tests::Backend::Docker);
    let programs = [server.ssh(), octo_tests::octoctl()].map(|program| program.parent().unwrap().display().to_string());
    sandbox.set_env("PATH", format!("{}:{}", programs.join(":"), std::env::var("PATH").unwrap()));
    let shell = |lines: &str| run(sandbox.program("sh").args(["-ec", lines])).ok();
    let shell_of = |user: &User, lines: &str| {
        let mut shell = sandbox.program("sh");
        shell.current_dir(user.dir()).env("HOME", user.dir().parent().unwrap()).env("OCTO_STATE_DIR", user.state_dir());
        run(shell.env("USER", user.name).envs(user.variables.clone()).args(["-ec", lines]))
    };
    let pebble = Pebble::start(&server.gateway(), [80, 443], acme::LONG);
    pebble.resolve_to(&server.address());
    let site = pebble.site(&format!("{}:443", server.address()), "shop.example.com");

    sandbox.write("compose.yaml", &compose);
    sandbox.write("dev.key", "not-the-real-key");
    let serve = "echo serving $(cat /version); cat /version /run/secrets/api_key >/tmp/index.html; exec httpd -f -p 8000 -h /tmp";
    sandbox.write("Dockerfile", &format!("FROM @BUSYBOX@\nCOPY version /\nSTOPSIGNAL SIGKILL\nCMD {serve}\n"));
    sandbox.write("version", "one ");
    shell("git init -q; git config user.name test; git config user.email test@example.test; mkdir charts");
    run(sandbox.program("cp").arg("-R").arg(repository().join("examples/charts/caddy")).arg("charts")).ok();
    let values = serde_json::json!({"image": acme::caddy_image(), "directory": pebble.directory(), "ca": pebble.ca()});
    let values = values.as_object().unwrap().iter().map(|(key, value)| format!("    {key}: {value}\n"));
    let production = production.replace("  caddy:\n", &format!("  caddy:\n{}", String::from_iter(values)));
    sandbox.write("octo.prod.yaml", &production);
    shell(&encrypt);
    shell(&source);
    shell(&deploy).lacks("warning");
    site.await_body("one the-real-key");
    assert_eq!(run(sandbox.program("git").args(["grep", "-e", "api_key: the-real"])).code, 1);

    shell(&admit_ci);
    sandbox.write("version", "two ");
    shell("git commit -am Two");
    let key = std::fs::read_to_string(sandbox.home().join("ci-key.txt")).unwrap();
    let ci = User::of(&sandbox, "ci");
    ci.check_out();
    shell_of(&ci, &job).exits(1).stderr_has("api_key");
    shell_of(&ci.with("SOPS_AGE_KEY", &key), &job).ok().stdout_has("1 service changed (web)");
    site.await_body("two the-real-key");

    let commit = shell("git rev-parse --short=12 HEAD").stdout;
    shell_of(&User::of(&sandbox, "colleague"), &as_colleague).ok().stdout_has("serving two").stdout_has(commit.trim());
    site.await_body("one the-real-key");

    server.reboot();
    eventually_ok("it serves again", || site.get("/").map_err(|cause| cause.to_string()));
    site.await_body("one the-real-key");
}
