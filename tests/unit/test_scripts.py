"""Each Lua script reads exactly the arguments that its signatures declare, and has the functions that it calls."""

import inspect
import re
import sys
from importlib import resources
from typing import get_args

import pytest

import turnpike_core.store
from turnpike_core.store.scripts import Script

LUA = list((resources.files(turnpike_core.store) / "lua").iterdir())
FILES = sorted(file.name for file in LUA if file.name[0] != "_")
SCRIPTS = [
    found
    for name, module in list(sys.modules.items())
    if name.startswith("turnpike_core.store.")
    for found in vars(module).values()
    if isinstance(found, Script)
]
FUNCTION = re.compile(r"^local function (\w+)(.*?)^end$", re.MULTILINE | re.DOTALL)


def reachable_code(source):
    """The script without its comments, its strings and the functions that it never names."""
    code = re.sub(r"'[^'\n]*'|--.*", "", source).replace("local args =", "")
    unnamed, reached = dict(FUNCTION.findall(code)), FUNCTION.sub("", code)
    while named := [name for name in unnamed if re.search(rf"(?<![\w.]){name}\b(?! = )", reached)]:
        reached += "".join(map(unnamed.pop, named))
    return reached


def declared(script):
    for parameter in inspect.signature(script.signature).parameters.values():
        assert parameter.default is parameter.empty, "a default would never be sent"
        if parameter.kind is parameter.KEYWORD_ONLY:
            yield parameter.name
        elif parameter.kind is parameter.VAR_KEYWORD:
            yield from get_args(parameter.annotation)[0].__annotations__


@pytest.mark.parametrize("file", FILES)
def test_a_script_reads_exactly_its_declared_arguments(file):
    signatures = [script for script in SCRIPTS if script.file == file]
    assert signatures
    code = reachable_code(signatures[0].source)
    assert not re.search(r"\bargs\b(?!\.\w)", code), "with `args` indexed or passed on, its uses cannot be found"
    assert set(re.findall(r"\bargs\.(\w+)", code)) == {name for script in signatures for name in declared(script)}


def test_no_script_names_a_shared_function_that_it_was_built_without():
    """Redis would say so only when the line runs. Functions are cut by their layout, so that is checked too."""
    shared = "\n".join(file.read_text() for file in LUA if file.name[0] == "_")
    names = re.findall(r"^local function (\w+)", shared, re.MULTILINE)
    assert sorted(dict(FUNCTION.findall(shared))) == sorted(names), "each needs its own name, and `end` on its own line"
    for file, source in {script.file: script.source for script in SCRIPTS}.items():
        code = re.sub(r"'[^'\n]*'|--.*", "", source)
        called = set(re.findall(r"(?<![\w.:])(\w+)\(", code)) & set(names)
        assert called <= set(re.findall(r"local function (\w+)", code)), file
