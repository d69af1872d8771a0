# A guestbook as plain processes. It needs only Linux and the Rust toolchain.
name: guestbook

configs:
  web:
    title: Guestbook

secrets:
  token: {generate: {length: 32}}

volumes:
  programs:
  entries:

# The source counts as part of each service: edit it, and `start` compiles it and replaces them.
x-source: &source [guestbook.rs]

services:
  compile:
    command: [rustc, --edition, "2024", guestbook.rs, --out-dir, "{{.service.volumes.programs}}"]
    environment: [RUSTUP_HOME]
    volumes: [programs:/programs]
    octocompose:
      inputs: *source

  store:
    command: ["{{.service.volumes.programs}}/guestbook", store, "{{.service.address}}"]
    expose: ["${STORE_PORT:-8081}"]
    environment:
      ENTRIES: "{{.service.volumes.entries}}/entries.txt"
      TOKEN: "{{.secrets.token}}"
    volumes: [programs:/programs, entries:/entries]
    restart: always
    depends_on:
      compile: {condition: service_completed_successfully}
    octocompose:
      inputs: *source
      health: [{tool: check-tcp, args: ["{{.service.port}}"]}]

  web:
    command: ["{{.service.volumes.programs}}/guestbook", web, "{{.service.address}}"]
    ports: ["127.0.0.1:${WEB_PORT:-8080}:80"]
    environment:
      TITLE: "{{.configs.web.title}}"
      STORE: "{{.endpoints.store.address}}"
      TOKEN: "{{.secrets.token}}"
    volumes: [programs:/programs]
    restart: always
    depends_on:
      store: {condition: service_healthy}
    octocompose:
      inputs: *source
      health: [{tool: check-server-url, args: ["http://127.0.0.1:{{.service.port}}/health"]}]
