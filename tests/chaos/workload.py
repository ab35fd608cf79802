"""What the callers and a consumer do. Each kind of move in a plan is a method here."""

import contextlib
import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

from tests.chaos import witness
from tests.chaos.client import Client, GaveUp
from tests.chaos.history import Restore
from tests.chaos.person import Person, policy
from tests.chaos.reader import FEEDS, Reader
from tests.harness import scaled

_FIELDS = {"iii_context": False, "permission_mode": "bypassPermissions", "sandbox_mode": "danger-full-access"}
# With these a turn also has the relay call the directory and the session worker. Every other session sends them.
_NEIGHBOURLY = {"iii_context": True, "parent_session_id": "chaos"}
# Claude is asked about a command by its permission mode, and the others by the gate.
_ASKING = {"on_input": "wait", "permission_mode": "default"}
_ARCHIVING_SECONDS = 8
_STOPPED_SHARE = 0.2


class Workload:
    def __init__(self, deployment, history, pace, planned_sessions):
        fleet, self._history, self._pace = deployment.fleet, history, pace
        self._bindings = fleet.caller()
        self._client, self._consumer = Client(deployment.caller(), history), Client(self._bindings, history)
        self._reader, self._person = Reader(self._client, history), Person(self._client, history)
        self._notes, self._repo = fleet.shared / "commands.txt", deployment.repo
        self._errands = ThreadPoolExecutor(16)
        self._sessions, self._deleted, self._numbers = {}, set(), itertools.count(planned_sessions)
        self._fork_calls, self._frames = {}, Counter()
        self._bindings.serve("policy::check_permissions", policy)
        for feed in FEEDS:
            self._bindings.serve(f"chaos::{feed}", self._receiver(feed))

    def play(self, session):
        """Returns when the session's forks, which run beside it, are done too."""
        with ThreadPoolExecutor(len(session.moves)) as pool, self._giving_up():
            forks = []
            while session and not self._pace.abandoned:
                session = self._play(session, lambda fork: forks.append(pool.submit(self.play, fork)))
            for fork in forks:
                fork.result()

    def _play(self, session, start_fork):
        """A session that has lost its workspace or archive is of no more use, so its other moves go to a new one."""
        self._bind(session)
        rest = list(session.moves)
        while rest and session.id not in self._client.workspace_lost | self._client.archive_lost:
            move = rest.pop(0)
            if not self._pace.start_turns(move.size):
                return None
            self._make(move, session)
            if move.fork:
                start_fork(move.fork)
            if repeat := self._fork_calls.pop(session.id, None):
                repeat()  # as a caller would whose answer was lost, however late
        if session.id not in self._deleted and not self._reader.everything(session):
            self._history.cut_short.append(session.id)
        return session.successor(f"s{next(self._numbers)}", rest) if rest else None

    def _bind(self, session):
        for feed in FEEDS:
            binding = {"function_id": f"chaos::{feed}", "config": {"session_id": session.id}}
            self._bindings.sdk.register_trigger({"type": f"{session.agent}::{feed}-event", **binding})
        self._consumer.ask(session.agent, "status", session.id)  # a round trip, behind the bindings
        self._sessions[session.id] = session

    def _make(self, move, session):
        self._history.turns.extend(move.turns)
        if move.is_about_history:
            getattr(self, move.kind)(move, session)
        else:
            self._let_idle(move, session)
            getattr(self, move.kind)(move, *move.turns)
        for turn in move.turns:  # now, since the archive that they go to may be wiped
            self._client.result(turn)

    def run(self, move, turn):
        """An impatient caller's first try times out while the turn goes on."""
        self._send("run", turn, first_try=move.delay if move.choice and turn.pause else None)

    def start(self, move, turn):
        self._start_all([turn])
        self._wait_for([turn])

    def twice(self, move, turn):
        """The same call twice at once, and perhaps again when it is over."""
        twin = self._errands.submit(self._send, "run", turn)
        self._send("run", turn)
        twin.result()
        if move.choice:
            self._send("run", turn)

    def enqueue(self, move, *turns):
        self._start_all(turns)
        self._wait_for(turns)

    def interrupt(self, move, first, second):
        self._start_all([first])
        time.sleep(move.delay)
        self._send("run", second)
        self._wait_for([first])

    intrude = interrupt  # they differ in the second turn's `on_busy`

    def stop(self, move, *turns):
        self._start_all(turns)
        time.sleep(move.delay)
        last = turns[-1]
        self._client.ask(last.agent, "stop", last.session, last.id if move.choice else None)
        self._wait_for(turns)

    def ask(self, move, turn):
        self._start_all([turn])
        self._person.attend(turn)

    def steer(self, move, turn, *messages):
        """A doubtful caller sends each message twice at once, and again when all is over. Some then stop the turn."""
        before = self._frames[turn.session]
        self._start_all([turn])
        with ThreadPoolExecutor(2) as pool:
            attended = pool.submit(self._person.attend, turn)
            for message in messages:
                while self._frames[turn.session] < before + message.cue and not attended.done():
                    wait([attended], timeout=0.02)
                time.sleep(move.delay)
                twins = [pool.submit(self._send, "start", message)] if move.choice else []
                self._send("start", message)
                for twin in twins:
                    twin.result()
            if move.pick < _STOPPED_SHARE:
                self._client.ask(turn.agent, "stop", turn.session, messages[0].id if move.choice else None)
            attended.result()
        self._wait_for(messages)
        for message in messages if move.choice else ():
            self._send("run", message)

    def fork(self, move, session):
        """From the newest point or a named one. If there is no point, the fork begins as a session of its own."""
        fork = move.fork
        with self._restoring(move, session) as point:
            fields = {"new_session_id": fork.id, "after_turn_id": None if move.choice else point}

            def ask():
                return self._client.ask(session.agent, "sessions::fork", session.id, None, fields)

            began = time.time()
            if point and (call := ask()).reply:
                self._sessions[fork.id] = fork  # to be deleted, even if the run is abandoned before its first move
                self._fork_calls[fork.id] = ask
                inherited = self._reader.turns(fork)
                if move.choice and inherited:
                    point = inherited[-1].turn_id
                when = {"began": began, "ended": call.ended}
                restore = Restore(session=fork.id, source=session.id, point=point, newest=move.choice, **when)
                self._history.restores.append(restore)

    def rewind(self, move, session):
        """It is refused, and tried again, until any live turn is over. A doubtful caller then sends it once more."""
        with self._restoring(move, session) as point:
            request, began = (
                (session.agent, "sessions::rewind", session.id, None, {"after_turn_id": point}),
                time.time(),
            )
            if point and (call := self._client.ask(*request)).reply:
                restore = Restore(session=session.id, source=session.id, point=point, began=began, ended=call.ended)
                self._history.restores.append(restore)
                if move.choice:
                    self._client.ask(*request)

    def delete(self, move, session):
        """Events that have yet to be delivered would go with the session, so it then stays until the end."""
        if self._reader.everything(session) and self._reader.is_delivered(session):
            self._let_idle(move, session)
            self._delete(session)

    def bequeath(self, move, session):
        """The fork has yet to run a turn when its parent goes."""
        self.fork(move, session)
        self.delete(move.model_copy(update={"idle": False}), session)

    def read_back(self):
        """With every fault mended, and most sessions in the archive."""
        with self._giving_up():
            kept = [session for session in self._sessions.values() if session.id not in self._deleted]
            list(self._errands.map(self._reader.everything, kept))
        self._reader.finish()
        self._history.commands = witness.commands(self._notes)

    def delete_all(self):
        with self._giving_up():
            list(self._errands.map(self._delete, self._sessions.values()))

    def close(self):
        self._pace.abandon()
        self._errands.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def _giving_up(self):
        try:
            yield
        except GaveUp as error:
            self._history.incidents.append(str(error))
            self._pace.abandon()
        except BaseException:
            self._pace.abandon()
            raise

    @contextlib.contextmanager
    def _restoring(self, move, session):
        """Chooses a restore point, if there is one. The move's turn, if it has one, is live as the block begins."""
        points = [turn.turn_id for turn in self._reader.turns(session) if turn.restorable]
        points = points[len(move.turns) - self._history.kept_points :]  # A turn that settles takes the oldest's place.
        if point := points[int(move.pick * len(points))] if points else None:
            self._reader.file(session, point)
        self._let_idle(move, session)
        self._start_all(move.turns)
        time.sleep(move.delay if move.turns else 0)
        yield point
        self._wait_for(move.turns)

    def _let_idle(self, move, session):
        """The move's next call then finds the session in the archive, unless faults keep it from there."""
        if not move.idle:
            return
        self._reader.replay(session)
        give_up = time.monotonic() + scaled(_ARCHIVING_SECONDS)
        while time.monotonic() < give_up and not self._pace.abandoned:
            status = self._client.ask(session.agent, "status", session.id).reply
            if status.get("archived") or not status["record"]:
                return
            time.sleep(0.5)

    def _delete(self, session):
        self._client.ask(session.agent, "sessions::delete", session.id)
        self._deleted.add(session.id)
        self._client.ask(session.agent, "status", session.id)

    def _receiver(self, feed):
        async def receive(payload):
            event = witness.event(feed, payload, time.time())
            self._history.received.append(event)
            self._frames[event.session] += feed == "agent"
            if (feed, event.type) == ("agent", "agent_end") and not self._pace.abandoned:
                self._errands.submit(self._consumer.try_once, payload["source"], "status", event.session)

        return receive

    def _start_all(self, turns):
        for turn in turns:
            self._send("start", turn)

    def _wait_for(self, turns):
        for turn in turns:
            self._client.result(turn, until=lambda call: call.outcome)

    def _send(self, verb, turn, first_try=None):
        prompt = witness.prompt(turn, self._notes)
        self._history.prompts[turn.id] = witness.digest(prompt)
        fields = _FIELDS | {"prompt": prompt, "on_busy": turn.on_busy, "on_crash": turn.on_crash}
        fields |= _NEIGHBOURLY if int(turn.session[1:]) % 2 == 0 else {}
        fields |= {"workspace": {"repo": str(self._repo)}} if turn.cloned else {}
        fields |= {"check": witness.check(turn)} if turn.checked else {}
        fields |= _ASKING if turn.replies else {}
        fields |= {"input_timeout_ms": int(turn.timeout * self._history.hold * 1000)} if turn.timeout else {}
        if first_try:
            self._client.try_once(turn.agent, verb, turn.session, turn.id, fields, first_try)
        self._client.ask(turn.agent, verb, turn.session, turn.id, fields)
