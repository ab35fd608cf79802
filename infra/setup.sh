#!/usr/bin/env bash
# Makes a checkout ready to run and test on Debian, Ubuntu or macOS: git, git-lfs, Redis and NATS from the system's
# package manager, and the locked Python packages in .venv. It does only what is missing.
# PYTHON names an interpreter, or several in order of preference.
set -euo pipefail
cd "$(dirname "$0")/.."

# Debian puts nats-server in /usr/sbin, which is not on an ordinary user's PATH.
PATH=$PATH:/usr/sbin:/usr/local/bin:/opt/homebrew/bin

say() { printf 'setup: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        have sudo || fail "this needs root, and there is no sudo. As root, run: $*"
        sudo "$@"
    fi
}

apt_install() (
    # Debian starts a server as it installs it, unless this file forbids that. Turnpike starts its own.
    policy=/usr/sbin/policy-rc.d
    as_root apt-get update -qq || say "apt-get update failed; trying with the package lists that are here"
    if [ ! -e $policy ]; then
        trap 'as_root rm -f $policy' EXIT
        printf '#!/bin/sh\nexit 101\n' | as_root tee $policy >/dev/null
        as_root chmod +x $policy
    fi
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" ||
        fail "apt-get could not install $*. Debian 12 and Ubuntu 24.04 are the first releases that have them all."
    for package in "$@"; do
        if [[ $package == *-server ]] && have systemctl; then
            as_root systemctl --quiet disable "$package" || say "$package may start at boot; disable it if unwanted"
        fi
    done
)

find_python() {
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    return 1
}

venv_works() { .venv/bin/python -c '' 2>/dev/null; }

install_programs() {
    local debian=() homebrew=()
    have git || { debian+=(git ca-certificates); homebrew+=(git); }
    have ssh || debian+=(openssh-client)
    have git-lfs || { debian+=(git-lfs); homebrew+=(git-lfs); }
    have redis-server || { debian+=(redis-server); homebrew+=(redis); }
    have nats-server || { debian+=(nats-server); homebrew+=(nats-server); }
    venv_works || find_python >/dev/null || { debian+=(python3 python3-venv); homebrew+=(python@3.13); }
    [ ${#debian[@]} -gt 0 ] || return 0

    if have apt-get; then
        say "installing ${debian[*]}"
        apt_install "${debian[@]}"
    elif have brew; then
        say "installing ${homebrew[*]}"
        brew install "${homebrew[@]}"
    else
        fail "found neither apt-get nor Homebrew. Install these, and run this again: ${debian[*]}"
    fi
}

check_redis() {
    [[ $(redis-server --version) =~ v=([0-9]+) ]] && [ "${BASH_REMATCH[1]}" -ge 7 ] ||
        fail "$(command -v redis-server) is older than Redis 7. Put a newer one first on PATH."
}

install_python_packages() {
    # An editable install records the checkout's path, so a checkout that has moved is set up again.
    local stamp=.venv/setup.stamp wanted python
    wanted=$({ pwd -P; cat requirements.lock pyproject.toml; } | cksum)
    if venv_works && [ "$(cat $stamp 2>/dev/null)" = "$wanted" ]; then
        return
    fi

    say "installing the locked Python packages in .venv"
    if ! venv_works; then
        python=$(find_python) || fail "found no Python 3.11 or later with venv. Install one, or name it in PYTHON."
        "$python" -m venv --clear --without-pip .venv
    fi
    if [ ! -x .venv/bin/uv ]; then
        awk '/^[^ ]/ { wanted = /^uv==/ } wanted' requirements.lock >.venv/uv.lock
        .venv/bin/python -m ensurepip >/dev/null
        .venv/bin/python -m pip install --quiet --disable-pip-version-check --require-hashes -r .venv/uv.lock
    fi
    .venv/bin/uv pip sync --quiet --python .venv/bin/python --require-hashes --compile-bytecode requirements.lock
    .venv/bin/uv pip install --quiet --python .venv/bin/python --no-deps --editable .
    echo "$wanted" >$stamp
}

install_programs
check_redis
install_python_packages
