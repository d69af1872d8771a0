# Redis with a password and a volume, for each service that requires the interface `redis`.
configs:
  redis:
    image: ${REGISTRY:-localhost:5000}/debian-redis:local
    port: 6379
  redis_settings:
    content: |
      bind {{.service.host}}
      port {{.service.port}}
      dir {{quote .service.volumes.redis}}
      appendonly yes
      requirepass {{.secrets.redis_password}}

secrets:
  redis_password: {generate: {length: 32}}

volumes:
  redis:

services:
  cache:
    image: "{{.configs.redis.image}}"
    entrypoint: [redis-server, "{{.service.configs.redis_settings}}"]
    environment:
      REDISCLI_AUTH: "{{.secrets.redis_password}}"
    expose: ["{{.configs.redis.port}}"]
    configs: [redis_settings]
    volumes: [redis:/data]
    restart: always
    octocompose:
      health: [{tool: check-tcp, args: ["{{.service.port}}"], interval: 2s, failureThreshold: 30}]
      provides:
        cache:
          interface: redis
          data:
            host: "{{.endpoints.cache.host}}"
            port: "{{.endpoints.cache.port}}"
            password: "{{.secrets.redis_password}}"
            prefix: "{{.consumer.name}}:"
      actions:
        flush:
          description: Remove every key
          command: [redis-cli, -p, "{{.service.port}}", flushall]
