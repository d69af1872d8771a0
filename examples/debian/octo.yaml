# Redis, PostgreSQL and nginx from Debian's packages. Only --operator changes for Docker and Kubernetes.
name: debian

octoctl:
  operator: baremetal

configs:
  site:
    greeting: Hello from nginx
  nginx: {file: nginx.conf, template: true}
  postgres: {file: postgres.sh}
  redis:
    content: |
      bind {{.service.host}}
      port {{.service.port}}
      dir {{quote .service.volumes.cache}}
      appendonly yes
      requirepass {{.secrets.cache_password}}

secrets:
  cache_password: {generate: {length: 32}}
  db_password: {generate: {length: 32}}

volumes:
  cache:
  db:
  scratch:

services:
  cache:
    image: ${REGISTRY:-localhost:5000}/debian-redis:local
    entrypoint: [redis-server, "{{.service.configs.redis}}"]
    environment:
      REDISCLI_AUTH: "{{.secrets.cache_password}}"
    expose: ["${CACHE_PORT:-6380}"]
    configs: [redis]
    volumes: [cache:/data]
    restart: always
    octocompose:
      health: [{tool: check-tcp, args: ["{{.service.port}}"], interval: 2s, failureThreshold: 30}]

  db:
    image: ${REGISTRY:-localhost:5000}/debian-postgres:local
    entrypoint: [sh, "{{.service.configs.postgres}}"]
    command: ["{{.service.volumes.db}}", "{{.service.host}}"]
    environment:
      PGHOST: 127.0.0.1
      PGPORT: "{{.service.port}}"
      PGUSER: postgres
      PGPASSWORD: "{{.secrets.db_password}}"
    expose: ["${DB_PORT:-5440}"]
    configs: [postgres]
    volumes: [db:/data]
    restart: always
    healthcheck: {test: [CMD, pg_isready], interval: 2s, timeout: 10s, start_period: 2m}

  schema:
    image: ${REGISTRY:-localhost:5000}/debian-postgres:local
    # On Kubernetes a Service can lag a moment behind its ready pod.
    entrypoint: [sh, -c, 'until pg_isready --quiet; do sleep 0.2; done; exec psql --command "$$0"']
    command: [CREATE TABLE IF NOT EXISTS notes (body text NOT NULL)]
    environment:
      PGHOST: "{{.endpoints.db.host}}"
      PGPORT: "{{.endpoints.db.port}}"
      PGUSER: postgres
      PGPASSWORD: "{{.secrets.db_password}}"
    depends_on:
      db: {condition: service_healthy}

  web:
    image: ${REGISTRY:-localhost:5000}/debian-nginx:local
    entrypoint: [/usr/sbin/nginx, -e, stderr, -c, "{{.service.configs.nginx}}", -p, '{{.service.volumes.scratch}}']
    ports: ["127.0.0.1:${WEB_PORT:-8088}:80"]
    configs: [nginx]
    volumes: [scratch:/scratch]
    restart: always
    depends_on:
      cache: {condition: service_healthy}
      schema: {condition: service_completed_successfully}
    octocompose:
      health: [{tool: check-server-url, args: ["http://127.0.0.1:{{.service.port}}/"], interval: 2s, failureThreshold: 30}]
