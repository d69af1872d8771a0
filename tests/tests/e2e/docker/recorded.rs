//! Engines that the lab lacks, played by a server with their answers: Podman 5.5, and a recent Docker.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use octo_core::event::{Progress, Reporter};
use octo_core::operator::{Operator, OperatorFactory, Prepare, PrepareMode, UnitSpec};
use octo_op_docker::Docker;
use octo_tests::http::{Request, Response, Server};
use octo_tests::{Backend, Sandbox};
use serde_json::{Value, json};

/// An engine on which every container can be made, and whose only one is `other`.
fn engine(component: &str, api: &str, other: Value) -> Server {
    let version = json!({"ApiVersion": api, "Components": [{"Name": component, "Version": "0"}]});
    Server::new(move |request| {
        let answer = match request.path.split('?').next().unwrap() {
            "/version" => version.clone(),
            "/containers/json" => json!([{"Id": "other", "Names": ["/other"], "State": "running",
                "Labels": other["Config"]["Labels"], "Ports": [{"PrivatePort": 80, "PublicPort": 8000, "Type": "tcp"}]}]),
            "/containers/other/json" => other.clone(),
            "/containers/octocompose-store/json" => json!({"Id": "store"}),
            "/containers/create" => json!({"Id": "new", "Warnings": ["Limitation discarded."]}),
            "/networks" => json!([{"Name": "front"}, {"Name": "back"}]),
            "/volumes/create" => json!({"Name": "files", "Driver": "local", "Mountpoint": "/volume", "Labels": {},
                "Scope": "local", "Options": {}}),
            "/images/app/json" => json!({"Id": "sha256:1"}),
            "/images/create" => json!({"status": "done"}),
            _ if request.method == "HEAD" => return Response::new(404, ""),
            _ if request.method == "GET" => return Response::new(404, r#"{"message": "no such thing"}"#),
            _ => return Response::new(204, ""),
        };
        Response::new(200, answer.to_string())
    })
}

async fn open(sandbox: &Sandbox, engine: &Server, reporter: Reporter) -> Arc<dyn Operator> {
    let mut context = sandbox.context();
    context.keys.insert("host".into(), format!("tcp://127.0.0.1:{}", engine.port()).into());
    context.reporter = reporter;
    Docker::new().open(&context).await.unwrap()
}

fn unit(service: Value) -> UnitSpec {
    let networks = json!({"front": {"name": "front"}, "back": {"name": "back"}});
    let identity = json!({"name": "app-1", "service": "app"});
    serde_json::from_value(json!({"identity": identity, "service": service, "networks": networks})).unwrap()
}

fn last_created(engine: &Server) -> Value {
    let is_create = |request: &Request| request.path.starts_with("/containers/create");
    serde_json::from_str(&engine.requests().into_iter().rfind(is_create).unwrap().body).unwrap()
}

#[tokio::test]
async fn podmans_own_health_statuses_are_understood() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    for status in ["stopped", "reset"] {
        let labels = json!({"com.docker.compose.project": sandbox.project(), "com.docker.compose.service": "db",
            "com.docker.compose.oneoff": "False", "com.docker.compose.container-number": "1"});
        let state = json!({"Status": "running", "Health": {"Status": status}});
        let engine =
            engine("Podman Engine", "1.41", json!({"Id": "other", "State": state, "Config": {"Labels": labels}}));
        let units = open(&sandbox, &engine, Reporter::default()).await.observe().await.unwrap();
        assert_eq!(units[0].identity.service, "db");
        assert_ne!(units[0].instances[0].health, octo_core::operator::Health::Healthy);
    }
}

#[tokio::test]
async fn podman_gets_one_port_of_a_range_and_its_secrets_as_mounts() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let engine = engine("Podman Engine", "1.41", Value::Null);
    let ports = [80, 81].map(|target| json!({"target": target, "published": "8000-8005"}));
    let mut unit = unit(json!({"image": "app", "ports": ports}));
    let mut file = octo_core::operator::UnitFile::default();
    file.path = "/run/secrets/word".into();
    unit.files.push(file);
    open(&sandbox, &engine, Reporter::default()).await.apply(&unit).await.unwrap();
    let host = &last_created(&engine)["HostConfig"];
    assert_eq!(host["PortBindings"]["80/tcp"][0]["HostPort"], "8001");
    assert_eq!(host["PortBindings"]["81/tcp"][0]["HostPort"], "8002");
    assert_eq!(host["Mounts"][0]["Target"], "/run/secrets/word");
}

