"""What a run will do, drawn from its seed. The same seed gives the same turns and faults, but not the same timing."""

import itertools
import random
from typing import Literal

from pydantic import BaseModel

from turnpike_core.agents import AGENTS

SESSION_TURNS = (8, 24)
_MOVES = {"run": 50, "start": 14, "twice": 6, "enqueue": 7, "interrupt": 4, "stop": 4, "intrude": 4}
_WITH_PEOPLE = {"ask": 12, "steer": 12}
_RESTORES = {"fork": 10, "rewind": 9, "bequeath": 4}
_FORK_TURNS = (2, 8)
# Sessions go to the agents in this order. Claude has most, since its turns cost the least.
# OpenCode's cost the most, so it comes too late for a short run.
_ROTA = ("claude", "codex", "pi", "claude", "claude") * 2 + ("opencode",)


class Reply(BaseModel):
    """How a person treats an input. Times are in units of `hold_seconds`."""

    decision: Literal["allow", "deny"] = "allow"
    delay: float = 0
    parked: bool = False
    """After the delay, the person waits for the turn to leave its handler."""
    stops: bool = False
    """The person stops the turn, and answers after that."""
    rival: Literal["allow", "deny"] | None = None
    """What another person answers at the same moment."""
    again: bool = False
    """The opposite answer follows when the turn is over."""


class Turn(BaseModel):
    id: str
    agent: str
    session: str
    on_busy: Literal["reject", "enqueue", "interrupt", "steer"] = "reject"
    on_crash: Literal["fail", "continue"] = "fail"
    cloned: bool = False
    """Its session starts from the run's repository."""
    writes: int = 0
    """Commands, each of which adds a line to a file in the workspace."""
    pause: float = 0
    """Seconds that each command, and the answer, takes."""
    checked: bool = False
    """It has a `check`."""
    replies: list[Reply] = []
    """If its commands wait for a person, the reply to each."""
    timeout: float | None = None
    """How long its inputs wait, in units of `hold_seconds`, if not for a day."""
    cue: int = 0
    """A steering message is sent when the turn that it is for has had this many frames, or is over."""

    @property
    def is_message(self):
        return self.on_busy == "steer"

    @property
    def steps(self):
        return [f"{self.id}.{n}" for n in range(self.writes)]

    @property
    def answer(self):
        return f"{'Heard' if self.is_message else 'Finished'} {self.id}."


class Move(BaseModel):
    """What a caller does in one go. `kind` names a method of `Workload`."""

    kind: str
    turns: list[Turn]
    delay: float
    choice: bool
    idle: bool = False
    """The session is left to be archived first."""
    pick: float = 0
    """Chooses among the restore points."""
    fork: "Session | None" = None

    @property
    def is_about_history(self):
        return self.kind in (*_RESTORES, "delete")

    @property
    def size(self):
        """An intruder expects to be refused, so it does not count."""
        return len(self.turns) - (self.kind == "intrude")


class Session(BaseModel):
    id: str
    agent: str
    moves: list[Move]

    @property
    def family(self):
        """The session, its forks, and theirs."""
        return [self, *(session for move in self.moves if move.fork for session in move.fork.family)]

    @property
    def size(self):
        return sum(move.size for session in self.family for move in session.moves)

    def successor(self, new_id, moves):
        """A new session that makes these moves in this one's place."""
        moves = [move.model_copy(deep=True) for move in moves]
        for turn in (turn for move in moves for turn in move.turns):
            turn.id, turn.session = new_id + turn.id.removeprefix(self.id), new_id
        return Session(id=new_id, agent=self.agent, moves=moves)


class Strike(BaseModel):
    kind: str
    leases: float
    """How long the fault lasts, in leases."""
    delay: float
    at_once: bool
    """It follows the fault before without waiting for its share of the turns, so that the two overlap."""
    pick: float
    """Chooses among the victims there are, and among the fault's variants."""


class Plan(BaseModel):
    seed: int = 0
    sessions: list[Session]
    strikes: list[Strike]

    @property
    def size(self):
        return sum(session.size for session in self.sessions)

    @property
    def agents(self):
        """The agents to serve. Floods and a broken CLI are always Claude's."""
        return sorted({"claude", *(session.agent for session in self.sessions)})


