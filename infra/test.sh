#!/bin/sh
# Runs pytest with the arguments given, after installing the programs that the tests marked `tools` need.
# A machine that cannot install those leaves these tests out, unless CI is set.
set -u
cd "$(dirname "$0")/.." || exit

sh infra/tools.sh && sh infra/callers.sh && sh infra/newest.sh && exec .venv/bin/pytest "$@"
status=$?
[ $status = 3 ] || exit $status
if [ "${CI:-false}" != false ]; then
    echo "test: CI is set, so no test may be left out; install what is named above" >&2
    exit $status
fi

warn() {
    cat >&2 <<END

!!! NOT ALL TESTS RUN HERE. Those marked "tools" are left out: the Compose file, the chart,
!!! the alert rules, S3, pi, OpenCode, the browser, the newest servers and the other iii SDKs.
!!! To see what they lack, run: sh infra/tools.sh && sh infra/newest.sh

END
}

warn
.venv/bin/pytest -m "not tools" "$@"
status=$?
warn
exit $status