#[tokio::test]
async fn a_mounted_image_is_pulled_first_and_the_engines_warnings_are_told() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let engine = engine("Engine", "1.51", Value::Null);
    let (reporter, mut progress) = Reporter::stream();
    let operator = open(&sandbox, &engine, reporter).await;
    let unit = unit(json!({"image": "app", "volumes": [{"type": "image", "source": "assets:2", "target": "/assets"}]}));
    operator.begin(std::slice::from_ref(&unit)).await.unwrap();
    let pull = engine.requests().into_iter().find(|request| request.path.starts_with("/images/create")).unwrap();
    assert!(pull.path.contains("fromImage=assets") && pull.path.contains("tag=2"), "{pull:?}");

    operator.apply(&unit).await.unwrap();
    drop(operator);
    let mut told = std::iter::from_fn(|| progress.next().now_or_never().flatten());
    let first = told.find(|it| !matches!(it, Progress::Effect(_)));
    let Some(Progress::Warning(warning)) = first else { panic!("no warning") };
    assert!(warning.message().ends_with("app-1: Limitation discarded."), "{warning:?}");
}

/// An engine that refuses to tell its events, and has an old image `app` with a digest.
fn engine_behind_a_proxy(component: &str) -> Server {
    let version = json!({"ApiVersion": "1.41", "Components": [{"Name": component, "Version": "0"}]});
    let image = json!({"Id": "sha256:1", "Created": "2020-01-01T00:00:00Z", "RepoTags": ["app:latest"],
        "RepoDigests": ["app@sha256:2"]});
    Server::new(move |request| match request.path.split('?').next().unwrap() {
        "/version" => Response::new(200, version.to_string()),
        "/images/app/json" => Response::new(200, image.to_string()),
        "/images/create" => Response::new(200, "{}"),
        "/events" => Response::new(403, "forbidden"),
        _ if request.method == "GET" => Response::new(404, r#"{"message": "no such thing"}"#),
        _ => Response::new(201, ""),
    })
}

fn request(sandbox: &Sandbox, mode: PrepareMode) -> Prepare {
    let service = json!({"image": "app", "build": {"context": sandbox.path("app")}});
    serde_json::from_value(json!({"name": "app", "service": service, "mode": mode})).unwrap()
}

#[tokio::test]
async fn without_events_a_digest_tells_of_a_pull_on_docker_but_not_on_podman() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.write("app/Dockerfile", "FROM scratch");
    let podman = engine_behind_a_proxy("Podman Engine");
    let operator = open(&sandbox, &podman, Reporter::default()).await;
    let looked = operator.prepare(&request(&sandbox, PrepareMode::Look), &Reporter::default()).await.unwrap();
    assert_eq!(looked.pending.as_deref(), Some("build"));

    let docker = engine_behind_a_proxy("Engine");
    let operator = open(&sandbox, &docker, Reporter::default()).await;
    let (reporter, mut progress) = Reporter::stream();
    operator.prepare(&request(&sandbox, PrepareMode::Ensure), &reporter).await.unwrap();
    drop(reporter);
    let Some(Progress::Warning(warning)) = progress.next().await else { panic!("no warning") };
    assert!(warning.message().contains("may lack the last changes"), "{warning:?}");
}

#[tokio::test]
async fn without_events_our_own_pull_dates_an_image() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let engine = engine_behind_a_proxy("Engine");
    let operator = open(&sandbox, &engine, Reporter::default()).await;
    let pending = async |mode| operator.prepare(&request(&sandbox, mode), &Reporter::default()).await.unwrap().pending;
    sandbox.write("app/Dockerfile", "FROM scratch");
    assert_eq!(pending(PrepareMode::Pull).await, None);
    assert_eq!(pending(PrepareMode::Look).await, None);
    // Files get their times from a clock that may lag by a tick.
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    sandbox.write("app/edit", "");
    assert_eq!(pending(PrepareMode::Look).await.as_deref(), Some("build"));
}
