//! `autostart` for processes on a server. A script stands in for `ssh`, since only this host has a systemd.

use octo_tests::{beside_systemd, eventually, run};

#[test]
fn the_servers_own_manager_brings_the_stack_back() {
    let Some(mut sandbox) = beside_systemd() else { return };
    let manager = ["XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"].map(|name| format!("{name}={}", std::env::var(name).unwrap()));
    let starts = super::processes_files::fake_server(&mut sandbox, &manager).join("starts");
    sandbox.script("serve", "echo up >>starts; exec sleep 600");
    sandbox.stack("octoctl: {host: 'ssh://far'}\nservices: {web: {command: [./serve]}}");
    sandbox.run("start").ok();
    sandbox.run("autostart enable").ok();
    let enabled = sandbox.run("autostart status --json").ok().json();
    let unit = std::fs::read_to_string(enabled["path"].as_str().unwrap()).unwrap();
    assert!(unit.contains("/server/.local/share/octocompose/programs/"), "{unit}");

    // A power cut, after which the caller's machine is gone too.
    sandbox.cut_power();
    std::fs::remove_file(sandbox.path("serve")).unwrap();
    std::fs::remove_dir_all(sandbox.state_dir()).unwrap();
    run(sandbox.program("systemctl").args(["--user", "start", enabled["unit"].as_str().unwrap()])).ok();
    eventually("it has started again", || std::fs::read_to_string(&starts).unwrap() == "up\nup\n");
    assert_eq!(sandbox.status().service("web").state, "running");
}
