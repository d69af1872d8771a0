# PostgreSQL, with a database and a role for each service that requires the interface `postgres`.
configs:
  postgres:
    image: ${REGISTRY:-localhost:5000}/debian-postgres:local
    port: 5432
  postgres_script: {file: "{{.repos.files.postgres_script.path}}"}

# Unlike a config's own `file`, this is also found when the chart is included by its URL.
repos:
  files:
    postgres_script: {url: postgres.sh}

secrets:
  postgres_password: {generate: {length: 32}}

volumes:
  postgres:

# Each consumer has a password of its own, which tells nothing of the others'.
x-password: &password '{{printf "%s/%s" .secrets.postgres_password .consumer.name | sha256sum}}'

services:
  db:
    image: "{{.configs.postgres.image}}"
    entrypoint: [sh, "{{.service.configs.postgres_script}}"]
    command: [serve]
    environment:
      FOLDER: "{{.service.volumes.postgres}}"
      LISTEN: "{{.service.host}}"
      PGHOST: '{{.service.host | replace "0.0.0.0" "127.0.0.1"}}'
      PGPORT: "{{.service.port}}"
      PGUSER: postgres
      PGPASSWORD: "{{.secrets.postgres_password}}"
    expose: ["{{.configs.postgres.port}}"]
    configs: [postgres_script]
    volumes: [postgres:/data]
    restart: always
    # SIGTERM would wait for every client to leave.
    stop_signal: SIGINT
    healthcheck:
      test: [CMD, sh, "{{.service.configs.postgres_script}}", check]
      interval: 2s
      timeout: 10s
      start_period: 2m
    octocompose:
      provides:
        sql:
          interface: postgres
          data:
            host: "{{.endpoints.db.host}}"
            port: "{{.endpoints.db.port}}"
            database: "{{.consumer.name}}"
            user: "{{.consumer.name}}"
            password: *password
          joined:
            - tool: run
              args: [create-database, "{{.consumer.name}}"]
              env: {PGHOST: "{{.endpoints.db.host}}", PGPORT: "{{.endpoints.db.port}}", ROLE_PASSWORD: *password}
      actions:
        backup:
          description: Dump every consumer's database to backups/NAME in the volume
          command: [sh, "{{.service.configs.postgres_script}}", backup, "{{.params.name}}"]
          params:
            name: {default: latest, description: An earlier backup of this name is replaced}
        restore:
          description: Put back the tables of a backup
          command: [sh, "{{.service.configs.postgres_script}}", restore, "{{.params.name}}"]
          params:
            name: {default: latest, description: The name that `backup` was given}
