"""The `turnpike` command as a person runs it: a process with a home of its own, in a pipe or on a terminal."""

import contextlib
import fcntl
import json
import os
import pty
import re
import signal
import struct
import sys
import termios
import threading
from unittest import mock

import psutil
import pytest
from click.testing import CliRunner

from tests.harness import eventually, forking, scaled
from turnpike_cli.main import main
from turnpike_dev.environment import SYSTEM_PATH
from turnpike_dev.services import settings_environment

# It would set the window's title, clear the screen, and colour rich's markup.
HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b2J[red]x"
SHOWN = r"\x1b]0;owned\x07\x1b[2J\x9b2J[red]x"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OUR_SEQUENCES = re.compile(r"\x1b\[[0-9;?]*[mhlAHK]")


@pytest.fixture
def new_shell(tmp_path_factory):
    shells = []
    # A background job ignores SIGINT, and commands would inherit that from this process.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)

    def make(settings, **options):
        shells.append(Shell(tmp_path_factory.mktemp("sh"), settings, **options))
        return shells[-1]

    yield make
    for shell in shells:
        shell.close()
    signal.signal(signal.SIGINT, inherited)


class Shell:
    def __init__(self, directory, settings, program=(sys.executable, "-m", "turnpike_cli")):
        self.home, self.cwd = directory / "home", directory / "project"
        for path in (self.home / "tmp", self.cwd):
            path.mkdir(parents=True, exist_ok=True)
        self.environment = {
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "PATH": os.pathsep.join([*SYSTEM_PATH, "/opt/homebrew/bin"]),
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            **settings_environment(settings),
        }
        self._program = list(program)
        self._started = []
        self._began = psutil.Process().create_time()

    def close(self):
        for command in self._started:
            command.process.kill()
            command.process.wait(scaled(30))
            command.close()

    def start(self, *arguments, env=None, terminal=False, keyboard=False, stdin=""):
        """With `terminal` the output goes to one, and with `keyboard` the input comes from it too."""
        argv = [*self._program, *map(str, arguments)]
        environment = self.environment | (env or {})
        self._started.append(Command(argv, self.cwd, environment, terminal or keyboard, keyboard, stdin))
        return self._started[-1]

    def run(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).finish(status)

    def json(self, *arguments):
        return json.loads(self._inline(*arguments, "--json", status=0).stdout)

    def prints(self, *arguments, status=0):
        return self._inline(*arguments, status=status).output

    def refuses(self, *arguments, saying, status=1):
        result = self._inline(*arguments, status=status)
        assert saying in result.stderr
        assert not result.stdout

    def _inline(self, *arguments, status):
        """In this process, which spares a second of imports. Not for commands that start agents or take signals."""
        with mock.patch.dict(os.environ, self.environment, clear=True), contextlib.chdir(self.cwd):
            result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert not _CONTROL.search(result.output)
        return result

    def leftovers(self):
        """Processes that work in this shell's home or directory, as all do that `demo` and `dev` start."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.create_time() >= self._began and process.cwd().startswith(str(self.home.parent)):
                    found.append(process)
        return found


class Command:
    """On a terminal, which is 80 by 24, `out` is all that the terminal was sent."""

    def __init__(self, argv, cwd, environment, terminal, keyboard, stdin):
        ours, theirs = zip(*([pty.openpty()] if terminal else [os.pipe(), os.pipe()]), strict=True)
        self._keys = os.dup(ours[0]) if terminal else None
        if terminal:
            fcntl.ioctl(ours[0], termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        reading, writing = os.pipe()
        self.process = forking.launch(
            argv, cwd=cwd, env=environment, stdin=reading, stdout=theirs[0], stderr=theirs[-1], keyboard=keyboard
        )
        os.close(reading)
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(stdin.encode())
        for end in theirs:
            os.close(end)
        self._received = [bytearray(), bytearray()]
        self._readers = [
            threading.Thread(target=_drain, args=pair, daemon=True) for pair in zip(ours, self._received, strict=False)
        ]
        for reader in self._readers:
            reader.start()

    @property
    def out(self):
        return self._received[0].decode(errors="replace")

    @property
    def err(self):
        return self._received[1].decode(errors="replace")

    @property
    def screen(self):
        """`out` without colours and cursor movements."""
        return _OUR_SEQUENCES.sub("", self.out).replace("\r", "")

    @property
    def echoes(self):
        """Whether the terminal itself shows what is typed, as a shell expects."""
        return bool(termios.tcgetattr(self._keys)[3] & termios.ECHO)

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def close(self):
        if self._keys is not None:
            os.close(self._keys)
            self._keys = None

    def wait_for(self, words):
        def shown():
            over = self.process.poll() is not None and not any(reader.is_alive() for reader in self._readers)
            if over and words not in self.screen + self.err:
                raise RuntimeError(f"it exited without saying {words!r}:\n{self.screen}{self.err}")
            assert words in self.screen + self.err, self.screen + self.err
            return True

        eventually(shown, repr(words), timeout=60)

    def finish(self, status=0):
        self.process.wait(scaled(90))
        for reader in self._readers:
            reader.join(scaled(10))
        said = self.screen + self.err
        assert self.process.returncode == status, said
        assert "Traceback" not in said
        assert not _CONTROL.search(said), "a control character reached the terminal"
        return self


def _drain(descriptor, received):
    with contextlib.suppress(OSError):  # how Linux says that a terminal's other end is closed
        while data := os.read(descriptor, 65536):
            received += data
    os.close(descriptor)