def draw(seed, turns, faults, kinds, callers, agents, session_turns=SESSION_TURNS):
    dice, sessions, left = random.Random(seed), [], turns
    rota = itertools.cycle(agent for agent in _ROTA if agent in agents)
    ids = (f"s{number}" for number in itertools.count())
    while left > 0:
        length = min(dice.randint(*session_turns), left, -(-turns // callers))
        drawing = _Drawing(dice, ids, agent := next(rota), cloned=len(sessions) % 3 != 1)
        if takes_people(agent) and all(session.agent != agent for session in sessions):
            drawing.meet_people()
        sessions.append(drawing.session(length))
        left -= sessions[-1].size
    # Dealt like cards, so that even a short run has every kind.
    deck = []
    while len(deck) < faults:
        deck += dice.sample(kinds, len(kinds))
    return Plan(seed=seed, sessions=sessions, strikes=[_strike(dice, kind) for kind in deck[:faults]])


def takes_people(agent):
    """Whether its turns can be steered, and wait for a person."""
    return AGENTS[agent].contract.can_steer and AGENTS[agent].can_be_gated


def _strike(dice, kind):
    return Strike(
        kind=kind,
        leases=dice.choice([dice.uniform(0.1, 0.9), dice.uniform(1.1, 1.8)]),
        delay=dice.uniform(0, 0.6),
        at_once=dice.random() < 0.3,
        pick=dice.random(),
    )


class _Drawing:
    """One session as it is drawn."""

    def __init__(self, dice, ids, agent, *, cloned, is_fork=False):
        self._dice, self._ids, self._cloned = dice, ids, cloned
        self._session, self._numbers = Session(id=next(ids), agent=agent, moves=[]), itertools.count(1)
        self._is_restored = is_fork

    def meet_people(self):
        """So that even a short run has, for each agent, a message in good time and an approval by either path."""
        steered, asking = self._turn(slow=True), self._turn()
        steered.writes, asking.writes, asking.replies = 2, 2, [Reply(rival="allow"), Reply(parked=True, again=True)]
        self._session.moves += [
            Move(kind="steer", turns=[steered, self._message(cue=1)], delay=0, choice=True, pick=1),
            Move(kind="ask", turns=[asking], delay=0, choice=False),
        ]

    def session(self, length):
        """Its forks' turns count towards `length`."""
        dice, session = self._dice, self._session
        while (left := length - session.size) > 0:
            has_turns = any(move.turns for move in session.moves)
            weights = _MOVES | (_RESTORES if has_turns and left > _FORK_TURNS[0] else {})
            weights |= _WITH_PEOPLE if takes_people(session.agent) else {}
            session.moves.append(self._move(*dice.choices(list(weights), list(weights.values())), left))
        if session.moves[-1].kind != "bequeath" and dice.random() < 0.3:
            session.moves.append(self._move("delete", 0))
        return session

    def _move(self, kind, left):
        dice = self._dice
        move = Move(kind=kind, turns=self._turns(kind), delay=dice.uniform(0, 0.8), choice=dice.random() < 0.5)
        move.idle, move.pick = dice.random() < (0.25 if move.is_about_history else 0.06), dice.random()
        if kind in ("fork", "bequeath"):
            length = left if kind == "bequeath" else min(dice.randint(*_FORK_TURNS), left - 1)
            fork = _Drawing(dice, self._ids, self._session.agent, cloned=self._cloned, is_fork=True)
            move.fork = fork.session(length)
        self._is_restored |= kind == "rewind"
        return move

    def _turns(self, kind):
        dice, turn = self._dice, self._turn
        match kind:
            case "enqueue":
                return [turn(slow=True), *(turn(on_busy="enqueue") for _ in range(dice.randint(1, 3)))]
            case "interrupt":
                return [turn(slow=True), turn(on_busy="interrupt")]
            case "stop":
                return [turn(slow=True), *(turn(on_busy="enqueue") for _ in range(dice.randint(0, 1)))]
            case "intrude":
                return [turn(slow=True), turn()]
            case "ask":
                return [self._asking_turn()]
            case "steer":
                steered = self._asking_turn() if dice.random() < 0.35 else turn(slow=True)
                cues = sorted(dice.randint(0, 3 * steered.writes + 2) for _ in range(dice.randint(1, 2)))
                return [steered, *map(self._message, cues)]
            case "fork" | "rewind":
                return [turn(slow=True)] if dice.random() < 0.4 else []
            case "bequeath" | "delete":
                return []
            case _:
                return [turn()]

    def _asking_turn(self):
        dice, turn = self._dice, self._turn()
        turn.writes, turn.timeout = dice.randint(1, 2), dice.uniform(0.5, 1.5) if dice.random() < 0.25 else None
        turn.replies = [self._reply() for _ in turn.steps]
        return turn

    def _reply(self):
        dice = self._dice
        return Reply(
            decision=dice.choice(["allow", "allow", "allow", "deny"]),
            parked=dice.random() < 0.3,
            delay=dice.choice([0, dice.uniform(0, 2)]),
            stops=dice.random() < 0.1,
            rival=dice.choice([None, None, "allow", "deny"]),
            again=dice.random() < 0.3,
        )

    def _message(self, cue):
        """It has no command, since nobody knows beforehand which turn it will be part of."""
        return self._turn(on_busy="steer", cue=cue).model_copy(update={"writes": 0, "checked": False})

    def _turn(self, *, slow=False, **fields):
        dice, session = self._dice, self._session
        slow = slow or dice.random() < 0.2
        # Only a command shows the files, so the first turn after a fork or a rewind has one.
        least, self._is_restored = int(self._is_restored), False
        number = next(self._numbers)
        return Turn(
            id=f"{session.id}t{number}",
            agent=session.agent,
            session=session.id,
            cloned=self._cloned,
            on_crash=dice.choice(["fail", "continue"]),
            writes=max(least, dice.choice([0, 1, 2, 3] if slow else [0, 0, 1])),
            pause=round(dice.uniform(0.3, 0.9), 2) if slow else 0,
            checked=session.agent == "claude" and number % 3 == 1,  # The gate would refuse Codex's and pi's.
            **fields,
        )
