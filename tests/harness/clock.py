"""A real redis-server whose clock a test can step, as NTP or a failover to another machine would."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest


class RedisClock:
    def __init__(self, server):
        """Restarts the server, which keeps this clock through later restarts."""
        if not os.environ.get("CI") and not (sys.platform == "linux" and shutil.which("cc")):
            pytest.skip("stepping Redis's clock needs Linux and a C compiler")
        self.offset = 0
        self._file, library = server.directory / "clock.offset", server.directory / "clock.so"
        self._file.write_bytes(bytes(8))
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        server.environment |= {"LD_PRELOAD": str(library), "CLOCK_OFFSET_FILE": str(self._file)}
        server.stop()
        server.start()

    def step(self, seconds):
        """Forward, or back if `seconds` is negative."""
        self.offset += seconds
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", self.offset))
