# Each task registers `result`, and fails unless it has `changed` as its variable `changes` says.
- hosts: localhost
  connection: local
  gather_facts: false
  module_defaults:
    community.docker.docker_compose_v2: &project {project_src: "{{ playbook_dir }}"}
    community.docker.docker_compose_v2_pull: *project
    community.docker.docker_compose_v2_exec: *project
    community.docker.docker_compose_v2_run: *project
  tasks:
    - &up
      name: a check of the first start
      community.docker.docker_compose_v2: {}
      register: result
      failed_when: result is failed or result.changed != changes
      check_mode: true
      vars: {changes: true}
    - ansible.builtin.assert: {that: "result.containers == []"}
    - <<: *up
      name: the first start
      community.docker.docker_compose_v2: {wait: true}
      check_mode: false
    - ansible.builtin.assert:
        that:
          - result.containers | map(attribute='Service') | sort == ['db', 'web']
          - result.containers | map(attribute='State') | unique == ['running']
          - result.images | length > 0
    - {<<: *up, name: a check of nothing, vars: {changes: false}}
    - {<<: *up, name: nothing, check_mode: false, vars: {changes: false}}
    - <<: *up
      name: a pull that brings nothing
      community.docker.docker_compose_v2: {pull: always}
      check_mode: false
      vars: {changes: false}

    - ansible.builtin.copy: {dest: "{{ playbook_dir }}/.env", content: "WORD=second\n"}
    - {<<: *up, name: a check of an edit}
    - &word
      community.docker.docker_compose_v2_exec: {service: web, argv: [sh, -c, 'echo $WORD'], tty: false}
      register: result
      failed_when: result is failed or result.stdout != word
      vars: {word: first}
    - <<: *up
      name: an edit that may replace nothing
      community.docker.docker_compose_v2: {recreate: never}
      check_mode: false
      vars: {changes: false}
    - {<<: *up, name: the edit, check_mode: false}
    - {<<: *word, vars: {word: second}}
    - {<<: *up, name: a new count, community.docker.docker_compose_v2: {scale: {web: 2}}, check_mode: false}
    - ansible.builtin.assert: {that: "result.containers | length == 3"}
    - {<<: *up, name: replaced, community.docker.docker_compose_v2: {recreate: always}, check_mode: false}

    - community.docker.docker_compose_v2_run:
        {service: web, argv: [sh, -c, 'echo $WORD $OWN; exit 4'], env: {OWN: own}, cleanup: true, tty: false}
      register: result
      failed_when: result.rc != 4 or result.stdout != 'second own'
    - community.docker.docker_compose_v2_pull: {policy: always}
      register: result
      failed_when: result is failed or result.changed
    - community.docker.docker_compose_v2_pull: {policy: missing}
      register: result
      failed_when: result is failed or result.changed
      check_mode: true

    - {<<: *up, name: a check of a restart, community.docker.docker_compose_v2: {state: restarted}}
    - {<<: *up, name: a restart, community.docker.docker_compose_v2: {state: restarted}, check_mode: false}
    - &stop {<<: *up, name: a check of a stop, community.docker.docker_compose_v2: {state: stopped}}
    - ansible.builtin.assert: {that: "result.containers | map(attribute='State') | unique == ['running']"}
    - {<<: *stop, name: a stop, check_mode: false}
    - {<<: *stop, name: a second stop, check_mode: false, vars: {changes: false}}
    - {<<: *stop, name: a check of a second stop, vars: {changes: false}}
    - {<<: *up, name: a start after the stop, check_mode: false}

    - &down
      <<: *up
      name: a check of the removal
      community.docker.docker_compose_v2: {state: absent, remove_volumes: true}
    - ansible.builtin.assert: {that: "result.containers | length == 2"}
    - {<<: *down, name: the removal, check_mode: false}
    - {<<: *down, name: a second removal, check_mode: false, vars: {changes: false}}
    - {<<: *down, name: a check of a second removal, vars: {changes: false}}
    - {<<: *stop, name: created without a start, check_mode: false}
    - ansible.builtin.assert: {that: "result.containers | map(attribute='State') | unique == ['created']"}
    - {<<: *down, name: the last removal, check_mode: false}
