//! Many idle processes, beside supervisord.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::{Backend, Running, Sandbox, spawn};

use crate::measure::*;

const SETTINGS: &str = "[supervisord]\nnodaemon=true\nsilent=true\nminfds=8192\nchildlogdir=%(here)s\n\
    [unix_http_server]\nfile=%(here)s/socket\n[supervisorctl]\nserverurl=unix://%(here)s/socket\n\
    [rpcinterface:supervisor]\nsupervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n";

pub fn run() {
    for count in [100, 1000] {
        let mut memory = [0.0; 2];
        let [floor, start, status, restart, their_start, their_status, their_restart] = medians(3, || {
            let (floor, ours, theirs) = (merely_spawn(count), octoctl(count), supervisord(count));
            memory = [ours.1, theirs.1];
            let ([a, b, c], [d, e, f]) = (ours.0, theirs.0);
            [floor, a, b, c, d, e, f]
        });
        let what = |measure: &str| format!("{count} processes: {measure}");
        compare(&what("until all run"), start, ("supervisord", their_start), Some(0.1));
        compare(&what("until all run"), start, ("merely spawning", floor), (count == 1000).then_some(1.4));
        compare(&what("`status`"), status, ("supervisord", their_status), Some(0.1));
        compare(&what("restart after a crash"), restart, ("supervisord", their_restart), Some(0.05));
        let [ours, theirs] = memory;
        ratio(
            &what("memory"),
            &format!("{ours:.1} MB"),
            &format!("supervisord {theirs:.1} MB"),
            ours / theirs,
            Some(0.5),
        );
    }
}

fn merely_spawn(count: usize) -> Duration {
    let began = Instant::now();
    let children: Vec<Child> = (0..count).map(|_| Command::new("sleep").arg("3600").spawn().unwrap()).collect();
    let took = began.elapsed();
    for mut child in children {
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    took
}

fn children(parent: u32) -> Vec<u32> {
    let listed = std::fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).unwrap_or_default();
    listed.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn is_sleep(pid: &u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "sleep\n")
}

/// From killing one of `parent`'s services until its successor's program runs.
fn restart_time(parent: u32) -> Duration {
    std::thread::sleep(Duration::from_secs(2));
    let crash = |victim: u32| {
        let before = children(parent);
        let began = Instant::now();
        kill(Pid::from_raw(victim as i32), Signal::SIGKILL).unwrap();
        until("it is restarted", || children(parent).last().is_some_and(|new| !before.contains(new) && is_sleep(new)));
        began.elapsed()
    };
    median(children(parent).into_iter().filter(is_sleep).take(3).map(crash))
}

fn octoctl(count: usize) -> ([Duration; 3], f64) {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(&services(count, |_| "command: [sleep, '3600'], restart: always".into()));
    let start = time_ours(&sandbox, "start --no-wait");
    assert_eq!(sandbox.processes().iter().filter(|(pid, _)| is_sleep(pid)).count(), count);
    let status = median((0..5).map(|_| time_ours(&sandbox, "status")));
    let service = sandbox.status().service("s0").instances[0].pid.unwrap();
    let restart = restart_time(figure(service, "status", "\nPPid:") as u32);
    ([start, status, restart], megabytes(our_processes(&sandbox)))
}

fn supervisord(count: usize) -> ([Duration; 3], f64) {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let program = |n| format!("[program:s{n}]\ncommand=sleep 3600\nautorestart=true\nstartsecs=0\n");
    let file = sandbox.write("supervisord.conf", &(SETTINGS.to_owned() + &(0..count).map(program).collect::<String>()));
    let began = Instant::now();
    let daemon: Running = spawn(sandbox.program("supervisord").arg("-c").arg(&file));
    until("all run", || Some(children(daemon.pid())).is_some_and(|all| all.len() == count && all.iter().all(is_sleep)));
    let start = began.elapsed();
    let control = || {
        let mut command = sandbox.program("supervisorctl");
        command.arg("-c").arg(&file).arg("status");
        command
    };
    until("it knows that", || control().output().unwrap().status.success());
    let status = median((0..5).map(|_| time(&mut control())));
    ([start, status, restart_time(daemon.pid())], megabytes([daemon.pid()]))
}
