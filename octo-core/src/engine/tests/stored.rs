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
async fn format_1_opens_whole_and_its_services_are_not_replaced() {
    let rig = Rig::new(Granularity::Replica);
    rig.write(&STACK.replace("VERSION", "one"));
    let deployment = rig.deployment().await;
    std::fs::create_dir_all(deployment.dir()).unwrap();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/engine/tests/stored/1")).unwrap().flatten()
    {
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
