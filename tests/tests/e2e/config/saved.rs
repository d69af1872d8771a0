//! Files as people save them.

use super::{sandbox, show};

const FILES: [(&str, &str); 5] = [
    (
        "octo.yaml",
        "include: [{url: ./base.toml}, {url: ./site.json}]\nservices:\n  app:\n    env_file: app.env\n    command:\n      - |\n        one\n        zwölf\n",
    ),
    ("base.toml", "[services.app]\nimage = \"app:${TAG}\"\nuser = \"\"\"\nzwölf\"\"\"\n"),
    ("site.json", "{\n\t\"services\": {\"app\": {\"labels\": {\"a\": \"é\"}}}\n}\n"),
    (".env", "TAG=7\n"),
    ("app.env", "FIRST=1\nLINES=\"a\nb\"\nLAST=zwölf\n"),
];

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

#[test]
fn marks_line_ends_and_utf16_change_nothing() {
    let load = |save: fn(&str) -> Vec<u8>| {
        let sandbox = sandbox();
        for (name, text) in FILES {
            sandbox.write_bytes(name, &save(text));
        }
        show(&sandbox).ok().json()["services"].take()
    };
    let clean = load(|text| text.into());
    assert_eq!(clean["app"]["image"], "app:7");
    assert_eq!(clean["app"]["environment"]["LINES"], "a\nb");
    assert_eq!(load(|text| format!("\u{feff}{text}").into()), clean, "a byte order mark");
    assert_eq!(load(|text| text.replace('\n', "\r\n").into()), clean, "CRLF");
    assert_eq!(load(|text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes)), clean, "UTF-16, little-endian");
    assert_eq!(load(|text| utf16(text, u16::to_be_bytes)), clean, "UTF-16, big-endian");
}

#[test]
fn what_cannot_be_read_names_its_line_and_cause() {
    let sandbox = sandbox();
    for (bytes, place, cause) in [
        (&b"services:\n  app:\n    image: zw\xf6lf\n"[..], "octo.yaml:3", "UTF-8"),
        (b"services:\n\tapp:\n\t\timage: app\n", "octo.yaml:2", "tab"),
        (b"services:\n  app: {image: a}\n  app: {image: b}\n", "octo.yaml:3", "app"),
    ] {
        sandbox.write_bytes("octo.yaml", bytes);
        show(&sandbox).exits(2).stderr_has(place).stderr_has(cause);
    }
}

#[test]
fn a_stack_runs_from_a_folder_with_spaces_and_accents() {
    let mut sandbox = sandbox();
    sandbox.set_env("OCTO_STATE_DIR", sandbox.state_dir().join("mein Zustand é"));
    sandbox.write("Mes données/le mot.txt", "bonjour");
    let stack = r#"
        configs: {word: {file: le mot.txt}}
        services: {job: {command: [cat, "{{.service.configs.word}}"], configs: [word], octocompose: {job: changed}}}
    "#;
    sandbox.write("Mes données/octo.yaml", stack);
    sandbox.run_args(&["-c", "Mes données/octo.yaml", "start"]).ok();
    sandbox.run_args(&["-c", "Mes données/octo.yaml", "logs"]).ok().stdout_has("bonjour");
}

#[test]
fn names_cannot_reach_into_paths_or_the_terminal() {
    let sandbox = sandbox();
    for section in ["services", "volumes", "secrets", "networks"] {
        for name in ["../up", "a/b", "..", "a b", r"red\e[31m", r"a\nb"] {
            sandbox.stack(&format!("{section}: {{\"{name}\": {{}}}}"));
            show(&sandbox).exits(2).stderr_has("octo.yaml:1").lacks("\x1b");
        }
    }
    sandbox.write_bytes("octo.yaml", b"services: {app: {image: a, \"\\e]0;title\\a\": b}} # \x1b[2J");
    show(&sandbox).exits(2).lacks("\x1b").lacks("\x07");
}
