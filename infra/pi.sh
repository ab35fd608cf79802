#!/bin/sh
# Installs the locked pi CLI as .tools/pi/bin/pi, or under the directory given, with a Node.js beside it.
# Safe to run again. It exits with status 3 if this machine has no means to install it.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:-$root/.tools}"
tools=$(cd "${1:-$root/.tools}" && pwd -P)

say() { echo "pi: $*" >&2; }
is_new_enough() {
    "$1" -e 'const [a, b] = process.versions.node.split("."); process.exit(+(a * 1000 + +b < 22019))' 2>/dev/null
}

wanted=$(cksum <"$root/infra/pi/package-lock.json")
if [ "$(cat "$tools/pi/stamp" 2>/dev/null)" = "$wanted" ] && is_new_enough "$tools/pi/bin/node"; then
    exit 0
fi

if ! { node=$(command -v node) && is_new_enough "$node" && command -v npm >/dev/null; }; then
    node=$tools/node/bin/node
    if ! is_new_enough "$node"; then
        command -v micromamba >/dev/null || { say "install Node.js 22.19 or later, or micromamba"; exit 3; }
        say "installing Node.js"
        rm -rf "$tools/node"
        micromamba create --yes --quiet --prefix "$tools/node" --override-channels --channel conda-forge nodejs=22.22
    fi
fi

say "installing the locked pi CLI"
mkdir -p "$tools/pi/bin"
cp "$root/infra/pi/package.json" "$root/infra/pi/package-lock.json" "$tools/pi"
cd "$tools/pi"
PATH=$(dirname "$node"):$PATH npm ci --loglevel=error --no-audit --no-fund --ignore-scripts >/dev/null
ln -sf "$node" "$tools/pi/bin/node"
ln -sf ../node_modules/.bin/pi "$tools/pi/bin/pi"
echo "$wanted" >"$tools/pi/stamp"
