# An etcd cluster that grows and shrinks with `octoctl scale etcd=N`. It has no TLS and no authentication.
configs:
  etcd:
    # Any image with etcd 3.4 or later and BusyBox.
    image: ${REGISTRY:-localhost:5000}/etcd:local
  etcd_script: {file: "{{.repos.files.etcd_script.path}}"}

# Unlike a config's own `file`, this is also found when the chart is included by its URL.
repos:
  files:
    etcd_script: {url: etcd.sh}

volumes:
  etcd:
    octocompose: {per_replica: true}

services:
  etcd:
    image: "{{.configs.etcd.image}}"
    entrypoint: [sh, "{{.service.configs.etcd_script}}"]
    command: [serve]
    environment:
      FOLDER: "{{.service.volumes.etcd}}"
      LISTEN: "{{.service.host}}"
      FIRST: "{{(index .endpoints.etcd.instances 0).host}}"
      SELF: "{{(index .endpoints.etcd.instances .service.replica).host}}"
    expose: [2379, 2380]
    configs: [etcd_script]
    volumes: [etcd:/data]
    restart: always
    octocompose:
      # Not /health: a member must count as started before there is a quorum, or a stopped cluster couldn't return.
      health: [{tool: check-tcp, args: ["2379"], interval: 2s, failureThreshold: 60}]
      provides:
        keys:
          interface: etcd
          data: {url: "http://{{.endpoints.etcd.host}}:2379"}
      actions:
        join:
          description: Add the new replica to the cluster
          command: [sh, "{{.service.configs.etcd_script}}", join]
          timeout: 2m
          on: [after-join]
        leave:
          description: Take the leaving replica out of the cluster
          command: [sh, "{{.service.configs.etcd_script}}", leave]
          timeout: 2m
          on: [before-leave]
        members:
          description: List the members
          command: [sh, "{{.service.configs.etcd_script}}", members]
