"""Git servers on loopback: smart HTTP with a password and LFS, git://, and a link that is slow or falls silent."""

import base64
import hashlib
import json
import os
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USER, PASSWORD = "dev", "dummy-git-password"

# All that git needs to commit, and nothing of the user's own configuration.
GIT_ENV = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_AUTHOR_NAME": "Test",
    "GIT_AUTHOR_EMAIL": "test@example.invalid",
    "GIT_COMMITTER_NAME": "Test",
    "GIT_COMMITTER_EMAIL": "test@example.invalid",
}
# Add these to a handler's environment to give it the password.
CREDENTIALS_ENV = {
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "credential.helper",
    "GIT_CONFIG_VALUE_0": f"!f() {{ echo username={USER}; echo password={PASSWORD}; }}; f",
}
# The real ssh, with nothing of the user's own.
SSH_ENV = {"GIT_SSH_COMMAND": "ssh -F /dev/null -o IdentityFile=none -o IdentityAgent=none -o UserKnownHostsFile=none"}


def git(directory, *arguments):
    done = subprocess.run(["git", *arguments], cwd=directory, env=GIT_ENV | CREDENTIALS_ENV, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).strip()


@dataclass
class GitServer:
    root: Path
    address: str

    def create(self, name, files):
        """Make a repository at `root / name` with one commit on `main`, and return its URL."""
        path = self.root / name
        path.mkdir(parents=True)
        git(path, "init", "-q", "-b", "main")
        git(path, "config", "receive.denyCurrentBranch", "updateInstead")
        if files:
            self.commit(name, files)
        return f"{self.address}/{name}"

    def commit(self, name, files):
        for file, text in files.items():
            path = self.root / name / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        git(self.root / name, "add", "--all", "--force")
        git(self.root / name, "commit", "-q", "-m", "Change files")
        return git(self.root / name, "rev-parse", "HEAD")

    def link(self, name, links):
        """Commit submodules: for each path, the URL to record and the repository whose HEAD it is pinned to."""
        for path, (url, target) in links.items():
            commit = git(self.root / target, "rev-parse", "HEAD")
            git(self.root / name, "update-index", "--add", "--cacheinfo", f"160000,{commit},{path}")
            git(self.root / name, "config", "-f", ".gitmodules", f"submodule.{path}.path", path)
            git(self.root / name, "config", "-f", ".gitmodules", f"submodule.{path}.url", url)
            (self.root / name / path).mkdir(parents=True)
        return self.commit(name, {})

    def lfs_pointer(self, text):
        """Store an LFS object, and return what a repository holds in its place."""
        oid = hashlib.sha256(text.encode()).hexdigest()
        (self.root / "lfs").mkdir(parents=True, exist_ok=True)
        (self.root / "lfs" / oid).write_text(text)
        return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(text)}\n"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self._body()
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode():
            return self._answer(401, {"WWW-Authenticate": 'Basic realm="git"'}, b"")
        path, _, query = self.path.partition("?")
        if path.endswith("/objects/batch"):
            found = {"objects": [self._lfs_object(**wanted) for wanted in json.loads(body)["objects"]]}
            return self._answer(200, {"Content-Type": "application/vnd.git-lfs+json"}, json.dumps(found).encode())
        if path.startswith("/lfs/"):
            return self._answer(200, {}, (self.server.root / path[1:]).read_bytes())
        env = GIT_ENV | {
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REMOTE_USER": USER,
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self._answer(int(headers.pop("Status", "200")[:3]), headers, content)

    def do_POST(self):
        self.do_GET()

    def _lfs_object(self, oid, size):
        if not (self.server.root / "lfs" / oid).exists():
            return {"oid": oid, "size": size, "error": {"code": 404, "message": "Object does not exist"}}
        return {"oid": oid, "size": size, "actions": {"download": {"href": f"http://{self.headers['Host']}/lfs/{oid}"}}}

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)

    def _answer(self, status, headers, content):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Daemon(socketserver.BaseRequestHandler):
    def handle(self):
        command = ["git", "daemon", "--inetd", "--export-all", f"--base-path={self.server.root}"]
        subprocess.run(command, stdin=self.request, stdout=self.request, stderr=subprocess.DEVNULL, env=GIT_ENV)


class _Link(socketserver.BaseRequestHandler):
    def handle(self):
        link = self.server
        link.connections += 1
        if link.target is None:
            link.closing.wait()
            return
        with socket.create_connection(("127.0.0.1", link.target)) as far, suppress(OSError):
            threading.Thread(target=self._send, args=(far,), daemon=True).start()
            passed = 0
            while data := far.recv(link.chunk):
                if (passed := passed + len(data)) > link.silent_after:
                    link.closing.wait()
                    return
                self.request.sendall(data)
                link.closing.wait(link.pause)

    def _send(self, far):
        with suppress(OSError):
            while data := self.request.recv(65536):
                far.sendall(data)
            far.shutdown(socket.SHUT_WR)


@contextmanager
def _serving(server, **attributes):
    vars(server).update(attributes, port=server.server_address[1], closing=threading.Event(), daemon_threads=True)
    with server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


@contextmanager
def git_server(root, transport="http"):
    kind, handler = (
        (ThreadingHTTPServer, _Handler) if transport == "http" else (socketserver.ThreadingTCPServer, _Daemon)
    )
    with _serving(kind(("127.0.0.1", 0), handler), root=root) as server:
        yield GitServer(root, f"{transport}://127.0.0.1:{server.port}")


def bad_link(server=None, *, silent_after=float("inf"), chunk=65536, pause=0):
    """A port that passes on a server's answers slowly, or only their start. With no server, it says nothing at all."""
    target = server and int(server.address.rpartition(":")[2])
    link = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Link)
    return _serving(link, target=target, silent_after=silent_after, chunk=chunk, pause=pause, connections=0)
