# One image for all services. From the repository's root: docker build -f infra/Dockerfile -t turnpike .
# With --build-arg WITH_PI=true, it also has pi and Node.js, and with WITH_OPENCODE=true, OpenCode.
ARG WITH_PI=false
ARG WITH_OPENCODE=false
# The `iii` command comes from this release of the engine.
ARG III_VERSION=0.25.0

FROM iiidev/iii:${III_VERSION} AS iii

FROM node:22.22-bookworm-slim AS pi-true
WORKDIR /opt/pi
COPY infra/pi/package.json infra/pi/package-lock.json ./
RUN npm ci --no-audit --no-fund --ignore-scripts \
    && mkdir bin && cp "$(command -v node)" bin/node && ln -s ../node_modules/.bin/pi bin/pi

FROM python:3.11-slim-bookworm AS pi-false
RUN mkdir /opt/pi

FROM pi-${WITH_PI} AS pi

FROM node:22.22-bookworm-slim AS opencode-true
WORKDIR /opt/opencode
COPY infra/opencode/package.json infra/opencode/package-lock.json ./
RUN npm ci --no-audit --no-fund --ignore-scripts \
    && mkdir bin && mv node_modules/opencode-linux-*/bin/opencode bin/

FROM python:3.11-slim-bookworm AS opencode-false
RUN mkdir /opt/opencode

FROM opencode-${WITH_OPENCODE} AS opencode

FROM python:3.11-slim-bookworm AS build
WORKDIR /src
# The dependencies first, at their locked versions: Claude Code and Codex are among them, so this layer is large.
COPY pyproject.toml requirements.lock ./
RUN awk '/^[^ ]/ { wanted = /^uv==/ } wanted' requirements.lock >uv.txt \
    && pip install --no-cache-dir --require-hashes -r uv.txt \
    && python -m venv --without-pip /opt/turnpike \
    && uv pip install --python /opt/turnpike --no-cache --compile-bytecode --constraints requirements.lock \
        --requirements pyproject.toml --extra codex --extra s3
COPY . .
RUN uv pip install --python /opt/turnpike --no-cache --compile-bytecode --no-deps .

FROM python:3.11-slim-bookworm
# bubblewrap is kept off PATH. Codex would prefer it to its own, and then fail wherever /proc is masked.
RUN mkdir -p /opt/bubblewrap \
    && dpkg-divert --local --no-rename --divert /opt/bubblewrap/bwrap --add /usr/bin/bwrap \
    && apt-get update \
    && apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates curl git git-lfs openssh-client procps tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --shell /bin/bash turnpike \
    && install -d -o turnpike -g turnpike /var/lib/turnpike
COPY --from=iii /app/iii /usr/local/bin/iii
COPY --from=pi /opt/pi /opt/pi
COPY --from=opencode /opt/opencode /opt/opencode
COPY --from=build /opt/turnpike /opt/turnpike
COPY infra/entrypoint.py /opt/entrypoint.py
# Links, so that an agent's `python` and `pip` are not Turnpike's own.
RUN packages=$(echo /opt/turnpike/lib/python3*/site-packages) \
    && ln -s /opt/turnpike/bin/turnpike "$packages/claude_agent_sdk/_bundled/claude" \
        "$packages/codex_cli_bin/bin/codex" /usr/local/bin/ \
    && for bin in /opt/pi/bin /opt/opencode/bin; do if [ -d $bin ]; then ln -s $bin/* /usr/local/bin/; fi; done

# Every handler has its workspaces at the same path, since the model remembers absolute paths.
ENV TURNPIKE_DATA_DIR=/var/lib/turnpike
ENV TURNPIKE_BWRAP_EXECUTABLE=/opt/bubblewrap/bwrap
ENV III_TELEMETRY_ENABLED=false
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
WORKDIR /home/turnpike
# Agents leave orphans, which an init must reap. It signals Turnpike alone, so that they work on during a drain.
# The script keeps the container's variables, and so its passwords, out of the init.
ENTRYPOINT ["python", "-IS", "/opt/entrypoint.py", "tini", "--", "turnpike"]
CMD ["handler"]
