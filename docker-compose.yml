# Turnpike on one machine, with an engine, NATS and Redis. See docs/deployment.md.
#
#   printf 'REDIS_PASSWORD=%s\nNATS_PASSWORD=%s\n' $(openssl rand -hex 24) $(openssl rand -hex 24) >> .env
#   docker compose up --build --detach --scale handler=3
#   docker compose up --build --detach web && docker compose logs web    # the web page, and its link
name: turnpike

x-environment: &environment
  III_URL: ws://engine:49134
  TURNPIKE_REDIS_URL: redis://default:${REDIS_PASSWORD:?put letters and digits for it in .env}@redis:6379
  TURNPIKE_NATS_URL: nats://turnpike:${NATS_PASSWORD:?put letters and digits for it in .env}@nats:4222
  TURNPIKE_CONFIG: /etc/turnpike/config.yaml
  TURNPIKE_HTTP_HOST: 0.0.0.0
  TURNPIKE_HTTP_PORT: 8080
  TURNPIKE_DRAIN_SECONDS: 300
  TURNPIKE_OTLP_ENDPOINT: # a name alone takes its value from .env or the shell, if it has one there
  TURNPIKE_AGENTS:
  TURNPIKE_STREAMS: # false keeps events out of the engine's memory and volume, where they stay for ever
  TURNPIKE_GATE_FUNCTION:

x-turnpike: &turnpike
  build:
    context: .
    dockerfile: infra/Dockerfile
    args:
      III_VERSION: ${III_VERSION:-0.25.0}
      WITH_PI: ${WITH_PI:-false}
      WITH_OPENCODE: ${WITH_OPENCODE:-false}
  restart: unless-stopped
  stop_grace_period: 310s # longer than TURNPIKE_DRAIN_SECONDS
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - ./infra/compose/turnpike.yaml:/etc/turnpike/config.yaml:ro
  healthcheck:
    test: [CMD, curl, --silent, --fail-with-body, "http://127.0.0.1:8080/readyz"]
    interval: 10s
    start_period: 20s
  depends_on:
    engine: { condition: service_started } # its image has no program to check its health with
    nats: { condition: service_healthy }
    redis: { condition: service_healthy }

services:
  relay:
    <<: *turnpike
    command: [relay]
    environment: *environment
    deploy:
      replicas: 2

  handler:
    <<: *turnpike
    command: [handler]
    environment:
      <<: *environment
      TURNPIKE_SLOTS:
      TURNPIKE_MAX_TURN_MEMORY_BYTES:
      ANTHROPIC_API_KEY:
      CLAUDE_CODE_OAUTH_TOKEN:
      CODEX_API_KEY:

  web:
    <<: *turnpike
    profiles: [web]
    command: [web]
    environment:
      <<: *environment
      TURNPIKE_WEB_HOST: 0.0.0.0
      TURNPIKE_WEB_PORT: 49180
      TURNPIKE_WEB_NAMES:
      TURNPIKE_WEB_TOKEN: # without it, each start makes one and logs its link
    ports: # the page has no TLS, and whoever has its token can run any command on the handlers
      - 127.0.0.1:49180:49180
    stop_grace_period: 10s
    depends_on: # it works without the engine
      nats: { condition: service_healthy }
      redis: { condition: service_healthy }

  engine:
    image: iiidev/iii:${III_VERSION:-0.25.0} # from 0.26 on, callers must observe events, and cannot bind to them
    command: [--no-update-check, --config, /app/config.yaml]
    restart: unless-stopped
    environment:
      III_TELEMETRY_ENABLED: "false"
    ports: # it asks for no password, and a caller can run any command on the handlers
      - 127.0.0.1:49134:49134
      - 127.0.0.1:3112:3112
    volumes:
      - ./infra/compose/engine.yaml:/app/config.yaml:ro
      - engine-config:/app/config
      - engine-data:/app/data

  nats:
    image: nats:2.11-alpine
    command: [nats-server, --config, /etc/nats/nats.conf]
    restart: unless-stopped
    environment:
      NATS_PASSWORD: '"${NATS_PASSWORD}"' # NATS parses the value, and without quotes takes 12k... for a number
    volumes:
      - ./infra/compose/nats.conf:/etc/nats/nats.conf:ro
      - nats-data:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      start_period: 60s

  redis:
    image: redis:7.4-alpine
    command: [redis-server, /etc/redis/redis.conf, --requirepass, "${REDIS_PASSWORD}"]
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - ./infra/compose/redis.conf:/etc/redis/redis.conf:ro
      - redis-data:/data
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s
      start_period: 60s

volumes:
  engine-config:
  engine-data:
  nats-data:
  redis-data:
