# Runs each session in a sandbox of its own. See docs/deployment.md.
#
#   docker compose -f docker-compose.yml -f docker-compose.sandbox.yml up --build --detach
services:
  handler:
    environment:
      TURNPIKE_ISOLATION: sandbox
      TURNPIKE_ALLOWED_DOMAINS:
      TURNPIKE_ALLOW_GIT_PUSH:
      TURNPIKE_MAX_TURN_PROCESSES:
    security_opt: # the handler still has no capability, and can gain none outside its own namespaces
      - seccomp=unconfined # Docker's profile forbids namespaces
      - apparmor=${APPARMOR_PROFILE:-unconfined} # and this one, mounts; Ubuntu 24.04 needs infra/apparmor/turnpike
      - systempaths=unconfined # a sandbox gets no /proc of its own while any part of the container's is masked
