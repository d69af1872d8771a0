# HTTPS with automatic certificates, for each service that requires the interface `ingress` with a `host`.
#
# Caddy closes kept connections when its settings change, even in a reload. So `caddy`, which holds the clients, knows
# no consumer, and asks `caddy-sites` where each request goes. Only that one is replaced when consumers change.
include:
  - url: settings.yaml
  - url: sites.yaml

configs:
  caddy:
    # Any image with Caddy 2.6 or later on its PATH.
    image: caddy:2
    # The address on which the two ports are published. Empty means all.
    listen: ""
    http_port: 80
    https_port: 443
    # Where `caddy-sites` listens. It isn't published.
    sites_port: 2020
    email: ""
    directory: https://acme-v02.api.letsencrypt.org/directory
    # The PEM text of an authority to trust for the directory, if the system's don't cover it.
    ca: ""
  caddy_ca: {content: "{{.configs.caddy.ca}}\n"}

volumes:
  caddy:

services:
  caddy:
    image: "{{.configs.caddy.image}}"
    entrypoint: [caddy, run, --adapter, caddyfile, --config, "{{.service.configs.caddy_settings}}"]
    environment:
      XDG_DATA_HOME: "{{.service.volumes.caddy}}"
      XDG_CONFIG_HOME: "{{.service.volumes.caddy}}"
    ports:
      - {name: http, target: 80, published: "{{.configs.caddy.http_port}}", host_ip: "{{.configs.caddy.listen}}"}
      - {name: https, target: 443, published: "{{.configs.caddy.https_port}}", host_ip: "{{.configs.caddy.listen}}"}
    configs: [caddy_settings, caddy_ca]
    volumes: [caddy:/data]
    restart: always
    octocompose:
      health: [{tool: check-tcp, args: ["{{.service.ports.http}}"], interval: 2s, failureThreshold: 30}]
      kubernetes: {service_type: LoadBalancer}

  caddy-sites:
    image: "{{.configs.caddy.image}}"
    entrypoint: [caddy, run, --config, "{{.service.configs.caddy_sites}}"]
    environment:
      # It has nothing to keep, and must not tidy up the folder of the user's own Caddy.
      XDG_DATA_HOME: "{{.service.configs.caddy_sites}}.data"
    expose: ["{{.configs.caddy.sites_port}}"]
    configs: [caddy_sites]
    # So that starting a consumer starts both.
    depends_on: [caddy]
    restart: always
    deploy: {update_config: {order: start-first}}
    octocompose:
      health: [{tool: check-tcp, args: ["{{.service.port}}"], interval: 2s, failureThreshold: 30}]
      provides:
        sites: {interface: ingress}
