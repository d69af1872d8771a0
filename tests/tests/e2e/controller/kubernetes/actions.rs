use octo_tests::controller::Installed;
use octo_tests::eventually;
use serde_json::Value;

use super::{assert_has, await_inside, stack, wait};

fn request(name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: octocompose.dev/v1alpha1\nkind: StackAction\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
    )
}

#[track_caller]
fn ended(installed: &Installed, name: &str, condition: &str) -> Value {
    wait(installed, &format!("condition={condition}"), &format!("stackaction/{name}"));
    installed.get(&format!("stackaction/{name}"))["status"].take()
}

#[test]
fn an_action_resource_runs_its_action_once() {
    let installed = Installed::new(1, "");
    let spec = r#"
        secrets: {password: {generate: {length: 16}}}
        services:
          db:
            <<: *idle
            environment: {PASSWORD: "{{.secrets.password}}"}
            octocompose:
              init: [{tool: run, args: [echo, ready]}]
              actions:
                note:
                  command: [sh, -c, 'echo "$$1" | tee -a /tmp/notes; echo $$PASSWORD', sh, "{{.params.text}}"]
                  params: {text: {default: nothing}}
                fail: {command: [sh, -c, "echo oh no; exit 4"], in: unit}
                hang: {command: [sh, -c, "echo hung >>/tmp/notes; sleep 3000"]}
    "#;
    let of_db = |name: &str, rest: &str| request(name, &format!("stack: shop, service: db, action: {rest}"));
    // Requests that come together with their Stack wait for it.
    let all = [
        stack("shop", spec),
        of_db("note", r#"note, params: {text: "a; b $(c)"}"#),
        of_db("fail", "fail"),
        of_db("unknown", "nite"),
        of_db("misspelt", "note, params: {test: x}"),
        request("lost", "stack: nowhere, service: db, action: note"),
    ];
    installed.apply(&all.concat()).ok();

    let note = ended(&installed, "note", "Complete");
    assert_eq!((&note["phase"], &note["exitCode"]), (&"Succeeded".into(), &0.into()));
    let password =
        installed.sandbox.kubectl(&["exec", "deployment/db", "--", "sh", "-c", "echo $PASSWORD"]).ok().stdout;
    let output = note["output"].as_str().unwrap();
    assert!(output.starts_with("a; b $(c)\n") && !output.contains(password.trim()), "{output}");
    let failed = ended(&installed, "fail", "Failed");
    assert_eq!((&failed["exitCode"], &failed["output"]), (&4.into(), &"oh no".into()));
    for (name, cause) in
        [("unknown", "did you mean `note`?"), ("misspelt", "no parameter `test`"), ("lost", "no Stack `nowhere`")]
    {
        assert_has(ended(&installed, name, "Failed")["message"].as_str().unwrap(), cause);
    }
    installed.apply(&of_db("note", "fail")).exits(1).stderr_has("it runs once");

    // A new leader repeats neither what has ended nor what was cut short.
    installed.apply(&of_db("hang", "hang")).ok();
    await_inside(&installed, "db", "cat /tmp/notes", "a; b $(c)\nhung");
    let first = installed.leader();
    installed.at_home(&["delete", "pod", &first, "--wait=false"]).ok();
    eventually("another pod leads", || installed.leader() != first);
    assert_eq!(ended(&installed, "hang", "Failed")["conditions"][1]["reason"], "Interrupted");
    installed.apply(&of_db("last", "note")).ok();
    ended(&installed, "last", "Complete");
    await_inside(&installed, "db", "cat /tmp/notes", "a; b $(c)\nhung\nnothing");
}
