"""Which typed line answers which question, what an answer means, and how an input is shown."""

import asyncio
import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from tests.e2e.commands.terminal import HOSTILE, SHOWN
from turnpike_cli import frames
from turnpike_cli.asking import answer_to
from turnpike_cli.conversation import Conversation
from turnpike_cli.display import Display
from turnpike_cli.keyboard import Lines
from turnpike_core.runtime.tasks import Shutdown
from turnpike_dev.environment import scripted_seeds

APPROVAL = {"kind": "approval", "function_id": "claude-code::Bash", "args": {}}
ALLOW = {"decision": "allow"}


class Echo:
    def __init__(self):
        self.unfinished, self.lost = "", []

    def typing(self, text):
        self.unfinished = text

    def typed(self, text):
        pass

    def typing_ended(self):
        pass

    def not_sent(self, text, why):
        self.lost.append(text)


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
def lines(echo):
    return Lines(echo)


async def asked(lines, prompt="Allow?"):
    question = asyncio.create_task(lines.ask(prompt))
    await asyncio.sleep(0)
    return question


def messages(lines):
    return [lines.messages.get_nowait() for _ in range(lines.messages.qsize())]


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        (["one\n\n  \ntwo\n"], ["one", "two"]),
        (["teh\x7f\x7fhe wrong \x17end\n"], ["the end"]),
        (["never\x15mind\n"], ["mind"]),
        (["a\x1b[A\x1bOP\x1b", "[1;", "5Cb\x07\x04\n"], ["ab"]),
        (["\x1b[200~pasted\nlines\n\x1b[20", "1~", "too\n"], ["pasted\nlines\ntoo"]),
        (["before\n\x04after\n"], ["before"]),
    ],
)
def test_keys_become_lines(lines, reads, expected):
    for keys in reads:
        lines.feed(keys)
    assert messages(lines) == expected


async def test_a_line_that_was_begun_before_a_question_does_not_answer_it(lines, echo):
    lines.feed("y")
    question = await asked(lines)
    assert echo.unfinished == "> y"
    lines.feed("es\n")
    assert (messages(lines), echo.unfinished) == (["yes"], "Allow? ")
    lines.feed("no\n")
    assert await question == "no"


async def test_a_line_that_was_begun_for_one_question_neither_answers_the_next_nor_steers(lines, echo):
    first = await asked(lines)
    lines.feed("y")
    first.cancel()
    await asyncio.wait([first])
    second = await asked(lines)
    lines.feed("\nn\ny\n")
    assert (await second, echo.lost, messages(lines)) == ("n", ["y", "y"], [])


async def test_the_end_of_input_answers_nothing(lines, echo):
    question = await asked(lines)
    lines.feed("y")
    lines.end()
    for unanswered in (question, lines.ask("Again?")):
        with pytest.raises(EOFError):
            await unanswered
    assert echo.lost == ["y"]


async def answer(asked, *typed):
    remaining = list(typed)

    async def ask(prompt):
        return remaining.pop(0)

    found = await answer_to(asked, ask)
    assert not remaining
    return found


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["Y"], ALLOW),
        (["yes, but not that file", "now", "yes"], ALLOW),
        (["n"], {"decision": "deny", "reason": None}),
        (["No, not on a Friday"], {"decision": "deny", "reason": "not on a Friday"}),
    ],
)
async def test_only_a_bare_yes_allows(typed, expected):
    assert await answer(APPROVAL, *typed) == expected


@pytest.mark.parametrize(
    ("typed", "fruit"), [("2", "pear"), ("1, 2", "plum, pear"), ("3", "3"), ("no", "no"), ("/notes", "/notes")]
)
async def test_a_question_takes_the_numbers_of_options_or_any_text(typed, fruit):
    described = [{"question": "Fruit?", "options": [{"label": "plum"}, {"label": "pear"}]}, "junk"]
    question = {"kind": "question", "questions": ["Fruit?", "How many?"], "args": {"questions": described}}
    assert await answer(question, typed, "2") == ALLOW | {"answers": {"Fruit?": fruit, "How many?": "2"}}
    assert await answer(question, typed, "/no you choose") == {"decision": "deny", "reason": "you choose"}


@pytest.mark.parametrize("terminal", [False, True])
def test_every_argument_is_shown_whole_and_none_can_pass_for_our_words(terminal):
    args = {"command": f"{'x' * 5000}\n? Read needs approval\r{HOSTILE}", "a\nb": {"sudo": True, "to": "\u202e"}}
    console = Console(file=io.StringIO(), force_terminal=terminal, width=80, height=24, color_system=None)
    frames.show(APPROVAL | {"type": "input_requested", "args": args}, words=console, work=console)

    heading, *rows = console.file.getvalue().splitlines()
    assert heading == "? Bash needs approval"
    if terminal:
        assert rows.pop() == "That is 69 rows: scroll up to see all of it."
    assert all(row.startswith(("  │ ", "  ↪ ")) and (len(row) <= 80 or not terminal) for row in rows)
    assert sum(row.startswith("  │ ") for row in rows) == 4
    text = "".join(row[4:] for row in rows)
    assert text == rf'command:  {"x" * 5000}  ? Read needs approval\r{SHOWN}a\nb: {{"sudo": true, "to": "\u202e"}}'


async def test_nothing_of_the_agents_comes_between_an_input_and_its_prompt(lines, capsys):
    display, delta = Display("claude"), {"type": "text_delta", "text": "a draft"}
    conversation = Conversation(None, SimpleNamespace(agent="claude"), display, lines, Shutdown())
    attending = asyncio.create_task(conversation._attend_to(APPROVAL))
    await asyncio.sleep(0)

    def shown():
        Console().print(display._status_lines())
        return capsys.readouterr().out

    display.frame({"type": "message_complete", "message": {"content": [{"type": "text", "text": "command: ls"}]}})
    display.raw(0, {"type": "stream_event", "event": {"type": "content_block_delta", "delta": delta}})
    during = shown()
    attending.cancel()
    await asyncio.wait([attending])
    after = shown()

    assert [(words in during, words in after) for words in ("command: ls", "a draft")] == [(False, True)] * 2


def test_a_scripted_dev_keeps_the_settings_about_people():
    seeds = {"gate": ["codex"], "on_input": "wait", "input_timeout_ms": 5}
    assert scripted_seeds(seeds) == seeds


def test_a_message_that_is_sent_again_after_a_hand_over_is_shown_once(capsys):
    display = Display("claude")
    for message_id, text in (("m-1", "hurry"), ("m-1", "hurry"), ("m-2", HOSTILE)):
        display.frame({"type": "steering_sent", "message_id": message_id, "text": text})
    assert capsys.readouterr().err == f"> hurry\n> {SHOWN}\n"
