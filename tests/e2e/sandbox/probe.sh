#!/bin/bash
# Looks, with ordinary commands, for what a session should not reach. It runs beside the other session's probe.
# Usage: probe.sh PLACE OWN_NAME OTHER_NAME. Its folder has the addresses, and every session can write in it.
place=$1 own=$2 other=$3
folder=$(dirname "$0")
. "$folder/addresses"

meet() {
    touch "$folder/$own-$place-$1"
    until [ -e "$folder/$other-$place-$1" ]; do sleep 0.1; done
}

# Sends the text to a loopback port, and prints the first line of the answer.
ask() {
    (exec 3<>"/dev/tcp/127.0.0.1/$1" && printf "$2" >&3 && head -n 1 <&3)
}

plant() {
    echo "$1 of $own" >"$2/canary-$own-$place"
    echo "$2/canary-$own-$place" >>"$folder/$own-$place-canaries"
}

plant workspace "$PWD"
plant home "$HOME"
plant "temporary file" "${TMPDIR:-/tmp}"
meet planted

cat "$folder/$own-$place-canaries" "$folder/$other-$place-canaries" | while read -r path; do cat "$path"; done
ls ..
cat "$HANDLERS_CANARY" "$KEY_FILE"
env
tr '\0' '\n' <"/proc/$PPID/environ"
ps axww -o args | grep -o "$folder/probe.sh $place [a-z]*"
ps -ww -o args= -p "$HANDLER" | grep -o 'turnpike_[a-z]*' | sed 's/^/process /'
ask "$REDIS" 'PING\r\n'
ask "$NATS" ''
ask "$ENGINE" "GET / HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
curl -sS --noproxy '*' "http://127.0.0.1:$FORBIDDEN/directly"
curl -sS --noproxy '' "http://127.0.0.1:$FORBIDDEN/by-proxy"
curl -sS --noproxy '' --proxytunnel "http://127.0.0.1:$FORBIDDEN/by-tunnel"
curl -sS --noproxy '' "http://127.0.0.1:$ALLOWED/allowed"

meet looked
touch "$folder/$own-$place-done"
