"""The first program in a sandbox: it opens the proxy's listeners there, hands them out, and becomes the real program.

Every start pays for this script, so it is run with `-I -S` and imports only what is built into Python. Its arguments
are two descriptors: a file with its order, and a socket to the handler. The order is not on the command line or in the
environment, because bubblewrap itself runs outside the sandbox, and must not obey a request's `LD_PRELOAD`.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import posix
import resource
import sys


def main(order: int, channel: int) -> None:
    argv, cwd, variables, ports, max_processes = marshal.loads(posix.pread(order, posix.fstat(order).st_size, 0))
    posix.close(order)
    posix.set_inheritable(channel, False)  # The handler takes the socket's closing for a successful start.
    handler, listeners = _socket.socket(fileno=channel), [_listen(port) for port in ports]
    descriptors = [posix.pidfd_open(posix.getpid()), *(listener.fileno() for listener in listeners)]
    packed = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    handler.sendmsg([b"%d" % posix.getpid()], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])

    posix.write(posix.open("/proc/self/oom_score_adj", posix.O_WRONLY), b"1000")
    if (ceiling := resource.getrlimit(resource.RLIMIT_NPROC)[1]) == resource.RLIM_INFINITY or max_processes < ceiling:
        resource.setrlimit(resource.RLIMIT_NPROC, (max_processes, max_processes))  # This counts one sandbox alone.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        _signal.signal(number, _signal.SIG_DFL)
    try:
        posix.chdir(cwd)
        posix.execve(argv[0], argv, variables)
    except OSError as error:
        handler.send(b"%d %s" % (error.errno or 0, (error.filename or argv[0])[:1000]))
        posix._exit(127)


def _listen(port: int) -> _socket.socket:
    listener = _socket.socket()
    listener.bind(("127.0.0.1", port))
    listener.listen(128)
    return listener


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
