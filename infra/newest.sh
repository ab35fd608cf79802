#!/bin/sh
# Installs the newest supported servers and Python under .tools/newest, or under the directory given. Debian 12 has the
# oldest. Safe to run again. It exits with status 3 if this machine has no means to install them.
# PARTS names some of the parts below, of which only `turnpike` needs .venv.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd -P)
newest=${1:-$root/.tools}/newest

VALKEY=valkey-server=9.1
REDIS=redis-server=8.8
PYTHON=python=3.14
NATS=github.com/nats-io/nats-server/v2@v2.15.3
GO=go=1.26

say() { echo "newest: $*" >&2; }
is_current() { [ "$(cat "$newest/$1.stamp" 2>/dev/null)" = "$2" ]; }

from_conda_forge() {
    ! is_current "$1" "$2" || return 0
    command -v micromamba >/dev/null || { say "micromamba was not found, so $2 is missing"; exit 3; }
    say "installing $2"
    rm -rf "${newest:?}/$1"
    micromamba create --yes --quiet --prefix "$newest/$1" --override-channels --channel conda-forge "$2"
    echo "$2" >"$newest/$1.stamp"
}

install_redis() {
    from_conda_forge valkey $VALKEY
    from_conda_forge redis $REDIS
    ln -sf ../valkey/bin/redis-server ../valkey/bin/redis-cli "$newest/bin"
}

# Neither Debian nor conda-forge has a recent NATS, so it is built in its makers' way.
install_nats() {
    ! is_current nats $NATS || return 0
    go version 2>/dev/null | grep -qE ' go1\.(2[6-9]|[3-9][0-9])' || { from_conda_forge go $GO; PATH=$newest/go/bin:$PATH; }
    say "building $NATS"
    # Without inlining and debugging data, and with fewer collections in the compiler, this takes a third less time.
    CGO_ENABLED=0 GOGC=400 GOBIN=$newest/bin go install -gcflags='all=-l -dwarf=false' -ldflags='-s -w' $NATS
    echo $NATS >"$newest/nats.stamp"
}

install_turnpike() {
    from_conda_forge python $PYTHON
    wanted="$root $PYTHON $(cat "$root/requirements.lock" "$root/pyproject.toml" | cksum)"
    ! is_current venv "$wanted" || return 0
    say "installing Turnpike for $PYTHON"
    "$root/.venv/bin/uv" venv --quiet --clear --python "$newest/python/bin/python" "$newest/venv"
    "$root/.venv/bin/uv" pip install --quiet --compile-bytecode --python "$newest/venv/bin/python" \
        --constraint "$root/requirements.lock" --editable "$root"
    echo "$wanted" >"$newest/venv.stamp"
}

mkdir -p "$newest/bin"
for part in ${PARTS:-redis nats turnpike}; do
    "install_$part"
done
