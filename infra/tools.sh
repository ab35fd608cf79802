#!/bin/sh
# Installs the programs that only the tests need under .tools, or under the directory given. Safe to run again.
# Without micromamba it installs nothing, and exits with status 3.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
tools=${1:-$root/.tools}

# One to a line: a package from conda-forge, a colon, and a program that it brings.
PACKAGES="
docker-compose=5:docker-compose
kubernetes-helm=4:helm
prometheus=2:promtool
seaweedfs=4:weed
"
command -v npm >/dev/null || PACKAGES="$PACKAGES nodejs=22:node"
VALIDATOR=kubernetes-validate==1.37.0

missing=""
for package in $PACKAGES; do
    [ -x "$tools/env/bin/${package#*:}" ] || missing="$missing ${package%:*}"
done

if [ -n "$missing" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "tools: micromamba was not found, so these are missing:$missing" >&2
        exit 3
    fi
    echo "tools: installing$missing" >&2
    action=create
    [ ! -d "$tools/env/conda-meta" ] || action=install
    # shellcheck disable=SC2086 # one word for each package
    micromamba "$action" --yes --quiet --prefix "$tools/env" --override-channels --channel conda-forge $missing
fi

# In an environment of its own, so that its requirements cannot move the project's.
stamp="$tools/validate/stamp"
if [ "$(cat "$stamp" 2>/dev/null)" != "$tools $VALIDATOR" ] || ! "$tools/validate/bin/python" -c ''; then
    echo "tools: installing $VALIDATOR" >&2
    "$root/.venv/bin/uv" venv --quiet --clear --python "$root/.venv/bin/python" "$tools/validate"
    "$root/.venv/bin/uv" pip install --quiet --python "$tools/validate/bin/python" "$VALIDATOR"
    echo "$tools $VALIDATOR" >"$stamp"
fi
