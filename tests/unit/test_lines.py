import asyncio

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from turnpike_core.errors import LineTooLong
from turnpike_functions.hosts.lines import Lines


class Printer:
    unread_bytes = 0

    def __init__(self, pieces):
        self.pieces = iter(pieces)

    async def read(self):
        return next(self.pieces, b"")


async def read_all(pieces, max_bytes, found):
    lines = Lines(Printer(pieces), "The CLI", max_bytes)
    while (line := await lines.next()) is not None:
        found.append(line)
    return found


@seed(1)
@given(st.lists(st.text("ab\n", min_size=1).map(str.encode)))
def test_lines_are_the_same_however_the_output_is_cut_up(pieces):
    assert asyncio.run(read_all(pieces, 10_000, [])) == b"".join(pieces).splitlines()


@pytest.mark.parametrize("pieces", [[b"1234\n12345\n"], [b"1234\n123", b"45"], [b"1234\n", *[b"x"] * 100]])
async def test_the_lines_before_one_that_is_too_long_arrive(pieces):
    with pytest.raises(LineTooLong, match=r"The CLI .* 4 bytes"):
        await read_all(pieces, 4, found := [])
    assert found == [b"1234"]


async def test_a_flood_of_lines_lets_other_tasks_run():
    found, seen = [], []
    asyncio.get_running_loop().call_soon(lambda: seen.append(len(found)))
    await read_all([b"\n" * 10_000], 1, found)
    assert seen[0] <= 100
