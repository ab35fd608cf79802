"""A service's HTTP port, and a handler that exits by itself."""

import logging
import socket
import time

from tests.harness import eventually, scaled, script
from tests.harness.sessions import ENDED, Session, ending


def test_other_probes_neither_fill_the_log_nor_delay_the_exit(fleet, caplog):
    relay = fleet.add_relay()
    assert relay.get("/")[0] == 404

    def ask(request):
        with socket.create_connection(("127.0.0.1", relay.port), timeout=scaled(10)) as connection:
            connection.sendall(request)
            return connection.makefile("rb").read()

    socket.create_connection(("127.0.0.1", relay.port)).close()  # a load balancer's TCP check
    assert b" 200 " in ask(b"GET /healthz HTTP/1.0\r\n\r\n")  # HAProxy's
    head = ask(b"HEAD /readyz HTTP/1.1\r\nHost: relay\r\n\r\n")  # wget --spider
    assert b" 200 " in head
    assert head.endswith(b"\r\n\r\n")
    assert b" 405 " in ask(b"POST /load HTTP/1.1\r\nHost: relay\r\n\r\n")
    assert b" 400 " in ask(b"hello\r\n\r\n")
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]

    with socket.create_connection(("127.0.0.1", relay.port)):
        assert relay.get("/healthz")[0] == 200
        relay.terminate()
        assert relay.wait(scaled(5)) == 0


def test_a_handler_exits_when_idle_but_never_during_a_turn(fleet):
    fleet.add_relay()
    session, idle = Session(fleet.caller()), scaled(1.5)
    turn = session.start(script({"hold": "go"}))
    busy = fleet.add_handler("busy", exit_when_idle=idle)
    eventually(lambda: fleet.model.held("go"))

    # This one finds nothing to do, and by the time that it has gone the other has run for longer than the limit.
    assert fleet.add_handler("spare", wait=False, exit_when_idle=idle, exit_after_turns=1).wait() == 0
    assert busy.is_ready()

    released = time.monotonic()
    fleet.model.release("go")
    assert ending(session.outcome(turn)) == ENDED
    assert busy.wait() == 0
    assert time.monotonic() - released >= idle
