#!/bin/sh
# Installs the other iii SDKs that the tests call Turnpike with, under .tools or the directory given. Safe to run again.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
tools=${1:-$root/.tools}
PATH=$PATH:$tools/env/bin

PYTHON_SDK=iii-sdk==0.11.3
NODE_SDK=iii-sdk@0.22.1

# Whether the directory was set up at this path, with these packages.
is_current() { [ "$(cat "$1/stamp" 2>/dev/null)" = "$1 $2" ]; }

python=$tools/python-sdk
if ! is_current "$python" "$PYTHON_SDK" || ! "$python/bin/python" -c ''; then
    echo "callers: installing $PYTHON_SDK" >&2
    "$root/.venv/bin/uv" venv --quiet --clear --python "$root/.venv/bin/python" "$python"
    "$root/.venv/bin/uv" pip install --quiet --python "$python/bin/python" "$PYTHON_SDK"
    echo "$python $PYTHON_SDK" >"$python/stamp"
fi

node=$tools/node-sdk
if ! is_current "$node" "$NODE_SDK"; then
    if ! command -v npm >/dev/null; then
        echo "callers: npm was not found; install Node.js, or run infra/tools.sh first" >&2
        exit 3
    fi
    echo "callers: installing $NODE_SDK" >&2
    mkdir -p "$node"
    npm install --loglevel=error --no-audit --no-fund --no-package-lock --no-save --ignore-scripts \
        --prefix "$node" "$NODE_SDK" >/dev/null
    echo "$node $NODE_SDK" >"$node/stamp"
fi
