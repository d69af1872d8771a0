# Between them these services use every key that Docker 20.10 can honour on an ordinary host.
x-base: &base
  image: "@BUSYBOX@"
  command: [sleep, "600"]
  stop_grace_period: 0s

services:
  process:
    <<: *base
    entrypoint: [/bin/env, FROM_ENTRYPOINT=1]
    environment: {PLAIN: a b, DOLLAR: "x$$y", EMPTY: "", UNSET_HERE: null}
    env_file: extra.env
    user: "65534:65534"
    group_add: ["20", root]
    working_dir: /tmp
    hostname: box
    domainname: example.test
    labels: {org.example.tier: back}
    init: true
    tty: true
    stdin_open: true
    stop_signal: SIGINT
    restart: on-failure:3
    healthcheck: {test: "true", interval: 1s, timeout: 30s, retries: 5, start_period: 1m}
    logging: {driver: json-file, options: {max-size: 1m, max-file: "2"}}
    container_name: "@PROJECT@-named"

  confined:
    <<: *base
    read_only: true
    cap_add: [NET_ADMIN]
    cap_drop: [MKNOD, CHOWN]
    security_opt: ["no-new-privileges:true", systempaths=unconfined, seccomp=seccomp.json]
    sysctls: {net.core.somaxconn: 512}
    ulimits: {nproc: 4096, nofile: {soft: 512, hard: 1024}}
    devices: ["/dev/null:/dev/void:rw", /dev/zero]
    device_cgroup_rules: ["c 1:3 mr"]
    cgroup: host
    ipc: shareable
    userns_mode: host
    runtime: runc
    isolation: default
    oom_score_adj: 500
    shm_size: 16m
    restart: unless-stopped
    healthcheck: {disable: true}

  limited:
    <<: *base
    network_mode: none
    cpus: 0.5
    cpu_shares: 512
    cpuset: "0"
    mem_limit: 64m
    mem_reservation: 32m
    memswap_limit: 128m
    mem_swappiness: 10
    pids_limit: 100
    blkio_config: {weight: 300}
    # Not in `stored`: Docker 20.10 can't pass such a mount on through `volumes_from`.
    volumes: [{type: tmpfs, target: /small, tmpfs: {size: 2m, mode: 0o700}}]

  deployed:
    <<: *base
    network_mode: host
    uts: host
    cpu_period: 100000
    cpu_quota: 50000
    deploy:
      replicas: 2
      resources: {limits: {memory: 48m, pids: 50}, reservations: {memory: 16m}}
      restart_policy: {condition: on-failure, max_attempts: 2}

  stored:
    <<: *base
    network_mode: bridge
    tmpfs: [/run, "/scratch:size=1m,mode=1777"]
    volumes:
      - data:/data
      - data:/readable:ro
      - /anonymous
      - ./made:/made:ro
      - {type: bind, source: ., target: /strict, bind: {create_host_path: false, propagation: rprivate}}
      - {type: volume, source: memory, target: /memory, volume: {nocopy: true}}

  connected:
    <<: *base
    ports:
      - "80"
      - "127.0.0.1:@PORT@:81"
      - "127.0.0.1::82-83/udp"
      - {name: admin, target: 84, host_ip: 127.0.0.1}
    expose: [90-91, 92/udp]
    dns: [127.0.0.53]
    dns_opt: [use-vc]
    dns_search: [example.test]
    extra_hosts: ["one=192.0.2.1", "two:2001:db8::2", "outer:host-gateway"]
    links: ["confined:friend"]
    networks:
      default: {aliases: [front]}
      back: {priority: 10, ipv4_address: "@SUBNET@.10", mac_address: "02:42:ac:11:65:43"}

  sharing:
    <<: *base
    network_mode: service:connected
    ipc: service:confined
    pid: service:confined
    volumes_from: [stored]

networks:
  back:
    internal: true
    attachable: true
    driver: bridge
    driver_opts: {com.docker.network.driver.mtu: 1400}
    labels: {org.example.zone: back}
    ipam:
      config: [{subnet: "@SUBNET@.0/24", gateway: "@SUBNET@.1", aux_addresses: {printer: "@SUBNET@.5"}}]

volumes:
  data: {labels: {org.example.backup: daily}}
  memory: {driver: local, driver_opts: {type: tmpfs, device: tmpfs, o: size=1m}}
