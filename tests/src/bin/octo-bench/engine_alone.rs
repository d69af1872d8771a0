//! What Docker itself takes for the containers of the `compose` benchmark. No client can be faster.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use octo_tests::{Backend, Sandbox, lab};
use serde_json::{Value, json};

/// The answer's body. HTTP/1.0 has the engine end it by closing.
fn post(path: &str, body: &Value) -> String {
    let mut engine = UnixStream::connect(lab::DOCKER_HOST.trim_start_matches("unix://")).unwrap();
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let length = body.len();
    write!(engine, "POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}")
        .unwrap();
    let mut answer = String::new();
    engine.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.split(' ').nth(1).unwrap().starts_with('2'), "{path}: {answer}");
    body.to_owned()
}

fn id_in(answer: &str) -> String {
    serde_json::from_str::<Value>(answer).unwrap()["Id"].as_str().unwrap().to_owned()
}

/// How long it takes to make a network, and then `work`. That gets a function which runs the container of a number.
fn time_in_network(work: impl FnOnce(&(dyn Fn(usize) -> String + Sync))) -> Duration {
    let sandbox = Sandbox::new(Backend::Docker);
    let name = sandbox.project();
    let container = json!({"Image": lab::busybox(), "Cmd": ["sleep", "3600"], "HostConfig": {"NetworkMode": name}});
    let began = Instant::now();
    post("/networks/create", &json!({"Name": name}));
    work(&|number| {
        let id = id_in(&post(&format!("/containers/create?name={name}-{number}"), &container));
        post(&format!("/containers/{id}/start"), &Value::Null);
        id
    });
    began.elapsed()
}

/// Each container runs one check before the next is made.
pub fn chain(count: usize) -> Duration {
    time_in_network(|run| {
        for id in (0..count).map(run) {
            let check =
                id_in(&post(&format!("/containers/{id}/exec"), &json!({"Cmd": ["true"], "AttachStdout": true})));
            post(&format!("/exec/{check}/start"), &json!({}));
        }
    })
}

pub fn side_by_side(count: usize) -> Duration {
    time_in_network(|run| {
        std::thread::scope(|threads| (0..count).for_each(|number| drop(threads.spawn(move || run(number)))))
    })
}
