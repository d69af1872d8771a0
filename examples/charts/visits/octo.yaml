# A page that stores each visit in PostgreSQL and counts it in Redis. It names no provider of either.
configs:
  visits:
    # Any image with BusyBox and psql.
    image: ${REGISTRY:-localhost:5000}/debian-postgres:local
    port: 8089
  visits_script: {file: "{{.repos.files.visits_script.path}}"}

# Unlike a config's own `file`, this is also found when the chart is included by its URL.
repos:
  files:
    visits_script: {url: visits.sh}

services:
  app:
    image: "{{.configs.visits.image}}"
    entrypoint: [sh, "{{.service.configs.visits_script}}"]
    command: [serve]
    environment:
      LISTEN: "{{.service.address}}"
      PGHOST: "{{.relations.sql.host}}"
      PGPORT: "{{.relations.sql.port}}"
      PGDATABASE: "{{.relations.sql.database}}"
      PGUSER: "{{.relations.sql.user}}"
      PGPASSWORD: "{{.relations.sql.password}}"
      CACHE_HOST: "{{.relations.cache.host}}"
      CACHE_PORT: "{{.relations.cache.port}}"
      CACHE_PASSWORD: "{{.relations.cache.password}}"
      CACHE_PREFIX: "{{.relations.cache.prefix}}"
    ports: ["127.0.0.1:{{.configs.visits.port}}:8080"]
    configs: [visits_script]
    restart: always
    octocompose:
      requires:
        sql: {interface: postgres}
        cache: {interface: redis}
      init: [{tool: run, args: [migrate]}]
      health: [{tool: check-tcp, args: ["{{.service.port}}"], interval: 2s, failureThreshold: 30}]
      actions:
        sql:
          description: Run a statement in the application's database
          command: [sh, "{{.service.configs.visits_script}}", sql, "{{.params.statement}}"]
          params:
            statement: {description: The SQL}
