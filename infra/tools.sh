#!/bin/sh
# Installs the programs that only the tests need, from conda-forge, into .tools/env. Safe to run again.
set -eu

# One to a line: the package, a colon, and a program that it brings.
TOOLS="
seaweedfs:weed
"

prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/env"
missing=""
for tool in $TOOLS; do
    [ -x "$prefix/bin/${tool#*:}" ] || missing="$missing ${tool%:*}"
done
[ -n "$missing" ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "The tests need$missing, which micromamba installs, and micromamba was not found." >&2
    echo "Get it with 'brew install micromamba', or see https://mamba.readthedocs.io, and run this again." >&2
    exit 1
fi

action=create
[ ! -d "$prefix/conda-meta" ] || action=install
# shellcheck disable=SC2086 # one word for each package
micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge $missing
