"""Imports the modules that its arguments name, and then forks a program for each request. See `forking`.

It is run as a script, so that it imports nothing of the tests'. Its input is a Unix socket, on which each request
arrives as four descriptors: a connection, and the program's input, output and errors. The connection brings the
command, the directory and the environment, and takes back the program's process id and later its exit status, each as
a line of JSON.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import termios

PR_SET_DUMPABLE = 4


def serve():
    """Returns only in a new program's process, with its request and its standard streams."""
    signal.signal(signal.SIGCHLD, reap)
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            sys.exit()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection, *streams = descriptors
    return fork_and_report(connection, streams), streams


def reap(*_):
    """If SIGCHLD were ignored instead, the programs' CPU time would be missing from that of the test run."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def fork_and_report(connection, streams):
    """This process stays behind as the program's parent, since only a parent learns how a process ended."""
    with socket.socket(fileno=connection) as test, test.makefile("rb") as lines:
        request = json.loads(lines.readline())
        if not (pid := os.fork()):
            return request
        try:
            for stream in streams:
                os.close(stream)
            test.sendall(b"%d\n" % pid)
            test.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def become(request, streams):
    os.setsid()
    if request["keyboard"]:
        fcntl.ioctl(streams[1], termios.TIOCSCTTY, 0)
        os.dup2(streams[1], streams[0])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, (name, stream) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(stream, number)
        os.close(stream)
        reopen(name, number)
    if user := request["user"]:
        drop_privileges(user)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def drop_privileges(user):
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1)  # As after an exec; /proc/self would otherwise stay root's.


def reopen(name, number):
    """As Python opens a standard stream when it starts. The server's own were not pipes or terminals."""
    old = getattr(sys, name)
    options = {"encoding": old.encoding, "errors": old.errors, "buffering": 1 if name == "stderr" else -1}
    new = open(number, old.mode, newline="\n", closefd=False, **options)  # noqa: SIM115
    setattr(sys, name, new)
    setattr(sys, f"__{name}__", new)


def load(modules):
    for module in modules:
        importlib.import_module(module)
    if scripts := sys.modules.get("turnpike_core.store.scripts"):
        for script in gc.get_objects():
            if type(script) is scripts.Script:
                _ = script.parse_reply, script.sha
    if functions := sys.modules.get("turnpike_relay.api.functions"):
        functions.schema(sys.modules["turnpike_core.contract.live"].LiveSettings)
        for entry in sys.modules["turnpike_core.agents"].AGENTS.values():
            functions.schema(entry.contract.config_model)
            functions.schema(entry.contract.request_model)
            functions.task_request(entry.contract.request_model)
    # The command's own modules look at the terminal and the environment as they are imported.
    if "turnpike_cli.terminal" in sys.modules:
        for name in [name for name in sys.modules if name.partition(".")[0] == "turnpike_cli"]:
            del sys.modules[name]


if __name__ == "__main__":
    gc.disable()
    load(sys.argv[1:])
    gc.freeze()
    gc.enable()
    become(*serve())
