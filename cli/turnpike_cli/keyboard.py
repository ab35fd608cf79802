"""Lines that a person types while other output goes by. The terminal's own echo would be drawn over, so it is off."""

import asyncio
import codecs
import os
import re
import select
import signal
import termios
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, Self

_STDIN, _STDOUT = 0, 1
_BACKGROUND_POLL_SECONDS = 0.2
_READ_BYTES = 65_536
_KEY = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|.", re.DOTALL)
_UNFINISHED_KEY = re.compile(r"(\x1b(\[[0-?]*[ -/]*|O)?)?\Z")
_MARK_PASTES, _UNMARK_PASTES = b"\x1b[?2004h", b"\x1b[?2004l"
_PASTE_BEGINS, _PASTE_ENDS = "\x1b[200~", "\x1b[201~"
_CTRL_D, _CTRL_U, _CTRL_W = "\x04", "\x15", "\x17"
_MESSAGE_PROMPT = ">"


class Echo(Protocol):
    def typing(self, text: str) -> None:
        """The unfinished line with its prompt, or empty if there is nothing to show."""

    def typed(self, text: str) -> None:
        """A finished line with its prompt."""

    def not_sent(self, text: str, why: str) -> None: ...

    def typing_ended(self) -> None: ...


@dataclass(frozen=True)
class _Question:
    prompt: str
    answer: asyncio.Future[str] = field(default_factory=asyncio.Future)


def is_at_hand() -> bool:
    """Whether this is a terminal's foreground job. A background job that touches the keyboard is suspended."""
    try:
        return os.isatty(_STDOUT) and os.tcgetpgrp(_STDIN) == os.getpgrp()
    except OSError:
        return False


def _has_keys() -> bool:
    return bool(select.select([_STDIN], [], [], 0)[0])


class Lines:
    """Keys become lines. A line belongs to the question that was open at its first key, and else it is a message."""

    def __init__(self, echo: Echo) -> None:
        self.messages = asyncio.Queue[str]()
        self.has_ended = False
        self._echo = echo
        self._text = self._unfinished_key = ""
        self._is_pasting = False
        self._open: _Question | None = None
        self._begun_under: _Question | None = None

    async def ask(self, prompt: str) -> str:
        """The next line that is begun from now on. Raises `EOFError`."""
        if self.has_ended:
            raise EOFError
        self._open = question = _Question(prompt)
        try:
            self._show()
            return await question.answer
        finally:
            self._open = None
            self._show()

    def feed(self, keys: str) -> None:
        keys = self._unfinished_key + keys
        unfinished = _UNFINISHED_KEY.search(keys)
        assert unfinished
        self._unfinished_key = unfinished[0]
        for key in _KEY.findall(keys[: unfinished.start()]):
            if not self.has_ended:
                self._press(key)
        self._show()

    def end(self) -> None:
        text, self._text, self.has_ended = self._text, "", True
        if self._open and not self._open.answer.done():
            self._open.answer.set_exception(EOFError())
        self._echo.typing_ended()
        if text.strip():
            self._echo.not_sent(text, "the line was not finished")

    def _press(self, key: str) -> None:
        if not self._text:
            self._begun_under = self._open
        if key in (_PASTE_BEGINS, _PASTE_ENDS):
            self._is_pasting = key == _PASTE_BEGINS
        elif key == "\n" and not self._is_pasting:
            self._enter()
        elif key in ("\x7f", "\b"):
            self._text = self._text[:-1]
        elif key == _CTRL_W:
            self._text = self._text.rstrip()[: self._text.rstrip().rfind(" ") + 1]
        elif key == _CTRL_U:
            self._text = ""
        elif key == _CTRL_D and not self._text:
            self.end()
        elif key >= " " or key in ("\n", "\t"):
            self._text += key

    def _enter(self) -> None:
        text, self._text, question = self._text.strip(), "", self._begun_under
        if not text:
            return
        self._show()
        if question is None:
            self._echo.typed(f"{_MESSAGE_PROMPT} {text}")
            self.messages.put_nowait(text)
        elif question.answer.done():
            self._echo.not_sent(text, "its question is over")
        else:
            self._echo.typed(f"{question.prompt} {text}")
            question.answer.set_result(text)

    def _show(self) -> None:
        question = self._begun_under if self._text else self._open
        if question:
            self._echo.typing(f"{question.prompt} {self._text}")
        else:
            self._echo.typing(self._text and f"{_MESSAGE_PROMPT} {self._text}")


class Keyboard(Lines):
    """The lines of stdin, which must be `is_at_hand`. What was typed ahead may be for the shell, and is not sent."""

    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._usual_modes = termios.tcgetattr(_STDIN)
        self._loop.add_signal_handler(signal.SIGCONT, self._take)
        self._loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        self._take()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._loop.remove_signal_handler(signal.SIGCONT)
        self._loop.remove_signal_handler(signal.SIGTSTP)
        with suppress(OSError):  # The terminal may have been closed.
            self.end()

    async def ask(self, prompt: str) -> str:
        while self._read():  # Keys that still wait in the terminal were pressed before the question.
            pass
        return await super().ask(prompt)

    def end(self) -> None:
        self._give_back()
        super().end()

    def _suspend(self) -> None:
        """Ctrl-Z. Not every shell puts its own modes back."""
        self._give_back()
        self._loop.remove_signal_handler(signal.SIGTSTP)
        signal.raise_signal(signal.SIGTSTP)  # Unlike SIGSTOP, it does nothing where no shell could continue the job.
        self._loop.add_signal_handler(signal.SIGTSTP, self._suspend)
        self._take()

    def _give_back(self) -> None:
        self._loop.remove_reader(_STDIN)
        if not self.has_ended and is_at_hand():
            with suppress(OSError, termios.error):
                termios.tcsetattr(_STDIN, termios.TCSAFLUSH, self._usual_modes)
                os.write(_STDOUT, _UNMARK_PASTES)

    def _take(self) -> None:
        """After Ctrl-Z the job may have been sent to the background."""
        self._loop.remove_reader(_STDIN)
        if self.has_ended:
            return
        if not is_at_hand():
            self._loop.call_later(_BACKGROUND_POLL_SECONDS, self._take)
            return
        *others, local, in_speed, out_speed, special = self._usual_modes
        special = list(special)
        special[termios.VMIN], special[termios.VTIME] = 1, 0
        others[0] |= termios.ICRNL
        modes = [*others, local & ~(termios.ICANON | termios.ECHO), in_speed, out_speed, special]
        termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
        if _has_keys() and (ahead := os.read(_STDIN, _READ_BYTES).decode(errors="replace").strip()):
            self._echo.not_sent(ahead, "it was typed ahead")
        termios.tcflush(_STDIN, termios.TCIFLUSH)
        os.write(_STDOUT, _MARK_PASTES)
        self._loop.add_reader(_STDIN, self._read)

    def _read(self) -> bool:
        """Returns whether there were keys."""
        if self.has_ended or not _has_keys():
            return False
        try:
            data = os.read(_STDIN, _READ_BYTES) if is_at_hand() else None
        except OSError:
            data = b""
        if data is None:
            self._take()
        elif data:
            self.feed(self._decoder.decode(data))
        else:
            self.end()
        return bool(data)
