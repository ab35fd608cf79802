#!/bin/sh
# Installs the programs that only the tests need under .tools, or under the directory given. Safe to run again.
# It exits with status 3 if this machine has no means to install them.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
tools=${1:-$root/.tools}

# One to a line: a package from conda-forge, a colon, and a program that it brings.
PACKAGES="
docker-compose=5:docker-compose
kubernetes-helm=4:helm
seaweedfs=4:weed
"
command -v npm >/dev/null || PACKAGES="$PACKAGES nodejs=22:node"
# The schemas of Kubernetes' own objects, of KEDA's and of the Prometheus operator's.
VALIDATORS="kubernetes-validate==1.37.0 cloudcoil==0.6.0 cloudcoil-models-keda==2.16.1.0"
VALIDATORS="$VALIDATORS cloudcoil-models-prometheus-operator==0.80.1.0"

say() { echo "tools: $*" >&2; }

install_programs() {
    missing=""
    for package in $PACKAGES; do
        [ -x "$tools/env/bin/${package#*:}" ] || missing="$missing ${package%:*}"
    done
    [ -n "$missing" ] || return 0
    command -v micromamba >/dev/null || { say "micromamba was not found, so these are missing:$missing"; exit 3; }
    say "installing$missing"
    action=create
    [ ! -d "$tools/env/conda-meta" ] || action=install
    # shellcheck disable=SC2086 # one word for each package
    micromamba "$action" --yes --quiet --prefix "$tools/env" --override-channels --channel conda-forge $missing
}

# Takes a program, and the Debian packages that may bring it. One is unpacked, since installing it may start a server.
unpack_from_debian() {
    program=$1
    shift
    [ ! -x "$tools/env/bin/$program" ] || return 0
    if found=$(command -v "$program"); then
        ln -sf "$found" "$tools/env/bin/$program"
        return
    fi
    command -v apt-get >/dev/null || { say "$program was not found; install one of the packages: $*"; exit 3; }
    say "unpacking $program"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    chmod 777 "$scratch" # apt downloads as a user of its own
    download() (cd "$scratch" && for package; do apt-get download -qq "$package" 2>/dev/null && exit; done)
    if ! download "$@" && ! { apt-get update -qq && download "$@"; }; then
        say "apt-get could not download $program; run: sudo apt-get update"
        exit 3
    fi
    dpkg-deb --fsys-tarfile "$scratch"/*.deb | tar -x -C "$scratch" "./usr/bin/$program"
    mv "$scratch/usr/bin/$program" "$tools/env/bin/$program"
    rm -rf "$scratch"
}

# It needs many libraries, so it is installed, not unpacked.
install_chromium() {
    ! command -v chromium >/dev/null || return 0
    if ! command -v apt-get >/dev/null || [ "$(id -u)" != 0 ]; then
        say "chromium was not found; install it, on Debian with: sudo apt-get install chromium"
        exit 3
    fi
    say "installing chromium"
    apt_install() {
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=120 \
            -o DPkg::Options::=--force-unsafe-io chromium >/dev/null
    }
    if ! apt_install && ! { apt-get update -qq && apt_install; }; then
        say "apt-get could not install chromium"
        exit 3
    fi
}

# One after another, since each may update apt's lists.
install_from_debian() {
    unpack_from_debian promtool promtool prometheus # conda-forge's Prometheus comes without it
    if [ "$(uname)" = Linux ]; then # to run the image's commands as a container would
        unpack_from_debian bwrap bubblewrap
        unpack_from_debian tini tini
    fi
    install_chromium
}

# In an environment of their own, so that their requirements cannot move the project's.
install_validators() {
    venv=$tools/validate
    if [ "$(cat "$venv/stamp" 2>/dev/null)" != "$tools $VALIDATORS" ] || ! "$venv/bin/python" -c ''; then
        say "installing $VALIDATORS"
        "$root/.venv/bin/uv" venv --quiet --clear --python "$root/.venv/bin/python" "$venv"
        # shellcheck disable=SC2086
        "$root/.venv/bin/uv" pip install --quiet --python "$venv/bin/python" $VALIDATORS
        echo "$tools $VALIDATORS" >"$venv/stamp"
    fi
}

# The `websocket` extra stays out of .venv, where the NATS client would import it in every process.
install_websocket_extra() {
    [ ! -d "$tools/websocket/aiohttp" ] || return 0
    say "installing aiohttp"
    "$root/.venv/bin/uv" pip install --quiet --compile-bytecode --python "$root/.venv/bin/python" \
        --target "$tools/websocket" aiohttp==3.14.5
}

install_programs
install_from_debian &
debian=$!
trap wait EXIT
install_websocket_extra
install_validators
sh "$root/infra/agents.sh" "$tools"
wait $debian
