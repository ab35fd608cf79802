"""What some of the day's sessions cost when they really run, on Claude Code against a scripted model.

They run without their pauses and approvals.
"""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.day.workload import DAY, Call, Session, calls_in
from bench.rig import Rig, family, rig
from bench.storage import archive, python_source, redis_bytes
from bench.usage import Parts, usage_of
from turnpike_dev.model import script

_EDIT_BYTES, _ANSWER_BYTES = 1000, 1000


@dataclass(frozen=True)
class Costs:
    """Each is for one tool call, with its share of what its turn and its session cost."""

    redis_bytes: float
    archived_redis_bytes: float
    pack_bytes: float
    archive_bytes: float
    cpu_seconds: Parts
    process_bytes: float
    """This one is the memory of a CLI."""


async def measure(sessions: list[Session]) -> Costs:
    names, calls = [f"s{number}" for number in range(len(sessions))], sum(map(calls_in, sessions))
    async with rig(neighbours=True) as ours:
        settings = {"agents": "claude", "slots": len(names), "warm_processes": len(names)}
        settings["warm_seconds"] = DAY  # Each CLI must still be there to be measured when the last session ends.
        handler = ours.fleet.add_scripted_handler("handler", ours.add_model(), settings)
        await ours.ready()
        pieces, before = _Pieces(ours.cwd), await redis_bytes(ours)

        async def converse() -> None:
            await asyncio.gather(*(_converse(ours, *named, pieces) for named in zip(names, sessions, strict=True)))

        usage = await usage_of(converse, ours, [handler])
        largest = sorted(process.memory_info().rss for process in family(handler)[1:])[-len(names) :]
        awake, packs = await redis_bytes(ours) - before, await ours.blob_bytes()
        await archive(ours, names)
        return Costs(
            redis_bytes=awake / calls,
            archived_redis_bytes=(await redis_bytes(ours) - before) / calls,
            pack_bytes=packs / calls,
            archive_bytes=(await ours.blob_bytes() - packs) / calls,
            cpu_seconds={name: seconds / calls for name, seconds in usage.cpu.items()},
            process_bytes=sum(largest) / len(largest),
        )


class _Pieces:
    """Source code, of which no part is used twice, since repeats would compress too well."""

    def __init__(self, directory: Path) -> None:
        self._source = iter(python_source())
        self._files = (directory / f"{number}.py" for number in itertools.count())

    def text(self, size: int) -> str:
        if len(piece := bytes(itertools.islice(self._source, size))) < size:
            raise RuntimeError("the sample needs more text than Python's library has")
        return piece.decode()

    def file(self, size: int) -> Path:
        (file := next(self._files)).write_text(self.text(size))
        return file


async def _converse(ours: Rig, name: str, session: Session, pieces: _Pieces) -> None:
    def commands(call: Call) -> Iterator[str]:
        yield f"cat {pieces.file(call.output_bytes)}"
        if call.edits:
            yield f"cp {pieces.file(_EDIT_BYTES)} ."
        yield "sleep 1"  # Each call then has a checkpoint of its own, as with a real model.

    for turn in session:
        steps = [{"shell": "; ".join(commands(call))} for call in turn.calls]
        prompt = script(*steps, {"text": pieces.text(_ANSWER_BYTES)})
        await ours.turn(name, prompt, permission_mode="bypassPermissions", max_turns=len(steps) + 1)
