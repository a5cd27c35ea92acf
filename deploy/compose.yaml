# A whole cluster on one machine; see docs/deploy.md.
#
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml run --rm cli nodes list
name: pawlgate

x-pawlgate: &pawlgate
  image: pawlgate:compose
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-control-urls: &control-urls http://control-1:7401,http://control-2:7401,http://control-3:7401

x-health: &health
  interval: 3s
  timeout: 3s
  retries: 5
  start_period: 60s

x-node-environment: &node-environment
  # Plain HTTP: the network is this machine's own, and ports are published on loopback only.
  PAWLGATE_MESH: "true"
  # Passed on if it is set. Otherwise there is no /metrics.
  PAWLGATE_METRICS_TOKEN:

x-control-environment: &control-environment
  <<: *node-environment
  PAWLGATE_LISTEN: 0.0.0.0:7401
  PAWLGATE_PEERS: *control-urls
  PAWLGATE_PUBLIC_URL: http://127.0.0.1:7401
  PAWLGATE_SECRET_FILE: /run/root/secret

x-control: &control
  <<: *pawlgate
  entrypoint:
    - sh
    - -ec
    - |
      export PAWLGATE_POSTGRES="postgres://pawlgate:$$(cat /run/postgres/secret)@postgres:5432/pawlgate"
      exec pawlgate control
  depends_on:
    postgres: {condition: service_healthy}
  healthcheck:
    <<: *health
    test: [CMD, probe, "7401", /readyz]
  networks: [default, store]
  restart: unless-stopped
  stop_grace_period: 30s

x-enforcer: &enforcer
  <<: *pawlgate
  entrypoint:
    - sh
    - -ec
    - |
      export PAWLGATE_REDIS="redis://:$$(cat /run/redis/secret)@redis:6379"
      export PAWLGATE_JOIN_TOKEN="$$(cat /run/join/secret)"
      exec pawlgate enforcer
  # For PAWLGATE_SECRET_NAME, the value of a policy's `secret:name`, and for any other setting.
  env_file: [{path: enforcer.env, required: false}]
  depends_on:
    redis: {condition: service_healthy}
    setup: {condition: service_completed_successfully}
  healthcheck:
    <<: *health
    test: [CMD, probe, "7400", /readyz]
  networks: [default, ledger]
  restart: unless-stopped
  # 15 s for calls to end, and the rest for handing records over.
  stop_grace_period: 45s

x-enforcer-environment: &enforcer-environment
  <<: *node-environment
  PAWLGATE_LISTEN: 0.0.0.0:7400
  PAWLGATE_CONTROL: *control-urls
  PAWLGATE_ALLOWED_HOST: enforcer-1,enforcer-2

services:
  # Each secret has a volume of its own, which only the services that need it mount.
  secrets:
    <<: *pawlgate
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    user: root
    network_mode: none
    entrypoint:
      - sh
      - -ec
      - |
        for file in /run/root/secret /run/postgres/secret /run/redis/secret; do
          [ -s $$file ] || od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n' >$$file
        done
    volumes: [root-secret:/run/root, postgres-secret:/run/postgres, redis-secret:/run/redis]

  postgres:
    image: postgres:17-alpine
    environment:
      POSTGRES_USER: pawlgate
      POSTGRES_PASSWORD_FILE: /run/postgres/secret
    volumes: [postgres:/var/lib/postgresql/data, postgres-secret:/run/postgres:ro]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      # Over TCP, since the server that sets up a new database answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, pawlgate]
    networks: [store]
    restart: unless-stopped

  redis:
    image: redis:7-alpine
    user: redis
    entrypoint:
      - sh
      - -ec
      - |
        exec redis-server --dir /data --appendonly yes --maxmemory-policy noeviction \
          --requirepass "$$(cat /run/redis/secret)"
    volumes: [redis:/data, redis-secret:/run/redis:ro]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD-SHELL, 'REDISCLI_AUTH=$$(cat /run/redis/secret) redis-cli -p 6379 ping | grep -q PONG']
    networks: [ledger]
    restart: unless-stopped

  control-1:
    <<: *control
    environment: {<<: *control-environment, PAWLGATE_ADVERTISE: "http://control-1:7401"}
    volumes: [control-1:/var/lib/pawlgate, root-secret:/run/root:ro, postgres-secret:/run/postgres:ro]
    ports: ["127.0.0.1:7401:7401"]

  control-2:
    <<: *control
    environment: {<<: *control-environment, PAWLGATE_ADVERTISE: "http://control-2:7401"}
    volumes: [control-2:/var/lib/pawlgate, root-secret:/run/root:ro, postgres-secret:/run/postgres:ro]
    ports: ["127.0.0.1:7411:7401"]

  control-3:
    <<: *control
    environment: {<<: *control-environment, PAWLGATE_ADVERTISE: "http://control-3:7401"}
    volumes: [control-3:/var/lib/pawlgate, root-secret:/run/root:ro, postgres-secret:/run/postgres:ro]
    ports: ["127.0.0.1:7421:7401"]

  # Publishes the first policy and makes the join token. Later starts change neither, so they undo no rollback.
  setup:
    <<: *pawlgate
    user: root
    environment: &operator-environment
      PAWLGATE_CONTROL: *control-urls
      PAWLGATE_SECRET_FILE: /run/root/secret
    entrypoint:
      - sh
      - -ec
      - |
        [ ! -s /run/join/secret ] || exit 0
        export PAWLGATE_ADMIN_TOKEN="$$(pawlgate control admin-token --name setup)"
        pawlgate policy history >/dev/null 2>&1 ||
          pawlgate policy apply /policy.yaml --expected-version 0 --message "First version"
        pawlgate nodes token --ttl 3650d >/run/join/secret
    volumes:
      - root-secret:/run/root:ro
      - join-token:/run/join
      - &policy
        type: bind
        source: ${POLICY:-../docs/examples/in-agent.yaml}
        target: /policy.yaml
        read_only: true
        bind: {create_host_path: false}
    depends_on:
      control-1: {condition: service_healthy}
      control-2: {condition: service_healthy}
      control-3: {condition: service_healthy}

  enforcer-1:
    <<: *enforcer
    environment: {<<: *enforcer-environment, PAWLGATE_NAME: enforcer-1}
    volumes: [enforcer-1:/var/lib/pawlgate, join-token:/run/join:ro, redis-secret:/run/redis:ro]
    ports: ["127.0.0.1:7400:7400"]

  enforcer-2:
    <<: *enforcer
    environment: {<<: *enforcer-environment, PAWLGATE_NAME: enforcer-2}
    volumes: [enforcer-2:/var/lib/pawlgate, join-token:/run/join:ro, redis-secret:/run/redis:ro]
    ports: ["127.0.0.1:7410:7400"]

  # Any operator command, as an admin. It depends on no service, so that a halt works while some are down.
  cli:
    <<: *pawlgate
    profiles: [cli]
    environment: *operator-environment
    entrypoint:
      - sh
      - -ec
      - |
        export PAWLGATE_ADMIN_TOKEN="$$(pawlgate control admin-token)"
        exec pawlgate "$$@"
      - cli
    volumes: [root-secret:/run/root:ro, *policy]

networks:
  store: {internal: true}
  ledger: {internal: true}

volumes:
  root-secret:
  postgres-secret:
  redis-secret:
  join-token:
  postgres:
  redis:
  control-1:
  control-2:
  control-3:
  enforcer-1:
  enforcer-2:
