"""The paths by which a conversation names its plans and large tool results, which lie in the home that it had then.

Each sandboxed session has a home of its own, and sees no other.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from turnpike_core.values import jsonio
from turnpike_core.values.shapes import as_object, parse_object
from turnpike_functions.agents import jsonl

_MAX_PATH = 4096
_SIGNED = b'"signature":'  # The API has signed the model's thinking, which therefore keeps the home that it had.
_OUTPUTS_HOME = re.compile(r'"persistedOutputPath":"(/[^"]{0,4096})/projects/-')
_PLANS_HOME = re.compile(r'"planFilePath":"(/[^"]{0,4096})/(plans/[\w-]+\.md)"')
_OUTPUT = re.compile(r"/projects/-[\w-]{0,300}/([0-9a-f-]{36})/tool-results/")
_WORD = re.compile(r"""[^\s"'`\\(=]*""")
_SANDBOXED_HOME = re.compile(r"/claude-[0-9a-f]{32}/\.claude/")


def folders_named(line: str, native_id: str, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each home that the line names, as JSON spells it, with what follows it. `names` are the conversation's files."""
    if keyed := _OUTPUTS_HOME.search(line):
        yield keyed[1], "/projects/-"
    elif (output := _OUTPUT.search(line)) and output[1] == native_id:  # Only some tools give the path a key.
        backwards = _WORD.match(line[max(0, output.start() - _MAX_PATH) : output.start()][::-1])
        if backwards and backwards[0].endswith("/"):
            yield backwards[0][::-1], "/projects/-"
    if (plan := _PLANS_HOME.search(line)) and plan[2] in names:
        yield plan[1], "/plans/"


def rewrite_paths(home: Path, native_id: str, names: Sequence[str], *, is_sandboxed: bool) -> None:
    """Mend the paths of a conversation that has come into a sandbox, or out of one. This blocks, and no CLI may run."""
    if not any(name.startswith("plans/") or "/tool-results/" in name for name in names):
        return
    own = in_json(home)

    def named(line: bytes) -> list[tuple[str, str]]:
        may_name = b"/tool-results/" in line or b'"planFilePath"' in line
        if not may_name or _SIGNED in line:
            return []
        return list(folders_named(line.decode(errors="replace"), native_id, names))

    last = next((found[0][0] for _, line in jsonl.backwards(home / names[0]) if (found := named(line))), own)
    if last == own or not (is_sandboxed or _SANDBOXED_HOME.search(f"{last}/")):
        return

    def mended(line: bytes) -> bytes:
        if _SIGNED in line:
            return line
        new = line
        for other, rest in {(last, "/projects/-"), (last, "/plans/"), *named(line)}:
            new = new.replace(f"{other}{rest}".encode(), f"{own}{rest}".encode())
        return line if new == line else new.removesuffix(b"\n").ljust(len(line) - 1) + b"\n"

    # The main file goes last, since it shows whether the work is done.
    for name in reversed([name for name in names if name.startswith("projects/") and name.endswith(".jsonl")]):
        jsonl.replace(home / name, (mended(line) for _, line in jsonl.forwards(home / name)))


def is_rewritten(one: bytes, other: bytes) -> bool:
    """Whether the lines are one entry, which names a home that `rewrite_paths` may have replaced."""
    first, second = (as_object(parse_object(line)).get("uuid") for line in (one, other))
    return bool(first) and first == second and (b"/projects/-" in one or b"/plans/" in one)


def in_json(path: Path) -> str:
    return jsonio.dumps(str(path)).decode()[1:-1]
