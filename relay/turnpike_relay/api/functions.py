"""An agent's functions as they are published: each with its id, its lane, its description and its schemas."""

from collections.abc import Awaitable, Callable
from functools import cache

from pydantic import BaseModel, create_model

from turnpike_core.contract import replies
from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.queries import (
    DirectoryQuery,
    EventsQuery,
    FileQuery,
    ForkRequest,
    InputsQuery,
    RespondRequest,
    ResultQuery,
    RewindRequest,
    SessionQuery,
    SessionsQuery,
    SteerRequest,
    StopRequest,
    TaskFields,
    TurnsQuery,
    WorkspaceQuery,
)
from turnpike_core.engine import Call, Function
from turnpike_core.engine.budget import DELETIONS, DIFFS, EVENTS, FILES, LISTS, RESTORES, RESULTS, TURNS, URGENT, Lane
from turnpike_core.values.jsonio import JsonObject
from turnpike_relay.api.history import HistoryFunctions
from turnpike_relay.api.inputs import InputFunctions
from turnpike_relay.api.sessions import SessionFunctions
from turnpike_relay.api.turns import TurnFunctions
from turnpike_relay.api.workspace import WorkspaceFunctions
from turnpike_relay.schemas import outline, schema

# These are made at import, so that a standby relay has no such work left to do when it takes over.
_RUN = outline(replies.RunReply, replies.BusyReply)
_START = outline(replies.StartReply, replies.BusyReply)
_RESULT = schema(ResultQuery), outline(replies.ResultReply)
_STOP = schema(StopRequest), outline(replies.StopReply)
_STATUS = schema(SessionQuery), outline(replies.StatusReply)
_LIST = schema(SessionsQuery), outline(replies.SessionsReply)
_DELETE = schema(SessionQuery), outline(replies.DeleteReply)
_TURNS = schema(TurnsQuery), outline(replies.TurnsReply)
_FORK = schema(ForkRequest), outline(replies.RestoredReply)
_REWIND = schema(RewindRequest), outline(replies.RestoredReply)
_EVENTS = schema(EventsQuery), outline(replies.EventsReply)
_DIRECTORY = schema(DirectoryQuery), outline(replies.DirectoryReply)
_FILE = schema(FileQuery), outline(replies.FileReply)
_INPUTS = schema(InputsQuery), outline(replies.InputsReply)
_RESPOND = schema(RespondRequest), outline(replies.RespondReply)
_STEER = schema(SteerRequest), outline(replies.SteerReply)
_FOLLOW_UP = schema(SteerRequest), outline(replies.FollowUpReply)
_DIFF = schema(WorkspaceQuery), outline(replies.DiffReply)


def agent_functions(
    contract: AnyContract,
    turns: TurnFunctions,
    sessions: SessionFunctions,
    history: HistoryFunctions,
    inputs: InputFunctions,
    workspace: WorkspaceFunctions,
    added_to_a_turn: Callable[[], int],
) -> list[Function]:
    """The first function is `run`."""

    def function(
        verb: str, lane: Lane, serve: Callable[[Call], Awaitable[object]], text: str, *formats: JsonObject
    ) -> Function:
        added_bytes = added_to_a_turn if lane is TURNS else int
        return Function(f"{contract.name}::{verb}", text, serve, *formats, lane=lane, added_bytes=added_bytes)

    title, request = contract.title, schema(contract.request_model)
    running = f"Run one {title} turn and wait for its result. Turns take minutes: raise the call's timeout."
    deleting = "Delete a session with its transcript, workspace, events and turns."
    forking = "Start a new session with the conversation and the files that a session had after one of its turns."
    rewinding = "Take a session's conversation and files back to how one of its turns left them."
    diffing = "What has changed in a session's workspace since it began, or in one turn."
    functions = [
        function("run", TURNS, turns.run, running, request, _run_reply(contract)),
        function("start", TURNS, turns.start, f"Start one {title} turn and return at once.", request, _START),
        function("result", RESULTS, turns.result, "A turn's state or outcome.", *_RESULT),
        function("stop", URGENT, turns.stop, "Stop a session's turns, or one of them.", *_STOP),
        function("status", URGENT, sessions.status, "A session's record and live turn.", *_STATUS),
        function("sessions::list", LISTS, sessions.list, "List sessions.", *_LIST),
        function("sessions::delete", DELETIONS, sessions.delete, deleting, *_DELETE),
        function("sessions::fork", RESTORES, history.fork, forking, *_FORK),
        function("sessions::rewind", RESTORES, history.rewind, rewinding, *_REWIND),
        function("turns::list", LISTS, history.turns, "List a session's turns, with their prompts.", *_TURNS),
        function("inputs::list", LISTS, inputs.list, "List the approvals and questions that wait.", *_INPUTS),
        function("respond", URGENT, inputs.respond, "Answer an input, so that its turn goes on.", *_RESPOND),
        function("events::list", EVENTS, sessions.events, "Replay a session's events.", *_EVENTS),
        function("workspace::list", FILES, workspace.list, "List a directory of a session's workspace.", *_DIRECTORY),
        function("workspace::read", FILES, workspace.read, "Read a file of a session's workspace.", *_FILE),
        function("workspace::diff", DIFFS, workspace.diff, diffing, *_DIFF),
    ]
    if contract.has_tasks:
        text = f"Give {title} a task and return at once. Its outcome is written to the state scope agent_tasks."
        functions.append(function("task", TURNS, turns.task, text, task_request(contract.request_model), _START))
    if contract.has_steer_functions:
        text = "Give a session's live turn a further message, "
        functions.append(function("steer", TURNS, turns.steer, text + "after its present tool calls.", *_STEER))
        functions.append(function("follow_up", TURNS, turns.follow_up, text + "when it would stop.", *_FOLLOW_UP))
    return functions


def _run_reply(contract: AnyContract) -> JsonObject:
    native_id = {"type": ["string", "null"], "description": f"{contract.title}'s own id for the conversation."}
    return _RUN | {"properties": {"session_id": None, contract.native_id_field: native_id} | _RUN["properties"]}


@cache
def task_request(run_request: type[BaseModel]) -> JsonObject:
    flat = schema(create_model("Task", __base__=(run_request, TaskFields)))
    fields = {name: field for name, field in flat["properties"].items() if name not in ("prompt", "messages")}
    return flat | {"properties": fields}
