//! What earlier releases stored. A folder under `stored` is never changed; a new format adds another.

use super::*;

const STACK: &str = "
        secrets: {key: {generate: {length: 16}}}
        volumes: {data: }
        configs: {motd: {content: 'hello {{.secrets.key}}'}}
        services:
          db:
            <<: *quick
            environment: {V: '{{.secrets.key}}'}
            volumes: ['data:/data']
            configs: [motd]
            restart: always
            octocompose:
              init: [{tool: run, args: [echo, migrated], irreversible: true}]
              actions: {backup: {command: [echo, saved, '{{.service.volumes.data}}']}}
          web: {<<: *quick, environment: {V: VERSION}, depends_on: [db], scale: 2}";

#[tokio::test]
async fn every_format_opens_whole_and_its_services_are_not_replaced() {
    for format in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/engine/tests/stored")).unwrap() {
        assert_opens_whole(&format.unwrap().path()).await;
    }
}

async fn assert_opens_whole(folder: &std::path::Path) {
    let rig = Rig::new(Granularity::Replica);
    rig.write(&STACK.replace("VERSION", "one"));
    let deployment = rig.deployment().await;
    std::fs::create_dir_all(deployment.dir()).unwrap();
    for file in std::fs::read_dir(folder).unwrap().flatten() {
        let text = std::fs::read_to_string(file.path()).unwrap().replace("@ROOT@", rig.root.path().to_str().unwrap());
        std::fs::write(deployment.dir().join(file.file_name()), text).unwrap();
    }

    assert_eq!(rig.engine().deployments()[0].dir, rig.dir());
    let history = deployment.history().await.unwrap();
    assert_eq!((history.current, history.revisions.len(), history.actions[0].output.as_str()), (Some(2), 2, "saved"));
    assert!(history.revisions[0].migrations[0].irreversible);
    assert_eq!(deployment.diff(1, 2).await.unwrap()[0].path, "services.web.environment.V");
    deployment.rollback(None, &ApplyOptions::default()).await.unwrap();
    assert_eq!(rig.versions("db"), ["N6wjEcUfQ7xJq6h1"]);
    assert_eq!(rig.versions("web"), ["one", "one"]);
    rig.assert_settled().await;
}

#[tokio::test]
async fn large_content_is_stored_once_and_goes_with_its_last_revision() {
    let rig = Rig::new(Granularity::Replica);
    let text = "configs: {big: {file: big.txt}}
        x-user: &user {<<: *quick, configs: [big]}
        services: {a: *user, b: *user, c: *user}";
    let stored_bytes = async || -> u64 {
        let files = std::fs::read_dir(rig.deployment().await.dir()).unwrap().flatten();
        files.map(|file| file.metadata().unwrap().len()).sum()
    };
    for letter in ["x", "y", "z"] {
        std::fs::write(rig.dir().join("big.txt"), letter.repeat(200_000)).unwrap();
        rig.write(text);
        let stack = std::fs::read_to_string(rig.dir().join("octo.yaml")).unwrap();
        std::fs::write(rig.dir().join("octo.yaml"), stack.replace("timeout: 1m", "history: 2")).unwrap();
        rig.try_start(&ApplyOptions::default()).await.unwrap();
    }
    assert!((400_000..600_000).contains(&stored_bytes().await), "{}", stored_bytes().await);
    rig.rollback(false).await.unwrap();
    assert_eq!(rig.backend.running("a")[0].files[0].content, "y".repeat(200_000).into_bytes());
}

#[tokio::test]
async fn another_operators_options_replace_nothing() {
    let rig = Rig::new(Granularity::Replica);
    rig.start("services: {web: *quick}").await;
    let options = "octocompose: {kubernetes: {service_account: web}}";
    assert_eq!(rig.start(&format!("services: {{web: {{<<: *quick, {options}}}}}")).await, NOTHING);
}
