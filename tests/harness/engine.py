"""A real iii engine on loopback, for when `III_BIN` names its program."""

import json
import os
import uuid
from pathlib import Path

import yaml
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from turnpike_dev.servers import Server

III_BIN = os.environ.get("III_BIN")


class RealEngine(Server):
    dropped = ()  # only the stand-in reports them

    def __init__(self, directory, port, stream_port, options):
        command = [Path(III_BIN).absolute(), "--no-update-check", "--config", "config.yaml"]
        super().__init__(directory.name, command, directory, "ws", port)
        self.environment |= {"III_TELEMETRY_ENABLED": "false", "NO_COLOR": "1"}
        # With more threads, a quick reply can reach the engine before it has recorded the call, and is dropped.
        self.environment["TOKIO_WORKER_THREADS"] = "1"
        self._expected = {"configuration::get"}
        workers = {"iii-worker-manager": {"host": "127.0.0.1", "port": port}}
        if options.streams:
            workers["iii-stream"] = {"host": "127.0.0.1", "port": stream_port, "adapter": {"name": "kv"}}
            self._expected.add("stream::set")
        if options.state:
            workers["iii-state"] = {"adapter": {"name": "kv"}}
            self._expected.add("state::set")
        self._config = yaml.safe_dump({"workers": [{"name": name, "config": c} for name, c in workers.items()]})

    def start(self, *, wait=True):
        # The engine rewrites this file, and would listen on every address if it lost ours.
        (self.directory / "config.yaml").write_text(self._config)
        super().start(wait=wait)

    def is_ready(self):
        call = {"type": "invokefunction", "invocation_id": str(uuid.uuid4()), "function_id": "engine::functions::list"}
        try:
            with connect(self.url, proxy=None) as connection:
                connection.recv(self.timeout)
                connection.send(json.dumps(call | {"data": {"include_internal": True}}))
                functions = json.loads(connection.recv(self.timeout)).get("result", {}).get("functions", [])
        except (OSError, WebSocketException):
            return False
        return self._expected <= {function["function_id"] for function in functions}
