# The relay under `iii compose`, from a checkout in which `make setup` has run.
# Handlers are not listed: they never join the engine, so compose would never see them become ready.
stop_timeout: 5m

containers:
  turnpike:
    worker: path://..
    # Compose passes on no other variables than these and its own.
    environment:
      TURNPIKE_NATS_URL: ${TURNPIKE_NATS_URL:-nats://127.0.0.1:4222}
      TURNPIKE_REDIS_URL: ${TURNPIKE_REDIS_URL:-redis://127.0.0.1:6379}
      TURNPIKE_DRAIN_SECONDS: "290"
