"""The contract between Python and a Lua script, written as a function's signature.

    @script("stop.lua")
    def _stop(stopped_outcome: bytes, /, *, session: SessionKey, turn: TurnKey | None) -> _Stopped: ...

Positional arguments are `ARGV[3]` onwards. Keyword arguments are the fields of the script's `args`, and one that is
None is left out. The script's JSON is validated as the return type, with its second value, if any, as the field
`attached`. Calling the function only prepares the call, which `Database.run` sends.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Annotated, Any, Generic, ParamSpec, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter

from turnpike_core.values import jsonio

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_FUNCTION = re.compile(r"^local function (\w+)\(.*?^end$", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"^ *--.*", re.MULTILINE)
_NAME = re.compile(r"(?<![\w'])\w+")

LuaList = Annotated[list[T], BeforeValidator(lambda items: items or [])]
"""A list in a reply. Lua cannot tell an empty list from an empty object, and encodes both as `{}`."""


class Script(Generic[P, R]):
    def __init__(self, file: str, signature: Callable[P, R], reads: str) -> None:
        self.file, self.signature, self.reads = file, signature, reads

    def __call__(self, *attached: P.args, **args: P.kwargs) -> "ScriptCall[R]":
        present = {name: value for name, value in args.items() if value is not None}
        return ScriptCall(self, (jsonio.dumps(present), *attached))

    @cached_property
    def source(self) -> str:
        """The script, with what it uses of the shared files between its first line and its body."""
        shebang, _, body = _read(self.file).partition("\n")
        shared = "\n".join(map(_read, dict.fromkeys(["_keys.lua", *_used_by(body)])))
        return "\n".join([shebang, _without_unused(shared, body), body])

    @cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source.encode()).hexdigest()

    @cached_property
    def needs_room(self) -> bool:
        """A full Redis refuses a script that declares no flags."""
        return self.source.startswith("#!lua\n")

    @cached_property
    def parse_reply(self) -> Callable[[object], R]:
        return TypeAdapter(self.signature.__annotations__["return"]).validator.validate_python


def _read(file: str) -> str:
    return (resources.files("turnpike_core.store") / "lua" / file).read_text()


def _used_by(source: str) -> Iterator[str]:
    """The shared files that a `--use` line names, each after those that it uses itself."""
    for names in re.findall(r"^--use (.+)$", source, re.MULTILINE):
        for file in (f"_{name}.lua" for name in names.split()):
            yield from _used_by(_read(file))
            yield file


def _without_unused(shared: str, body: str) -> str:
    """Lua allows a script 200 local names, and makes each function anew in every run, so only those it names stay."""
    functions = {found[1]: found[0] for found in _FUNCTION.finditer(shared)}
    unread = [body, _FUNCTION.sub("", shared)]
    while unread:
        names = _NAME.findall(_COMMENT.sub("", unread.pop()))
        unread += [functions.pop(name) for name in functions.keys() & names]
    return _FUNCTION.sub(lambda found: "" if found[1] in functions else found[0], shared)


@dataclass(slots=True)
class ScriptCall(Generic[R]):
    script: Script[..., R]
    argv: tuple[object, ...]


def script(file: str, *, reads: str = "a value") -> Callable[[Callable[P, R]], Script[P, R]]:
    """`reads` names the stored data that is damaged if the reply does not fit its type."""
    return lambda signature: Script(file, signature, reads)


def stored_as(name: str) -> Any:
    """Marks a field of a reply that Redis has under another name."""
    return Field(validation_alias=name)


def none_without(*fields: str) -> BeforeValidator:
    """Marks a reply that stands for None when it has none of these fields."""
    return BeforeValidator(lambda reply: None if reply.keys().isdisjoint(fields) else reply)
