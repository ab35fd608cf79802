"""Whether a script around the CLI adds something that only `exec` would get.

Such a script passes the app-server's probe, so only its text can tell. A wrong yes is reported to any turn that it
costs something, and a wrong no is not, so doubt counts as a yes.
"""

import re
from pathlib import Path

from turnpike_core.values.units import MiB

_COMMENT = re.compile(rb"^\s*(#|//).*", re.MULTILINE)
# The shell's `exec`, or a launcher's as in `mise exec`: a redirection follows, or a command with the arguments.
_RUNS = re.compile(rb"\bexec[ \t]+(?=\d*[<>]|(?!!?=)((?!\*\))[^;|&\]\n])*\$\{?([@*]|\w+\[@))")
_ONLY_FOR_EXEC = re.compile(
    rb"(?<![\w./-])exec(?![\w./(-])|\bCODEX_API_KEY\b"
    # Before the subcommand, `exec` takes these options and the app-server ignores them.
    rb"|--(model|sandbox|oss|local-provider|add-dir|cd|image|search|ask-for-approval|full-auto|yolo|dangerously)\b"
    rb"|[ \t]-[msCi][^;|&)\n]{0,1000}\$\{?@"
)


def needs_exec(executable: Path) -> bool:
    """A script that names the app-server is taken to provide for it."""
    try:
        with executable.open("rb") as file:
            script = file.read(MiB) if file.read(2) == b"#!" else b""
    except OSError:  # A program may be run without being readable, and a script may not.
        return False
    code = _COMMENT.sub(b"", b"#" + script).replace(b"\\\n", b" ")
    return b"app-server" not in script and bool(_ONLY_FOR_EXEC.search(_RUNS.sub(b" ", code)))
